"""Follows the indices through a chain's inner steps, to find those that it can be sliced along.

Two steps' indices are one index of the chain if they run along the same axis of a tensor that passes between them.
A window over such a tensor joins them too, if it has a position for each element. Blocks are then widened by its reach.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from daskmap.program.access import Axes
from daskmap.program.box import Shape
from daskmap.program.op import Combine, DType, Primitive, Role
from daskmap.program.program import Program, Step, TensorId, Use
from daskmap.program.spans import Window
from daskmap.transforms.slicing.chain import InnerStep


@dataclass(frozen=True, slots=True)
class ChainTensor:
    """A tensor as a chain sees it. One that is read with other indices, or made again, counts again."""

    tensor: TensorId
    shape: Shape
    dtype: DType
    partial_dtype: DType
    """The dtype in which its maker's kernel gives it."""
    indices: Axes
    """The chain's index along each axis."""
    maker: int | None
    """The position of the inner step that makes it, or None for an operand of the chain."""
    windows: tuple[Window | None, ...] = ()
    """For an operand, the Window through which each axis is read, if any."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Share(Enum):
    """What a block of the chain gives of a tensor, as far as one sliced index goes."""

    ALL = auto()
    """The tensor does not depend on the index, so each block makes it again."""
    SLICE = auto()
    TERM = auto()
    """A partial result, which merges with those of the other blocks."""


class Dataflow:
    """The indices and the tensors of a chain. Both are numbered anew, and an inner step is known by its position."""

    def __init__(self, program: Program, inner: Sequence[InnerStep], results: Sequence[TensorId]) -> None:
        self.steps: list[Step] = [program.steps[each.step] for each in inner]
        read_axes = [_read_axes(program, each.step) for each in inner]
        self.indices = self._join_indices(inner, read_axes)
        """For each inner step, the chain's index that each of its own is."""
        self.extents: dict[int, int] = {}
        self.tensors: list[ChainTensor] = []
        self.inputs: list[tuple[int, ...]] = []
        self.outputs: list[tuple[int, ...]] = []
        """For each inner step, the numbers of its tensors."""

        def add(tensor: TensorId, position: int, axes: Axes, partial_dtype: DType | None) -> int:
            variable = program.tensors[tensor]
            indices = tuple(None if index is None else self.indices[position][index] for index in axes)
            maker = None if partial_dtype is None else position
            partial_dtype = variable.dtype if partial_dtype is None else partial_dtype
            self.tensors.append(ChainTensor(tensor, variable.shape, variable.dtype, partial_dtype, indices, maker))
            return len(self.tensors) - 1

        for position, (each, step) in enumerate(zip(inner, self.steps, strict=True)):
            self.extents.update(zip(self.indices[position], step.op.extents, strict=True))
            inputs = []
            for tensor, maker, axes in zip(step.inputs, each.makers, read_axes[position], strict=True):
                if maker is None:
                    inputs.append(add(tensor, position, axes, None))
                    self.tensors[-1] = replace(self.tensors[-1], windows=step.op.reads[len(inputs) - 1].windows)
                else:
                    inputs.append(self.outputs[maker][self.steps[maker].outputs.index(tensor)])
            self.inputs.append(tuple(inputs))
            writes = zip(step.outputs, step.op.writes, step.op.partial_dtypes, strict=True)
            self.outputs.append(tuple(add(tensor, position, write.axes, dtype) for tensor, write, dtype in writes))
        made = {each.tensor: number for number, each in enumerate(self.tensors) if each.maker is not None}
        self.results = tuple(made[tensor] for tensor in results)

    def _join_indices(self, inner: Sequence[InnerStep], read_axes: Sequence[Sequence[Axes]]) -> list[tuple[int, ...]]:
        parents: dict[tuple[int, int], tuple[int, int]] = {}

        def root(key: tuple[int, int]) -> tuple[int, int]:
            while key in parents:
                key = parents[key]
            return key

        for position, each in enumerate(inner):
            step = self.steps[position]
            reads = zip(step.inputs, step.op.reads, each.makers, read_axes[position], strict=True)
            for tensor, access, maker, axes in reads:
                if maker is None:
                    continue
                write = self.steps[maker].op.writes[self.steps[maker].outputs.index(tensor)]
                for read, written, window in zip(axes, write.axes, access.windows, strict=True):
                    if window and not _is_aligned(window, step.op.extents[window.index]):
                        continue
                    if read is not None and written is not None:
                        first, second = sorted([root((maker, written)), root((position, read))])
                        if first != second:
                            parents[second] = first
        numbers: dict[tuple[int, int], int] = {}
        return [
            tuple(numbers.setdefault(root((position, index)), len(numbers)) for index in range(len(step.op.indices)))
            for position, step in enumerate(self.steps)
        ]

    @cached_property
    def readers(self) -> list[list[int]]:
        """For each tensor, the position of the inner step of each of its reads."""
        readers: list[list[int]] = [[] for _ in self.tensors]
        for position, inputs in enumerate(self.inputs):
            for tensor in inputs:
                readers[tensor].append(position)
        return readers

    @cached_property
    def combine(self) -> Combine:
        """How the blocks' results merge: as those of the last steps do if they agree, or else by adding."""
        makers = {self.tensors[result].maker for result in self.results}
        combines = [step.op.combine for position, step in enumerate(self.steps) if position in makers]
        dtypes = tuple(self.tensors[result].partial_dtype for result in self.results)
        first, *others = combines
        if first and all(other and other.ufunc and other.ufunc == first.ufunc for other in others):
            return Combine(first.merge, dtypes)
        return Combine("add", dtypes)

    @cached_property
    def shares(self) -> dict[int, tuple[Share, ...]]:
        """For each index that the chain can be sliced along, what a block gives of each result."""
        found = {index: self._shares_along(index) for index, extent in self.extents.items() if extent > 1}
        return {index: shares for index, shares in found.items() if shares}

    @cached_property
    def _has_windows(self) -> bool:
        return any(access.has_halo for step in self.steps for access in step.op.reads)

    def _inner_windows(self, position: int) -> Iterator[tuple[int, int | None, int, Window]]:
        """Yield each window of a step over an inner tensor: the tensor, its index, the step's index, and the Window."""
        for tensor, access in zip(self.inputs[position], self.steps[position].op.reads, strict=True):
            if self.tensors[tensor].maker is not None:
                for index, window in zip(self.tensors[tensor].indices, access.windows, strict=True):
                    if window:
                        yield tensor, index, self.indices[position][window.index], window

    def reach(self, index: int) -> Window:
        """Return what a block is widened to along an index, so that the windows over inner tensors lie within it."""
        before = [0] * len(self.tensors)
        after = [0] * len(self.tensors)
        for position, inputs in enumerate(self.inputs if self._has_windows else ()):
            windows = {tensor: window for tensor, _, own, window in self._inner_windows(position) if own == index}
            for output in self.outputs[position]:
                before[output] = max(before[each] + (windows[each].before if each in windows else 0) for each in inputs)
                after[output] = max(after[each] + (windows[each].after if each in windows else 0) for each in inputs)
        return Window(index, max(before) + max(after) + 1, max(before), self.extents[index])

    def has_windows_along(self, indices: Collection[int]) -> bool:
        """Return whether an inner step's window slides along any of these indices."""
        if not self._has_windows:
            return False
        steps = zip(self.steps, self.indices, strict=True)
        return any(
            own[window.index] in indices
            for step, own in steps
            for access in step.op.reads
            for window in filter(None, access.windows)
        )

    def _can_widen(self, index: int) -> bool:
        """Return whether widened blocks give each window its elements, and no step sums over their halos."""
        for position, step in enumerate(self.steps):
            for _, written, own, window in self._inner_windows(position):
                if index in (written, own) and not _is_aligned(window, step.op.extents[window.index]):
                    return False
        steps = zip(self.steps, self.indices, strict=True)
        roles = {each.role for step, own in steps for each, at in zip(step.op.indices, own, strict=True) if at == index}
        return Role.REDUCED not in roles or self.reach(index).width == 1

    def _shares_along(self, index: int) -> tuple[Share, ...] | None:
        if self._has_windows and not self._can_widen(index):
            return None
        shares = [Share.ALL] * len(self.tensors)
        for position, outputs in enumerate(self.outputs):
            terms = [tensor for tensor in self.inputs[position] if shares[tensor] is Share.TERM]
            share = self._share_made(position, index, terms)
            if share is None:
                return None
            for tensor in outputs:
                if share is Share.SLICE and index not in self.tensors[tensor].indices:
                    return None
                shares[tensor] = share
        if not all(self._can_merge(result, shares[result]) for result in self.results):
            return None
        found = tuple(shares[result] for result in self.results)
        # A slice among partial results is written as one too, with zeros around it.
        return found if len(set(found)) == 1 or self.combine.ufunc == "add" else None

    def _share_made(self, position: int, index: int, terms: Sequence[int]) -> Share | None:
        """Return what an inner step makes if it reads these partial results, or None if it needs all of the index."""
        op = self.steps[position].op
        own = [each for each, shared in zip(op.indices, self.indices[position], strict=True) if shared == index]
        if not own:
            if not terms:
                return Share.ALL
            return Share.TERM if len(terms) == 1 and self._is_linear(position, terms[0]) else None
        if terms or len(own) > 1:
            return None
        return {Role.PARALLEL: Share.SLICE, Role.REDUCED: Share.TERM}.get(own[0].role)

    def _is_linear(self, position: int, tensor: int) -> bool:
        """Return whether the step's results for each partial sum of the tensor add up to its result for the total."""
        op = self.steps[position].op
        term = self.tensors[tensor]
        # Partial sums of integers would wrap around at other moments, if their dtype changed.
        keeps_sums = term.dtype.kind in "fc" or term.dtype == op.partial_dtypes[0]
        is_exact = keeps_sums and term.dtype == term.partial_dtype
        return op.primitive is Primitive.CONTRACTION and is_exact and self._merge_of(tensor) == "add"

    def _can_merge(self, result: int, share: Share) -> bool:
        if share is not Share.TERM:
            return share is Share.SLICE
        # A merge that is no ufunc takes all of its step's results together.
        has_its_operands = bool(self.combine.ufunc) or self.results in self.outputs
        return has_its_operands and self._merge_of(result) == self.combine.merge

    def _merge_of(self, tensor: int) -> object:
        maker = self.tensors[tensor].maker
        combine = None if maker is None else self.steps[maker].op.combine
        return combine.merge if combine else None

    def mirror_pairs(self, position: int) -> list[tuple[int, int]]:
        """If an inner step multiplies a tensor by itself, return the pairs of its indices that can all be swapped."""
        step = self.steps[position]
        if step.op.primitive is not Primitive.CONTRACTION or len(step.inputs) != 2 or len(set(step.inputs)) != 1:
            return []
        first, second = (self.tensors[tensor] for tensor in self.inputs[position])
        if first.maker != second.maker:
            return []
        left, right = (access.indices for access in step.op.reads)
        if len(left) != len(right):
            return []
        pairs = [(one, other) for one, other in zip(left, right, strict=True) if one != other]
        kept = step.op.writes[0].axes
        is_symmetric = all(one in kept and other in kept for one, other in pairs)
        is_free = all(one not in right and other not in left for one, other in pairs)
        return pairs if is_symmetric and is_free else []

    def mirror_transpose(self, position: int) -> Shape:
        """Return the transpose that leaves the result of a symmetric product as it is."""
        written = self.steps[position].op.writes[0].axes
        return tuple(map(written.index, swap_indices(written, self.mirror_pairs(position))))

    def mirrored_pair(self, position: int, sliced: Collection[int]) -> tuple[int, int] | None:
        """Return two sliced indices along which each block of an inner step can serve as its mirror image too."""
        own = self.indices[position]
        pairs = [(own[one], own[other]) for one, other in self.mirror_pairs(position)]
        cut_pairs = [pair for pair in pairs if pair[0] in sliced or pair[1] in sliced]
        reads_operands = all(self.tensors[tensor].maker is None for tensor in self.inputs[position])
        if len(cut_pairs) != 1 or not reads_operands or self.combine.ufunc != "add" or self._has_windows:
            return None
        return cut_pairs[0] if all(index in sliced for index in cut_pairs[0]) else None


def swap_indices(axes: Axes, pairs: Sequence[tuple[int, int]]) -> Axes:
    """Return the axes with each index of these pairs in its partner's place."""
    partners: dict[int | None, int] = {one: other for pair in pairs for one, other in (pair, pair[::-1])}
    return tuple(partners.get(index, index) for index in axes)


def _read_axes(program: Program, step: int) -> list[Axes]:
    """Return, for each read of a step, its own index along each axis."""
    return [program.window_axes(Use(step, read)) or () for read in range(len(program.steps[step].inputs))]


def _is_aligned(window: Window, positions: int) -> bool:
    """Return whether the window has one position for each element that it slides over."""
    return window.keeps_positions and positions == window.extent
