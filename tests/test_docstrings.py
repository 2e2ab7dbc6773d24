"""Every public name has a docstring that names its parameters, and an example that runs."""

import doctest
import inspect
import re
import shutil
from functools import cached_property

import numpy as np
import pytest
from paths import GOLDEN

import daskmap as dm
import daskmap.tensorly
from daskmap import prepared, tpp

MODULES = [dm, dm.fft, dm.linalg, prepared, daskmap.tensorly, tpp]
MADE_BY_DASKMAP = (dm.DaskmapError, dm.Plan, dm.SparseArray, dm.Stencil, dm.Tensor, tpp.Kernel)
"""Users never call the constructors of these classes, so their parameters are not public."""


def is_public(name):
    return not name.startswith("_")


def public_members(cls):
    """Yield the name and the definition of each public member that daskmap gives the class."""
    ours = [each for each in cls.__mro__ if each.__module__.startswith("daskmap")]
    names = {name for each in ours for name in vars(each) if is_public(name) or name == "__call__"}
    for name in sorted(names):
        yield name, getattr(cls, name)


def find_public_names():
    """Return the classes, functions and methods, and then the properties, each by its full name."""
    callables = {}
    properties = {}
    for module in MODULES:
        unlisted = ["pow", "round"] if module is dm else []
        for name in filter(is_public, [*module.__all__, *unlisted]):
            exported = getattr(module, name)
            is_numpys = exported is getattr(np, name, ...) or exported is np.linalg.LinAlgError
            if inspect.ismodule(exported) or is_numpys:
                continue
            if not callable(exported):  # An instance, for which help() shows the class.
                exported = type(exported)
            callables[f"{module.__name__}.{name}"] = exported
            for member_name, member in public_members(exported) if inspect.isclass(exported) else ():
                full_name = f"{module.__name__}.{name}.{member_name}"
                if isinstance(member, property | cached_property):
                    properties[full_name] = member
                elif callable(member):
                    callables[full_name] = member
    return callables, properties


CALLABLES, PROPERTIES = find_public_names()
WITH_EXAMPLES = {"daskmap": dm} | CALLABLES


def parameters_of(function):
    if inspect.isclass(function):
        if issubclass(function, MADE_BY_DASKMAP) or function.__init__ is object.__init__:
            return []
        function = function.__init__
    return [name for name in inspect.signature(function).parameters if is_public(name) and name != "self"]


def names_in(docstring):
    """Return the names that its prose puts in backticks, and those that head the entries of its sections."""
    prose = docstring.partition("Examples\n---")[0]
    quoted = re.findall(r"`\**(\w+)=?`", prose)
    entries = re.findall(r"(?m)^([\w*]+(?:, [\w*]+)*)(?: : .*)?$", prose)
    return {*quoted, *re.findall(r"\w+", " ".join(entries))}


def example_cases():
    for name, documented in WITH_EXAMPLES.items():
        starts_a_cluster = "local_cluster(" in (documented.__doc__ or "")
        yield pytest.param(name, marks=[pytest.mark.slow] if starts_a_cluster else [])


def test_the_search_finds_functions_methods_and_properties():
    assert {"daskmap.sum", "daskmap.Tensor.clip", "daskmap.prepared.Ttm.__call__", "daskmap.tpp.relu"} <= set(CALLABLES)
    assert {"daskmap.Tensor.shape", "daskmap.SparseArray.coords"} <= set(PROPERTIES)


def test_each_module_and_property_has_a_docstring():
    documented = {module.__name__: module for module in MODULES} | PROPERTIES
    assert [name for name, each in documented.items() if not each.__doc__] == []


@pytest.mark.parametrize("name", CALLABLES)
def test_a_docstring_names_each_parameter(name):
    function = CALLABLES[name]
    assert function.__doc__
    named = names_in(inspect.getdoc(function))
    assert [each for each in parameters_of(function) if each not in named] == []


def test_the_docstring_of_compute_lists_each_option():
    with pytest.raises(TypeError, match="the options are") as refusal:
        dm.compute(1, no_such_option=True)
    options = str(refusal.value).partition("the options are ")[2].split(", ")
    assert set(options) <= names_in(inspect.getdoc(dm.compute))


@pytest.mark.parametrize("name", list(example_cases()))
def test_a_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "daskmap.Machine.load":  # Only a cluster can make the file that it reads.
        shutil.copy(GOLDEN / "calibration-v1.json", "machine.json")
    namespace = {"np": np, "dm": dm, "tpp": tpp}
    test = doctest.DocTestParser().get_doctest(WITH_EXAMPLES[name].__doc__ or "", namespace, name, None, 0)
    assert test.examples
    assert not any(example.options.get(doctest.SKIP) for example in test.examples)
    report = []
    results = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=report.append)
    assert not results.failed, "".join(report)
