"""Keeps the Executables of a traced function, so that a repeated call finds its own without building a Program."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial

from daskmap.api.jit.cache import LruCache
from daskmap.api.jit.tracing import TracedFunction
from daskmap.compiler.compile import Computation, compile_computation
from daskmap.compiler.executable import Compiled
from daskmap.compiler.feedback import Feedback, compile_with_feedback, layout_key
from daskmap.mapping.request import Request
from daskmap.program.values import Source, View

_MAX_EXECUTABLES = 16


class Executables:
    """A traced function's program for inputs of certain origins, compiled for each set of layouts and each machine."""

    def __init__(self, traced: TracedFunction, sources: Sequence[Source]) -> None:
        self.inputs = traced.placeholders_like(sources)
        """A placeholder for each slot. Nothing here refers to data, so no argument is kept alive."""
        self.outputs = [View.of(value) for value in traced.outputs_on(self.inputs)]
        self._best: LruCache[Compiled] = LruCache(_MAX_EXECUTABLES)
        self._with_feedback: LruCache[Compiled] = LruCache(_MAX_EXECUTABLES)

    def compile(self, feedback: Mapping[Source, Feedback], computation: Computation, request: Request) -> Compiled:
        """Compile the computation of the outputs. Equal layouts and an equal request give the very same Executable."""
        if not feedback:
            return self._compile_one(computation, request)

        def compile_anew() -> Compiled:
            usable = {
                source: each
                for source, each in feedback.items()
                if source in computation.layouts and each.plan.request.topology == request.topology
            }
            return compile_with_feedback(computation, usable, partial(self._compile_one, request=request))

        positions = tuple([(source, each.position, each.is_from_first_run) for source, each in feedback.items()])
        key = (positions, self._key(computation, request))
        return self._with_feedback.get_or_make(key, compile_anew)

    def _compile_one(self, computation: Computation, request: Request) -> Compiled:
        if computation.pins:
            return compile_computation(computation, request)
        key = self._key(computation, request)
        return self._best.get_or_make(key, partial(compile_computation, computation, request))

    def _key(self, computation: Computation, request: Request) -> Hashable:
        layouts = computation.layouts
        return request, *[layout_key(layouts.get(source)) for source in self.inputs]
