"""Keeps the loops of code that was written for NumPy from running their whole history again at each step.

Such a loop extends its expressions, asks for a number to decide how to go on, and never persists. So the runs that
fetch values are counted in *generations*: one that builds on the work of another is a generation later. From a
certain generation on, a run first persists the loop's *state*: those values on its way that live Tensors still need.

That is memoisation, and no Tensor changes. A *memo* has a value's tiles, and the stamps of the inputs behind it. A
later run reads the tiles in place of the value's history, for as long as the stamps hold.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from daskmap.api.driver import Driver, Into, check_has_data
from daskmap.api.options import Options, read_options
from daskmap.api.stamps import StampedInputs, Stamps, still_changeable
from daskmap.compiler.executable import Compiled
from daskmap.errors import DaskmapError, DoesNotFit, WorkerLost
from daskmap.io.placeholders import Placeholder
from daskmap.io.tiles import Persisted
from daskmap.program.substitution import Substitution
from daskmap.program.values import (
    AlgorithmAlternatives,
    Alternatives,
    Excerpt,
    LoopResult,
    OpResult,
    Source,
    Value,
    View,
    operands_of,
    sources_of,
)
from daskmap.program.walk import post_order
from daskmap.runtime.select import client_holding, find_client

_FIRST_GENERATION_TO_KEEP = 8
"""Fewer runs than this in a row are no loop."""
_FIRST_GENERATION_TO_KEEP_IF_LONG = 4
_LONG_HISTORY = 100
"""An expression of so many operations is costly to plan again, and is kept sooner."""
_ALWAYS_KEPT_BYTES = 1 << 26
_MEMORY_SHARE = 1 / 16
"""A larger value is kept only if it is no larger than an input, and takes at most this share of all memory."""

_Graph = dict[Value, Sequence[Value]]
"""Values with their operands, each after those."""


class _Handle(Protocol):
    def _held_values(self) -> list[Value]:
        """Return the values that it is made of."""


@dataclass(frozen=True, slots=True)
class _Memo:
    """The tiles of a value, and what must hold for a run to read them."""

    tiles: Persisted
    inputs: StampedInputs
    anchors: tuple[Source, ...]
    """An input behind it that lies on a cluster, if there is any. That decides where the value is computed."""
    precision: str
    families: frozenset[object]
    """Memos that build on one another, or that one run made, have a family in common."""


_live: weakref.WeakValueDictionary[int, _Handle] = weakref.WeakValueDictionary()
"""Every dense or symmetric Tensor of this process, by its id."""
_generations: weakref.WeakKeyDictionary[Value, int] = weakref.WeakKeyDictionary()
"""For each value that a run has computed for the client, the generation of the first to do so."""
_memos: weakref.WeakKeyDictionary[Value, _Memo] = weakref.WeakKeyDictionary()
_lock = threading.RLock()
"""It is held to change `_memos` or to go through them, and never during a run."""


def track(tensor: _Handle) -> None:
    """Note a new Tensor, for as long as it lives."""
    _live[id(tensor)] = tensor


def compile_run(
    views: Sequence[View], into: Into, options: Options, used_in: Sequence[View] = ()
) -> tuple[Driver, Compiled]:
    """Compile the expressions for a run now, without the work that has memos. In a loop, keep the state first."""

    def compile_views(views: Sequence[View], used_in: Sequence[View]) -> tuple[Driver, Compiled]:
        driver = Driver(views, into, options, related=used_in)
        return driver, driver.compile_for(used_in) if used_in else driver.compile()

    if not _memos and into != "client":
        return compile_views(views, used_in)
    history = _History([view.value for view in (*views, *used_in)], options)
    if into == "client":
        history.keep_state_if_in_loop()
    if not history.memos:
        return compile_views(views, used_in)
    shortened = history.shorten([*views, *used_in])
    try:
        return compile_views(shortened[: len(views)], shortened[len(views) :])
    except (DoesNotFit, WorkerLost) as error:
        # The tiles may exceed this run's budget, or be lost for good. If the whole history fails too, the memos stay.
        try:
            whole = compile_views(views, used_in)
        except DaskmapError:
            raise error from None
    _forget(history.memos.values())
    return whole


def recent_sources(values: Sequence[Value]) -> list[Source]:
    """Return the inputs of the values, except those behind memos. All of those have data."""
    if not _memos:
        return sources_of(values)
    graph = _walk(values, stops_at=_memos.__contains__)
    bound = {each for value in graph if isinstance(value, LoopResult) for each in value.loop.current}
    leaves = [value for value in graph if isinstance(value, Source | Excerpt) and value not in bound]
    return sources_of(leaves)


def check_views_have_data(views: Sequence[View]) -> None:
    """Raise if an expression depends on a symbol, or on a traced value."""
    check_has_data(recent_sources([view.value for view in views]))


class _History:
    """The work that one run asks for, back to its inputs and to the memos that it can use."""

    def __init__(self, roots: Sequence[Value], options: Options) -> None:
        self._roots = roots
        self._options = options
        self._stamps = Stamps()
        self.memos: dict[Value, _Memo] = {}
        self._graph = _walk(roots, stops_at=self._finds_memo)
        while unusable := self._unusable_memos():
            _forget(unusable)
            self.memos = {}
            self._graph = _walk(roots, stops_at=self._finds_memo)

    def _finds_memo(self, value: Value) -> bool:
        if value not in self.memos and _memos and (memo := _memos.get(value)):
            self.memos[value] = memo
        return value in self.memos

    def _unusable_memos(self) -> list[_Memo]:
        """Return those whose inputs have changed, or that were made on another cluster or in another precision."""
        if not self.memos:
            return []
        precision = read_options(self._options).precision
        client = self._client()

        def is_usable(memo: _Memo) -> bool:
            is_within_reach = client_holding(memo.tiles) in (None, client)
            return is_within_reach and memo.precision == precision and self._stamps.match(memo.inputs)

        return [memo for memo in self.memos.values() if not is_usable(memo)]

    def _client(self) -> Any | None:
        """Return the client that the run would have if there were no memos."""
        return self._options.get("client") or find_client(self._anchors(self._graph))

    def _anchors(self, graph: _Graph) -> list[Source]:
        """Return inputs that lie on a cluster: those in the graph, and one behind each of its memos."""
        anchors = [source for source in _sources_in(graph) if client_holding(source) is not None]
        return anchors + [source for value in graph if value in self.memos for source in self.memos[value].anchors]

    def shorten(self, views: Sequence[View]) -> list[View]:
        """Return the expressions with tiles in place of the values that have memos."""
        known: dict[Value, Value] = {}
        for value, operands in self._graph.items():
            if value in self.memos:
                known[value] = self.memos[value].tiles
            elif all(known.get(each) is each for each in operands):
                known[value] = value
        substitution = Substitution(lambda source: source, known=known)
        return [View(substitution.apply(view.value), view.axes) for view in views]

    # Making memos

    def keep_state_if_in_loop(self) -> None:
        """Count this run's generation. If that shows it to be a step of a loop, make memos of the loop's state."""
        computed = [value for value in self._graph if not isinstance(value, Source | Excerpt)]
        generations = [_generations.get(value, 0) for value in computed]
        if all(generations):  # An expression that has not grown is no step.
            return
        generation = 1 + max(generations)
        for value in computed:
            _generations.setdefault(value, generation)
        is_long = len(computed) >= _LONG_HISTORY
        if generation < (_FIRST_GENERATION_TO_KEEP_IF_LONG if is_long else _FIRST_GENERATION_TO_KEEP):
            return

        # What the first run computed is the loop's setting. It does not grow, and so it is not kept.
        values = [value for value in self._repeatable() if _generations[value] > 1 or _has_siblings(value)]
        steps = set(map(_step_of, values))
        for limit in self._size_limits():
            try:
                self._keep_state(steps, limit, generation)
            except DoesNotFit:
                continue
            except Exception:  # The run may need only a slice of the state. If it fails too, it will say why.
                return
            return

    def _repeatable(self) -> list[Value]:
        """Return the values to compute that are sure to come out the same for as long as their inputs' stamps hold."""
        unsure: set[Value] = set()
        traced: set[Value] = set()
        repeatable = []
        for value, operands in self._graph.items():
            if value in self.memos:
                continue
            if isinstance(value, Placeholder) or _is_traced(value, operands, traced):
                traced.add(value)
            if not unsure.isdisjoint(operands) or not self._can_vouch_for(value):
                unsure.add(value)
            elif operands and value not in traced:
                repeatable.append(value)
        return repeatable

    def _can_vouch_for(self, value: Value) -> bool:
        if isinstance(value, OpResult):
            return value.op.function is None  # A user's function may give something else next time.
        return isinstance(value, Placeholder) or all(map(self._stamps.can_vouch_for, _sources_in([value])))

    def _size_limits(self) -> list[int]:
        """Return the bytes up to which a value is kept, and a lower limit to try if that does not fit."""
        settings = read_options(self._options)
        always_kept = _ALWAYS_KEPT_BYTES
        if settings.memory:
            always_kept = min(always_kept, int(_MEMORY_SHARE * settings.memory))
        largest_input = max(value.nbytes for value, operands in self._graph.items() if not operands)
        if largest_input <= always_kept:
            return [always_kept]
        roots = self.shorten([View.of(root) for root in self._roots])
        request = Driver(roots, "workers", self._options).request
        all_memory = request.memory * sum(request.topology.node_sizes)
        limit = min(largest_input, int(_MEMORY_SHARE * all_memory))
        return [limit, always_kept] if limit > always_kept else [limit]

    def _keep_state(self, steps: set[Hashable], limit: int, generation: int) -> None:
        """Make memos of the results of these steps that live Tensors need, and release the memos that none needs."""

        def is_state(value: Value) -> bool:
            # The factors of an SVD must come from one run, so none is left out for its size.
            return _step_of(value) in steps and (value.nbytes <= limit or _has_siblings(value))

        with _lock:
            earlier = set(_memos)
        tensors = [tensor for reference in _live.valuerefs() if (tensor := reference()) is not None]
        live = [value for tensor in tensors for value in tensor._held_values()]
        needed = _walk([*live, *self._roots], stops_at=lambda value: value in earlier or is_state(value))
        state = [value for value in needed if value not in earlier and is_state(value)]
        made = self._make_memos(state) if state else {}
        with _lock:
            _memos.update(made)
            for value in earlier.difference(needed):
                _memos.pop(value, None)
        _generations.update(dict.fromkeys(made, generation))
        known = self.memos | made
        self._graph = _walk(self._roots, stops_at=known.__contains__)
        self.memos = {value: memo for value, memo in known.items() if value in self._graph}

    def _make_memos(self, state: Sequence[Value]) -> dict[Value, _Memo]:
        """Persist the values in one run."""
        driver = Driver(self.shorten([View.of(value) for value in state]), "workers", self._options)
        persisted: Sequence[Any] = driver.run(driver.compile()).results
        precision = read_options(self._options).precision
        families = frozenset().union(*(memo.families for memo in self.memos.values())) or frozenset([object()])
        inherited = {value: still_changeable(memo.inputs) for value, memo in self.memos.items()}
        memos = {}
        for value, view in zip(state, persisted, strict=True):
            view.value.wait_for_tiles()
            graph = _walk([value], stops_at=self.memos.__contains__)
            inputs = dict(self._stamps.of(_sources_in(graph)))
            for each in graph.keys() & inherited.keys():
                inputs.update(inherited[each])
            memos[value] = _Memo(view.value, inputs, tuple(self._anchors(graph)[:1]), precision, families)
        return memos


def _forget(memos: Iterable[_Memo]) -> None:
    """Release these memos and their families. A factor that is computed anew might not suit one that was kept."""
    families = frozenset().union(*(memo.families for memo in memos))
    with _lock:
        for value, memo in list(_memos.items()):
            if not families.isdisjoint(memo.families):
                del _memos[value]


def _step_of(value: Value) -> Hashable:
    """Return a key that all results of one operation share."""
    if isinstance(value, OpResult):
        return id(value.op), value.inputs
    if isinstance(value, Alternatives):
        return value.key, tuple(operands_of(value))
    return value.loop if isinstance(value, LoopResult) else value


def _has_siblings(value: Value) -> bool:
    """Return whether its operation has other results too."""
    if isinstance(value, AlgorithmAlternatives):
        return len(value.choice.results(0)) > 1
    if isinstance(value, LoopResult):
        return len(value.loop.first) > 1
    return isinstance(value, OpResult) and len(value.op.writes) > 1


def _is_traced(value: Value, operands: Sequence[Value], traced: set[Value]) -> bool:
    """Return whether it depends on the state of a loop that it lies within, given the values before it that do."""
    if isinstance(value, LoopResult):
        return not traced.isdisjoint(value.loop.sources)
    return not traced.isdisjoint(operands)


def _sources_in(values: Iterable[Value]) -> list[Source]:
    """Return the inputs among the values. Of an excerpt, that is just the box that is read."""
    sources = []
    for value in values:
        if isinstance(value, Excerpt):
            sources += sources_of([value.cropped])
        elif isinstance(value, Source) and not isinstance(value, Placeholder):
            sources.append(value)
    return sources


def _walk(roots: Iterable[Value], stops_at: Callable[[Value], bool]) -> _Graph:
    """Return the values and all that they are made from. Some count as having no operands."""
    graph: _Graph = {}
    for root in roots:
        for value, operands in post_order(root, lambda each: () if stops_at(each) else operands_of(each), graph):
            graph[value] = operands
    return graph
