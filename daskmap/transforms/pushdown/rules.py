"""For each kind of value, what a box of it reads, and how that box is computed on its own."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

from daskmap.kernels.indexing.gather import Gather
from daskmap.kernels.indexing.paste import Paste
from daskmap.kernels.indexing.scatter import Scatter
from daskmap.kernels.moves import Join, Move
from daskmap.kernels.stencil.task import Round
from daskmap.ops.contraction import contract
from daskmap.ops.indexing import slice_value
from daskmap.ops.indexing.patches import Patch, covers, paste, patches_of
from daskmap.ops.joining import concatenate
from daskmap.ops.movement import materialise, move, roll
from daskmap.ops.stencil import stencil
from daskmap.ops.subscripts import Network
from daskmap.ops.windows import Sliding, crop_windows, has_windows
from daskmap.program.box import Box, Shape, clip_range, progression, row_major_strides, shape_of, volume, whole
from daskmap.program.op import Op, Primitive
from daskmap.program.spans import Clipped, Cyclic, Flattened, Span
from daskmap.program.values import OpResult, PathAlternatives, Source, Value, View, result

Reads = dict[int, Box]
"""The box that is read of each operand, by the operand's position. A range that passes an end wraps around."""
Operands = dict[int, Value]
"""The values of those boxes."""

_SMALL_CROP_BYTES = 1 << 26
_MAX_UNCOUNTED_BYTES = 1 << 28
"""A small crop that takes more than this to decode is widened to whole chunks."""


class Rule(ABC):
    """Computes a box of one value from boxes of its operands. No box that it is given is empty."""

    def cover(self, box: Box) -> Box:
        """Return the smallest box that it can compute, of those that contain this one."""
        return box

    def size(self, box: Box) -> int:
        """Return how many elements it works through for a box."""
        return volume(box)

    @abstractmethod
    def reads(self, box: Box) -> Reads:
        """Return what the box reads. An operand that it does not need is left out."""

    @abstractmethod
    def build(self, box: Box, operands: Operands) -> Value:
        """Return the value of just the box."""


def rule_for(value: Value) -> Rule | None:
    """Return the rule of a value, or None if it can only be had whole."""
    if isinstance(value, Source):
        return SourceRule(value) if value.can_crop else None
    if isinstance(value, PathAlternatives):
        return EinsumRule(value)
    if not isinstance(value, OpResult) or len(value.op.writes) > 1 or value.op.items:
        return None
    if has_windows(value):
        return WindowRule(value)
    match value.op.primitive:
        case Primitive.ELEMENTWISE | Primitive.REDUCTION | Primitive.CONTRACTION | Primitive.TRANSPOSE:
            return LoopNestRule(value)
        case Primitive.CONCATENATE:
            return JoinRule(value)
        case Primitive.ROLL:
            return RollRule(value)
        case Primitive.RESHAPE:
            return ReshapeRule(value)
        case Primitive.STENCIL:
            return StencilRule(value)
    match value.op.kernel:
        case Gather():
            return LoopNestRule(value)
        case Scatter():
            return ScatterRule(value)
        case Paste():
            return PasteRule(value)
    return None


class SourceRule(Rule):
    """An input is cropped."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def cover(self, box: Box) -> Box:
        """Widen a thin box through many chunks, such as the time series of one point.

        A plan counts only a crop's own elements, and would leave all the decoding to one device.
        """
        storage = self._source.storage
        itemsize = self._source.dtype.itemsize
        is_small = volume(box) * itemsize <= _SMALL_CROP_BYTES
        if storage and is_small and self.size(box) * itemsize > _MAX_UNCOUNTED_BYTES:
            return tuple(map(_whole_chunks, box, storage.chunks, self._source.shape))
        return box

    def size(self, box: Box) -> int:
        """Count the elements of all the chunks that the box touches."""
        storage = self._source.storage
        if storage is None:
            return volume(box)
        elements = 1
        for axis, chunk, extent in zip(box, storage.chunks, self._source.shape, strict=True):
            chunks_touched = min(axis[-1] // chunk - axis[0] // chunk + 1, len(axis))
            elements *= min(chunks_touched * chunk, extent)
        return elements

    def reads(self, box: Box) -> Reads:
        return {}

    def build(self, box: Box, operands: Operands) -> Value:
        return self._source.crop(box)


def _whole_chunks(axis: range, chunk: int, extent: int) -> range:
    """Return the range from the start of the first chunk that it touches to the end of the last."""
    if chunk == 1:
        return axis
    return range(axis[0] // chunk * chunk, min((axis[-1] // chunk + 1) * chunk, extent))


class LoopNestRule(Rule):
    """An Op whose kernel does the same wherever its box lies takes shorter loops."""

    def __init__(self, value: OpResult) -> None:
        self._op = value.op
        self._shapes = [each.shape for each in value.inputs]

    def reads(self, box: Box) -> Reads:
        loops = _loops_of(self._op, box)
        reads = {}
        for position, (access, shape) in enumerate(zip(self._op.reads, self._shapes, strict=True)):
            axes = zip(access.spans, shape, strict=True)
            reads[position] = tuple(loops[span.indices[0]] if span.indices else range(extent) for span, extent in axes)
        return reads

    def build(self, box: Box, operands: Operands) -> Value:
        loops = zip(self._op.indices, _loops_of(self._op, box), strict=True)
        indices = tuple(replace(index, extent=len(loop)) for index, loop in loops)
        return result(replace(self._op, indices=indices), *operands.values()).value


class ScatterRule(LoopNestRule):
    """A scatter keeps all of each axis that its positions address."""

    def cover(self, box: Box) -> Box:
        assert isinstance(self._op.kernel, Scatter)
        addressed = {lookup.index for lookup in self._op.kernel.lookups}
        axes = zip(self._op.kernel.written, box, strict=True)
        return tuple(range(self._op.extents[index]) if index in addressed else axis for index, axis in axes)


def _loops_of(op: Op, box: Box) -> Box:
    """Return the range of each of an Op's indices that makes this box of its result."""
    by_index = dict(zip(op.writes[0].axes, box, strict=True))
    return tuple(by_index.get(number, range(extent)) for number, extent in enumerate(op.extents))


class EinsumRule(Rule):
    """An einsum of many operands gets the paths that suit its new extents."""

    def __init__(self, value: PathAlternatives) -> None:
        assert isinstance(value.key, Network)
        self._network = value.key
        self._views = value.operands
        self._dtype = value.dtype

    def reads(self, box: Box) -> Reads:
        loops = self._loops(box)
        reads = {}
        for position, (view, names) in enumerate(zip(self._views, self._network.operands, strict=True)):
            by_axis = {axis: loops[name] for axis, name in zip(view.axes, names, strict=True) if name is not None}
            reads[position] = tuple(by_axis.get(axis, range(extent)) for axis, extent in enumerate(view.value.shape))
        return reads

    def build(self, box: Box, operands: Operands) -> Value:
        extents = tuple((name, len(loop)) for name, loop in self._loops(box).items())
        views = [View(value, self._views[position].axes) for position, value in operands.items()]
        return contract(replace(self._network, extents=extents), views, self._dtype).value

    def _loops(self, box: Box) -> dict[str, range]:
        by_name = dict(zip(self._network.output, box, strict=True))
        return {name: by_name.get(name, range(extent)) for name, extent in self._network.extents}


class JoinRule(Rule):
    """A concatenation keeps only the operands that the box meets."""

    def __init__(self, value: OpResult) -> None:
        assert isinstance(value.op.kernel, Join)
        self._join = value.op.kernel
        self._accesses = value.op.reads

    def reads(self, box: Box) -> Reads:
        reads = {}
        for position, access in enumerate(self._accesses):
            read = tuple(self._range_read(span, box) for span in access.spans)
            if all(read):
                reads[position] = read
        return reads

    def build(self, box: Box, operands: Operands) -> Value:
        views = [View(value, self._join.operands[position]) for position, value in operands.items()]
        if len(views) == 1 and views[0].dtype == self._join.dtype:
            return materialise(views[0]).value
        return concatenate(views, self._join.axis, self._join.dtype).value

    @staticmethod
    def _range_read(span: Span, box: Box) -> range:
        if not isinstance(span, Clipped):
            return box[span.indices[0]] if span.indices else range(1)
        inside = clip_range(box[span.index], span.start, span.start + span.extent)
        return shift_range(inside, -span.start)


class PasteRule(Rule):
    """An assignment keeps only the patches that show in the box."""

    def __init__(self, value: OpResult) -> None:
        self._patches = patches_of(View.of(value))

    def cover(self, box: Box) -> Box:
        """Fill the gaps of a strided box, along each axis on which a patch is strided too."""
        strided = {axis for region, _ in self._patches for axis, part in enumerate(region) if part.step > 1}
        return tuple(range(part[0], part[-1] + 1) if axis in strided else part for axis, part in enumerate(box))

    def reads(self, box: Box) -> Reads:
        reads = {}
        for position, shown in self._shown(box).items():
            region, view = self._patches[position]
            by_axis = dict(zip(view.axes, _within(shown, region), strict=True))
            extents = enumerate(view.value.shape)
            reads[position] = tuple(by_axis[axis] if extent > 1 else range(1) for axis, extent in extents)
        return reads

    def build(self, box: Box, operands: Operands) -> Value:
        patches = [
            Patch(_within(shown, box), View(operands[position], self._patches[position].view.axes))
            for position, shown in self._shown(box).items()
        ]
        return materialise(paste(shape_of(box), patches)).value

    def _shown(self, box: Box) -> dict[int, Box]:
        """Return what each patch has of the box, unless that is nothing or a later patch hides it."""
        shown: dict[int, Box] = {}
        for position, (region, _) in enumerate(self._patches):
            common = tuple(map(_common_range, region, box))
            if all(common):
                shown = {earlier: part for earlier, part in shown.items() if not covers(common, part)}
                shown[position] = common
        return shown


def _common_range(one: range, other: range) -> range:
    """Return the positions that two ranges share. At most one of them is strided."""
    strided, plain = (one, other) if one.step > 1 else (other, one)
    return clip_range(strided, plain.start, plain.stop)


def _within(inner: Box, outer: Box) -> Box:
    """Return where a box lies in an array that holds another."""
    return tuple(
        progression((part.start - held.start) // held.step, len(part), part.step // held.step)
        for part, held in zip(inner, outer, strict=True)
    )


def shift_range(axis: range, by: int) -> range:
    """Return the range with this number added to each position."""
    return progression(axis.start + by, len(axis), axis.step)


class RollRule(Rule):
    """A roll reads the box from where it lay before. It still rolls the axes that the box has whole."""

    def __init__(self, value: OpResult) -> None:
        self._spans = value.op.reads[0].spans

    def reads(self, box: Box) -> Reads:
        read = list(box)
        for span in self._spans:
            if isinstance(span, Cyclic) and len(box[span.index]) < span.extent:
                read[span.index] = shift_range(box[span.index], -span.shift)
        return {0: tuple(read)}

    def build(self, box: Box, operands: Operands) -> Value:
        view = View.of(operands[0])
        rolled = [span for span in self._spans if isinstance(span, Cyclic) and len(box[span.index]) == span.extent]
        return roll(view, [span.shift for span in rolled], [span.index for span in rolled]).value


class ReshapeRule(Rule):
    """A reshape is cut only where a row of its result and a row of its operand both start.

    Axes that it neither splits nor merges may be cut anywhere.
    """

    def __init__(self, value: OpResult) -> None:
        self._op = value.op
        self._spans = value.op.reads[0].spans

    def cover(self, box: Box) -> Box:
        covered = list(box)
        for span in self._spans:
            if isinstance(span, Flattened):
                run = _aligned_run(span, box)
                for index, axis in zip(span.over, _rows_of(run, span.extents), strict=True):
                    covered[index] = axis
        return tuple(covered)

    def reads(self, box: Box) -> Reads:
        read: list[range] = []
        for span in self._spans:
            if isinstance(span, Flattened):
                read += _rows_of(_aligned_run(span, box), span.shape)
            else:
                read.append(box[span.indices[0]] if span.indices else range(1))
        return {0: tuple(read)}

    def build(self, box: Box, operands: Operands) -> Value:
        shape = shape_of(box)
        spans = []
        for span, axes in zip(self._spans, self._op.reads[0].axes, strict=True):
            if isinstance(span, Flattened):
                extents = tuple(shape[index] for index in span.over)
                span = Flattened(span.over, extents, operands[0].shape[axes.start : axes.stop])
            spans.append(span)
        roles = [index.role for index in self._op.indices]
        return move(Primitive.RESHAPE, operands[0], shape, spans, Move(), roles).value


def _aligned_run(span: Flattened, box: Box) -> range:
    """Return the row-major positions around the box that are whole rows both before and after the reshape."""
    strides = row_major_strides(span.extents)
    first = sum(box[index][0] * stride for index, stride in zip(span.over, strides, strict=True))
    last = sum(box[index][-1] * stride for index, stride in zip(span.over, strides, strict=True))
    unit = math.lcm(math.prod(span.extents[1:]), math.prod(span.shape[1:]))
    return range(first // unit * unit, (last // unit + 1) * unit)


def _rows_of(run: range, shape: Shape) -> Box:
    """Return the box of whole rows that has these row-major positions."""
    row = math.prod(shape[1:])
    return range(run.start // row, run.stop // row), *whole(shape[1:])


class StencilRule(Rule):
    """A stencil runs on a window of its grid, as far around the box as all its time steps reach.

    The cells that go wrong at the window's new edges lie outside the box.
    """

    def __init__(self, value: OpResult) -> None:
        assert isinstance(value.op.kernel, Round)
        self._op = value.op
        self._round = value.op.kernel

    def cover(self, box: Box) -> Box:
        return tuple(range(axis[0], axis[-1] + 1) for axis in box)

    def size(self, box: Box) -> int:
        return volume(self._window(box))

    def reads(self, box: Box) -> Reads:
        window = self._window(box)
        reads = {}
        for position, access in enumerate(self._op.reads):
            reads[position] = tuple(window[span.indices[0]] if span.indices else range(1) for span in access.spans)
        return reads

    def build(self, box: Box, operands: Operands) -> Value:
        window = self._window(box)
        domain = self._round.domain
        axes = tuple(axis.window(cells.start, len(cells)) for axis, cells in zip(domain.axes, window, strict=True))
        grid, *coefficients = map(View, operands.values(), self._round.operands)
        advanced = stencil(replace(domain, axes=axes), grid, coefficients, self._round.steps)
        starts = (0 if index is None else window[index].start for index in self._op.writes[0].axes)
        return slice_value(advanced.value, [shift_range(axis, -start) for axis, start in zip(box, starts, strict=True)])

    def _window(self, box: Box) -> Box:
        """Return the cells that the box depends on, along each axis of the grid."""
        *cells, _ = _loops_of(self._op, box)
        reaches = (self._round.halo(n).reach(axis.start, axis.stop, self._round.steps) for n, axis in enumerate(cells))
        return tuple(range(int(start), int(stop)) for start, stop in reaches)


class WindowRule(Rule):
    """Sliding windows, or a reduction of them, keep the windows at the box's positions."""

    def __init__(self, value: OpResult) -> None:
        self._value = value
        self._sliding = Sliding.behind(value)
        self._rank = len(self._sliding.positions)

    def cover(self, box: Box) -> Box:
        return box[: self._rank] + whole(self._value.shape[self._rank :])

    def reads(self, box: Box) -> Reads:
        return {0: self._sliding.covered(box[: self._rank])}

    def build(self, box: Box, operands: Operands) -> Value:
        return crop_windows(self._value, box[: self._rank], operands[0])
