"""Lazy loops, whose body is traced once and which the devices repeat on their own."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from daskmap.api.nests import flatten
from daskmap.api.symmetry.states import in_axis_order, shared_structure, weaken
from daskmap.api.symmetry.tensor import SymmetricTensor, with_form
from daskmap.api.tensor import Tensor, view_of
from daskmap.api.traced_numbers import TracedNumber
from daskmap.errors import check_limit
from daskmap.io.placeholders import Placeholder, Trace
from daskmap.kernels.arrays import is_sparse
from daskmap.ops.elementwise import astype
from daskmap.ops.movement import materialise
from daskmap.program.loops import GUESSED_TRIPS
from daskmap.program.op import DType
from daskmap.program.symmetry.structure import BlockStructure
from daskmap.program.values import Loop, LoopResult, Source, Value, View

_COUNTER_DTYPE = np.dtype(np.int64)
_REMEDY = (
    "The devices repeat the loop without this process. Choose between values with where(), end a loop with the cond "
    "of while_loop, and carry what you want to see in the state."
)


def fori_loop(lower: int | Tensor, upper: int | Tensor, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
    """Return, lazily, the state after `state = body(i, state)` for each `i` in `range(lower, upper)`.

    The body is called on Tensors without values: once, unless the state loses symmetry in it. It is mapped once, and
    the devices repeat it. It may close over sparse Tensors, and assign into its state. `t[i]` takes negative indices,
    and raises `IndexError` during the run if it is out of range. A plan prices it as if it read all of `t`.

    Int bounds that give another number of trips need a new plan; a Tensor as a bound does not. With such a bound, the
    plan guesses 100 trips, and a progress bar shows half of the loop done after that many.

    Work that does not depend on the state is done once, even if there is no trip, and its results stay in memory. One
    that does not fit is made again at each trip, by a chain. State that no result or test depends on is left out.

    Parameters
    ----------
    lower, upper : int or Tensor
        The bounds. A Tensor must be a 0-d integer. If `upper <= lower`, the result is the first state.
    body : callable
        Takes `i`, a 0-d int64 Tensor, and the state. Returns a state of the same structure, shapes and dtypes.
    state : Tensor, array_like, or a nest of these
        The first state. Tuples, named tuples, lists and dicts may nest to any depth.

    Returns
    -------
    Tensor, or a nest of Tensors
        The last state.

    Raises
    ------
    TypeError
        If the body changes the state's structure, shapes or dtypes, or asks for the value of a traced Tensor.

    Examples
    --------
    >>> rows = dm.asarray([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    >>> total = dm.fori_loop(0, 3, lambda i, total: total + i * rows[i], dm.zeros(2))
    >>> total.compute()
    array([13., 16.])
    """
    lower = _check_bound(lower, "lower")
    upper = _check_bound(upper, "upper")
    return _settle_symmetry(partial(_trace_fori, lower, upper, body), state)


def _trace_fori(lower: int | Tensor, upper: int | Tensor, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
    tracer = _Tracer("fori_loop", state)
    start = astype(view_of(lower), _COUNTER_DTYPE)
    with tracer.trace:
        counter = tracer.add_state("i", start)
        following = tracer.check_returned(body(counter, tracer.current()))
        next_counter = counter + 1
    following.append(view_of(next_counter).value)
    if isinstance(lower, Tensor) or isinstance(upper, Tensor):
        bound = Tensor(astype(view_of(upper), _COUNTER_DTYPE))
        tests = Tensor(start) < bound, next_counter < bound
        return tracer.finish(following, GUESSED_TRIPS, tests=[_value_of(view_of(test)) for test in tests])
    check_limit("trips of one loop", upper - lower)
    return tracer.finish(following, trips=max(upper - lower, 0))


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """Return, lazily, the state after `while cond(state): state = body(state)`.

    The body is called and mapped as for `fori_loop`, and the devices repeat it. One of them makes the test and tells
    the others; a plan does not count that byte among those moved.

    Parameters
    ----------
    cond : callable
        Takes the state, and returns a 0-d boolean Tensor. It is called twice: for the first state, and for the others.
    body : callable
        Takes the state, and returns a state of the same structure, shapes and dtypes.
    state : Tensor, array_like, or a nest of these
        The first state. Tuples, named tuples, lists and dicts may nest to any depth.

    Returns
    -------
    Tensor, or a nest of Tensors
        The first state for which `cond` is false.

    Raises
    ------
    TypeError
        If `cond` gives no 0-d boolean, if the body changes the state's structure, shapes or dtypes, or if either asks
        for the value of a traced Tensor.

    Examples
    --------
    >>> def is_far(x):
    ...     return abs(x * x - 2) > 1e-12
    >>> root = dm.while_loop(is_far, lambda x: (x + 2 / x) / 2, 1.0)
    >>> round(float(root), 6)
    1.414214
    """
    return repeat_while(cond, body, state, GUESSED_TRIPS)


def repeat_while(cond: Callable[[Any], Any], body: Callable[[Any], Any], state: Any, guessed_trips: int) -> Any:
    """Do as `while_loop` does, for a loop that a plan should take to make so many trips."""
    return _settle_symmetry(partial(_trace_while, cond, body, guessed_trips), state)


def _trace_while(cond: Callable[[Any], Any], body: Callable[[Any], Any], guessed_trips: int, state: Any) -> Any:
    tracer = _Tracer("while_loop", state)
    with tracer.trace:
        following = tracer.check_returned(body(tracer.current()))
        next_test = _check_test(cond(tracer.nest_of(following)))
        first_test = _check_test(cond(tracer.nest_of(tracer.first)))
    return tracer.finish(following, guessed_trips, tests=[first_test, next_test])


class _LessSymmetry(Exception):
    """The body returns less symmetry than it was given. The exception has what each leaf of the state can keep."""

    def __init__(self, structures: Sequence[BlockStructure | None]) -> None:
        self.structures = structures


def _settle_symmetry(trace: Callable[[Any], Any], state: Any) -> Any:
    """Trace a loop, and do so again from a first state with less symmetry until the body keeps all of that."""
    while True:
        try:
            return trace(state)
        except _LessSymmetry as less:
            leaves, nest = flatten(state)
            state = nest.rebuild(map(weaken, leaves, less.structures))


class _Tracer:
    """Makes the placeholders of one loop's state, checks what the body returns, and builds the loop."""

    def __init__(self, name: str, state: Any) -> None:
        leaves, self._structure = flatten(state)
        self._name = name
        self.trace = Trace(f"the body of {name}", _REMEDY)
        self.first: list[Value] = []
        self._placeholders: list[Placeholder] = []
        self._given = [in_axis_order(leaf) if isinstance(leaf, SymmetricTensor) else leaf for leaf in leaves]
        for path, leaf in zip(self._structure.paths("state"), self._given, strict=True):
            self.add_state(path, leaf._flatten()[0] if isinstance(leaf, SymmetricTensor) else self._view_of(leaf, path))

    def current(self) -> Any:
        """Return the state as the body gets it. Made within the trace, its Tensors may be assigned into there."""
        return self.nest_of(self._placeholders)

    def add_state(self, name: str, first: View) -> Tensor:
        """Add a tensor to the loop's state, and return it as the body sees it."""
        placeholder = self.trace.placeholder(first.shape, first.dtype, name)
        self.first.append(_value_of(first))
        self._placeholders.append(placeholder)
        return Tensor(View.of(placeholder))

    def nest_of(self, values: Sequence[Value]) -> Any:
        """Return the values in the structure of the user's state. A counter after them is left out."""
        return self._structure.rebuild(
            with_form(leaf._form, View.of(value)) if isinstance(leaf, SymmetricTensor) else Tensor(View.of(value))
            for leaf, value in zip(self._given, values, strict=False)
        )

    def check_returned(self, returned: Any) -> list[Value]:
        """Return the values of the state that the body returned. Raises unless it is like the one that it was given."""
        try:
            leaves = self._structure.leaves_of(returned, "state")
        except TypeError as error:
            raise TypeError(
                f"the body of {self._name} must return a state of the structure that it was given: {error}"
            ) from None
        checked = list(map(self._check_leaf, leaves, self._given, self._placeholders))
        structures = list(map(shared_structure, self._given, checked))
        if structures != list(map(shared_structure, self._given, self._given)):
            raise _LessSymmetry(structures)
        return [
            _value_of(weaken(leaf, structure)._flatten()[0])
            for leaf, structure in zip(checked, structures, strict=True)
        ]

    def finish(self, following: Sequence[Value], trips: int, tests: Sequence[Value] = ()) -> Any:
        """Return the loop's last state."""
        loop = Loop.of(self.first, self._placeholders, following, trips, tests)
        for source in loop.sources:
            _check_has_not_leaked(source)
        if trips == 0:
            return self.nest_of(self.first)
        return self.nest_of([LoopResult(first.shape, first.dtype, loop, n) for n, first in enumerate(self.first)])

    def _check_leaf(self, leaf: Any, first: Any, given: Placeholder) -> Tensor:
        if not isinstance(leaf, SymmetricTensor):
            leaf = Tensor(self._view_of(_with_dtype_if_weak(leaf, given.dtype), str(given.name)))
        shape = first.shape if isinstance(first, SymmetricTensor) else given.shape
        start = f"the body of {self._name} changes {given.name} from"
        if leaf.shape != shape:
            raise TypeError(
                f"{start} shape {shape} to {leaf.shape}. A state keeps its shape: "
                "begin with one of the final shape, such as zeros(), and assign into it."
            )
        if leaf.dtype != given.dtype:
            raise TypeError(
                f"{start} {given.dtype} to {leaf.dtype}. A state keeps its dtype: "
                f"begin with one of {leaf.dtype}, or convert what the body returns with astype('{given.dtype}')."
            )
        return leaf

    def _view_of(self, leaf: Any, path: str) -> View:
        if is_sparse(leaf):
            raise TypeError(
                f"{self._name}: {path} is sparse, and a state is dense. Let the body close over it, or call todense()."
            )
        try:
            return view_of(leaf)
        except TypeError as error:
            raise TypeError(f"{self._name}: {path} must be a Tensor, an array or a number: {error}") from None


def _value_of(view: View) -> Value:
    return materialise(view).value


def _with_dtype_if_weak(leaf: Any, dtype: DType) -> Any:
    """Convert a Python number to the dtype if NumPy's arithmetic would, and return anything else as it is."""
    if type(leaf) in (bool, int, float, complex) and np.result_type(dtype, leaf) == dtype:
        return np.asarray(leaf, dtype)
    if isinstance(leaf, TracedNumber) and np.result_type(dtype, leaf.sample) == dtype:
        return leaf.as_tensor(dtype)
    return leaf


def _check_bound(bound: Any, name: str) -> int | Tensor:
    if isinstance(bound, Tensor):
        if bound.ndim or bound.dtype.kind not in "iu":
            raise TypeError(f"fori_loop: {name} must be a 0-d integer, and is {bound.dtype} of shape {bound.shape}")
        return bound
    try:
        return int(np.int64(operator.index(bound)))
    except TypeError:
        raise TypeError(f"fori_loop: {name} must be an int or a Tensor, not a {type(bound).__name__}") from None


def _check_test(test: Any) -> Value:
    if not isinstance(test, Tensor | bool | np.generic | np.ndarray):
        raise TypeError(f"the cond of while_loop must return a 0-d boolean Tensor, not a {type(test).__name__}")
    view = view_of(test)
    if view.shape or view.dtype != bool:
        remedy = "Reduce it with any() or all()." if view.dtype == bool else "Return a comparison, such as x > 0."
        raise TypeError(
            f"the cond of while_loop must return a 0-d boolean, and gave {view.dtype} of shape {view.shape}. {remedy}"
        )
    return _value_of(view)


def _check_has_not_leaked(source: Source) -> None:
    if isinstance(source, Placeholder) and not source.trace.is_open:
        source.check()
