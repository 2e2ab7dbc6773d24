"""The contraction of two tiles, with the copies that it takes."""

import itertools

import numpy as np
import pytest
from allocations import with_peak
from arrays import assert_same, sample
from contraction_cases import contractions
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

import daskmap as dm
from daskmap.kernels import contraction, transpose
from daskmap.kernels.contraction import Contract, routes, small


@settings(max_examples=500)
@given(contractions())
def test_the_local_contraction_matches_numpy_for_any_strides(contraction):
    box, operands, output, arrays, expected = contraction
    assert_same(Contract(operands, output, expected.dtype)(box, *arrays)[()], expected)


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["a", "b", "ab", "ac", "ac", "bc", "abc"]), max_size=3),
    st.sampled_from(["f4", "f8"]),
    st.randoms(),
)
def test_generated_contractions_and_transposes_match_numpy_for_any_strides(more_roles, dtype, random):
    """A role says which of the operands a and b, and the result c, have an index."""
    roles = ["ac", "bc", "ab", *more_roles]
    extents = [random.choice(each) for each in [(9, 16, 21), (4, 19), (5, 33), *[(2, 4)] * len(more_roles)]]
    a, b, c = (random.sample(own := [n for n, role in enumerate(roles) if x in role], len(own)) for x in "abc")
    arrays = [sample([extents[n] + 1 for n in term], dtype) for term in (a, b)]
    arrays = [x[tuple(random.choice([slice(1, None), slice(None, 0, -1)]) for _ in x.shape)] for x in arrays]
    arrays = [x.copy() if random.random() < 0.7 else x for x in arrays]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transpose, "MIN_GENERATED_SIZE", 0)
        patch.setattr(routes, "MIN_GETT_ELEMENTS", random.choice([0, 0, 1e9]))
        patch.setattr(routes, "MIN_GETT_PRODUCT_ELEMENTS", 0)
        patch.setattr(small, "MAX_ELEMENTS", random.choice([0, 0, 0, 1e9]))
        patch.setattr(contraction, "plan_small_gemm", small.plan_small_gemm.__wrapped__)
        result = Contract((tuple(a), tuple(b)), tuple(c), np.dtype(dtype))(tuple(map(range, extents)), *arrays)
    assert_same(result, np.einsum(arrays[0], a, arrays[1], b, c))


@pytest.mark.parametrize("subscripts", ["km,kn->mn", "ambk,kbn->nam"])
def test_threads_share_a_large_thin_contraction(subscripts, device):
    extents = {"m": 9001, "n": 12, "k": 120 if len(subscripts) < 10 else 10, "a": 4, "b": 3}
    a, b = (sample([extents[index] for index in term]) for term in subscripts.partition("->")[0].split(","))
    with threadpool_limits(3):
        assert_same(dm.einsum(subscripts, device.put(a), b).compute(), np.einsum(subscripts, a, b))


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "c8", "c16"])
def test_threads_share_a_blocked_copy(dtype):
    source = sample((3, 70, 41, 67), dtype).transpose(2, 3, 0, 1)
    with threadpool_limits(2):
        transpose.copy(source, target := np.empty(source.shape, dtype))
    assert_same(target, source)


@pytest.mark.parametrize(
    ("subscripts", "order"),
    [
        *itertools.product(
            ["ab,bx->ax", "ba,bx->xa", "abc,cx->abx", "abc,ax->xbc", "abc,bx->axc", "abc,bcx->ax", "abc,bc->ac"], "CF"
        ),
        ("abc,acx->abx", "C"),
        ("abc,axc->bx", "C"),
    ],
)
def test_no_operand_is_copied_where_the_strides_allow(subscripts, order):
    first, second = subscripts.partition("->")[0].split(",")
    extents = dict.fromkeys("abc", 1000 if len(first) == 2 else 100) | {"x": 2}
    large, small = (np.asarray(sample(tuple(map(extents.get, term))), order=order) for term in (first, second))
    expression = dm.einsum(subscripts, large, small)
    expression.compute()
    result, peak = with_peak(expression.compute)
    assert peak < large.nbytes / 4
    assert_same(result, np.einsum(subscripts, large, small))
