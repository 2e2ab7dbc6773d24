"""The costs of a program that has loops. They differ from those of its steps, taken once each, in four ways:

- A step's seconds and bytes moved count once for each trip.
- An operand that a loop never changes is loaded and gathered once, at the loop's head, unless its step has rounds.
- What a loop reads from outside stays alive to its tail, and so does its state.
- A carry gathers its operand under the mapping of its state's step, since it has none of its own.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskmap.mapping.cost.model import CostModel, CostTerm, Estimate, StepScope
from daskmap.mapping.cost.profiles import StepExchange
from daskmap.mapping.cost.tables import CostTable
from daskmap.mapping.space.grids import Floats, Grids
from daskmap.program.op import Primitive
from daskmap.program.program import LoopRegion, Program, TensorId, Use
from daskmap.program.values import Origin
from daskmap.topology import Topology

_TEST_BYTES = 8
"""A device holds the one byte of a loop's test a few times over: for the first trip, the present one and the next."""
_PREFETCH_BYTES = 1 << 17
"""Credit would add a message to each small piece at each trip. So prefetching gets this much, or half a tensor."""


def cost_model(program: Program, topology: Topology, to_client: bool, host_cap: float = math.inf) -> CostModel:
    """Return the CostModel that suits the program."""
    kind = LoopCostModel if program.loops else CostModel
    return kind(program, topology, to_client, host_cap)


class LoopCostModel(CostModel):
    """A CostModel that knows of trips."""

    def __init__(self, program: Program, topology: Topology, to_client: bool, host_cap: float = math.inf) -> None:
        super().__init__(program, topology, to_client, host_cap)
        kinds: dict[Hashable, int] = {}
        for step, profile in enumerate(self._profiles):
            repeats = program.repeats(step)
            # A run is launched only once.
            self._profiles[step] = replace(profile, launch_share=profile.launch_share / repeats)
            gathers = tuple(self._least_repeats(step, each) for each in profile.exchanges)
            self.kinds[step] = kinds.setdefault((self.kinds[step], repeats, gathers), len(kinds))

    def _choose_prefetch_bytes(self) -> int:
        if self.topology.devices == 1:
            return 0
        program = self.program
        largest_bytes = max(program.tensors[tensor].nbytes for step in program.steps for tensor in step.tensors)
        return max(super()._choose_prefetch_bytes(), min(largest_bytes // 2, _PREFETCH_BYTES))

    def lifetime(self, tensor: TensorId) -> range:
        program = self.program
        once = super().lifetime(tensor)
        start = once.start
        stop = once.stop
        for loop in filter(None, [program.carried_in.get(tensor), *map(program.invariant_in, program.uses[tensor])]):
            start = min(start, loop.head)
            stop = max(stop, loop.tail + 1)
        return range(start, stop)

    # Exact terms

    def cost_terms(self, step: int, grids: Sequence[Grids], exact: bool, with_memory: bool = True) -> list[CostTerm]:
        if self._is_carry(step):
            return self._carry_terms(step, grids, exact, with_memory)
        terms = self._local_terms(step, grids[step])
        # After the local terms come those of each exchange: that of reuse, if some mapping has it, and then its own.
        once = iter(super().cost_terms(step, grids, exact, with_memory)[len(terms) :])
        for each in self._profiles[step].exchanges:
            if each.read is not None and grids[step].reuses[each.read].any():
                terms.append(next(once))
            terms += self._exchange_terms(step, grids[step], each, next(once))
        if self.program.steps[step].op.primitive is Primitive.REPEAT:
            terms += self._test_terms(step, grids)
        return terms

    def _local_terms(self, step: int, grids: Grids) -> list[CostTerm]:
        terms = []
        for term in super()._local_terms(step, grids):
            if not self._is_loaded_ahead(step, term.tensor):
                terms.append(replace(term, table=_times(term.table, self.program.repeats(step))))
            elif term.during == range(step, step + 1):  # These are the buffers of loading it.
                head = self.program.loops_around[step][0].head
                terms.append(replace(term, during=range(head, head + 1)))
            else:
                terms.append(term)
        return terms

    def _exchange_terms(self, step: int, grids: Grids, each: StepExchange, term: CostTerm) -> list[CostTerm]:
        """Count an exchange at each trip. The mappings without rounds make that of an invariant at a loop's head."""
        table = term.table
        loop = self._gathered_in(step, each)
        if not loop:
            return [replace(term, table=_times(table, self.program.repeats(step)))]
        is_ahead = grids.rounds.prod(axis=0) == 1
        repeats = np.where(is_ahead, float(self.program.repeats(loop.head)), float(self.program.repeats(step)))
        in_trip = _with_memory_where(~is_ahead, _times(table, repeats))

        at_head = _memory_only(_with_memory_where(is_ahead, table))
        tile_bytes = grids.read_size(each.exchange.access) * each.exchange.itemsize
        # A gather that takes no memory leaves a view of the tensor's own tile.
        kept = replace(at_head, memory=np.minimum(at_head.memory, tile_bytes))
        return [
            replace(term, table=in_trip),
            replace(term, table=at_head, during=range(loop.head, loop.head + 1)),
            replace(term, table=kept, during=loop.repeated),
        ]

    def _carry_terms(self, step: int, grids: Sequence[Grids], exact: bool, with_memory: bool) -> list[CostTerm]:
        state = self.program.steps[step].carries_to
        assert state is not None
        state_step, _ = self.program.layout_steps[state]
        state_grids = grids[state_step]
        terms = [CostTerm((step,), range(step, step + 1), CostTable(np.zeros(1), np.zeros(1), {}))]
        for each in self._profiles[step].exchanges:
            holder, _ = self.program.layout_steps[each.tensor]
            table = self._exchange_cost(each, grids[holder], state_grids, exact, with_memory)
            table = _times(_transpose(table), self.program.repeats(step))
            terms.append(CostTerm((state_step, holder), range(step, step + 1), table, each.tensor))
        return terms

    def _test_terms(self, tail: int, grids: Sequence[Grids]) -> list[CostTerm]:
        """Return the cost of announcing a loop's test, which one device makes.

        The news mostly travels beside what that device sends anyway. Where the others compute that for themselves,
        they wait just for the test. So the replicated steps that feed the cut ones share the cost of one message.
        """
        program = self.program
        loop = program.loops_around[tail][-1]
        if not loop.has_test or self.topology.devices == 1:
            return []
        memory = CostTable(np.zeros(1), np.full(1, float(_TEST_BYTES)), {})
        terms = [CostTerm((tail,), range(loop.head, loop.tail + 1), memory)]
        rates = self.topology.rates
        waiting_seconds = program.repeats(tail) * (rates.latency + rates.message_seconds)
        feeders = _replicated_feeders(program, loop)
        for step in feeders:
            seconds = (grids[step].device_count > 1) * (waiting_seconds / len(feeders))
            table = CostTable(seconds, np.zeros(len(seconds)), {"transfer_seconds": seconds})
            terms.append(CostTerm((step,), range(tail, tail + 1), table))
        return terms

    # Bounds and guesses. They leave carries out, which keeps a lower bound true.

    def estimate(self, step: int, grids: Grids, loosely: bool = False) -> Estimate:
        if self._is_carry(step):
            return Estimate(*np.zeros((3, len(grids))))
        once = super().estimate(step, grids, loosely)
        rare = list(self._rare_seconds(step, grids, loosely))
        seconds_per_trip = np.maximum(once.least_seconds - sum(seconds for seconds, _ in rare), 0)
        rare_seconds = sum(seconds * repeats for seconds, repeats in rare)
        return once._replace(least_seconds=seconds_per_trip * float(self.program.repeats(step)) + rare_seconds)

    def refine(self, step: int, grids: Grids, estimate: Estimate) -> Estimate:
        return estimate if self.program.loops_around[step] else super().refine(step, grids, estimate)

    def _rare_seconds(self, step: int, grids: Grids, loosely: bool) -> Iterator[tuple[Floats, float]]:
        """Yield the least seconds of each part of a step that need not be done at each trip, and how often it is."""
        profile = self._profiles[step]
        for each in profile.exchanges:
            if self._gathered_in(step, each):
                yield self._estimate_exchange(each, grids, loosely).least_seconds, self._least_repeats(step, each)
        if any(self._is_loaded_ahead(step, tensor) for tensor in self.laid_out[step]):
            for table, position, _ in self._local_costs(profile, grids, loosely):
                if position is not None and self._is_loaded_ahead(step, profile.tensor_at(position)):
                    yield table.seconds, 1.0

    def least_gather_seconds(self, step: int, grids: Grids) -> Iterator[tuple[StepScope, Floats]]:
        if not self._is_carry(step):
            for scope, seconds in super().least_gather_seconds(step, grids):
                yield scope, seconds * self._least_repeats_between(*scope)

    def node_extra_seconds(self, step: int, grids: Sequence[Grids]) -> Iterator[tuple[StepScope, Floats]]:
        if not self._is_carry(step):
            for scope, seconds in super().node_extra_seconds(step, grids):
                yield scope, seconds * self._least_repeats_between(*scope)

    def guess_extra_seconds(self, step: int, grids: Sequence[Grids]) -> Floats:
        if self._is_carry(step):
            return np.zeros(len(grids[step]))
        return super().guess_extra_seconds(step, grids) * float(self.program.repeats(step))

    def device_limit(self, step: int) -> tuple[int, float]:
        """Set no limit, since a layout that a loop reads at each trip can repay any number of devices."""
        return self.topology.devices, math.inf

    def _is_carry(self, step: int) -> bool:
        return self.program.steps[step].op.primitive is Primitive.CARRY

    def _is_loaded_ahead(self, step: int, tensor: TensorId | None) -> bool:
        """Return whether the tensor is an input that a step of a loop lays out. It comes before the first trip."""
        if tensor is None or tensor not in self.laid_out[step]:
            return False
        return bool(self.program.loops_around[step]) and self.program.tensors[tensor].origin is not Origin.COMPUTED

    def _gathered_in(self, step: int, each: StepExchange) -> LoopRegion | None:
        """Return the loop at whose head the exchange can take place, if there is one."""
        return None if each.read is None else self.program.gathers_ahead(Use(step, each.read))

    def _least_repeats(self, step: int, each: StepExchange) -> float:
        """Return how often one of a step's exchanges takes place, at the least."""
        loop = self._gathered_in(step, each)
        return float(self.program.repeats(loop.head if loop else step))

    def _least_repeats_between(self, holder: int, step: int) -> float:
        """Return how often the step gathers what the holder laid out, at the least."""
        exchanges = (each for each in self._profiles[step].exchanges if self._holder_step(each) == holder)
        return min((self._least_repeats(step, each) for each in exchanges), default=1.0)


def _replicated_feeders(program: Program, loop: LoopRegion) -> list[int]:
    """Return the loop's replicated steps whose results its cut steps read, in the same trip or the next.

    If there are none, return all its replicated steps.
    """
    steps = {number: program.steps[number] for number in loop.repeated}
    cut = (step for step in steps.values() if step.op.writes and not step.op.is_replicated)
    read = {tensor for step in cut for tensor in step.inputs}
    read.update([step.inputs[0] for step in steps.values() if step.carries_to in read])
    replicated = [number for number, step in steps.items() if step.op.is_replicated]
    return [number for number in replicated if read.intersection(steps[number].outputs)] or replicated


def _times(table: CostTable, repeats: Any) -> CostTable:
    """Return the cost of doing something so many times in a row, which takes no more memory than once."""
    repeats = np.asarray(repeats, float)
    totals = {name: total * repeats for name, total in table.totals.items()}
    background = table.background and replace(table.background, seconds=table.background.seconds * repeats)
    return replace(table, seconds=table.seconds * repeats, totals=totals, background=background)


def _with_memory_where(is_taken: Any, table: CostTable) -> CostTable:
    return replace(table, memory=table.memory * is_taken, host_bytes=table.host_bytes * is_taken)


def _memory_only(table: CostTable) -> CostTable:
    return CostTable(np.zeros_like(table.seconds), table.memory, {}, table.host_bytes)


def _transpose(table: CostTable) -> CostTable:
    return CostTable(table.seconds.T, table.memory.T, table.totals, np.transpose(table.host_bytes))
