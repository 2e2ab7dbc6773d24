"""An Executable holds no data, and runs on any arguments that fit its slots."""

import gc
import pickle
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from arrays import assert_same, sample

import daskmap as dm
from daskmap.api.driver import Driver
from daskmap.api.tensor import view_of


def program(xp, a, b, scale):
    return (xp.matmul(a, b) * scale + 1).sum(0)


def compile_tensor(tensor, **options):
    driver = Driver([view_of(tensor)], "client", options)
    return driver, driver.compile()


def test_it_runs_on_other_inputs_and_scalars(place):
    _, first = compile_tensor(program(dm, sample((30, 20)), sample((20, 10)), 2.0), **place.options)
    given = sample((30, 20), seed=1), sample((20, 10), seed=1), -7.0
    driver, second = compile_tensor(program(dm, *given), **place.options)
    assert second.executable == first.executable
    assert second.executable.plan is first.executable.plan
    outcome = driver.run(first._replace(arguments=second.arguments))
    assert_same(outcome.results[0], program(np, *given))


def test_it_keeps_no_input_alive():
    a = sample((300, 200))
    captured = sample((10,))
    tensor = dm.apply(captured.__add__, program(dm, a, sample((200, 10)), 2.0), shape=(10,), dtype=float)
    executable = compile_tensor(tensor)[1].executable
    references = weakref.ref(a), weakref.ref(captured)
    del a, captured, tensor
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert len(pickle.dumps(executable)) < 20_000


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: program(dm, sample((30, 21)), sample((21, 10)), 2.0), "takes the inputs"),
        (lambda: (dm.matmul(sample((30, 20)), sample((20, 10))) * 2.0).sum(0), "takes the scalars"),
    ],
)
def test_it_refuses_arguments_that_do_not_fit_its_slots(other, message):
    _, first = compile_tensor(program(dm, sample((30, 20)), sample((20, 10)), 2.0))
    driver, second = compile_tensor(other())
    with pytest.raises(ValueError, match=message):
        driver.run(first._replace(arguments=second.arguments))


def test_dense_work_calls_nothing_of_the_sparse_modules():
    called = set()
    a = dm.asarray(sample((6, 6)))
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code.co_filename))
    try:
        (dm.einsum("ij,jk", a @ a + 1, a.T) * a).sum(0).compute()
    finally:
        sys.setprofile(None)
    package = Path(dm.__file__).parent
    ours = [Path(name).relative_to(package) for name in called if Path(name).is_relative_to(package)]
    assert Path("api/driver.py") in ours
    assert [path for path in ours if "sparse" in path.parts] == []
