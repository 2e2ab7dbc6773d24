"""`einsum`, `matmul` and `tensordot` are NumPy's."""

import itertools

import numpy as np
import opt_einsum
import pytest
from arrays import sample, seq
from paths import data_lines
from places import PLACES, slow_unless
from plans import labels_of

import daskmap as dm

DTYPES = ["bool", "int8", "uint8", "int64", "float16", "float32", "float64", "complex64", "complex128"]


@pytest.mark.parametrize("place", slow_unless(PLACES, ["alone"]), indirect=True)
@pytest.mark.parametrize("line", data_lines("einsum_cases.txt"))
def test_public_einsum_cases_match_numpy(place, line):
    subscripts, *shapes = line.split()
    arrays = [sample(() if s == "-" else tuple(map(int, s.split("x"))), seed=n) for n, s in enumerate(shapes)]
    result = dm.einsum(subscripts, *arrays)
    only_transposes = labels_of(dm.plan(result)) == ["load"]
    cuttable = not only_transposes and max(array.size for array in arrays) > 1
    place.check(result, np.einsum(subscripts, *arrays), spreads=cuttable)


@pytest.mark.slow
@pytest.mark.parametrize("line", data_lines("tccg.txt"))
def test_tccg_contractions_match_numpy_at_uneven_sizes(place, line):
    subscripts = line.split()[0]
    extents = dict(zip("abcdefg", (5, 3, 7, 4, 3, 5, 2), strict=True))
    terms = subscripts.partition("->")[0].split(",")
    arrays = [sample(tuple(extents[name] for name in term), seed=n) for n, term in enumerate(terms)]
    # With free tasks, tiles this small are scattered and merged as large ones would be.
    finely = {"machine": dm.Machine.from_client(place.client, task_seconds=0)} if place.client else {}
    run = place.check(dm.einsum(subscripts, *arrays), np.einsum(subscripts, *arrays), **finely)
    if place.client:
        assert run.devices_used == len(place.client.nthreads())
        assert run.inter_node_bytes + run.intra_node_bytes > 0


@pytest.mark.parametrize("place", slow_unless(["3x2 in-process", "2x2 cluster"], ["3x2 in-process"]), indirect=True)
@pytest.mark.parametrize(("first", "second"), list(itertools.combinations_with_replacement(DTYPES, 2)))
def test_dtypes_are_numpys_when_the_inner_axis_is_cut(first, second, place):
    a, b = sample((1, 9), first), sample((9, 1), second)
    three = dm.einsum("ij,jk,jl->", a, b, b, optimize="greedy")
    place.check([dm.matmul(a, b), three], [a @ b, np.einsum("ij,jk,jl->", a, b, b)])


def test_intermediates_have_the_dtype_of_the_whole_einsum(tiling):
    a, c = np.full((4, 4), 100, np.int8), np.ones((4, 40))
    tiling.check(dm.einsum("ij,jk,kl->il", a, a, c, optimize=[(0, 1), (0, 1)]), np.full((4, 40), 160_000.0))


def test_dtype_and_casting_arguments(tiling):
    a, b = np.full((3, 5), 100, np.int8), seq(5, 4) / 3
    tiling.check(dm.einsum("ij,kj", a, a, dtype=np.int64), np.einsum("ij,kj", a, a, dtype=np.int64))
    unsafe = {"dtype": np.int32, "casting": "unsafe"}
    tiling.check(dm.einsum("ij,jk", a, b, **unsafe), np.einsum("ij,jk", a, b, **unsafe))
    with pytest.raises(TypeError, match="operand 1 cannot be cast from float64 to float32"):
        dm.einsum("ij,jk", a, b, dtype=np.float32)


def test_interleaved_form(tiling):
    a, b = seq(2, 3, 4), seq(4, 5)
    for arguments in [
        (a, [0, 1, 2], b, [2, 3], [3, 0]),
        (a, [..., 30], b, [30, 4]),
        (a, [11, 9, 2], b, [2, 10]),
        (a, [np.int64(0), ...], [...]),
    ]:
        tiling.check(dm.einsum(*arguments), np.einsum(*arguments))


def test_implicit_output_puts_capitals_first_and_spaces_mean_nothing(tiling):
    a, b = seq(2, 3), seq(3, 4)
    tiling.check([dm.einsum("aj,jB", a, b), dm.einsum(" i j , jk -> k i", a, b)], [(a @ b).T] * 2)


@pytest.mark.slow
def test_more_indices_than_letters(tiling):
    matrices = [np.array([[1.0, n % 2], [0, 1]]) for n in range(60)]
    subscripts = ",".join(opt_einsum.get_symbol(n) + opt_einsum.get_symbol(n + 1) for n in range(60))
    tiling.check(dm.einsum(subscripts, *matrices), np.array([[1.0, 30], [0, 1]]))


@pytest.mark.parametrize(
    "optimize",
    [
        False,
        "greedy",
        "optimal",
        "dp",
        ("greedy", 10**6),
        [(1, 2), (0, 1)],
        ["einsum_path", (0, 1, 2)],
        opt_einsum.BranchBound(),
    ],
    ids=lambda given: str(given).partition(" object")[0],
)
def test_optimize_takes_numpys_and_opt_einsums_forms(optimize):
    a, b, c = seq(2, 30), seq(30, 4), seq(4, 5)
    np.testing.assert_array_equal(dm.einsum("ij,jk,kl->il", a, b, c, optimize=optimize).compute(), a @ b @ c)


def test_a_given_path_is_followed():
    a, b, c = seq(2, 30), seq(30, 4), seq(4, 50)
    assert labels_of(dm.plan(dm.einsum("ij,jk,kl->il", a, b, c)))[0] == "ij,jk->ik"
    assert labels_of(dm.plan(dm.einsum("ij,jk,kl->il", a, b, c, optimize=[(1, 2), (0, 1)])))[0] == "jk,kl->jl"


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(3, 0), (0, 4)]),
        ("ij,jk", [(0, 3), (3, 4)]),
        ("i,j->i", [(4,), (0,)]),
        ("ii", [(0, 0)]),
        ("i,i", [(1,), (0,)]),
    ],
)
def test_empty_axes(place, subscripts, shapes):
    arrays = [sample(shape) for shape in shapes]
    place.check(dm.einsum(subscripts, *arrays), np.einsum(subscripts, *arrays), spreads=False)


@pytest.mark.parametrize(
    "shapes",
    [[(5,), (5,)], [(5,), (5, 3)], [(4, 5), (5,)], [(2, 1, 4, 5), (3, 5, 2)], [(5,), (2, 5, 3)], [(3, 1), (1, 4)]],
)
def test_matmul(tiling, shapes):
    a, b = map(sample, shapes)
    tiling.check([dm.matmul(a, b), a @ dm.asarray(b)], [a @ b] * 2)


@pytest.mark.parametrize("axes", [0, 1, (2, 0), ([0, 2], [1, 0]), ([-1], [-3]), ((), ())])
def test_tensordot(tiling, axes):
    a, b = seq(3, 2, 4), seq(4, 3, 5)
    tiling.check(dm.tensordot(a, b, axes), np.tensordot(a, b, axes))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dm.einsum("ij,jk", seq(2, 3), seq(4, 5)), r"index 'j' has size 3 in operand 0.* size 4 in operand 1"),
        (lambda: dm.einsum("...j,...j", seq(2, 3), seq(4, 3)), r"broadcast axis -1 has size 2 in operand 0.* size 4"),
        (lambda: dm.einsum("ij,jk", seq(2, 3)), "subscripts for 2 operands, but 1 were given"),
        (lambda: dm.einsum("ijk", seq(2, 3)), "operand 0 has 2 axes.* name 3"),
        (lambda: dm.einsum("i", seq(2, 3)), "operand 0 has 2 axes.* name 1"),
        (lambda: dm.einsum("ij->k", seq(2, 3)), "index 'k', which no operand has"),
        (lambda: dm.einsum("ij->ii", seq(2, 3)), "index 'i' more than once"),
        (lambda: dm.einsum("...j->j", seq(2, 3)), "the output needs '...' too"),
        (lambda: dm.einsum("i.j", seq(2, 3)), "unexpected '.'"),
        (lambda: dm.einsum("i1", seq(2, 3)), "unexpected '1'"),
        (lambda: dm.einsum("ij->i->j", seq(2, 3)), "unexpected '-'"),
        (lambda: dm.einsum(seq(2), [-1]), "non-negative"),
        (lambda: dm.einsum("i,i,i", *[seq(2)] * 3, optimize=[(0, 1)]), "leaves 2 operands"),
        (lambda: dm.einsum("i,i,i", *[seq(2)] * 3, optimize=[(0, 3)]), "among the 3 left"),
        (lambda: dm.einsum("i,i,i", *[seq(2)] * 3, optimize="best"), "'best' not found"),
        (lambda: dm.matmul(seq(2), 3.0), "operand 1 is a scalar"),
        (lambda: dm.matmul(seq(2, 3, 4), seq(5, 4, 2)), "has size 2 in operand 0.* size 5 in operand 1"),
        (lambda: dm.tensordot(seq(2, 3), seq(4, 5), 1), "axis 1 of operand 0.* size 3.* axis 0 of operand 1.* size 4"),
        (lambda: dm.tensordot(seq(2, 3), seq(3, 5), 3), "cannot sum over 3 axes"),
        (lambda: dm.tensordot(seq(2, 3), seq(3, 5), ([1], [2])), "axes of operand 1"),
    ],
)
def test_mistakes_raise_when_the_expression_is_built(build, message):
    with pytest.raises(ValueError, match=message):
        build()
