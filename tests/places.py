"""Where a program runs, and the check that it ran there as planned."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from arrays import assert_same

import daskmap as dm

PLACES = ["alone", "3x2 in-process", "2x2 cluster", "1x3 cluster"]
TILINGS = [(1, 1), (2, 2), (1, 5), (3, [3, 1, 2])]
"""Nodes and their devices."""
PADDING_BYTES = 1024
"""Plans do not count the bytes by which a GPU's allocator rounds an array up, or the padding behind a view."""


def slow_unless(cases, quick):
    """Return the cases as test parameters, of which only the `quick` ones run in `make test`."""
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow, id=str(case)) for case in cases]


def _bytes_per_guessed_trip(plan):
    """A plan guesses the trips of a loop that has a test, so its bytes may be off by a multiple of this."""
    graph = plan._compiled.graph
    per_trip = []
    for loop in (loop for loop in graph.loops if loop.tests):
        tasks = (graph.tasks[number] for number in loop.tasks if number not in graph.announcements)
        per_trip.append(sum(task.work.nbytes for task in tasks if task.destination not in (None, task.device)))
    return math.gcd(*per_trip)


def assert_cut(plan, label):
    """Several devices share the work of some step with this label. They do not each do all of it."""
    steps = zip(plan._compiled.program.steps, plan._compiled.schedule.mappings, strict=True)
    assert any(step.op.label == label and not step.op.is_replicated and how.device_count > 1 for step, how in steps)


def assert_as_planned(plan, run):
    """The three invariants: bytes moved, where tasks ran, and memory."""
    moved, planned = ((each.inter_node_bytes, each.intra_node_bytes) for each in (run, plan))
    if per_trip := _bytes_per_guessed_trip(plan):
        assert (sum(moved) - sum(planned)) % per_trip == 0, (moved, planned, per_trip)
    else:
        assert moved == planned
    assert run.client_bytes == plan.client_bytes
    assert run.misplaced_tasks == 0
    assert run.peak_bytes <= plan.peak_bytes + PADDING_BYTES, (run.peak_bytes, plan.peak_bytes)


def assert_results(tensors, results, expected):
    for tensor, actual, wanted in zip(tensors, results, expected, strict=True):
        assert (tensor.shape, tensor.dtype) == (np.shape(wanted), np.asarray(wanted).dtype)
        assert_same(actual, wanted)


@dataclass
class Place:
    client: object = None
    machine: object = None

    @property
    def options(self):
        return {"client": self.client, "machine": self.machine, "spread": True}

    def run(self, tensors, *, spreads=True, **options):
        """The plan and its run, in which several devices worked and bytes moved as planned.

        `spreads=False` is for programs with nothing to cut.
        """
        plan = dm.plan(*tensors, into="client", **self.options | options)
        run = plan.run()
        assert_as_planned(plan, run)
        if spreads and (self.client or (self.machine and self.machine != dm.Machine(1, 1))):
            assert run.devices_used > 1
        return plan, run

    def check(self, tensors, expected, **options):
        """Runs them, and their shapes, dtypes and values are `expected`."""
        if not isinstance(tensors, list):
            tensors, expected = [tensors], [expected]
        _, run = self.run(tensors, **options)
        assert_results(tensors, run.results, expected)
        return run


def tiles_of(tensor):
    """For each tile of a persisted tensor, its copies."""
    return tensor._view.value.wait_for_tiles().handles
