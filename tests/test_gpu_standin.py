import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "files",
    [["gpu"], ["primitives", "equations", "fusion", "kernels"], ["gemm_batch"]],
    ids=["runtime", "kernels", "batches"],
)
def test_the_gpu_suite_passes_on_a_stand_in_for_cupy(files):
    paths = [TESTS / f"test_{name}.py" for name in files]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", "-m", "gpu", *paths],
        env=os.environ | {"PYTHONPATH": str(TESTS / "standins")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout
