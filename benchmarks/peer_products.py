"""What both sides of `versus_scalapack.py` multiply, and how their results are compared. It needs only NumPy."""

import json
from pathlib import Path

import numpy as np

CASES = {"product": 2, "chain of three": 3}
"""How many matrices each case multiplies, from left to right."""


def matrix(number, size):
    """It equals `dm.random((size, size), seed=number)`."""
    return np.random.default_rng(number).random((size, size))


def probe(size):
    """Results are compared by their products with this vector, which each rank can form for its own part."""
    return np.random.default_rng(99).random(size)


def write_report(folder, rank, trials):
    """Each trial is a dict of its `case`, `how` it was laid out, its best `seconds`, and this rank's `probed` part."""
    Path(folder, f"{rank}.json").write_text(json.dumps(trials))


def read_reports(folder):
    """Return the trials of all ranks, with the slowest rank's time and the sum of their probed parts."""
    reports = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]
    trials = []
    for parts in zip(*reports, strict=True):
        seconds = max(part["seconds"] for part in parts)
        probed = np.sum([part["probed"] for part in parts], axis=0)
        trials.append(parts[0] | {"seconds": seconds, "probed": probed})
    return trials
