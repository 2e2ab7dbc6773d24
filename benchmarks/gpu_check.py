"""Checks daskmap on a GPU in one short run, as stages with the most valuable first.

Each stage has a time limit, and adds its output to the report as it ends. One that fails stops nothing. This file
needs only the standard library, so it also runs from a bare checkout on a host that is offline.

The limits add up to under 8 minutes; how long the stages really take has not been measured. The fitted models are
written into the package, to be committed, and copied next to the report.

  make gpu-check STAGES="demo tests"    # CUDA=12 is for older drivers
  make gpu-check WHEELS=wheels          # offline
  PYTHONPATH=tests/standins .venv/bin/python benchmarks/gpu_check.py --small    # a rehearsal, with no GPU

With WHEELS, the host's python3 needs CuPy, pytest, pytest-xdist, pytest-timeout, Hypothesis, mpmath and scikit-learn.
The folder must hold wheels for array-api-strict, array-api-compat, and any of daskmap's dependencies that the host
lacks. They are installed into .venv-wheels. `STAGES` in this file says what each stage runs.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / ".venv-wheels"
"""Where wheels are installed. It stays, so that a later run can add to it."""
PROCESSES = max((os.cpu_count() or 1) // 2, 1)
PYTEST = ("-m", "pytest", "-q", "-rs", "--tb=short", "-p", "no:cacheprovider")
KERNEL_TESTS = ("primitives", "equations", "fusion", "kernels", "gemm_batch", "stencil_kernels", "ttm", "ufuncs")
NUMPY_TESTS = ("gpu_indexing", "scans", "arg_reductions", "windows", "sorting", "fft", "float32_sums_on_gpus")
REHEARSAL_SLOWDOWN = 20


def pytest(*files, options):
    return (*PYTEST, *(f"tests/test_{name}.py" for name in files), *options)


@dataclass(frozen=True)
class Stage:
    title: str
    seconds: int
    commands: tuple[tuple[str, ...], ...]
    """Arguments for Python. They run side by side, so a stage that times anything has one."""
    model: str | None = None
    """The file in the package that it fits."""
    needs: str | None = None
    """A module without which it is skipped."""


STAGES = {
    "demo": Stage("The demo on two Dask-CUDA workers", 40, (("examples/mp2.py", "--devices-per-node", "1"),)),
    "executor": Stage(
        "The executor: jit, loops, and transfers beside kernels",
        25,
        (pytest("gpu_workers", options=("-k", "executor and not ucx")), pytest("control_flow", options=("-m", "gpu"))),
    ),
    "tests": Stage(
        "The GPU tests",
        95,
        (
            pytest("gpu_workers", options=("-k", "not executor and not ucx")),
            pytest("gpu_spilling", options=()),
            pytest("einsum", "tensor", options=("-k", "2x2 and cluster")),
            pytest("array_api_on_gpus", options=()),
            pytest("linalg_on_gpus", "symmetry_on_gpus", options=("-n", "2")),
            pytest(*NUMPY_TESTS, options=("-m", "gpu")),
            pytest("gpu", "loops", *KERNEL_TESTS, options=("-m", "gpu", "-n", str(PROCESSES))),
        ),
    ),
    "cases": Stage(
        "Six contractions beside dask.array on CuPy, and bare cuBLAS",
        85,
        (("benchmarks/versus_dask_array.py", "--gpu", "--no-sweep", "--repeats", "2"),),
    ),
    "tiles": Stage(
        "Formulas, reductions, transposes, transfers, slicing and products", 35, (("benchmarks/gpu_tiles.py",),)
    ),
    "batches": Stage(
        "Batches: fitting the selector, then beside grouped cuBLAS",
        40,
        (("benchmarks/gpu_gemm_batch.py",),),
        model="daskmap/kernels/gemm_batch/selector.json",
    ),
    "sparse": Stage(
        "Sparse products: training the tree, then beside cuSPARSE",
        50,
        (("benchmarks/gpu_ttm.py",),),
        model="daskmap/kernels/sparse/trees/gpu.json",
    ),
    "stencils": Stage("Stencils by degree, beside the model", 30, (("benchmarks/gpu_stencils.py",),)),
    "primitives": Stage("Primitives beside cupy.fuse and cuBLAS", 15, (("benchmarks/gpu_primitives.py",),)),
    "cutensor": Stage("cuTENSOR beside cuBLAS", 10, (("benchmarks/gpu_kernels.py",),), needs="cutensor"),
    "ucx": Stage(
        "Workers that speak UCX",
        35,
        (pytest("gpu_workers", options=("-k", "ucx and not calibrated")),),
        needs="distributed_ucxx",
    ),
}


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


def use_checkout(wheels):
    """Lets this run's processes import the checkout, and all wheels that were ever given to it."""
    if wheels:
        options = ("--quiet", "--no-index", "--no-deps", "--no-compile", "--upgrade", "--target", SITE)
        if (installed := python("-m", "pip", "install", *options, *sorted(wheels.resolve().glob("*.whl")))).returncode:
            sys.exit(f"The wheels in {wheels} could not be installed:\n{installed.stderr}")
        # Python reads no .pth files in a folder on PYTHONPATH, and RAPIDS has one.
        (SITE / "sitecustomize.py").write_text("import os, site\nsite.addsitedir(os.path.dirname(__file__))\n")
        python("-m", "compileall", "-qq", "-j0", "-x", "/tests/", SITE, "daskmap")
    folders = [os.environ.get("PYTHONPATH"), ROOT, SITE if SITE.exists() else None]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
    os.environ["PYTHONUNBUFFERED"] = "1"


def run(commands, seconds):
    """The verdict and the output. All that the commands started ends with them."""
    deadline, verdict = time.monotonic() + seconds, "passed"
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in commands]
        processes = []
        for command, log in zip(commands, logs, strict=True):
            options = {
                "cwd": ROOT,
                "stdin": subprocess.DEVNULL,
                "stdout": log,
                "stderr": log,
                "start_new_session": True,
            }
            processes.append(subprocess.Popen([sys.executable, *command], **options))
            stack.callback(end_group, processes[-1])
        for process in processes:
            try:
                verdict = "FAILED" if process.wait(max(deadline - time.monotonic(), 0)) else verdict
            except subprocess.TimeoutExpired:
                verdict = "OUT OF TIME" if verdict == "passed" else verdict
        for log in logs:
            log.seek(0)
        return verdict, "\n".join(log.read() for log in logs)


def end_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_stage(stage, folder, is_rehearsal):
    if stage.needs and python("-c", f"import importlib.util as u; exit(not u.find_spec({stage.needs!r}))").returncode:
        return "skipped", f"{stage.needs} is not installed.\n"
    commands = [
        (*each, "--small") if is_rehearsal and each[0].startswith("benchmarks") else each for each in stage.commands
    ]
    began = time.time() - 1  # File systems keep coarser time.
    outcome = run(commands, stage.seconds * (REHEARSAL_SLOWDOWN if is_rehearsal else 1))
    if stage.model and (model := ROOT / stage.model).exists() and model.stat().st_mtime >= began:
        shutil.copy(model, folder)
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"all by default: {', '.join(STAGES)}")
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-check", help="for the report and the fitted models")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels for the packages that this Python lacks")
    parser.add_argument("--small", action="store_true", help="a rehearsal: tiny sizes and long limits; fits nothing")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; the stages are {', '.join(STAGES)}")
    use_checkout(arguments.wheels)
    if (found := python("-c", "from daskmap.kernels.arrays import gpu_count; exit(not gpu_count())")).returncode:
        sys.exit(
            f"{found.stderr}There is no GPU that CuPy can use, so nothing was checked. `daskmap doctor` says more."
        )

    arguments.out.mkdir(parents=True, exist_ok=True)
    failed = []
    with (arguments.out / "report.md").open("a", buffering=1) as report:
        print(f"# GPU check of {time.strftime('%Y-%m-%d %H:%M')}", file=report)
        for name in arguments.stages or STAGES:
            began = time.monotonic()
            verdict, output = run_stage(STAGES[name], arguments.out, arguments.small)
            summary = f"{verdict}, {time.monotonic() - began:.0f} s"
            print(f"\n## {STAGES[name].title}: {summary}\n\n```\n{output}```", file=report)
            print(f"{name}: {summary}", flush=True)
            failed += [name] * (verdict not in ("passed", "skipped"))
    print(f"Wrote {report.name}.")
    sys.exit(f"Did not pass: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
