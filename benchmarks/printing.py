"""What a benchmark prints: its host, and Markdown tables with their means."""

import platform
from pathlib import Path

import dask
import fresh_plans  # noqa: F401
import numpy as np
from dask.system import CPU_COUNT


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def host_name():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())


def print_host():
    print(f"{host_name()}, {CPU_COUNT} cores; dask {dask.__version__}, NumPy {np.__version__}\n")


def print_row(*cells, heading=False):
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
    if heading:
        print("|" + "---|" * len(cells))
