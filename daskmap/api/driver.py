"""The driver: the one way from expressions to results. It takes a snapshot of the cluster, compiles, and runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from daskmap.api.bare_operands import warn_of_changes
from daskmap.api.machine import apply_calibration
from daskmap.api.options import Options, read_options
from daskmap.api.outputs import IntoStorage, stored_copies
from daskmap.api.unasked_runs import warn_if_unasked
from daskmap.compiler.compile import Computation, compile_computation
from daskmap.compiler.executable import Compiled
from daskmap.compiler.placement import compile_for_later_use
from daskmap.errors import DoesNotFit
from daskmap.formatting import format_bytes
from daskmap.io.destinations import Destination
from daskmap.io.placeholders import Placeholder, bind
from daskmap.io.tiles import Persisted
from daskmap.io.zarr.drafts import Draft, check_storable
from daskmap.io.zarr.options import ArrayOptions
from daskmap.kernels.arrays import permute
from daskmap.mapping.progress import observed_by
from daskmap.mapping.request import Request
from daskmap.program.expr import is_extended
from daskmap.program.layout import Layout
from daskmap.program.program import Program
from daskmap.program.values import Source, Value, View, sources_of
from daskmap.runtime.backend import MakeTarget, RunOptions, RunResult
from daskmap.runtime.free_memory import check_client_memory
from daskmap.runtime.progress import PlanningProgress
from daskmap.runtime.select import choose_backend, find_client, stop_uploads_everywhere

if TYPE_CHECKING:
    from daskmap.compiler.saved_plans import SavedPlan

Into = Literal["workers", "client"] | IntoStorage
"""Where the results of a program go."""
Compiler = Callable[[Computation, Request], Compiled]

_BUDGET_BITS = 5
"""A budget that follows the free memory keeps only so many leading bits, so that similar ones share a cached plan."""


class Driver:
    """Serves one call of `compute`, `persist`, `to_zarr`, `plan`, `Plan.run` or a function under `jit`."""

    def __init__(
        self,
        views: Sequence[View],
        into: Into,
        options: Options,
        related: Sequence[View] = (),
        bindings: Mapping[Source, Source] | None = None,
        will_repeat: bool = False,
    ) -> None:
        """Choose the backend, and ask it for its devices and for where the inputs lie.

        `related` expressions are not computed, but their inputs count too. If the expressions are of placeholders,
        `bindings` gives the data of each. `will_repeat` says that more calls like this one will follow.
        """
        self._bindings = bindings
        self._views = views
        values = [view.value for view in views]
        storage = into if isinstance(into, IntoStorage) else None
        if storage:
            for value in values:
                check_storable(value.dtype)
            values = stored_copies(values)
        settings = read_options(options)
        if bindings is None:
            sources = sources_of([*values, *(view.value for view in related)])
        else:
            sources = list(dict.fromkeys(bindings.values()))
        self._sources = sources
        client = find_client(sources) if settings.client is None else settings.client
        topology = settings.machine._topology if settings.machine else None
        only_fetches = into == "client" and all(isinstance(value, Persisted) for value in values)
        self._backend = choose_backend(client, sources, topology, reuses_snapshot=will_repeat or only_fetches)
        if topology is None:
            topology = self._backend.topology
            if client is not None:
                topology = apply_calibration(topology, self._backend.gpu)

        # In a plan for another machine than the one at hand, resident tiles are inputs like any other.
        layouts = self._backend.locate(sources)
        if layouts and self._backend.topology.node_sizes != topology.node_sizes:
            layouts = {}
        if bindings is not None:
            layouts = {placeholder: layouts[source] for placeholder, source in bindings.items() if source in layouts}
        self._computation = Computation(values, layouts)

        scratch = settings.scratch or (storage.directory if storage else None)
        self.request = Request(
            topology=topology,
            memory=settings.memory or topology.device_memory,
            strategy=settings.strategy,
            spread=settings.spread,
            effort=settings.effort,
            to_client=into == "client",
            may_spill=scratch is not None,
            chunks=storage.chunks_of_values(views) if storage else (),
            is_output_remote=bool(storage and storage.is_remote),
        )
        self._options = RunOptions(
            is_budget_given=bool(settings.memory or settings.machine),
            scratch=scratch,
            progress=settings.progress,
            tf32=settings.precision == "tf32",
            will_repeat=will_repeat,
        )

    def layout_of(self, value: Value) -> Layout | None:
        """Return where an input lies, or None if it is not on the devices."""
        return self._computation.layouts.get(value) if isinstance(value, Source) else None

    # Compiling

    def compile(self, compiler: Compiler | None = None) -> Compiled:
        """Compile the expressions, with the results wherever the plan finds best.

        `jit` gives a `compiler` that remembers its Executables.
        """
        return self._compile(self._computation, compiler)

    def compile_for(self, later: Sequence[View]) -> Compiled:
        """Compile so that the results lie as these later expressions will read them."""
        later_values = [view.value for view in later]
        return compile_for_later_use(self._computation, later_values, self._compile)

    def restore(self, saved: "SavedPlan") -> Compiled:
        """Compile with the decisions of a saved plan."""
        from daskmap.compiler.saved_plans import restore

        return restore(saved, self._computation, self.request)

    def _compile(self, computation: Computation, compiler: Compiler | None = None) -> Compiled:
        with PlanningProgress(self._options.progress) as progress, observed_by(progress.show):
            return self._compile_within_budget(computation, compiler or compile_computation)

    def _compile_within_budget(self, computation: Computation, compiler: Compiler) -> Compiled:
        """Compile within the budget, less the other data that the workers hold unless the user gave that budget."""
        compiled = self._bind(compiler(computation, self.request))
        if self._options.is_budget_given:
            return compiled
        peak = compiled.executable.plan.schedule.peak_bytes
        if peak <= self._backend.free_memory(compiled.executable, compiled.arguments):
            return compiled
        free = self._backend.free_memory(compiled.executable, compiled.arguments, refresh=True)
        if peak <= free:
            return compiled
        return self._bind(self._compile_within(computation, free, compiler))

    def _compile_within(self, computation: Computation, free: int, compiler: Compiler) -> Compiled:
        """Compile with the free bytes of a device as the budget."""
        dropped_bits = max(free.bit_length() - _BUDGET_BITS, 0)
        budget = free >> dropped_bits << dropped_bits
        try:
            return compiler(computation, replace(self.request, memory=budget))
        except DoesNotFit as refusal:
            taken = format_bytes(self.request.memory - free)
            capacity = format_bytes(self.request.memory)
            raise DoesNotFit(
                f"{refusal}\n  Other data takes {taken} of a device's {capacity}. Drop it, and this fits."
            ) from None

    def _bind(self, compiled: Compiled) -> Compiled:
        """Put the data in place of the placeholders."""
        bindings = self._bindings
        if bindings is None:
            return compiled
        executable, arguments, tensors = compiled
        inputs = {tensor: bind(source, bindings) for tensor, source in arguments.inputs.items()}
        return Compiled(executable, replace(arguments, inputs=inputs), tensors)

    # Running

    def run(self, compiled: Compiled, to_gpu: bool = False, measured: bool = False) -> RunResult:
        """Run the program. The results are arrays if they come to the client, and else Views of the persisted tiles."""
        warn_if_unasked(self._views)
        outcome = self._run(compiled, replace(self._options, to_gpu=to_gpu, measured=measured))
        results: list[Any] = []
        for view, value in zip(self._views, outcome.results, strict=True):
            if self.request.to_client:
                array = permute(value, view.axes)
                results.append(array if array.ndim or to_gpu else array[()])
            else:
                results.append(View(value, view.axes))
        return replace(outcome, results=results)

    def write(self, compiled: Compiled, make_targets: Sequence[MakeTarget], measured: bool = False) -> RunResult:
        """Run the program, with each result going into an array in storage."""
        return self._run(compiled, replace(self._options, make_targets=make_targets, measured=measured))

    def keep_as_recovery_of(self, tiles: Persisted) -> None:
        """Have the program run whenever these tiles are lost, and not now. Its one result must equal them."""
        # The lost tiles take no memory by the time that it runs, so the present free memory does not matter.
        compiled = compile_computation(self._computation, self.request)
        self._backend.set_recovery(tiles, compiled.executable, compiled.arguments, self._options)

    def _run(self, compiled: Compiled, options: RunOptions) -> RunResult:
        executable, arguments, _ = compiled
        check_has_data(arguments.inputs.values())
        warn_of_changes(self._sources)
        executable.check(arguments)
        for source in arguments.inputs.values():
            source.check()
        planned = executable.plan.schedule.topology
        if planned.node_sizes != self._backend.topology.node_sizes:
            raise ValueError(f"the plan is for {planned}, but the cluster has {self._backend.topology}")
        if self._backend.gpu:
            _check_no_extended_precision(executable.plan.program)
        if self.request.to_client:
            check_fits_the_client(self._views)
        return self._backend.run(executable, arguments, options)


def start_draft(
    views: Sequence[View], destination: Destination, options: Options, overwrite: bool, wanted: ArrayOptions | None
) -> Draft:
    """Check that the views can be written to the destination, and return the draft of their store.

    That is one array as `wanted`, or a checkpoint if `wanted` is None.
    """
    for view in views:
        check_storable(view.dtype)
    client = client_for(views, options)
    if client is not None and destination.is_in_memory:
        raise ValueError(f"{destination} is in the client's memory, where the workers cannot write")
    stop_uploads = partial(stop_uploads_everywhere, client)
    draft = destination.create_draft(overwrite, stop_uploads, is_checkpoint=wanted is None)
    if wanted is not None:
        draft.describe(views[0].shape, wanted)
    return draft


def client_for(views: Sequence[View], options: Options) -> Any | None:
    """Return the client on whose cluster these expressions will run, if there is one."""
    return options.get("client") or find_client(sources_of([view.value for view in views]))


def check_has_data(sources: Iterable[Source]) -> None:
    """Raise if one of the inputs is a symbol, or the placeholder of a traced value."""
    for source in sources:
        if isinstance(source, Placeholder):
            source.check()
        if type(source) is Source:
            raise ValueError(
                f"{source.name or 'a symbol'}, shape {source.shape}, has no data: symbols are for plan(). "
                "Use asarray or from_function to run."
            )


def check_fits_the_client(views: Sequence[View], further_bytes: int = 0) -> None:
    """Raise `DoesNotFit` if the values, and so many further bytes, are too large for this process."""
    remedy = "Leave it on the workers with persist(), or write it with to_zarr()."
    check_client_memory(sum(view.value.nbytes for view in views) + further_bytes, remedy)


def _check_no_extended_precision(program: Program) -> None:
    for variable in program.tensors:
        if is_extended(variable.dtype):
            raise TypeError(
                f"GPUs have no extended precision, and {variable} needs it. Convert the inputs with NumPy first."
            )
