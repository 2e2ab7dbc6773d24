"""The settings and fixtures of the whole suite."""

import atexit
import contextlib
import gc
import os
import shutil
import tempfile

import dask.config
import pytest
from clusters import own_cluster
from hypothesis import HealthCheck, settings
from places import PLACES, TILINGS, Place, slow_unless
from targets import device, needs_gpu  # noqa: F401

import daskmap as dm
from daskmap.api.driver import Driver
from daskmap.compiler.compile import plan_cache

# Unless told otherwise, each idle worker takes a twentieth of a core.
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
os.environ["DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL"] = "2s"
os.environ["DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL"] = "10s"
# Where pydata sparse is installed, dask.array imports it and Numba, at a second or two for each worker.
os.environ["DASK_DISTRIBUTED__WORKER__PRELOAD"] = repr(["import sys\nsys.modules.setdefault('sparse', None)"])
# A test that counts on a search must get one, whatever ran before it.
os.environ["DASK_DASKMAP__PLAN_CACHE"] = "False"
dask.config.refresh()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("fresh", settings.get_profile("seeded"), derandomize=False, print_blob=True)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" not in os.environ:  # Each run compiles its kernels afresh, and its processes share them.
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(needs_gpu)


def pytest_collection_finish():
    """The modules of all the tests stay to the end, and each full collection of garbage would walk them again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # Planning makes many small objects, and few cycles.


@contextlib.contextmanager
def lasting_cluster(nodes, devices_per_node):
    """It is idle for most of the session, so its workers and nannies look at their memory seldom."""
    with contextlib.ExitStack() as stack:
        with dask.config.set({"distributed.worker.memory.monitor-interval": "2s"}):
            client = stack.enter_context(own_cluster(nodes, devices_per_node))
        yield client


@pytest.fixture(scope="session")
def client():
    with lasting_cluster(2, 2) as client:
        yield client


@pytest.fixture(scope="session")
def client_1x3():
    with lasting_cluster(1, 3) as client:
        yield client


@pytest.fixture
def cluster(client):
    return Place(client=client)


@pytest.fixture(params=slow_unless(PLACES, PLACES[:3]))
def place(request):
    """Each kind of place where a program can run."""
    if request.param.endswith("cluster"):
        return Place(client=request.getfixturevalue("client" if request.param[0] == "2" else "client_1x3"))
    return Place(machine=None if request.param == "alone" else dm.Machine(3, 2))


@pytest.fixture(params=TILINGS, ids=str)
def tiling(request):
    """Several tilings, run in-process."""
    return Place(machine=dm.Machine(*request.param))


@pytest.fixture
def spy(monkeypatch):
    """Gives a list that gets the positional arguments of each later call of a module's function."""

    def watch(module, name):
        calls, function = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, **more: calls.append(given) or function(*given, **more))
        return calls

    return watch


@pytest.fixture
def slices_as_written(monkeypatch):
    """No slice is pushed down, so each is a step of its own."""
    monkeypatch.setattr("daskmap.compiler.compile.push_slices", lambda roots, *_: list(roots))


@pytest.fixture
def runs(spy):
    """The arguments of each run of the driver. The second is what it compiled."""
    return spy(Driver, "_run")


@pytest.fixture
def whole_tensors(monkeypatch):
    """No steps are joined into chains, so that a test can see what the mapper does with whole intermediates."""
    monkeypatch.setattr("daskmap.mapping.slicing.weigh.chain_sets", lambda program, request: iter(()))
    plan_cache.clear()
    yield
    plan_cache.clear()
