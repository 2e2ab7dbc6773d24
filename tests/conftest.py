import contextlib
import contextvars

import pytest
from distributed import Client
from hypothesis import HealthCheck, settings
from support import Place

import daskmap as dm

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@contextlib.contextmanager
def background_cluster(nodes, devices_per_node):
    """Its client is not the current one, so that other tests still run in-process."""
    cluster, context = dm.local_cluster(nodes, devices_per_node), contextvars.copy_context()
    first = context.run(cluster.__enter__)
    address = first.scheduler.address
    first.close()
    with contextlib.closing(Client(address, set_as_default=False, direct_to_workers=True)) as client:
        yield client
    context.run(cluster.__exit__, None, None, None)


@pytest.fixture(scope="session")
def client():
    with background_cluster(2, 2) as client:
        yield client


@pytest.fixture(scope="session")
def client_1x3():
    with background_cluster(1, 3) as client:
        yield client


@pytest.fixture
def cluster(client):
    return Place(client=client)


@pytest.fixture(params=["alone", "3x2 in-process", "2x2 cluster", pytest.param("1x3 cluster", marks=pytest.mark.slow)])
def place(request):
    """Each kind of place where a program can run."""
    if request.param.endswith("cluster"):
        return Place(client=request.getfixturevalue("client" if request.param[0] == "2" else "client_1x3"))
    return Place(machine=None if request.param == "alone" else dm.Machine(3, 2))


@pytest.fixture(params=[(1, 1), (2, 2), (1, 5), (3, [3, 1, 2])], ids=str)
def tiling(request):
    """Several tilings, run in-process."""
    return Place(machine=dm.Machine(*request.param))
