import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from programs import contractions
from support import assert_same, sample

import daskmap as dm
from daskmap.kernels.contraction import Contract


@settings(max_examples=500)
@given(contractions())
def test_the_local_contraction_matches_numpy_for_any_strides(contraction):
    box, operands, output, arrays, expected = contraction
    assert_same(Contract(operands, output, expected.dtype)(box, *arrays)[()], expected)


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
    tracemalloc.start()
    result = expression.compute()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < large.nbytes / 4
    assert_same(result, np.einsum(subscripts, large, small))
