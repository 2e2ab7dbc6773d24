"""An Op that the library lacks needs only its kernel and its description, and a new kind of span only its class."""

from dataclasses import dataclass

import numpy as np
import pytest
from arrays import sample
from hypothesis import given, settings
from hypothesis import strategies as st
from places import Place
from plans import plan_within, schedule_of
from programs import machines

import daskmap as dm
from daskmap.api.tensor import view_of
from daskmap.kernels.arrays import namespace, on_gpu
from daskmap.program.access import Access
from daskmap.program.op import Combine, Op, Role, Write, make_indices
from daskmap.program.spans import Affine, Interval, Span
from daskmap.program.values import results

FLOAT = np.dtype("float64")
INTEGER = np.dtype("int64")
ROWS_THEN_REDUCED = [Role.PARALLEL, Role.REDUCED]


def tensors_of(op, *operands):
    return [dm.Tensor(each) for each in results(op, [operand.value for operand in operands])]


def made_by_workers(array):
    """Such an input can be read a round at a time."""
    return dm.from_function(array.__getitem__, array.shape, array.dtype)


def count_rounds(plan):
    return max(np.prod(mapping.rounds) for mapping in schedule_of(plan).mappings)


def sum_and_sum_of_squares(box, tile):
    return tile.sum(1), (tile * tile).sum(1)


def moments(x):
    """Two results that one ufunc merges, each apart."""
    view = view_of(x)
    indices = make_indices(view.shape, ROWS_THEN_REDUCED)
    writes = Write((0,), FLOAT), Write((0,), FLOAT)
    op = Op("moments", indices, (view.access([0, 1]),), writes, sum_and_sum_of_squares, Combine("add"), flops=3)
    return tensors_of(op, view)


def largest_and_its_place(box, tile):
    return tile.max(1), tile.argmax(1) + box[1].start


def keep_the_larger(first, second):
    """Of equal values, the earlier one wins, whichever part it came from."""
    xp = namespace(on_gpu(first[0]))
    is_first = (first[0] > second[0]) | ((first[0] == second[0]) & (first[1] < second[1]))
    return tuple(xp.where(is_first, ours, theirs) for ours, theirs in zip(first, second, strict=True))


def max_and_argmax(x):
    """Two results, of two dtypes, that can only merge together."""
    view = view_of(x)
    indices = make_indices(view.shape, ROWS_THEN_REDUCED)
    writes = Write((0,), FLOAT), Write((0,), INTEGER)
    op = Op("argmax", indices, (view.access([0, 1]),), writes, largest_and_its_place, Combine(keep_the_larger), flops=2)
    return tensors_of(op, view)


def upper_triangle(box, tile):
    """Return the R of the tile's QR. Rows of zeros make it square, and its diagonal is made positive."""
    xp = namespace(on_gpu(tile))
    columns = tile.shape[1]
    r = xp.linalg.qr(xp.concatenate([tile, xp.zeros((columns, columns))]), mode="r")
    return r * xp.where(xp.diagonal(r) < 0, -1, 1)[:, None]


def stack_triangles(first, second):
    xp = namespace(on_gpu(first[0]))
    return (upper_triangle(None, xp.concatenate([first[0], second[0]])),)


def tall_skinny_r(x):
    """TSQR's reduction: a result that must stay in one piece while it merges."""
    view = view_of(x)
    rows, columns = view.shape
    indices = make_indices((rows, columns, columns), [Role.REDUCED, Role.WHOLE, Role.WHOLE])
    writes = (Write((2, 1), FLOAT),)
    op = Op("tsqr", indices, (view.access([0, 1]),), writes, upper_triangle, Combine(stack_triangles), flops=2)
    return tensors_of(op, view)


REDUCTIONS = {moments: lambda x: [x.sum(1), (x * x).sum(1)], max_and_argmax: lambda x: [x.max(1), x.argmax(1)]}


@pytest.mark.parametrize("shape", [(1, 4096), (3, 500), (50, 7)], ids=str)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_several_results_merge_across_devices(place, reduction, shape):
    x = sample(shape)
    place.check(reduction(x), REDUCTIONS[reduction](x))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_several_results_keep_their_earlier_rounds(place, reduction):
    x = sample((2, 4096))
    tensors = reduction(made_by_workers(x))
    assert count_rounds(dm.plan(*tensors, into="client", memory=4000, **place.options)) >= 3
    place.check(tensors, REDUCTIONS[reduction](x), memory=4000)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.sampled_from(list(REDUCTIONS)), st.integers(1, 9), st.integers(1, 300), machines(), st.floats(0.2, 1))
def test_several_results_are_right_on_any_machine_and_within_any_budget(reduction, rows, columns, machine, share):
    x = sample((rows, columns))
    place = Place(machine=machine)
    tensors = reduction(made_by_workers(x))
    asked = int(share * dm.plan(*tensors, into="client", **place.options).peak_bytes)
    _, budget = plan_within(asked, *tensors, into="client", **place.options)
    place.check(tensors, REDUCTIONS[reduction](x), spreads=False, memory=budget)


def test_one_of_several_results_can_be_used_alone(tiling):
    x = sample((6, 300))
    _, positions = max_and_argmax(x)
    tiling.check(positions[::2] * 2, x.argmax(1)[::2] * 2)


@pytest.mark.parametrize("memory", [None, 9000], ids=["at once", "in rounds"])
def test_triangles_merge_whole(place, memory):
    x = sample((2000, 5))
    plan, run = place.run(tall_skinny_r(made_by_workers(x)), memory=memory)
    assert (count_rounds(plan) > 1) == (memory is not None)
    np.testing.assert_allclose(run.results[0], np.linalg.cholesky(x.T @ x).T, atol=1e-10)


@pytest.mark.parametrize(
    ("writes", "combine", "message"),
    [
        ([(0,)], None, "a reduced index needs a Combine"),
        ([(0,), ()], Combine("add"), "each write needs every parallel index"),
        ([(0,), (0, 1)], Combine("add"), "and no reduced one"),
        ([(0,), (0,)], Combine("add", (FLOAT,)), "1 dtypes for 2 writes"),
    ],
)
def test_an_op_whose_parts_cannot_merge_is_refused(writes, combine, message):
    indices = make_indices((4, 4), ROWS_THEN_REDUCED)
    writes = tuple(Write(axes, FLOAT) for axes in writes)
    with pytest.raises(ValueError, match=message):
        Op("mine", indices, (Access.along([0, 1]),), writes, sum_and_sum_of_squares, combine)


@dataclass(frozen=True)
class Window(Span):
    """Reads `width` elements from the index on."""

    index: int
    width: int

    @property
    def indices(self):
        return (self.index,)

    def segments(self, lo, hi):
        return [(Interval(lo[self.index], hi[self.index] + self.width - 1),)]

    def longest(self, lengths, parts):
        return lengths[self.index] + self.width - 1


def sum_windows(box, tile):
    rows = len(box[0])
    return sum(tile[start : start + rows] for start in range(len(tile) - rows + 1))


def moving_sums(x, width):
    view = view_of(x)
    rows, columns = view.shape
    read = Access((Window(0, width), Affine(1)))
    op = Op("moving sum", make_indices((rows - width + 1, columns)), (read,), (Write((0, 1), FLOAT),), sum_windows)
    return tensors_of(op, view)[0]


def moving_sums_by_numpy(x, width):
    return np.lib.stride_tricks.sliding_window_view(x, width, axis=0).sum(-1)


@pytest.mark.parametrize("shape", [(200, 1), (40, 30)], ids=str)
def test_a_new_span_is_one_class(place, shape):
    x = sample(shape)
    place.check(moving_sums(dm.asarray(x) * 2, 9) + 1, moving_sums_by_numpy(x * 2, 9) + 1)


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 12), machines())
def test_a_new_span_is_planned_and_run_on_any_machine(rows, columns, width, machine):
    x = sample((rows + width - 1, columns))
    tensor = moving_sums(made_by_workers(x), width).sum(1)
    Place(machine=machine).check(tensor, moving_sums_by_numpy(x, width).sum(1), spreads=False)
