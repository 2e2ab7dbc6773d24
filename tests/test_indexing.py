"""Reading and assigning by any key, against NumPy."""

import numpy as np
from arrays import seq
from hypothesis import strategies as st
from places import Place
from plans import plan_within
from programs import DTYPES, for_any, machines

import daskmap as dm

SPREAD = Place(machine=dm.Machine(2, 2))
EXTENTS = st.sampled_from([5, 4, 7, 3, 2, 6, 9, 1, 1, 0])


def made_by_workers(array):
    return dm.from_function(array.__getitem__, array.shape, array.dtype)


@st.composite
def operands(draw, shape, dtype):
    """A Tensor, perhaps a transposed one, and its array. No two elements are equal, if the dtype allows."""
    array = np.asarray(seq(*shape) * draw(st.sampled_from([1, -1]))).astype(int).astype(dtype)
    order = draw(st.permutations(range(len(shape))))
    make = draw(st.sampled_from([made_by_workers, dm.asarray]))
    return make(array.transpose(order).copy()).transpose(np.argsort(order).tolist()).copy(), array


@st.composite
def keys(draw, shape, kinds=("positions", "slice", "mask", "integer", "new", "ellipsis")):
    """A valid key for a Tensor, and the same for an array."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    points = tuple(draw(st.lists(st.sampled_from([6, 3, 11, 1, 2, 0]), min_size=1, max_size=2)))
    entries = []
    axis = 0
    has_mask = False
    while axis < len(shape) and (not entries or draw(st.integers(0, 5))):
        kind = draw(st.sampled_from(kinds))
        extent = shape[axis]
        used = 1
        if kind == "positions" and extent:
            own = tuple(draw(st.sampled_from([n, n, 1])) for n in points[draw(st.sampled_from([0, 0, 1, 2])) :])
            entries.append(rng.integers(-extent, extent, own, dtype=draw(st.sampled_from(["int64", "int8"]))))
        elif kind == "mask" and not has_mask and not any(np.ndim(each) for each in entries):
            used = draw(st.integers(0, len(shape) - axis))
            entries.append(np.asarray(rng.random(shape[axis : axis + used]) < draw(st.sampled_from([0.6, 0.1, 1]))))
            points = (int(entries[-1].sum()),)
            has_mask = True
        elif kind == "integer" and extent:
            entries.append(draw(st.integers(-extent, extent - 1)))
        elif kind == "new":
            entries.append(None)
            used = 0
        elif kind == "ellipsis" and not any(each is ... for each in entries):
            entries.append(...)
            used = draw(st.integers(0, len(shape) - axis))
        else:
            entries.append(draw(st.slices(extent) | st.just(slice(None))))
        axis += used
    if any(each is ... for each in entries):
        entries += [slice(None)] * (len(shape) - axis)
    lazy = [dm.asarray(each) if isinstance(each, np.ndarray) and draw(st.booleans()) else each for each in entries]
    return tuple(lazy), tuple(entries)


def check_anywhere(draw, tensor, expected):
    """Check the tensor on a random machine, perhaps under a tight budget, and perhaps just a slice of it."""
    if draw(st.booleans()):
        _, part = draw(keys(expected.shape, ("slice", "integer")))
        tensor, expected = tensor[part], expected[part]
    place = Place(machine=draw(machines()))
    budget = None
    if draw(st.booleans()):
        peak = dm.plan(tensor, into="client", **place.options).peak_bytes
        _, budget = plan_within(max(peak // 2, 1), tensor, into="client", **place.options)
    place.check(tensor, expected, spreads=False, memory=budget)


SHAPES = st.lists(EXTENTS, min_size=1, max_size=4).map(tuple)


@for_any(st.data(), SHAPES, DTYPES, quick=25, slow=150)
def test_any_key_reads_as_in_numpy(data, shape, dtype):
    tensor, array = data.draw(operands(shape, dtype))
    lazy_key, key = data.draw(keys(shape))
    check_anywhere(data.draw, tensor[lazy_key], np.asarray(array[key]))


@for_any(st.data(), SHAPES, DTYPES, quick=15, slow=100)
def test_any_keys_assign_as_in_numpy(data, shape, dtype):
    tensor, array = data.draw(operands(shape, dtype))
    for _ in range(data.draw(st.integers(1, 3))):
        lazy_key, key = data.draw(keys(shape) | keys(shape, ("slice", "integer", "new")))
        target = np.shape(array[key])
        extents = [data.draw(st.sampled_from([n, n, 1])) for n in target[data.draw(st.sampled_from([0, 0, 1, 9])) :]]
        lazy_value, value = data.draw(operands(tuple(extents), data.draw(st.sampled_from([dtype, "int32"]))))
        array = array.copy()
        if dtype != "bool" and data.draw(st.integers(0, 3)) == 0:
            ufunc = data.draw(st.sampled_from([np.add, np.maximum, np.minimum, np.subtract]))
            ufunc.at(array, key, np.broadcast_to(value.astype(dtype), target).copy())
            ufunc.at(tensor, lazy_key, lazy_value.astype(dtype))
        else:
            array[key] = value
            tensor[lazy_key] = lazy_value
    check_anywhere(data.draw, tensor, array)
