"""Orders steps so that a tensor's readers run close together, and what is read late is made late."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from daskmap.mapping.order.held import held_tensors
from daskmap.program.program import Program, TensorId
from daskmap.transforms.reordering import Sum, find_sums, predecessors


class _Memory:
    """The tensors that are held while a program's steps run in some order."""

    def __init__(self, program: Program, nbytes: dict[TensorId, int], sums: Sequence[Sum]) -> None:
        self._program = program
        self._nbytes = nbytes
        self._links = {link.step: (number, link.read) for number, each in enumerate(sums) for link in each.links}
        self._totals = [each.start for each in sums]
        self._live: set[TensorId] = set()
        self._live_bytes = 0
        self.readers_left = Counter(tensor for step in program.steps for tensor in set(step.inputs))
        self.readers_left.update(program.results)

    def operands(self, step: int) -> set[TensorId]:
        """Return the held tensors that the step would read now. A link reads the total that its sum has so far."""
        inputs = list(self._program.steps[step].inputs)
        if step in self._links:
            number, read = self._links[step]
            inputs[read] = self._totals[number]
        return self._nbytes.keys() & inputs

    def _tensors(self, step: int) -> set[TensorId]:
        return self.operands(step) | (self._nbytes.keys() & self._program.steps[step].outputs)

    def _total(self, tensors: Iterable[TensorId]) -> int:
        return sum(self._nbytes[tensor] for tensor in tensors)

    def is_free(self, step: int) -> bool:
        """Return whether the step would free at least as much as it makes."""
        freed = (tensor for tensor in self.operands(step) & self._live if self.readers_left[tensor] == 1)
        return 0 < self._total(self._tensors(step) - self._live) <= self._total(freed)

    def run(self, step: int) -> int:
        """Take the step, and return the bytes that are held during it."""
        tensors = self._tensors(step)
        held_bytes = self._live_bytes + self._total(tensors - self._live)
        self.readers_left.subtract(self.operands(step))
        finished = {tensor for tensor in tensors if self.readers_left[tensor] <= 0}
        self._live |= tensors
        self._live -= finished
        self._live_bytes = held_bytes - self._total(finished)
        if step in self._links:
            number, _ = self._links[step]
            (self._totals[number],) = self._program.steps[step].outputs
        return held_bytes


class ListScheduler:
    """Turns priorities into orders, and searches among those."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._sums = find_sums(program)
        self._before = predecessors(program, self._sums)
        self._after: list[list[int]] = [[] for _ in program.steps]
        for step, earlier_steps in enumerate(self._before):
            for earlier in earlier_steps:
                self._after[earlier].append(step)
        self._nbytes = {tensor: program.tensors[tensor].nbytes for tensor in held_tensors(program)}
        totals = {program.steps[link.step].inputs[link.read] for each in self._sums for link in each.links[1:]}
        self._movable = self._nbytes.keys() - totals

    def search(self, trials: int) -> list[int]:
        """Return the best order among so many that each differ from the best so far in when one tensor is held."""
        best, best_bytes = self._schedule(range(len(self._program.steps)))
        while trials > 0:
            for priorities in itertools.islice(self._changes(best, best_bytes), trials):
                trials -= 1
                order, held_bytes = self._schedule(priorities)
                if sorted(held_bytes, reverse=True) < sorted(best_bytes, reverse=True):
                    best = order
                    best_bytes = held_bytes
                    break
            else:
                break
        return best

    def _changes(self, order: Sequence[int], held_bytes: Sequence[int]) -> Iterator[list[int]]:
        """Yield priorities under which a tensor that spans the peak is done with before it, or made after it."""
        steps = self._program.steps
        peak = held_bytes.index(max(held_bytes))
        first_positions: dict[TensorId, int] = {}
        for position, step in enumerate(order[:peak]):
            for tensor in steps[step].tensors:
                first_positions.setdefault(tensor, position)
        readers: dict[TensorId, list[int]] = {tensor: [] for tensor in self._program.results}
        for step in order[peak + 1 :]:
            for tensor in steps[step].inputs:
                readers.setdefault(tensor, []).append(step)
        across = [tensor for tensor in first_positions if tensor in readers and tensor in self._movable]
        for tensor in sorted(across, key=lambda tensor: -self._nbytes[tensor]):
            position = first_positions[tensor]
            yield [*order[: position + 1], *readers[tensor], *order]
            postponed = self._ancestors(order[position])
            yield [*(step for step in order if step not in postponed), *order]

    def _ancestors(self, step: int) -> set[int]:
        """Return the step and all that it waits for."""
        found = set()
        stack = [step]
        while stack:
            found.add(step := stack.pop())
            stack += (earlier for earlier in self._before[step] if earlier not in found)
        return found

    def _schedule(self, priorities: Iterable[int]) -> tuple[list[int], list[int]]:
        """Return the steps, and the bytes that each holds. They go by priority, each after all that it waits for.

        A step that frees as much as it makes runs as soon as it can.
        """
        memory = _Memory(self._program, self._nbytes, self._sums)
        waiting = [len(earlier) for earlier in self._before]
        held_bytes: dict[int, int] = {}
        stack = list(priorities)[::-1]
        while stack:
            step = stack[-1]
            if step in held_bytes:
                stack.pop()
            elif waiting[step]:
                stack += [earlier for earlier in reversed(self._before[step]) if earlier not in held_bytes]
            else:
                operands = sorted(memory.operands(step))
                held_bytes[step] = memory.run(step)
                for later in self._after[step]:
                    waiting[later] -= 1
                nearly_done = (tensor for tensor in operands if memory.readers_left[tensor] == 1)
                last_readers = (use.step for tensor in nearly_done for use in self._program.uses[tensor])
                nearby = dict.fromkeys([*last_readers, *self._after[step]])
                ready = [each for each in nearby if each not in held_bytes and not waiting[each]]
                stack += filter(memory.is_free, reversed(ready))
        return list(held_bytes), list(held_bytes.values())
