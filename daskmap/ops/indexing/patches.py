"""Assignments to slices. A tensor that has been assigned to is a stack of patches, which one Op pastes together.

A further assignment adds a patch to the stack, and so takes no further pass over the tensor. Patches that lie side by
side, as a loop over rows leaves them, are pasted into larger ones first.
"""

from collections.abc import Sequence
from typing import NamedTuple

from daskmap.kernels.indexing.paste import Paste
from daskmap.program.access import Access
from daskmap.program.box import Box, Shape, shape_of, whole
from daskmap.program.index_spans import Placed
from daskmap.program.op import Op, Write, make_indices
from daskmap.program.spans import Affine, Span
from daskmap.program.values import OpResult, View, result

_MAX_PATCHES = 24
"""The mapper's work grows with the operands of a step, so a higher stack is pasted, and starts a new one."""
_MERGED_PATCHES = 8
"""So many patches in a row become one."""


class Patch(NamedTuple):
    """A value for a region of a tensor. It has the region's rank, and broadcasts to its shape."""

    region: Box
    view: View


def broadcast(view: View, shape: Shape) -> View:
    """Return a view of this rank, repeated along its axes of extent 1 up to this shape."""
    return paste(shape, [Patch(whole(shape), view)])


def overwrite(view: View, patch: Patch) -> View:
    """Return the view with a patch of its own dtype on top."""
    if not all(patch.region):
        return view
    patches = patches_of(view)
    if len(patches) >= _MAX_PATCHES:
        patches = [Patch(whole(view.shape), view)]
    patches = [each for each in patches if not covers(patch.region, each.region)]
    patches.append(patch)
    while merged := _merge_neighbours(patches[-_MERGED_PATCHES:]):
        patches[-_MERGED_PATCHES:] = [merged]
    if patches[-1].region == whole(view.shape):
        del patches[:-1]
    return paste(view.shape, patches)


def patches_of(view: View) -> list[Patch]:
    """Return the patches that make up the view, from the bottom up. If it was not pasted, it is the only one."""
    value = view.value
    if isinstance(value, OpResult) and isinstance(value.op.kernel, Paste) and view.axes == View.of(value).axes:
        views = map(View, value.inputs, value.op.kernel.operands)
        return list(map(Patch, value.op.kernel.regions, views))
    return [Patch(whole(view.shape), view)]


def covers(outer: Box, inner: Box) -> bool:
    """Return whether the first box has every element of the second, which is not empty."""
    return all(
        part[0] in held and part[-1] in held and (len(part) == 1 or part[1] in held)
        for held, part in zip(outer, inner, strict=True)
    )


def _merge_neighbours(patches: Sequence[Patch]) -> Patch | None:
    """Return the patches as one, if there are enough of them, of one shape, and end to end along one axis."""
    first = patches[0]
    if len(patches) < _MERGED_PATCHES or any(shape_of(each.region) != shape_of(first.region) for each in patches):
        return None
    differing = [axis for axis, part in enumerate(first.region) if any(each.region[axis] != part for each in patches)]
    if len(differing) != 1:
        return None
    (axis,) = differing
    length = len(first.region[axis])
    parts = sorted((each.region[axis] for each in patches), key=lambda part: part.start)
    joined = range(parts[0].start, parts[0].start + length * len(parts))
    if parts != [joined[start : start + length] for start in range(0, len(joined), length)]:
        return None
    # Along an axis on which they are all broadcast, so is their union.
    shape = [max(extents) for extents in zip(*(each.view.shape for each in patches), strict=True)]
    shape[axis] = len(joined)
    moved = []
    for region, view in patches:
        start = region[axis].start - joined.start
        moved.append(Patch(_with_range(whole(tuple(shape)), axis, range(start, start + length)), view))
    return Patch(_with_range(first.region, axis, joined), paste(tuple(shape), moved))


def _with_range(box: Box, axis: int, part: range) -> Box:
    return (*box[:axis], part, *box[axis + 1 :])


def paste(shape: Shape, patches: Sequence[Patch]) -> View:
    """Return the tensor of this shape that the patches make up. They have one dtype, and leave no gap."""
    if len(patches) == 1 and patches[0].view.shape == shape:
        return patches[0].view
    op = Op(
        label="assign" if len(patches) > 1 else "broadcast",
        indices=make_indices(shape),
        reads=tuple(_access(patch, shape) for patch in patches),
        writes=(Write(tuple(range(len(shape))), patches[0].view.dtype),),
        kernel=Paste(tuple(patch.region for patch in patches), tuple(patch.view.axes for patch in patches)),
    )
    return result(op, *(patch.view.value for patch in patches))


def _access(patch: Patch, shape: Shape) -> Access:
    spans: list[Span] = []
    for index, extent in zip(patch.view.value_indices(range(len(shape))), patch.view.value.shape, strict=True):
        if index is None or extent != len(patch.region[index]):
            spans.append(Affine(None))
        elif extent == shape[index]:
            spans.append(Affine(index))
        else:
            spans.append(Placed(index, patch.region[index].start, patch.region[index].step, extent))
    return Access(tuple(spans))
