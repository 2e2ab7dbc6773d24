"""Runs the calls of one traced function through the driver."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from daskmap.api.chunked import is_chunked, mark_chunked
from daskmap.api.computable import persist_views
from daskmap.api.driver import check_has_data
from daskmap.api.jit.cache import LruCache
from daskmap.api.jit.executables import Executables
from daskmap.api.jit.placement import Placements
from daskmap.api.jit.signature import Leaf
from daskmap.api.jit.tracing import TracedFunction, expectation_of
from daskmap.api.options import Options
from daskmap.api.plan import Plan, plan
from daskmap.api.tensor import Tensor
from daskmap.compiler.executable import CompiledPlan
from daskmap.compiler.feedback import Feedback
from daskmap.errors import DoesNotFit
from daskmap.io.tiles import Persisted
from daskmap.program.values import Source, Value, View, sources_of
from daskmap.runtime.select import find_client

_MAX_ORIGINS = 8
"""For how many sets of origins, such as arrays or files, the Executables are kept."""
_MAX_CLIENTS = 4
"""On how many clusters placed copies are kept."""


class Runner:
    """A traced function, with all that its calls keep for the next: Executables, and placed inputs."""

    def __init__(self, traced: TracedFunction, options: Options) -> None:
        self._traced = traced
        self._options = options
        self._executables: LruCache[Executables] = LruCache(_MAX_ORIGINS)
        self._placements: LruCache[Placements] = LruCache(_MAX_CLIENTS)
        self._fresh_results = weakref.WeakKeyDictionary[Source, Feedback]()
        """The results that have not come back as arguments yet."""

    def call(self, leaves: Sequence[Leaf]) -> Any:
        """Start the program on these arguments, and return its persisted results."""
        traced = self._traced
        leaves = self._persist_expressions(leaves)
        outputs = self._run(traced.fill_slots(leaves)) if traced.outputs else []
        has_chunked_argument = any(isinstance(leaf, View) and is_chunked(leaf.value) for leaf in leaves)
        for expression, output in zip(traced.outputs, outputs, strict=True):
            if has_chunked_argument or is_chunked(expression):
                mark_chunked(output)
        return traced.results_from(outputs, leaves)

    def plan(self, leaves: Sequence[Any]) -> Plan:
        """Return the plan of the program on these arguments, or on the placed copies of those that have one."""
        traced = self._traced
        inputs = traced.fill_slots(leaves)
        sources = sources_of(inputs)
        client = self._client_for(sources)
        inputs = self._placements_on(client, sources).substitute(inputs)
        named = [_with_name(value, slot.name) for value, slot in zip(inputs, traced.slots, strict=True)]
        outputs = traced.outputs_on(named) or [leaves[position].value for position in traced.returned_leaves]
        return plan(*(Tensor(View.of(value)) for value in outputs), **self._options)

    def _persist_expressions(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """Persist the arguments that are lazy expressions, and any others that the function returns as they are."""
        traced = self._traced
        lazy = {each for each in traced.argument_slots.values() if not isinstance(leaves[each].value, Source)}
        lazy |= {each for each in traced.returned_leaves if not isinstance(leaves[each].value, Persisted)}
        if not lazy:
            return leaves
        positions = sorted(lazy)
        views = persist_views([leaves[position] for position in positions], [], None, self._options)
        persisted = dict(zip(positions, views, strict=True))
        return [persisted.get(position, leaf) for position, leaf in enumerate(leaves)]

    def _run(self, sources: Sequence[Source]) -> list[Value]:
        """Run the program with these sources in its slots, and return its outputs."""
        check_has_data(sources)
        origins = tuple(map(expectation_of, sources))
        executables = self._executables.get_or_make(origins, partial(Executables, self._traced, sources))
        client = self._client_for(sources)
        options = self._options | Options(client=client)
        placements = self._placements_on(client, sources)
        feedback = self._take_feedback(sources, executables)
        compiler = partial(executables.compile, feedback)

        def start_run() -> tuple[Sequence[Any], CompiledPlan]:
            driver = placements.start_driver(sources, executables, options)
            compiled = driver.compile(compiler)
            return driver.run(compiled).results, compiled.executable.plan

        started = None
        try:
            started = start_run()
        except DoesNotFit:
            if placements.substitute(sources) == sources:
                raise
        if started is None:  # It may fit without the copies. Within `except`, the traceback would keep them alive.
            placements.discard(may_place_again=False)
            started = start_run()

        views, compiled_plan = started
        outputs = [view.value for view in views]
        for position, output in enumerate(outputs):
            self._fresh_results[output] = Feedback(position, compiled_plan, is_from_first_run=not feedback)
        return outputs

    def _take_feedback(self, sources: Sequence[Source], executables: Executables) -> dict[Source, Feedback]:
        """Return the placeholders whose arguments are fresh results of this function, at most one for each result."""
        by_position = {}
        for slot in self._traced.argument_slots:
            if feedback := self._fresh_results.pop(sources[slot], None):
                by_position[feedback.position] = (executables.inputs[slot], feedback)
        return dict(by_position.values())

    def _client_for(self, sources: Sequence[Source]) -> Any:
        client = self._options.get("client")
        return find_client(sources) if client is None else client

    def _placements_on(self, client: Any, sources: Sequence[Source]) -> Placements:
        """Return the placed copies on this client's cluster, or else on this process's host or GPU."""
        key = any(source.is_on_gpu for source in sources) if client is None else client
        return self._placements.get_or_make(key, partial(Placements, len(self._traced.slots), self._traced.constants))


def _with_name(value: Value, name: str | None) -> Value:
    """Return an input under the name of its parameter, for the plan's table."""
    return replace(value, name=name) if isinstance(value, Source) else value
