"""A contraction adds into a total that lies at any strides."""

import numpy as np
import pytest
from allocations import with_peak
from arrays import assert_same, sample
from contraction_cases import contractions
from hypothesis import given, settings
from hypothesis import strategies as st
from targets import needs_gpu
from threadpoolctl import threadpool_limits

from daskmap.kernels.contraction import Contract
from daskmap.kernels.contraction.accumulation import Accumulation
from daskmap.kernels.transfer import to_device

ON_EITHER = pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=[pytest.mark.gpu, needs_gpu])])


def placed(array, gpu):
    """The array on that device, with its axes in the same order in memory."""
    if not gpu:
        return array
    order = np.argsort(array.strides)[::-1]
    return to_device(array.transpose(order).copy(), gpu).transpose(np.argsort(order).tolist())


def check(kernel, box, arrays, product, factor, overwrites, gpu, order=None, padding=1):
    """The total is a transposed block of a larger array, whose other elements must stay as they are."""
    order = list(range(product.ndim)) if order is None else order
    memory = np.asarray(sample([product.shape[axis] + padding for axis in order], product.dtype, seed=7))

    def block_of(array):
        return array.transpose(np.argsort(order).tolist())[(*map(slice, product.shape), ...)]

    factor = product.dtype.type(factor)
    expected = memory.copy()
    block_of(expected)[...] = factor * product if overwrites else block_of(memory) + factor * product
    if overwrites and product.dtype.kind in "fc":
        block_of(memory)[...] = np.nan
    memory = to_device(memory, gpu)
    kernel.add_into(block_of(memory), factor, box, *(placed(each, gpu) for each in arrays), overwrites=overwrites)
    assert_same(to_device(memory, gpu=False)[()], expected)


@ON_EITHER
def test_any_contraction_adds_into_a_total_at_any_strides(gpu):
    @settings(max_examples=25 if gpu else 150)
    @given(contractions(), st.sampled_from([1, -1, 3]), st.booleans(), st.integers(0, 1), st.randoms())
    def holds(contraction, factor, overwrites, padding, random):
        box, operands, output, arrays, product = contraction
        order = random.sample(range(product.ndim), product.ndim)
        check(Contract(operands, output, product.dtype), box, arrays, product, factor, overwrites, gpu, order, padding)

    holds()


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=[pytest.mark.gpu, needs_gpu, pytest.mark.slow])])
@pytest.mark.parametrize("dtype", ["?", "u1", "i4", "f4", "c16"])
@pytest.mark.parametrize(
    ("operands", "output", "extents"),
    [
        ([(0, 1)], (1, 0), (3, 4)),
        ([(0, 0)], (), (3,)),
        ([(), ()], (), ()),
        ([(0,), (1,)], (0, 1), (3, 4)),
        ([(0, 2), (2, 1)], (0, 1), (3, 4, 0)),
        ([(0, 2), (2, 1)], (0, 1), (0, 4, 2)),
        ([(0, 2), (2, 1)], (0, 1), (1, 4, 2)),
    ],
)
def test_degenerate_contractions_add_into_a_total(operands, output, extents, dtype, gpu):
    arrays = [np.asarray(sample([extents[label] for label in labels], dtype)) for labels in operands]
    product = np.asarray(np.einsum(*(each for pair in zip(arrays, operands, strict=True) for each in pair), output))
    kernel = Contract(tuple(operands), output, product.dtype)
    for factor, overwrites in [(1, False), (1, True), (2, False), (2, True)]:
        check(kernel, tuple(map(range, extents)), arrays, product, factor, overwrites, gpu)


def case_of(subscripts, dtype="f8", **extents):
    """The kernel, its box, its tiles and their product."""
    *terms, output = subscripts.replace("->", ",").split(",")
    arrays = [sample([extents[name] for name in term], dtype, seed) for seed, term in enumerate(terms)]
    *operands, labels = (tuple(map(list(extents).index, term)) for term in [*terms, output])
    product = np.einsum(subscripts, *arrays, optimize=True)
    return Contract(tuple(operands), labels, product.dtype), tuple(map(range, extents.values())), arrays, product


@pytest.mark.parametrize(("factor", "overwrites"), [(1, False), (-2, False), (1, True), (3, True)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("subscripts", "extents"),
    [
        ("ik,kj->ij", {"i": 1100, "j": 1000, "k": 260}),
        ("akic,kjbc->ijab", {"i": 13, "j": 14, "a": 81, "b": 75, "k": 3, "c": 11}),
        ("ia,jb->ijab", {"i": 13, "j": 14, "a": 81, "b": 75}),
    ],
)
def test_a_large_product_is_added_without_a_temporary(subscripts, extents, order, factor, overwrites):
    kernel, box, arrays, product = case_of(subscripts, **extents)
    total = np.full(product.shape, np.nan if overwrites else 1.0, order=order)

    def add():
        kernel.add_into(total, np.float64(factor), box, *arrays, overwrites=overwrites)

    with threadpool_limits(1):
        add()  # This compiles.
        _, peak = with_peak(add)
    assert peak < total.nbytes / 3
    np.testing.assert_array_equal(total, factor * product if overwrites else 1 + 2 * factor * product)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("overwrites", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize(
    ("subscripts", "order"),
    [
        ("ik,kj->ij", [0, 1]),
        ("ki,jk->ij", [1, 0]),
        ("bik,bkj->bij", [0, 2, 1]),
        ("bik,bkj->ibj", [0, 1, 2]),
        ("ik,k->i", [0]),
    ],
)
def test_cublas_scales_and_adds_as_it_stores(subscripts, order, dtype, overwrites, spy):
    extents = {name: extent for name, extent in {"b": 3, "i": 5, "j": 6, "k": 7}.items() if name in subscripts}
    passes = spy(Accumulation, "add")
    check(*case_of(subscripts, dtype, **extents), factor=-3, overwrites=overwrites, gpu=True, order=order)
    assert not passes
