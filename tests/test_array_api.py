"""Each name of the array API exists, takes the standard's calls, and gives what array-api-strict gives."""

import inspect
import itertools
import pickle

import array_api_compat
import array_api_strict as strict
import numpy as np
import pytest
from array_api_cases import CALLS, GROUPS, QUESTIONS, inputs_for
from places import Place, assert_as_planned, slow_unless
from plans import plan_within

import daskmap as dm

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MACHINES = [dm.Machine(2, 2), dm.Machine(1, 3), dm.Machine(3, [2, 1, 2])]
BATCH = 6
"""How many functions share a program. Planning takes longer than in proportion for more."""


def standard_names():
    """Yield the full name of each member of the standard, array-api-strict's, and daskmap's module."""
    for prefix, theirs, ours in (("", strict, dm), ("linalg.", strict.linalg, dm.linalg), ("fft.", strict.fft, dm.fft)):
        for name in theirs.__all__:
            if "strict" not in name.lower() and name != "Device":
                yield prefix + name, getattr(theirs, name), ours
    for name in ("eig", "eigvals"):  # array-api-strict has them, but leaves them out of its list.
        yield f"linalg.{name}", getattr(strict.linalg, name), dm.linalg


STANDARD = list(standard_names())
FUNCTIONS = [each for each in STANDARD if inspect.isfunction(each[1])]


def test_each_name_is_exported():
    unlisted = {name for name, _, module in STANDARD if name.rpartition(".")[2] not in module.__all__}
    assert unlisted == {"bool", "pow", "round"} <= vars(dm).keys()  # A star import would hide the builtins.
    assert dm.__array_api_version__ == strict.__array_api_version__


def test_each_function_takes_the_standards_parameters():
    for name, function, module in FUNCTIONS:
        ours = inspect.signature(getattr(module, name.rpartition(".")[2]))
        parameters = inspect.signature(function).parameters.values()
        positional = [each for each in parameters if each.kind not in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)]
        either = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        keywords = {each.name: None for each in parameters if each.kind is each.KEYWORD_ONLY}
        required = [each for each in positional + either if each.default is each.empty]
        try:
            ours.bind(*required)
            ours.bind(*positional, *either, **keywords)
            ours.bind(*positional, **{each.name: None for each in either}, **keywords)
        except TypeError as error:
            pytest.fail(f"{name}: {error}")


def test_each_function_has_a_case():
    assert {name for name, _, _ in FUNCTIONS} == CALLS.keys() | QUESTIONS.keys()


def test_constants_and_dtypes_are_the_standards():
    for name in ("e", "pi", "inf", "nan", "newaxis"):
        np.testing.assert_equal(getattr(dm, name), getattr(strict, name))
    info = dm.__array_namespace_info__()
    theirs = strict.__array_namespace_info__()
    assert info.dtypes().keys() == theirs.dtypes().keys()
    for name, dtype in info.dtypes(device=info.default_device()).items():
        assert dm.ones(2, dtype=getattr(dm, name)).dtype == dtype == getattr(dm, name) == np.dtype(name)
    assert info.capabilities() == theirs.capabilities()
    assert info.default_dtypes().keys() == theirs.default_dtypes().keys()
    assert info.devices() == (dm.ones(2).device,)


def test_a_tensor_has_each_member_of_the_standards_array():
    members = {name for name in vars(type(strict.ones(1))) if name.startswith("__") or not name.startswith("_")}
    optional = {name for name in members if name.startswith("__i") and f"__{name[3:]}" in members}  # Such as +=.
    of_python = {"__dict__", "__annotations__", "__buffer__", "__release_buffer__"}
    assert [name for name in members - optional - of_python if not hasattr(dm.Tensor, name)] == []


@pytest.mark.parametrize("seed", range(4))
def test_questions_of_shapes_and_dtypes_get_the_standards_answers(seed, runs):
    for name, ask in QUESTIONS.items():
        assert ask(dm, inputs_for(seed, dm.asarray, dm)) == ask(strict, inputs_for(seed, strict.asarray, strict)), name
    assert not runs


def build(names, seed, wrap=dm.asarray):
    """Return the Tensors that these functions give, and for each its function's name and array-api-strict's result."""
    ours = inputs_for(seed, wrap, dm)
    theirs = inputs_for(seed, strict.asarray, strict)
    tensors = []
    expected = []
    for name in names:
        results = CALLS[name](dm, ours), CALLS[name](strict, theirs)
        for tensor, array in zip(*(each if isinstance(each, tuple) else [each] for each in results), strict=True):
            tensors.append(tensor)
            expected.append((name, np.from_dlpack(strict.asarray(array, copy=True))))
    return tensors, expected


def assert_as_the_standard(tensors, results, expected):
    for tensor, result, (name, array) in zip(tensors, results, expected, strict=True):
        assert (tensor.shape, tensor.dtype) == (result.shape, result.dtype) == (array.shape, array.dtype), name
        tolerance = 0
        if array.dtype.kind in "fc" and name != "nextafter":
            tolerance = (2000 if name.startswith("linalg") else 64) * np.finfo(array.dtype).eps
        scale = np.abs(array[np.isfinite(array)]).max(initial=0) if name not in GROUPS["elementwise"] else 0
        np.testing.assert_allclose(result, array, rtol=tolerance, atol=tolerance * scale, err_msg=name)


def batches_of(names):
    names = iter(names)
    return iter(lambda: list(itertools.islice(names, BATCH)), [])


def made_on_the_workers(array):
    return dm.from_function(array.__getitem__, array.shape, array.dtype)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("seed", slow_unless(range(3), [0]))
def test_each_function_gives_the_standards_result_when_spread(group, seed):
    for names in batches_of(GROUPS[group]):
        tensors, expected = build(names, seed)
        if group == "creation":  # Some are only made, which counts as no work.
            tensors = [dm.where(True, each, each) for each in tensors]
        _, run = Place(machine=MACHINES[seed]).run(tensors, effort=0.1)
        assert_as_the_standard(tensors, run.results, expected)


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("share", range(6))
@pytest.mark.slow
def test_each_function_gives_the_standards_result_within_the_least_budget(group, share):
    for name in list(GROUPS[group])[share::6]:
        tensors, expected = build([name], 3 + share, made_on_the_workers)
        plan, budget = plan_within(1, *tensors, machine=MACHINES[share % 3], into="client", effort=0.1)
        run = plan.run()
        assert plan.peak_bytes <= budget
        assert_as_planned(plan, run)
        assert_as_the_standard(tensors, run.results, expected)


def test_some_of_each_kind_run_on_real_workers(cluster):
    names = [
        "arange",
        "eye",
        "tril",
        "logaddexp",
        "take",
        "cumulative_sum",
        "sort",
        "vecdot",
        "linalg.pinv",
        "fft.rfft",
    ]
    for batch in batches_of(names):
        tensors, expected = build(batch, 4)
        _, run = cluster.run(tensors, effort=0.1)
        assert_as_the_standard(tensors, run.results, expected)


def test_array_api_compat_finds_the_namespace_and_the_laziness_without_a_run(runs):
    product = dm.ones((4, 4)) @ dm.ones((4, 4))
    assert array_api_compat.array_namespace(product, 2.0, api_version="2025.12") is dm
    assert array_api_compat.is_lazy_array(product)
    assert array_api_compat.is_lazy_array(product.sum())
    assert not runs
    assert bool(dm.any(product))


def test_another_device_is_refused():
    for make in (dm.zeros, dm.arange, dm.eye, dm.ones_like, dm.asarray):
        with pytest.raises(ValueError, match="device must be None or 'auto', not 'cuda'"):
            make(3, device="cuda")


def test_a_function_from_the_table_pickles_by_its_name():
    assert pickle.loads(pickle.dumps(dm.atan2)) is dm.atan2
