"""The GPU tests and benchmarks, on a stand-in for CuPy."""

import os
import subprocess
import sys

import pytest
from paths import ROOT, STAND_INS


def on_the_stand_in(*arguments):
    environment = os.environ | {"PYTHONPATH": str(STAND_INS)}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "files",
    [["gpu"], ["primitives", "equations", "fusion", "kernels"], ["gemm_batch"], ["stencil_kernels"], ["ttm"]],
    ids=["runtime", "kernels", "batches", "stencils", "sparse"],
)
def test_the_gpu_suite_passes_on_a_stand_in_for_cupy(files):
    paths = [ROOT / "tests" / f"test_{name}.py" for name in files]
    assert "skipped" not in on_the_stand_in("-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", "-m", "gpu", *paths)


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "last_row"), [("gpu_primitives", "| 32³ |"), ("gpu_stencils", "| j2d5pt |"), ("gpu_ttm", "Not written")]
)
def test_a_gpu_benchmark_agrees_with_its_peers_and_runs_to_its_end(name, last_row):
    assert on_the_stand_in(ROOT / "benchmarks" / f"{name}.py", "--small").splitlines()[-1].startswith(last_row)
