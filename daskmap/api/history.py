"""Keeps the loops of code that was written for NumPy from running their whole history again at each step.

Such a loop extends its expressions, asks for a number to decide how to go on, and never persists. Each conversion, such
as `float(t)`, would then compute all the steps before it. So conversions are counted in *generations*: one that builds
on the work of another is a generation later. From a certain generation on, a conversion persists those values on its
way that live Tensors still need, and points these Tensors at the tiles. It computes nothing that it would not have.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Protocol

from daskmap.api.chunked import chunked_like
from daskmap.api.computable import persist_views
from daskmap.api.driver import Driver
from daskmap.errors import DoesNotFit
from daskmap.io.placeholders import is_tracing
from daskmap.io.tiles import Persisted
from daskmap.program.substitution import Substitution
from daskmap.program.values import Alternatives, Excerpt, LoopResult, OpResult, Source, Value, View

_FIRST_GENERATION_TO_CUT = 8
"""Fewer conversions than this in a row are no loop, and their Tensors go on reading the inputs afresh."""
_FIRST_GENERATION_TO_CUT_IF_LONG = 4
_LONG_HISTORY = 100
"""An expression of so many operations is costly to plan again, and is cut sooner."""
_ALWAYS_KEPT_BYTES = 1 << 26
_MEMORY_SHARE = 1 / 16
"""A larger value is kept only if it is no larger than an input, and takes at most this share of all memory."""


class _Handle(Protocol):
    _view: View


_live: weakref.WeakValueDictionary[int, _Handle] = weakref.WeakValueDictionary()
"""Every dense Tensor of this process, by its id."""
_generations: weakref.WeakKeyDictionary[Value, int] = weakref.WeakKeyDictionary()
"""For each value that a conversion has computed, the generation of the first to do so."""


def track(tensor: _Handle) -> None:
    """Note a new Tensor, for as long as it lives."""
    _live[id(tensor)] = tensor


def cut_history(tensor: _Handle) -> None:
    """Prepare for a conversion of the Tensor. If that is a step of a loop, persist the loop's state."""
    root = tensor._view.value
    if isinstance(root, Source) or is_tracing():
        return
    history = _post_order([root])
    computed = [value for value in history if not isinstance(value, Source | Excerpt)]
    generation = 1 + max(_generations.get(value, 0) for value in history)
    for value in computed:
        _generations.setdefault(value, generation)
    first_to_cut = _FIRST_GENERATION_TO_CUT_IF_LONG if len(computed) >= _LONG_HISTORY else _FIRST_GENERATION_TO_CUT
    if generation < first_to_cut or not _is_enabled():
        return
    # What the first conversion computed is the loop's setting. It does not grow, and so it stays lazy.
    steps = {_step_of(value) for value in computed if _generations[value] > 1}
    for limit in _size_limits(root, history):
        try:
            _persist_state(steps, limit, generation)
        except DoesNotFit:
            continue
        return


def _persist_state(steps: set[Hashable], limit: int, generation: int) -> None:
    """Persist the results of these steps that live Tensors need, up to a size, and rebuild the Tensors on them."""

    def is_state(value: Value) -> bool:
        return value.nbytes <= limit and _step_of(value) in steps

    live = [(tensor, tensor._view) for reference in _live.valuerefs() if (tensor := reference()) is not None]
    needed = _post_order([view.value for _, view in live], stops_at=is_state)
    state = [value for value in needed if is_state(value)]
    if not state:
        return
    persisted = persist_views([View.of(value) for value in state], used_in=[], checkpoint=None, options={})
    replacements: dict[Value, Value] = {}
    for value, view in zip(state, persisted, strict=True):
        assert isinstance(view.value, Persisted)
        view.value.wait_for_tiles()  # If the run fails, the Tensors stay as they are.
        _generations[view.value] = generation
        replacements[value] = view.value

    changed = set(state)
    for value in needed:
        if value not in changed and not changed.isdisjoint(_operands_of(value)):
            changed.add(value)
    unchanged = {value: value for value in needed if value not in changed}
    substitution = Substitution(lambda source: source, known=unchanged | replacements)
    for tensor, view in live:
        if view.value in changed and tensor._view is view:
            tensor._view = chunked_like(view, View(substitution.apply(view.value), view.axes))


def _size_limits(root: Value, history: Sequence[Value]) -> list[int]:
    """Return the bytes up to which a value is kept, and a lower limit to try if that does not fit."""
    largest_input = max(value.nbytes for value in history if not _operands_of(value))
    if largest_input <= _ALWAYS_KEPT_BYTES:
        return [_ALWAYS_KEPT_BYTES]
    request = Driver([View.of(root)], "workers", {}).request
    all_memory = request.memory * sum(request.topology.node_sizes)
    limit = min(largest_input, int(_MEMORY_SHARE * all_memory))
    return [limit, _ALWAYS_KEPT_BYTES] if limit > _ALWAYS_KEPT_BYTES else [limit]


def _is_enabled() -> bool:
    import dask.config

    return bool(dask.config.get("daskmap.cut-history", True))


def _step_of(value: Value) -> Hashable:
    """Return a key that all results of one operation share. The factors of an SVD must come from one run."""
    operands = tuple(_operands_of(value))
    if isinstance(value, OpResult):
        return id(value.op), operands
    if isinstance(value, Alternatives):
        return value.key, operands
    return value.loop if isinstance(value, LoopResult) else value


def _operands_of(value: Value) -> Sequence[Value]:
    """Return the values that it is made from. A loop counts as having none, and is never taken apart."""
    if isinstance(value, Alternatives):
        return [view.value for view in value.operands]
    return value.inputs if isinstance(value, OpResult) else ()


def _post_order(roots: Iterable[Value], stops_at: Callable[[Value], bool] = lambda value: False) -> list[Value]:
    """Return the values and all that they are made from, each after its operands. Some may count as having none."""
    done: dict[Value, None] = {}
    stack = list(roots)  # Not recursion: a user's loop makes chains thousands deep.
    while stack:
        value = stack[-1]
        operands = () if value in done or stops_at(value) else _operands_of(value)
        if waiting := [each for each in operands if each not in done]:
            stack.extend(waiting)
        else:
            done[stack.pop()] = None
    return list(done)
