"""What planning refuses at once: bad options, and sizes past the limits."""

import pytest
from arrays import seq

import daskmap as dm


def test_limits():
    with pytest.raises(dm.LimitExceeded, match="devices; the limit is 16,384"):
        dm.Machine(10**9, 8)
    with pytest.raises(dm.LimitExceeded, match="axes in one tensor"):
        dm.tensordot(dm.symbol((1,) * 40), dm.symbol((1,) * 40), 0)
    with pytest.raises(dm.LimitExceeded, match="indices in one operation"):
        dm.apply(max, *[dm.symbol((1,) * 50)] * 3, shape=(), dtype=float)
    with pytest.raises(dm.LimitExceeded, match="elements in one tensor"):
        dm.symbol((2**40, 2**40))
    tensor = dm.symbol(2)
    for _ in range(10_001):
        tensor = -tensor
    with pytest.raises(dm.LimitExceeded, match="operations in one program; the limit is 10,000"):
        dm.plan(tensor)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dm.Machine(0, 8), ValueError, "nodes must be a positive integer"),
        (lambda: dm.Machine(2, [1, 2, 3]), ValueError, "3 entries, but nodes is 2"),
        (lambda: dm.Machine(2, 1.5), ValueError, "devices_per_node must be"),
        (lambda: dm.Machine(2, 2, "lots"), ValueError, "device_memory must be"),
        (lambda: dm.Machine(2, 2, flop_rate=0), ValueError, "flop_rate must be finite and above 0"),
        (lambda: dm.Machine(2, 2, bandwidth=1), TypeError, "no figure 'bandwidth'"),
        (lambda: dm.plan(seq(2), sprad=True), TypeError, "unknown option 'sprad'"),
        (lambda: dm.plan(seq(2), strategy="best"), ValueError, "strategy must be one of"),
        (lambda: dm.plan(seq(2), effort=0), ValueError, "effort must be a positive number"),
        (lambda: dm.plan(seq(2), memory=-1), ValueError, "memory must be"),
        (lambda: dm.plan(seq(2), into="disk"), ValueError, "into must be"),
        (lambda: dm.plan(seq(2), machine=(2, 2)), TypeError, "takes a daskmap.Machine"),
        (lambda: dm.plan(seq(2), client="tcp://scheduler:8786"), TypeError, "takes a dask.distributed.Client"),
    ],
)
def test_bad_options_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
