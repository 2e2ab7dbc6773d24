"""The clusters and the check that most tests share."""

import contextlib
import contextvars
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from distributed import Client

import daskmap as dm

DATA = Path(__file__).parents[2] / "shared" / "data"


def data_lines(name):
    """The lines of a public data file as test parameters, or one skipped parameter if it is absent."""
    if not (DATA / name).exists():
        return [pytest.param("", marks=pytest.mark.skip(reason=f"{DATA} is absent"))]
    return [line for line in (DATA / name).read_text().splitlines() if line and not line.startswith("#")]


@contextlib.contextmanager
def own_cluster(nodes, devices_per_node, **options):
    """Its client is not the current one, so that other tests still run in-process."""
    cluster, context = dm.local_cluster(nodes, devices_per_node, **options), contextvars.copy_context()
    first = context.run(cluster.__enter__)
    address = first.scheduler.address
    first.close()
    try:
        with contextlib.closing(Client(address, set_as_default=False, direct_to_workers=True)) as client:
            yield client
    finally:
        context.run(cluster.__exit__, None, None, None)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def seq(*shape):
    return np.arange(1.0, np.prod(shape, dtype=int) + 1).reshape(shape)


def sample(shape, dtype="float64", seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    values = rng.integers(0 if dtype.kind in "bu" else -3, 2 if dtype.kind == "b" else 4, (2, *shape))
    return np.asarray(values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)


def assert_same(actual, expected):
    """Type, dtype, shape and values."""
    expected = np.asarray(expected)
    assert isinstance(actual, np.ndarray if expected.ndim else np.generic)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "fc":
        tolerance = 64 * float(np.finfo(expected.dtype).eps)
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_as_planned(plan, run):
    assert (run.inter_node_bytes, run.intra_node_bytes) == (plan.inter_node_bytes, plan.intra_node_bytes)
    assert run.client_bytes == plan.client_bytes
    assert run.misplaced_tasks == 0


@dataclass
class Place:
    client: object = None
    machine: object = None

    @property
    def options(self):
        return {"client": self.client, "machine": self.machine, "spread": True}

    def check(self, tensors, expected, *, spreads=True, **options):
        """Values and dtypes are `expected`; several devices worked; and bytes moved as planned.

        `spreads=False` is for programs with nothing to cut.
        """
        if not isinstance(tensors, list):
            tensors, expected = [tensors], [expected]
        plan = dm.plan(*tensors, into="client", **self.options | options)
        run = plan.run()
        for tensor, actual, wanted in zip(tensors, run.results, expected, strict=True):
            assert (tensor.shape, tensor.dtype) == (np.shape(wanted), np.asarray(wanted).dtype)
            assert_same(actual, wanted)
        assert_as_planned(plan, run)
        if spreads and (self.client or (self.machine and self.machine != dm.Machine(1, 1))):
            assert run.devices_used > 1
        return run


def schedule_of(plan):
    return plan._summary.schedule


def labels_of(plan):
    return [step.label for step in plan._summary.steps]
