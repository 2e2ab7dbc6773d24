"""Starting real services, and the checks that the tests of deployments share."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HEAD = "10.99.0.1"

_IS_APART = os.environ.get("IN_TEST_NAMESPACES") == "1"
MARKS = [pytest.mark.deploy, pytest.mark.skipif(not _IS_APART, reason="needs tests/deploy/run; see `make test-deploy`")]

ENVIRONMENT = {
    "UCX_TCP_CM_REUSEADDR": "y",
    "DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC": "1",  # With this, Dask-CUDA starts without a GPU.
}


def output_of(*command, env=None, check=True, **options):
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | ENVIRONMENT | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=150,
        **options,
    )
    assert not (check and done.returncode), done.stdout
    return done.stdout


def python(code, **options):
    return output_of(sys.executable, "-c", code, **options)


@contextlib.contextmanager
def services():
    """Gives a function that starts one. Each is killed at the end, since UCX's workers can hang as they close."""
    started = []

    def start(*command, env=None, **options):
        variables = os.environ | ENVIRONMENT | (env or {})
        started.append(subprocess.Popen(list(map(str, command)), env=variables, start_new_session=True, **options))

    try:
        yield start
    finally:
        for process in started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return result


def assert_mp2_crossed_nodes(printed, devices):
    """`printed` is the output of examples/mp2.py."""
    assert f"Plan for 2 nodes × {devices // 2} device" in printed, printed
    energy = re.search(rf"energy +(\S+) hartree, on {devices} devices", printed)
    assert float(energy[1]) == pytest.approx(-0.2040199672, abs=1e-9)
    assert re.search(r"between nodes +([1-9][\d,]*) +\1\n", printed)


PRODUCT = """
import distributed, numpy as np, support, daskmap as dm
with distributed.Client() as client:
    client.wait_for_workers({workers}, timeout=90)
    a, b = support.sample((301, 211)), support.sample((211, 257))
    run = support.Place(client=client).check(dm.matmul(a, b) @ b.T, a @ b @ b.T)
    assert run.devices_used == {workers} and run.inter_node_bytes > 0
    print(dm.Machine.from_client(client))
"""


def product_on(workers, env):
    """Runs the shared check from a client of its own, and gives the machine that it found."""
    return python(PRODUCT.format(workers=workers), env=env | {"PYTHONPATH": str(ROOT / "tests")})
