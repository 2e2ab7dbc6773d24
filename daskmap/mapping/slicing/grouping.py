"""Groups a program's steps into chains, by trying to do without one tensor after another.

A tensor need not be held if its maker joins all its readers in one chain, or if each of its readers makes it again.
"""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from daskmap.mapping.slicing.estimate import Estimate, estimate_chain, estimate_step
from daskmap.mapping.slicing.halving import Cost, Room
from daskmap.mapping.slicing.streamed import Streams
from daskmap.program.program import Program, TensorId
from daskmap.transforms.slicing.chain import MAX_INNER_STEPS, Chain, InnerStep, SlicedIndex
from daskmap.transforms.slicing.dataflow import Dataflow
from daskmap.transforms.slicing.rewrite import sections_of

_LEAST_GAIN = 0.005
"""Steps are joined for speed only if that saves this fraction of their time."""
_MAX_JOINED_READERS = 8
"""Of the readers of a file, pairs of so many are tried together."""
_MOVED_FRACTION = 1 / 4
"""Where inputs lie as a dask.array's chunks do, this much of each intermediate is taken to move, as partial sums do."""


@dataclass(eq=False)
class _Group:
    """One step of the program, or a chain of them. Groups compare by identity."""

    steps: tuple[InnerStep, ...]
    results: tuple[TensorId, ...]
    is_chain: bool = True
    estimate: Estimate | None = None

    @property
    def place(self) -> int:
        """The step in whose place it runs."""
        return self.steps[-1].step


class Grouping:
    """A program's steps as groups. Holding a tensor of over `most_held_bytes` counts as an overflow.

    Given `streams`, it makes no chain that hinders them.
    """

    def __init__(
        self, program: Program, room: Room, most_held_bytes: float, has_irregular_tiles: bool, streams: Streams | None
    ) -> None:
        self._streams = streams
        self._has_irregular_tiles = has_irregular_tiles
        self._program = program
        self._room = room
        self._most_held_bytes = most_held_bytes
        self._sections = sections_of(program)
        self._can_be_inner = [program.is_plain(number) for number in range(len(program.steps))]
        self._maker: dict[TensorId, _Group] = {}
        self._readers: defaultdict[TensorId, list[_Group]] = defaultdict(list)
        self.saved_seconds = 0.0
        self.saves_memory = False
        """Whether a chain does without a tensor that is too large to hold."""
        for number, step in enumerate(program.steps):
            self._add(_Group((InnerStep(number, (None,) * len(step.inputs)),), step.outputs, is_chain=False))

    def chains(self, room: Room) -> tuple[Chain, ...]:
        """Return the chains so far, with blocks that suit this room."""
        groups = [group for group in dict.fromkeys(self._maker.values()) if group.is_chain]
        groups.sort(key=lambda group: group.place)
        return tuple(self._chain_of(group, room) for group in groups)

    def try_alone(self, step: int) -> None:
        """Make a chain of just this step if that is faster, as it can be for a product of a tensor with itself."""
        group = self._maker.get(self._program.steps[step].outputs[0])
        if group and not group.is_chain and self._can_be_inner[step]:
            self._replace_if_better([([group], [_Group(group.steps, group.results)])])

    def try_without(self, tensor: TensorId) -> bool:
        """Do without a tensor if that is better. Returns whether it is now done without."""
        maker = self._maker.get(tensor)
        if maker is None:
            return True
        readers = list(self._readers[tensor])
        if not all(self._can_be_one([maker, reader]) for reader in readers):
            return False
        changes = []
        is_one_section = self._is_one_section([maker, *readers])
        if is_one_section:
            between = self._groups_between(maker, readers)
            if self._can_be_one(between) and self._is_one_section(between):
                changes.append((between, [self._joined(between)]))
        reads = sum(self._inputs_of(reader).count(tensor) for reader in readers)
        others = tuple(each for each in maker.results if each != tensor)
        # A reader in a loop's body cannot join what was made before the loop, but can make it again at each trip.
        if tensor not in self._program.results and (reads > 1 or others or not is_one_section):
            recipe = self._part_making(maker, (tensor,), given=others)
            remainder = [self._part_making(maker, others, given=())] if others else []
            changes.append(([maker, *readers], remainder + [self._recomputing(recipe, each) for each in readers]))
        return self._replace_if_better(changes)

    def try_without_repeats(self) -> None:
        """Join each chain with those that read its results and make some of the same tensors, if that is better."""
        for tensor in list(self._maker):
            if maker := self._maker.get(tensor):
                steps = {each.step for each in maker.steps}
                is_repeated = any(each.step in steps for reader in self._readers[tensor] for each in reader.steps)
                if is_repeated and not self._has_siblings(tensor):
                    self.try_without(tensor)

    def try_reading_once(self, tensor: TensorId) -> None:
        """Join the groups that read a file, as far as that is better and neither of two needs the other."""
        readers = list(self._readers[tensor])[:_MAX_JOINED_READERS]
        for pair in itertools.combinations(readers, 2):
            first, second = pair
            if not (self._can_be_one(pair) and self._is_one_section(pair)):
                continue
            are_apart = len(self._groups_between(first, [second])) == len(self._groups_between(second, [first])) == 1
            is_direct = any(self._maker.get(each) in pair for group in pair for each in self._inputs_of(group))
            if not are_apart or is_direct:
                continue
            if self._replace_if_better([(list(pair), [self._joined(pair)])]):
                return self.try_reading_once(tensor)

    # The graph of groups

    def _inputs_of(self, group: _Group) -> list[TensorId]:
        reads = (zip(self._program.steps[each.step].inputs, each.makers, strict=True) for each in group.steps)
        return [tensor for of_step in reads for tensor, maker in of_step if maker is None]

    def _has_siblings(self, tensor: TensorId) -> bool:
        """Return whether the tensor's step has other results. All of those are held."""
        step, _ = self._program.layout_steps[tensor]
        return len(self._program.steps[step].outputs) > 1

    def _add(self, group: _Group) -> None:
        self._maker.update(dict.fromkeys(group.results, group))
        for tensor in dict.fromkeys(self._inputs_of(group)):
            self._readers[tensor].append(group)

    def _remove(self, group: _Group) -> None:
        for tensor in group.results:
            del self._maker[tensor]
        for tensor in set(self._inputs_of(group)):
            self._readers[tensor].remove(group)

    def _groups_between(self, first: _Group, lasts: Sequence[_Group]) -> list[_Group]:
        """Return these groups and those on any path from the first to a last. A chain cannot leave those out."""
        later = {first}
        pending = [first]
        while pending:
            readers = {reader for tensor in pending.pop().results for reader in self._readers[tensor]}
            pending += readers - later
            later |= readers
        between = dict.fromkeys(lasts)
        pending = list(lasts)
        while pending:
            for tensor in self._inputs_of(pending.pop()):
                maker = self._maker.get(tensor)
                if maker and maker in later and maker not in between:
                    between[maker] = None
                    pending.append(maker)
        return list(between)

    def _can_be_one(self, groups: Sequence[_Group]) -> bool:
        steps = [each.step for group in groups for each in group.steps]
        return len(steps) <= MAX_INNER_STEPS and all(self._can_be_inner[step] for step in steps)

    def _is_one_section(self, groups: Sequence[_Group]) -> bool:
        return len({self._sections[group.place] for group in groups}) == 1

    # New groups

    def _joined(self, groups: Sequence[_Group]) -> _Group:
        """Return one group of all their steps, which does once what several of them made again."""
        placed = [(group, position) for group in groups for position in range(len(group.steps))]
        placed.sort(key=lambda each: each[0].steps[each[1]].step)
        steps: list[InnerStep] = []
        positions: dict[tuple[_Group, int], int] = {}
        makers: dict[TensorId, int] = {}
        for group, position in placed:
            step = self._program.steps[group.steps[position].step]
            reads = zip(step.inputs, group.steps[position].makers, strict=True)
            joined = (makers.get(tensor) if maker is None else positions[group, maker] for tensor, maker in reads)
            inner = InnerStep(group.steps[position].step, tuple(joined))
            # Copies within one group are there on purpose.
            own = {number for (owner, _), number in positions.items() if owner is group}
            equal = (number for number, each in enumerate(steps) if each == inner and number not in own)
            number = positions[group, position] = next(equal, len(steps))
            if number == len(steps):
                steps.append(inner)
            makers |= {tensor: number for tensor in step.outputs if tensor in group.results}

        def is_result(tensor: TensorId) -> bool:
            is_read_outside = any(reader not in groups for reader in self._readers[tensor])
            return self._has_siblings(tensor) or is_read_outside or tensor in self._program.results

        return _Group(tuple(steps), tuple(sorted(filter(is_result, makers))))

    def _position_making(self, group: _Group, tensor: TensorId) -> int:
        return next(n for n, each in enumerate(group.steps) if tensor in self._program.steps[each.step].outputs)

    def _part_making(self, group: _Group, results: tuple[TensorId, ...], given: Container[TensorId]) -> _Group:
        """Return just those steps of a group that these results need, if the `given` tensors come from outside."""
        needed = {self._position_making(group, tensor) for tensor in results}
        makers_by_position = {}
        for position, inner in reversed(list(enumerate(group.steps))):
            if position in needed:
                reads = zip(self._program.steps[inner.step].inputs, inner.makers, strict=True)
                makers_by_position[position] = [None if tensor in given else maker for tensor, maker in reads]
                needed.update(maker for maker in makers_by_position[position] if maker is not None)
        kept = sorted(needed)

        def renumbered(position: int) -> InnerStep:
            makers = (None if maker is None else kept.index(maker) for maker in makers_by_position[position])
            return InnerStep(group.steps[position].step, tuple(makers))

        return _Group(tuple(map(renumbered, kept)), results)

    def _recomputing(self, maker: _Group, reader: _Group) -> _Group:
        """Return the reader with a copy of the maker's steps, or with a copy for each read if that is better."""
        reads = self._inputs_of(reader).count(maker.results[0])
        choices = [self._with_copies(maker, reader, 1)]
        if reads > 1 and len(reader.steps) + reads * len(maker.steps) <= MAX_INNER_STEPS:
            choices.append(self._with_copies(maker, reader, reads))
        return min(choices, key=lambda group: (self._cost([group]).excess_bytes, self._cost([group]).seconds))

    def _with_copies(self, maker: _Group, reader: _Group, copies: int) -> _Group:
        """Return so many copies of the maker's steps and then the reader's steps, whose reads take them in turn."""
        (tensor,) = maker.results
        size = len(maker.steps)
        steps = [_shifted(inner, copy * size) for copy in range(copies) for inner in maker.steps]
        made_at = self._position_making(maker, tensor)
        reads = 0
        for inner in reader.steps:
            makers = list(_shifted(inner, copies * size).makers)
            for read, each in enumerate(self._program.steps[inner.step].inputs):
                if each == tensor and makers[read] is None:
                    makers[read] = reads % copies * size + made_at
                    reads += 1
            steps.append(InnerStep(inner.step, tuple(makers)))
        return _Group(tuple(steps), reader.results)

    # Costs

    def _replace_if_better(self, changes: Sequence[tuple[list[_Group], list[_Group]]]) -> bool:
        """Make the best of these changes, each from some groups to others, if it is better than none."""
        gains = []
        for old, new in changes:
            if any(map(self._hinders_streams, new)):
                continue
            before = self._cost(old)
            after = self._cost(new)
            saved_seconds = before.seconds - after.seconds + self._passing_seconds(old, new, before, after)
            gain = (round(before.excess_bytes - after.excess_bytes), saved_seconds)
            if gain > (0, _LEAST_GAIN * before.seconds):
                gains.append((gain, old, new))
        if not gains:
            return False
        (saved_bytes, saved_seconds), old, new = max(gains, key=lambda each: each[0])
        self.saves_memory |= saved_bytes > 0
        self.saved_seconds += saved_seconds
        for group in old:
            self._remove(group)
        for group in new:
            self._add(group)
        return True

    def _hinders_streams(self, group: _Group) -> bool:
        return bool(self._streams and self._streams.hinders(Dataflow(self._program, group.steps, group.results)))

    def _passing_seconds(self, old: Sequence[_Group], new: Sequence[_Group], before: Cost, after: Cost) -> float:
        """Return what the old groups spend on passing tensors to each other, which their own estimates leave out.

        They must either move those tensors, or be cut alike, and then gather as much as the new groups do. And the
        first touch of a tensor's memory costs about a pass over it.
        """
        topology = self._room.topology
        passed = {tensor for group in old for tensor in group.results}.difference(*(group.results for group in new))
        nbytes = sum(self._program.tensors[tensor].nbytes for tensor in passed)
        moving_seconds = self._room.seconds_to_move(nbytes) * self._program.repeats(old[0].place)
        least_seconds = moving_seconds * _MOVED_FRACTION if self._has_irregular_tiles else 0.0
        layout_seconds = min(moving_seconds, max(after.transfer_seconds - before.transfer_seconds, least_seconds))
        return layout_seconds + nbytes / topology.devices / topology.rates.memory_bandwidth

    def _cost(self, groups: Iterable[_Group]) -> Cost:
        excess_bytes = kernel_seconds = transfer_seconds = 0.0
        for group in groups:
            if group.estimate is None:
                flow = Dataflow(self._program, group.steps, group.results)
                group.estimate = (estimate_chain if group.is_chain else estimate_step)(flow, self._room)
            cost = group.estimate.cost
            sizes = (self._program.tensors[tensor].nbytes for tensor in group.results)
            too_large = sum(nbytes for nbytes in sizes if nbytes > self._most_held_bytes)
            excess_bytes += cost.excess_bytes + too_large / self._room.topology.devices
            repeats = self._program.repeats(group.place)
            kernel_seconds += (cost.kernel_seconds + self._reading_seconds(group)) * repeats
            transfer_seconds += cost.transfer_seconds * repeats
        return Cost(excess_bytes, kernel_seconds, transfer_seconds)

    def _reading_seconds(self, group: _Group) -> float:
        """Return the time in which a device reads its share of the group's files that stream."""
        files = set(self._inputs_of(group)).intersection(self._streams.files) if self._streams else ()
        topology = self._room.topology
        nbytes = sum(self._program.tensors[tensor].nbytes for tensor in files)
        return nbytes / topology.devices / topology.rates.storage_bandwidth

    def _chain_of(self, group: _Group, room: Room) -> Chain:
        flow = Dataflow(self._program, group.steps, group.results)
        estimate = estimate_chain(flow, room)
        sliced = []
        for index, length in estimate.block.items():
            position = next(position for position, own in enumerate(flow.indices) if index in own)
            sliced.append(SlicedIndex(position, flow.indices[position].index(index), length))
        return Chain(group.steps, group.results, tuple(sliced), estimate.mirrored)


def _shifted(inner: InnerStep, offset: int) -> InnerStep:
    return InnerStep(inner.step, tuple(None if maker is None else maker + offset for maker in inner.makers))
