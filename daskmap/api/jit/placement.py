"""Places the inputs that a function reads call after call where its program needs them, once."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from daskmap.api.driver import Driver
from daskmap.api.jit.executables import Executables
from daskmap.api.options import Options
from daskmap.compiler.feedback import layout_key
from daskmap.errors import DoesNotFit, WorkerLost
from daskmap.io.tiles import Persisted
from daskmap.mapping.request import Request
from daskmap.program.values import Origin, Source, View

_MAX_RESENT_BYTES = 1 << 14
"""An array that the function closes over goes with every call if it is no larger than this."""


class Placements:
    """The placed copies of one traced function's inputs, on one cluster or in this process.

    A copy lives only as long as the tensor that it was made from.
    """

    def __init__(self, slots: int, constants: Mapping[int, Source]) -> None:
        self._request: Request | None = None
        """The machine and the options that the copies were placed for."""
        self._lock = threading.Lock()
        """It is held while inputs are placed, so that two threads do not both do that."""
        self._large_constants = {slot for slot, source in constants.items() if _is_worth_keeping(source)}
        self._seen = [weakref.WeakSet[Source]() for _ in range(slots)]
        self._copies = [weakref.WeakKeyDictionary[Source, Source | None]() for _ in range(slots)]
        """For each slot, the sources that have been dealt with: each with its copy, or None if it stays as it is."""

    def substitute(self, sources: Sequence[Source]) -> list[Source]:
        """Return the sources, each replaced by its placed copy if it has one."""
        return [copies.get(source) or source for copies, source in zip(self._copies, sources, strict=True)]

    def start_driver(self, sources: Sequence[Source], executables: Executables, options: Options) -> Driver:
        """Return a driver for the program on these sources or their copies, after placing those that are due."""

        def start() -> Driver:
            bindings = dict(zip(executables.inputs, self.substitute(sources), strict=True))
            return Driver(executables.outputs, "workers", options, bindings=bindings, will_repeat=True)

        try:
            driver = start()
        except WorkerLost:  # A copy may be lost for good while its original is not.
            self.discard(may_place_again=True)
            driver = start()
        if self._request not in (None, driver.request):
            self.discard(may_place_again=True)
            driver = start()
        self._request = driver.request
        if due := self._find_due(sources):
            self._place(due, sources, executables, options)
            driver = start()
        return driver

    def discard(self, may_place_again: bool) -> None:
        """Drop all the copies."""
        with self._lock:
            for copies in self._copies:
                if may_place_again:
                    copies.clear()
                else:
                    copies.update(dict.fromkeys(list(copies)))

    def _find_due(self, sources: Sequence[Source]) -> list[int]:
        """Take note of a call, and return the slots to place: large constants, and persisted tensors that are back."""
        due = []
        for slot, source in enumerate(sources):
            if source in self._copies[slot]:
                continue
            if slot in self._large_constants or source in self._seen[slot]:
                due.append(slot)
            elif isinstance(source, Persisted) and source.nbytes:
                self._seen[slot].add(source)
        return due

    def _place(self, due: Sequence[int], sources: Sequence[Source], executables: Executables, options: Options) -> None:
        """Copy these slots to where the program reads them, unless they lie there already or the copies do not fit."""
        with self._lock:
            due = [slot for slot in due if sources[slot] not in self._copies[slot]]
            if not due:
                return
            bindings = dict(zip(executables.inputs, self.substitute(sources), strict=True))
            views = [View.of(executables.inputs[slot]) for slot in due]
            copies = _copy_into_place(Driver(views, "workers", options, bindings=bindings), views, executables.outputs)
            for slot, copy in zip(due, copies, strict=True):
                self._copies[slot][sources[slot]] = copy


def _is_worth_keeping(constant: Source) -> bool:
    """Return whether a constant is an array of this process that would take long to send at every call."""
    is_on_client = constant.origin is Origin.CLIENT and not isinstance(constant, Persisted)
    return is_on_client and constant.nbytes > _MAX_RESENT_BYTES


def _copy_into_place(driver: Driver, inputs: Sequence[View], outputs: Sequence[View]) -> list[Source | None]:
    """Return a copy of each input that lies as the outputs read it, or None for one that needs or can have none."""
    no_copies: list[Source | None] = [None] * len(inputs)
    present = [driver.layout_of(view.value) for view in inputs]
    if all(present) and driver.request.topology.node_sizes == (1,):
        return no_copies
    try:
        compiled = driver.compile_for(outputs)
    except DoesNotFit:
        return no_copies
    wanted = [tiles.layout for tiles in compiled.executable.plan.graph.results]
    stays = [layout_key(now) == layout_key(then) for now, then in zip(present, wanted, strict=True)]
    if all(stays):
        return no_copies
    copies: Sequence[Any] = driver.run(compiled).results
    return [None if is_in_place else copy.value for is_in_place, copy in zip(stays, copies, strict=True)]
