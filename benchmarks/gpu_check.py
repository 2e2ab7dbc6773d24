"""Runs every GPU test, then the GPU benchmarks, and writes one report. It fails without a GPU, or if a part fails."""

import argparse
import subprocess
import sys
from pathlib import Path

from daskmap.runtime import hardware

ROOT = Path(__file__).parents[1]
PYTEST = ["-m", "pytest", "-q", "-rs", "--tb=short"]
ON_WORKERS = ["tests/test_einsum.py", "tests/test_tensor.py", "tests/test_examples.py", "-k", "2x2 and cluster or mp2"]
PARTS = {
    "Host": ["-m", "daskmap", "doctor"],
    "GPU tests": [*PYTEST, "-m", "gpu"],
    "Expressions on four GPU workers": [*PYTEST, *ON_WORKERS],
    "Beside dask.array on CuPy, and bare cuBLAS": ["benchmarks/versus_dask_array.py", "--gpu", "--no-sweep"],
    "Generated kernels beside cupy.fuse and cuBLAS": ["benchmarks/gpu_primitives.py"],
    "Batched GEMM beside a CuPy loop and grouped cuBLAS; fitting its selector": ["benchmarks/gpu_gemm_batch.py"],
    "Stencils by degree, beside the model": ["benchmarks/gpu_stencils.py"],
    "The three sparse kernels; training their tree": ["benchmarks/gpu_ttm.py"],
    "cuTENSOR beside cuBLAS": ["benchmarks/gpu_kernels.py"],
}
ADVICE_ONLY = "Host"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, default=ROOT / "gpu-report.md")
    path = parser.parse_args().report
    if not hardware.gpu_count():
        sys.exit("There is no GPU that CuPy can use, so nothing was checked. `daskmap doctor` says more.")
    failed = []
    with path.open("w", buffering=1) as report:
        print("# GPU check", file=report)
        for title, arguments in PARTS.items():
            print(f"{title} ...", flush=True)
            command = [sys.executable, *arguments]
            done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            failed += [title] * bool(done.returncode and title != ADVICE_ONLY)
            print(f"\n## {title}{': FAILED' * (title in failed)}\n\n```\n{done.stdout.decode()}```", file=report)
    print(f"Wrote {path}.")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
