"""Declaring a symmetry, what results infer from it, and how it passes through the rest of the library."""

import copy
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
import zarr
from allocations import with_peak
from arrays import assert_same
from clusters import own_cluster
from paths import GOLDEN
from places import Place, assert_cut
from symmetry_cases import allowed, assert_holds, in_miniature, random_array, symmetric_pair
from test_faults import kill_one

import daskmap as dm
from daskmap.ops.symmetry import steps

RNG = np.random.default_rng(0)
O, V = np.array([0, 1, 0, 2, 1, 0]), RNG.integers(3, size=17)  # noqa: E741
PAIRS = ((1, 0, 3, 2), 1)
ANTISYMMETRIC = [((1, 0, 2, 3), -1), ((0, 1, 3, 2), -1)]


def conserving(*charges, permutations=()):
    half = len(charges) // 2
    return dm.Symmetry(charges, [1] * half + [-1] * half, modulus=3, permutations=permutations)


def pair(*charges, permutations=(), dtype=float, seed=0):
    symmetry = conserving(*charges, permutations=permutations)
    return symmetric_pair(np.random.default_rng(seed), tuple(map(len, charges)), symmetry, dtype)


def labels_of(plan):
    return [step.op.label for step in plan._compiled.program.steps]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"charges": [0, 1]}, "an array for each axis"),
        ({"charges": [[0.5, -0.5]]}, "Double any that are halves"),
        ({"charges": [[0, 1], [[0, 1], [1, 0]]]}, "a column of charges for each factor"),
        ({"charges": [[0, 1]], "signs": [2]}, "1 or -1 for each of the 1 axes"),
        ({"charges": [[0, 1]], "modulus": [2, 2]}, "one for each of 1 factors"),
        ({"charges": [[0, 1]], "modulus": -2}, "0 for U"),
        ({"total": 1}, "none were given"),
        ({"permutations": [(1, 0)]}, r"a list of \(axes, sign\)"),
        ({"permutations": [((0, 0), 1)]}, "each axis once"),
        ({"permutations": [((1, 0), 0)]}, "must be 1 or -1"),
        ({"permutations": [((1, 2, 0), -1)]}, "x == -x"),
        ({"permutations": [((1, 0), 1), ((1, 0, 2), 1)]}, "different numbers of axes"),
        ({"charges": [[0, 1], [0, 1, 2]], "permutations": [((1, 0), 1)]}, "different extents"),
    ],
)
def test_a_malformed_symmetry_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        dm.Symmetry(**arguments)


def test_a_symmetry_must_suit_the_shape_and_the_limits():
    with pytest.raises(ValueError, match=r"for 2 axes, and the tensor has shape \(6,\)"):
        dm.zeros(6, symmetry=conserving(O, O))
    with pytest.raises(ValueError, match="6 charges for axis 1"):
        dm.symbol((6, 7), symmetry=conserving(O, O))
    with pytest.raises(TypeError, match=r"must be a daskmap\.Symmetry"):
        dm.asarray(np.eye(2), symmetry="symmetric")
    with pytest.raises(dm.LimitExceeded, match="permutations in one symmetry"):
        dm.Symmetry(permutations=[((*range(1, 12), 0), 1), ((1, 0, *range(2, 12)), 1)])
    with pytest.raises(dm.LimitExceeded, match="blocks in one symmetric tensor"):
        dm.symbol((5000,) * 4, symmetry=dm.Symmetry([np.arange(5000)] * 4))


def test_symmetries_are_equal_if_they_say_the_same():
    assert dm.Symmetry([O, V], [1, -1]) == dm.Symmetry([-2 * O + 1, 2 * V], total=1) != dm.Symmetry([O, V])
    assert dm.Symmetry(permutations=[*ANTISYMMETRIC, PAIRS]) == dm.Symmetry(permutations=ANTISYMMETRIC)
    assert dm.ones(3).symmetry is None


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: dm.asarray(array) * 1], ids=["array", "lazy"])
@pytest.mark.parametrize(
    ("element", "value", "message"),
    [
        ((0, 1), 0.5, r"element \[0, 1\]: its charges do not add up"),
        ((0, 1), np.nan, r"element \[0, 1\]: its charges do not add up"),
        ((0, 2), 99.0, r"element \[0, 2\]: the permutation \(1, 0\) makes it equal to minus \[2, 0\]"),
        ((3, 3), 1.0, r"element \[3, 3\]"),
    ],
)
def test_a_false_claim_names_an_element(wrap, element, value, message):
    symmetry = conserving(O, O, permutations=[((1, 0), -1)])
    array = random_array(RNG, (6, 6), symmetry)
    rounded = array + 1e-13 * RNG.random((6, 6))
    np.testing.assert_allclose(dm.asarray(wrap(rounded), symmetry=symmetry).compute(), array, atol=1e-12)
    array[element] = value
    with pytest.raises(ValueError, match=f"fock lacks its declared symmetry at {message}"):
        dm.asarray(wrap(array), symmetry=symmetry, name="fock").sum().compute()


@pytest.mark.parametrize("dtype", [bool, "u1", "i2", "f2", ml_dtypes.bfloat16, "f4", "c8", "g"], ids=str)
def test_every_dtype_is_stored_and_multiplied(dtype):
    symmetry = conserving(V, V, permutations=[((1, 0), 1)])
    array = (random_array(RNG, (17, 17), symmetry) > 1).astype(dtype)
    x = dm.asarray(array, symmetry=symmetry)
    dense = dm.asarray(array)
    for program in [lambda x: x, lambda x: x @ x + x, lambda x: x.sum(0), lambda x: (x * x.T).sum()]:
        assert_same(program(x).compute(), program(dense).compute())


def test_a_function_is_asked_only_for_what_is_stored():
    charges = np.sort(np.random.default_rng(0).integers(4, size=300))
    symmetry = dm.Symmetry([charges, charges], [1, -1], permutations=[((1, 0), 1)])
    array = random_array(RNG, (300, 300), symmetry)
    times_asked = np.zeros(array.shape, int)

    def box(slices):
        times_asked[slices] += 1
        return array[slices]

    tensor = dm.from_function(box, array.shape, float, symmetry=symmetry)
    assert_same(tensor.compute(), array)
    assert times_asked.max() == 1
    assert not times_asked[~allowed(symmetry, array.shape)].any()
    assert 8 * times_asked.sum() <= tensor.nbytes < 0.8 * 8 * allowed(symmetry, array.shape).sum()


def test_results_inherit_what_follows_from_their_operands():
    t1, _ = pair(O, V)
    x, _ = pair(O, O, V, V)
    t2, _ = pair(O, O, V, V, permutations=[PAIRS])
    anti, _ = pair(O, O, V, V, permutations=ANTISYMMETRIC)
    vvvv, _ = pair(V, V, V, V, permutations=[PAIRS])
    energies = [dm.asarray(RNG.random(len(each))) for each in (O, V)]
    gaps = energies[0][:, None] - energies[1]
    doubles = conserving(O, O, V, V, permutations=[PAIRS])
    assert (x + x.transpose(1, 0, 3, 2)).symmetry == doubles
    assert (t2 + x / 3 + (x / 3).transpose(1, 0, 3, 2)).symmetry == doubles
    assert dm.einsum("abcd,ijcd->ijab", vvvv, t2).symmetry == doubles
    assert (t2 + dm.einsum("ia,jb->ijab", t1, t1)).symmetry == doubles
    assert (t2 / (gaps[:, None, :, None] + gaps[:, None, :])).symmetry == doubles
    assert (t2 / gaps[:, None, :, None]).symmetry == conserving(O, O, V, V)
    assert (anti + dm.einsum("ia,jb->ijab", t1, t1) - dm.einsum("ib,ja->ijab", t1, t1)).symmetry == anti.symmetry
    assert (t1.T @ t1).symmetry == conserving(V, V, permutations=[((1, 0), 1)])
    assert np.exp(t2).symmetry == dm.Symmetry(permutations=[PAIRS])
    assert (t2 + dm.ones(t2.shape)).symmetry is None
    assert t2[1:, 1:].symmetry == conserving(O[1:], O[1:], V, V, permutations=[PAIRS])


def test_a_dense_term_keeps_the_permutations_that_its_expression_has():
    doubles = dm.Symmetry(permutations=[PAIRS])
    t2, array = symmetric_pair(RNG, (6, 6, 17, 17), doubles)
    singles, other = RNG.random((6, 17)), RNG.random(array.shape)
    programs = [
        lambda t2, t1, x: t2 - 2 * np.einsum("ia,jb->ijab", t1, t1),
        lambda t2, t1, x: t1[:, None, :, None] * t1[:, None, :] + t2,
        lambda t2, t1, x: t2 + x + x.transpose(1, 0, 3, 2),
        lambda t2, t1, x: t2 + (x + x.transpose(1, 0, 3, 2)),
    ]
    for program in programs:
        result = program(t2, dm.asarray(singles), dm.asarray(other))
        assert result.symmetry == doubles
        assert_same(result.compute(), program(array, singles, other))


def test_a_change_of_basis_keeps_all_eight_permutations():
    eightfold = dm.Symmetry(permutations=[((1, 0, 2, 3), 1), ((2, 3, 0, 1), 1)])
    eri, array = symmetric_pair(RNG, (9,) * 4, eightfold)
    basis = RNG.random((9, 7))
    transformed = dm.einsum("pqrs,pi,qj,rk,sl->ijkl", eri, *[basis] * 4)
    assert transformed.symmetry == eightfold
    assert_same(transformed.compute(), np.einsum("pqrs,pi,qj,rk,sl->ijkl", array, *[basis] * 4, optimize=True))


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x[np.ix_([4, 1, 1], [0, 5])],
        lambda x: x[[0, 2], [1, 3]],
        lambda x: x[1, :, [3, 0]],
        lambda x: x[None, O == 0, ..., None, -1],
        lambda x: x[:0],
        lambda x: x[1, 4, 2, 3],
        lambda x: x.reshape(36, -1).reshape(4, 9, -1),
        lambda x: x.ravel(),
        lambda x: x.mean((0, 2), keepdims=True),
        lambda x: x.max(1),
        lambda x: x.var(),
        lambda x: np.trace(x),
        lambda x: np.cumsum(x, 2),
        lambda x: np.concatenate([x, 2j * x]),
        lambda x: np.linalg.norm(x),
        lambda x: np.zeros_like(x) + x.astype(int),
    ],
)
def test_other_operations_give_numpys_result(program):
    tensor, array = pair(O, O, V, V, permutations=ANTISYMMETRIC)
    result = program(tensor)
    assert_same(result.compute(), program(array))
    assert_holds(result.symmetry, np.asarray(program(array)))


def test_assignment_gives_a_dense_tensor_and_leaves_copies_alone():
    tensor, array = pair(O, V)
    copies = [tensor.copy(), copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor + 0))]
    tensor[0] = 1
    assert tensor.symmetry is None and (tensor.compute()[0] == 1).all()
    for each in copies:
        assert each.symmetry == conserving(O, V)
        assert_same(each.compute(), array)


def test_a_large_sector_is_cut_across_devices(place):
    charges = np.repeat([0, 1, 2], [330, 50, 7])
    (a, first), (b, second) = (pair(charges, charges, seed=seed) for seed in range(2))
    plan, _ = place.run([a @ b])
    place.check(a @ b, first @ second)
    assert plan.flops < 1.15 * 2 * (330**3 + 50**3 + 7**3)
    if place.client or place.machine:
        assert_cut(plan, "blocks ik,kj->ij")


def test_steps_do_not_grow_with_the_blocks():
    def labels(sectors):
        charges = np.arange(120) % sectors
        x = dm.symbol((120,) * 3, symmetry=dm.Symmetry([charges] * 3, modulus=sectors))
        return labels_of(dm.plan(dm.einsum("iab,jab->ij", x, x), machine=dm.Machine(1, 1)))

    assert labels(2) == labels(120)


def test_a_spin_orbital_ladder_takes_under_a_fifth_of_the_flops():
    vvvv, oovv = (dm.symbol((n, n, 96, 96), symmetry=dm.Symmetry(permutations=ANTISYMMETRIC)) for n in (96, 32))
    ladder = dm.einsum("abcd,ijcd->ijab", vvvv, oovv)
    assert dm.plan(ladder, machine=dm.Machine(1, 1)).flops < 2 * 32**2 * 96**4 / 5


def test_a_denominator_and_a_product_exist_only_as_blocks_of_a_chain():
    charges = np.arange(120) % 3
    x, array = pair(charges[:30], charges)
    levels = 1 + RNG.random(array.shape)
    product = dm.einsum("ia,jb->ijab", x, x)
    total = (product**2 / (dm.asarray(levels)[:, None, :, None] + dm.asarray(levels)[:, None, :])).sum()
    expected = ((array**2).reshape(-1, 1) * (array**2).ravel() / np.add.outer(levels.ravel(), levels.ravel())).sum()
    Place(machine=dm.Machine(1, 2)).check(total, expected, memory=product.nbytes // 3)


def test_a_chain_reads_only_the_blocks_that_it_permutes(monkeypatch):
    monkeypatch.setattr(steps, "_LEAST_REACHED_ELEMENTS", 1)
    charges = np.arange(36) % 3
    x, array = pair(*[charges] * 4)
    total = ((x - 2 * x.transpose(0, 1, 3, 2)) * x).sum()
    place = Place(machine=dm.Machine(1, 4, cache_bytes=1 << 20, memory_bandwidth=1e8))
    plan, run = place.run([total])
    assert_same(run.results[0], ((array - 2 * array.transpose(0, 1, 3, 2)) * array).sum())
    assert "= chain" in str(plan)
    assert plan.intra_node_bytes < x.nbytes


def test_copying_blocks_costs_as_much_within_a_chain_as_outside():
    charges = np.arange(60) % 3
    x = dm.symbol((60,) * 4, symmetry=conserving(*[charges] * 4))
    orders = [(1, 0, 2, 3), (0, 1, 3, 2), (1, 0, 3, 2), (2, 3, 0, 1), (3, 2, 0, 1), (2, 3, 1, 0), (3, 2, 1, 0)]
    total = abs(sum(weight * x.transpose(order) for weight, order in enumerate(orders, 1))).sum()
    bandwidth = 1e8
    plan = dm.plan(total, machine=dm.Machine(1, 1, 2 * x.nbytes, cache_bytes=1 << 10, memory_bandwidth=bandwidth))
    assert "= chain" in str(plan)
    copy_seconds = len(orders) * steps.BYTES_PER_COPY * x.nbytes / bandwidth
    assert copy_seconds < plan.seconds < 2.5 * copy_seconds


@pytest.mark.slow
def test_a_chain_of_symmetric_steps_keeps_its_spare_memory_within_the_plans_peak():
    x, _ = pair(np.arange(75) % 3, np.arange(200) % 3)
    levels = dm.asarray(1 + RNG.random(x.shape))
    total = (dm.einsum("ia,jb->ijab", x, x) ** 2 / (levels[:, None, :, None] + levels[:, None, :])).sum()
    machine = dm.Machine(1, 1, 45_000_000, cache_bytes=64 << 20, memory_bandwidth=8e9, flop_rate=5e10)
    plan = dm.plan(total, machine=machine)
    plan.run()  # It makes the tables and the kernels.
    _, peak_bytes = with_peak(plan.run)
    assert "= chain" in str(plan)
    assert peak_bytes <= plan.peak_bytes + (1 << 20)  # The threads of idle clusters allocate too.


@pytest.mark.parametrize(("breaks", "step"), [(lambda x: x + 1, "add"), (lambda x: np.roll(x, 1, 0), "roll")])
def test_a_refusal_says_which_step_lost_the_symmetry(breaks, step):
    charges = np.arange(4000) % 40
    x = dm.symbol((4000, 4000), symmetry=dm.Symmetry([charges, charges], [1, -1]))
    options = {"machine": dm.Machine(1, 1), "memory": "30 MiB"}
    assert dm.plan(x @ x, **options).peak_bytes <= 30 << 20
    with pytest.raises(dm.DoesNotFit, match=f"Symmetry is lost at {step}"):
        dm.plan(breaks(x), **options)


def test_jit_carries_symmetry_and_traces_once_for_each(place):
    traces = []

    @dm.jit(**place.options)
    def step(x, rate):
        traces.append(x.symmetry)
        return x - rate * (x @ x.T)

    x, array = pair(V, V, permutations=[((1, 0), 1)])
    for rate in (0.01, 0.02, 0.03):
        x = step(x, rate)
        array = array - rate * (array @ array.T)
    assert_same(x.compute(), array)
    assert_same(step(array, 0.0).compute(), array)
    assert traces == [conserving(V, V, permutations=[((1, 0), 1)]), None]


@pytest.mark.parametrize(
    ("body", "symmetry"),
    [
        (lambda x, a: x @ x / 99 + x.T, conserving(V, V, permutations=[((1, 0), 1)])),
        (lambda x, a: a @ x / 9, conserving(V, V)),
        (lambda x, a: np.cos(x), dm.Symmetry(permutations=[((1, 0), 1)])),
        (lambda x, a: np.roll(x, 1, 0), None),
    ],
)
def test_a_loop_keeps_the_symmetry_that_its_body_does(body, symmetry):
    (x, first), (a, array) = pair(V, V, permutations=[((1, 0), 1)]), pair(V, V, seed=1)
    counted = dm.fori_loop(0, 3, lambda _, x: body(x, a), x.T)
    _, tested = dm.while_loop(lambda state: state[0] < 3, lambda state: (state[0] + 1, body(state[1], a)), (0, x))
    assert counted.symmetry == tested.symmetry == symmetry
    expected = body(body(body(first, array), array), array)
    Place(machine=dm.Machine(1, 2)).check([counted, tested], [expected, expected])


def test_a_long_python_loop_needs_no_persist():
    x, array = pair(O, O)
    for _ in range(40):
        x, array = x / 2 + x.T / 3, array / 2 + array.T / 3
        assert float(x.sum()) == pytest.approx(array.sum())
    for _ in range(1200):
        x = -x
    assert_same(x.compute(), array)


def test_a_checkpoint_keeps_the_symmetry_and_a_zarr_array_is_dense(cluster, tmp_path):
    with in_miniature():
        tensor, array = pair(O, O, V, V, permutations=ANTISYMMETRIC)
        dm.persist(2 * tensor.T[None], dm.ones(3), checkpoint=tmp_path / "state", **cluster.options)
    loaded = dm.load(tmp_path / "state" / "0")
    assert loaded.symmetry == tensor.T[None].symmetry and loaded.nbytes == tensor.nbytes
    cluster.check(loaded / 2, array.T[None])
    assert dm.load(tmp_path / "state" / "1").symmetry is None
    tensor.to_zarr(tmp_path / "dense", **cluster.options)
    assert_same(zarr.open(tmp_path / "dense")[...], array)
    cluster.check(dm.asarray(dm.load(tmp_path / "dense"), symmetry=tensor.symmetry), array)


def test_a_checkpoint_of_version_2_opens():
    loaded = dm.load(GOLDEN / "symmetric_checkpoint.zarr")
    charges = np.arange(9) % 2
    assert loaded.symmetry == dm.Symmetry([charges, charges], modulus=2, permutations=[((1, 0), -1)])
    rows, columns = np.indices((9, 9))
    assert_same(loaded.compute(), (rows**2 - columns**2) * ((rows + columns) % 2 == 0))


@pytest.mark.parametrize(
    "damage",
    [
        lambda blocks: blocks.pop("laws"),
        lambda blocks: blocks["laws"].clear(),
        lambda blocks: blocks["bandings"][0]["positions"][0].__setitem__(0, 99),
        lambda blocks: blocks["group"].append([[0, 5], 1]),
        lambda blocks: blocks["axes"].append(0),
    ],
)
def test_a_damaged_description_of_blocks_is_refused(damage, tmp_path):
    pair(V, V)[0].persist(checkpoint=tmp_path / "state")
    path = tmp_path / "state" / "zarr.json"
    metadata = json.loads(path.read_text())
    damage(metadata["attributes"]["daskmap"]["blocks"])
    path.write_text(json.dumps(metadata))
    with pytest.raises(dm.FormatError, match="damaged description of its blocks"):
        dm.load(tmp_path / "state")


@pytest.mark.slow
def test_lost_blocks_are_made_again():
    x, array = pair(O, O, V, V, permutations=[PAIRS])
    with own_cluster(1, 3) as client:
        product = dm.einsum("ijab,klab->ijkl", x, x).persist(client=client, spread=True)
        dm.wait(product)
        kill_one(client)
        with pytest.warns(RuntimeWarning):
            assert_same(product.compute(client=client), np.einsum("ijab,klab->ijkl", array, array))


def test_the_views_say_what_is_stored(cluster):
    x = dm.asarray(np.eye(6), symmetry=conserving(O, O), name="<b>")
    assert repr(x) == "<daskmap.Tensor '<b>' shape=(6, 6) dtype=float64, stores 38.9%, lazy>"
    html = x.persist(**cluster.options)._repr_html_()
    assert "38.9% of the dense size" in html and "<svg" in html and "Tensor &lt;b&gt;" in html
    assert "blocks ik,kj-&gt;ij" in dm.plan(x @ x, **cluster.options)._repr_html_()


def test_a_long_normalised_iteration_infers_no_false_permutation():
    x, array = pair(V, V)
    for _ in range(14):
        norm = np.linalg.norm(array @ array)
        x, array = x @ x * (1 / norm), array @ array / norm
        assert (x + 2 * x.T).symmetry == conserving(V, V)
        assert (x - x.T).symmetry.permutations == (((1, 0), -1),)
    np.testing.assert_allclose((x - x.T).compute(), array - array.T, atol=1e-9)


def test_repeated_squaring_builds_in_linear_time():
    x = dm.zeros((17, 17), symmetry=conserving(V, V))
    for _ in range(60):
        x = x @ x
    assert x.symmetry == conserving(V, V)


@pytest.mark.parametrize(
    ("magnitude", "program"),
    [
        (1e20, lambda x: (x / 2.0**66) @ (x / 2.0**66)),
        (1e-25, lambda x: (x * 1e25) @ (x * 1e25)),
        (1e-30, lambda x: x * 1e25 * 1e25),
        (49, lambda x: (x / 49).astype(int)),
    ],
)
def test_scalars_apply_where_they_were_written(magnitude, program):
    array = (magnitude * pair(V, V)[1]).astype("float32")
    assert_same(program(dm.asarray(array, symmetry=conserving(V, V))).compute(), program(array))


def test_odd_functions_and_whole_assignments_keep_a_sign():
    x, array = pair(V, V, permutations=[((1, 0), -1)])
    y = x.copy()
    np.multiply(x, 2, out=y)
    for result, expected in [(y, 2 * array), (x**3, array**3), (np.arctan(x), np.arctan(array))]:
        assert result.symmetry == x.symmetry
        assert_same(result.compute(), expected)
    assert np.linalg.matrix_power(x, 3).symmetry == x.symmetry
