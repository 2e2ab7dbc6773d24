"""A product that shows that a deployed cluster works."""

from paths import ROOT
from services import python

PRODUCT = """
import arrays, distributed, places, daskmap as dm
with distributed.Client() as client:
    client.wait_for_workers({workers}, timeout=90)
    a, b = arrays.sample((301, 211)), arrays.sample((211, 257))
    run = places.Place(client=client).check(dm.matmul(a, b) @ b.T, a @ b @ b.T)
    assert run.devices_used == {workers} and run.inter_node_bytes > 0
    print(dm.Machine.from_client(client))
"""


def product_on(workers, env):
    """Runs the shared check from a client of its own, and gives the machine that it found."""
    return python(PRODUCT.format(workers=workers), env=env | {"PYTHONPATH": str(ROOT / "tests")})
