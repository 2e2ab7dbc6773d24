"""The GPU tests and benchmarks, on a stand-in for CuPy."""

import os
import subprocess
import sys

import pytest
from paths import ROOT, STAND_INS


def on_the_stand_in(*arguments):
    environment = os.environ | {"PYTHONPATH": str(STAND_INS)}
    environment.pop("MALLOC_TRIM_THRESHOLD_", None)  # Dask's nannies leave this behind, and it slows compilers.
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


SUITES = {
    "runtime": ["gpu", "gpu_workers", "gpu_spilling", "gpu_launch"],
    "kernels": ["primitives", "equations", "fusion", "kernels", "accumulation", "symmetric", "loops", "control_flow"],
    "ufuncs": ["ufuncs"],
    "batches": ["gemm_batch"],
    "stencils": ["stencil_kernels"],
    "sparse": ["ttm"],
    "sorting": ["sorting", "fft"],
    "numpy": ["float32_sums_on_gpus", "gpu_indexing", "groups"],
    "scans": ["scans", "arg_reductions", "windows"],
    "linalg": ["linalg_on_gpus"],
    "symmetry": ["symmetry_on_gpus"],
    "libraries": ["array_api_on_gpus", "xarray"],
}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("suite", SUITES)
def test_the_gpu_suite_passes_on_a_stand_in_for_cupy(suite):
    paths = [ROOT / "tests" / f"test_{name}.py" for name in SUITES[suite]]
    # Those are tests of formulas, for which one order of threads is enough.
    chosen = ["-m", "gpu", *["-k", "not backwards"] * (suite == "ufuncs")]
    assert "skipped" not in on_the_stand_in("-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", *chosen, *paths)


NAMES = """
import inspect, cupy
from cupy._real import NAMES

owners = {
    "ndarray": cupy.ndarray, "runtime": cupy.cuda.runtime, "cublas": cupy.cuda.cublas, "Stream": cupy.cuda.Stream,
    "Event": cupy.cuda.Event, "Device": cupy.cuda.Device, "cupy": cupy, "cuda": cupy.cuda,
}
for owner, value in owners.items():
    own = (name for name, each in vars(value).items() if name[0] != "_" and not inspect.ismodule(each))
    print(*(name for name in own if name not in NAMES[owner]), end=" ")
print(hasattr(cupy, "spacing"))
"""


def test_the_stand_in_has_only_names_that_cupy_has():
    *others, has_spacing = on_the_stand_in("-c", NAMES).split()
    assert set(others) == {"cache", "SimpleNamespace", "deferred", "enqueue", "NAMES", "TABLES"}  # It imports these.
    assert has_spacing == "False"


UNSYNCHRONISED = """
import cupy, numpy as np

with cupy.cuda.Stream(non_blocking=True) as stream:
    made = cupy.ones(3) + 1
print(made.get(), stream.synchronize() or made.get())
"""


def test_a_missing_synchronisation_gives_a_wrong_value_on_the_stand_in():
    assert on_the_stand_in("-c", UNSYNCHRONISED) == "[nan nan nan] [2. 2. 2.]\n"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_gpu_checks_benchmarks_agree_with_their_peers_and_run_to_their_end(tmp_path):
    stages = "demo", "cases", "tiles", "batches", "sparse", "stencils", "primitives"
    printed = on_the_stand_in(ROOT / "benchmarks" / "gpu_check.py", "--small", "--out", tmp_path, *stages)
    assert [line.split()[:2] for line in printed.splitlines()[:-1]] == [[f"{name}:", "passed,"] for name in stages]
    assert "on 2 devices" in (tmp_path / "report.md").read_text()
