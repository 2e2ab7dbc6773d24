"""The costs of a program that has loops. They differ from those of its steps, taken once each, in four ways:

- A step's seconds and bytes moved count once for each trip.
- An operand that a loop never changes is gathered once, at the loop's head, unless its step has rounds.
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
        largest_bytes = max(variable.nbytes for variable in self.program.tensors)
        return max(super()._choose_prefetch_bytes(), min(largest_bytes // 2, _PREFETCH_BYTES))

    def lifetime(self, tensor: TensorId) -> range:
        program = self.program
        once = super().lifetime(tensor)
        loops = [program.carried_in.get(tensor), *map(program.invariant_in, program.uses[tensor])]
        return range(once.start, max([once.stop, *(loop.tail + 1 for loop in loops if loop)]))

    # Exact terms

    def cost_terms(self, step: int, grids: Sequence[Grids], exact: bool, with_memory: bool = True) -> list[CostTerm]:
        repeats = self.program.repeats(step)
        if self._is_carry(step):
            terms = self._carry_terms(step, grids, exact, with_memory)
        else:
            terms = super().cost_terms(step, grids, exact, with_memory)
        if not self.program.loops_around[step]:
            return terms

        gathered_ahead = {each.tensor: self._gathered_in(step, each) for each in self._profiles[step].exchanges}
        repeated = []
        for term in terms:
            loop = None if term.tensor is None else gathered_ahead.get(term.tensor)
            # A term that begins with a step of the loop is that of a reuse.
            if loop and (len(term.scope) == 1 or term.scope[0] < loop.head):
                repeated += self._terms_of_gather_ahead(step, grids[step], term, loop)
            else:
                repeated.append(replace(term, table=_times(term.table, repeats)))
        if self.program.steps[step].op.primitive is Primitive.REPEAT:
            repeated += self._test_terms(step, grids)
        return repeated

    def _terms_of_gather_ahead(self, step: int, grids: Grids, term: CostTerm, loop: LoopRegion) -> list[CostTerm]:
        """Return the terms of a gather that the mappings without rounds make at the head of this loop."""
        is_ahead = grids.rounds.prod(axis=0) == 1
        table = term.table
        repeats = np.where(is_ahead, float(self.program.repeats(loop.head)), float(self.program.repeats(step)))
        in_trip = _with_memory_where(~is_ahead, _times(table, repeats))

        at_head = _memory_only(_with_memory_where(is_ahead, table))
        exchanges = (each.exchange for each in self._profiles[step].exchanges if each.tensor == term.tensor)
        tile_bytes = np.max([grids.read_size(each.access) * each.itemsize for each in exchanges], axis=0)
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
            terms.append(CostTerm((state_step, holder), range(step, step + 1), _transpose(table), each.tensor))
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
        seconds = once.least_seconds
        gather_seconds = np.zeros(len(grids))
        for each in self._profiles[step].exchanges:
            if self._gathered_in(step, each):
                least_seconds = self._estimate_exchange(each, grids, loosely).least_seconds
                seconds = np.maximum(seconds - least_seconds, 0)
                gather_seconds += least_seconds * self._least_repeats(step, each)
        return once._replace(least_seconds=seconds * float(self.program.repeats(step)) + gather_seconds)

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
