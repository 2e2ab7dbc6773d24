"""`dm.load` on the text formats of sparse tensors."""

import gzip
import json
import warnings

import numpy as np
import pytest
import scipy.io
from arrays import assert_same
from hypothesis import given, settings
from paths import DATA
from sparse_cases import scattered, tensors

import daskmap as dm

FOLDER = DATA / "sparse"
EXPECTED = json.loads((FOLDER / "expected.json").read_text()) if FOLDER.exists() else {}
MARKET = "%%MatrixMarket matrix coordinate real general\n"


@pytest.fixture
def load(tmp_path):
    def loaded(content, name="t.tns", **options):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(data)
        return dm.load(tmp_path / name, **options).compute()

    return loaded


@pytest.mark.parametrize("name", EXPECTED)
def test_each_public_file_loads_as_expected_however_it_is_saved(name, load):
    expected, data = EXPECTED[name], (FOLDER / name).read_bytes()
    by_windows = b"\xef\xbb\xbf" + data.replace(b" ", b"\t").replace(b"\n", b"\r\n\r\n")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        forms = [load(data, name), load(gzip.compress(data, 1), f"{name}.gz"), load(by_windows, name.upper())]
    assert bool(caught) == (len(set(expected["index_base"])) > 1)
    for made in (each.tocoo() for each in forms):
        assert (list(made.shape), made.nnz) == (expected["shape"], expected["nnz"])
        assert np.count_nonzero(made.data) == expected["nnz_without_zeros"]
        assert sum(made.data.tolist()) == pytest.approx(expected["sum"], rel=1e-12)
        assert {"coords": made.coords[:, 0].tolist(), "value": made.data[0].item()} == expected["first"]


@pytest.mark.skipif(not EXPECTED, reason=f"{FOLDER} is absent")
def test_a_real_tensor_whose_extents_overflow_is_multiplied_on_every_mode(cluster):
    tensor, table = dm.load(FOLDER / "splatt_med5.tns"), np.loadtxt(FOLDER / "splatt_med5.tns")
    for mode, extent in enumerate(tensor.shape):
        u = np.random.default_rng(0).random((extent, 2))
        fibres, which = np.unique(np.delete(table[:, :5] - 1, mode, 1), axis=0, return_inverse=True)
        expected = np.zeros((len(fibres), 2))
        np.add.at(expected, which, table[:, 5:] * u[table[:, mode].astype(int) - 1])
        made = dm.ttm(tensor, u, mode).compute(**cluster.options)
        assert np.array_equal(made.coords.T, fibres)
        assert_same(made.data, expected)


def test_any_tensor_comes_back_with_its_duplicates_summed(load):
    @settings(max_examples=25)
    @given(tensors(["float64"]))
    def comes_back(case):
        tensor, dense = case
        order, shape = tensor.ndim, " ".join(map(str, tensor.shape))
        rows = zip(*np.add(tensor.coords, 1), tensor.data, strict=True)
        lines = "".join(" ".join(map(str, row)) + "\n" for row in rows)
        assert_same(load(lines, shape=dense.shape).todense(), dense)
        for header, name in (
            (f"{order}\n{shape}\n", "t.tns"),
            (f"sptensor\n{order}\n{shape}\n{tensor.nnz}\n", "t.tns"),
            *[(f"{order} {tensor.nnz}\n{shape}\n", "t.tns")] * bool(tensor.nnz),
            (f"{MARKET.replace('matrix ', 'tensor ')}{shape} {tensor.nnz}\n", "t.ttx"),
        ):
            assert_same(load(header + lines, name).todense(), dense)

    comes_back()


@pytest.mark.parametrize("is_listed", [True, False], ids=["coordinate", "array"])
@pytest.mark.parametrize(
    ("dtype", "symmetry"),
    [("float64", "general"), ("int64", "symmetric"), ("float64", "skew-symmetric"), ("complex128", "hermitian")],
)
def test_what_scipy_writes_as_matrix_market_comes_back(dtype, symmetry, is_listed, tmp_path):
    _, a = scattered((5, 5), 14, dtype)
    a = {"general": a[:4], "symmetric": a + a.T, "skew-symmetric": a - a.T, "hermitian": a + a.conj().T}[symmetry]
    scipy.io.mmwrite(tmp_path / "a.mtx", scipy.sparse.coo_array(a) if is_listed else a, symmetry=symmetry)
    assert_same(dm.load(tmp_path / "a.mtx").compute().todense(), a)


@pytest.mark.parametrize(
    "text",
    [
        "1 2 1.5\n2 1 -2",
        "1 2 1.5\r2 1 -2\r",
        "% by hand\n 1  2\t1.5 # first\n  \n% more\n+2 01 -2e0  \n",
        "1.000000e+00 2.000000e+00 1.5\n2.0 1 -2\n",
        "# Größe\n1 2 1.5\n2 1 -2\n".encode("latin-1"),
        "0 1 1.5\n1 0 -2\n",
    ],
)
def test_a_file_may_be_typed_in_any_way(text, load):
    assert_same(load(text).todense(), np.array([[0, 1.5], [-2, 0]]))


def test_shape_and_base_settle_what_a_file_leaves_open(load):
    assert load("1 2 5\n").shape == (1, 2) and load("", shape=(3, 4)).nnz == 0
    assert load("1 2 5\n", base=0).coords.tolist() == [[1], [2]]
    made = load("1 2 5\n", base=(0, 1), shape=(9, 8))
    assert (made.shape, made.coords.tolist()) == ((9, 8), [[1], [1]])
    assert load(MARKET + "2 2 1\n0 1 5\n", "a.mtx", base=0).coords.tolist() == [[0], [1]]
    with pytest.warns(UserWarning, match=r"read with base=\(0, 1\)"):
        assert load("0 2 5\n").shape == (1, 2)
    for options in ({"base": 2}, {"base": (0, 1, 1)}, {"shape": (3,)}, {"base": "0"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            load("1 2 5\n", **options)
    with pytest.raises(ValueError, match="are for"):
        dm.load("a.npy", base=0)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("# c\n1 1 1\n\n1 x 1\n", 4, "the coordinate 'x' is not an integer"),
        ("1 1 1\n1 1.5 1\n", 2, "the coordinate '1.5' is not an integer"),
        ("1 1 1\n1 99999999999999999999 1\n", 2, "not an integer of 64 bits"),
        ("1 1 1\n1 1 1,5\n", 2, "the value '1,5' is not a number.*point"),
        ("1 1 1\n" * 20_000 + "1 1\n", 20_001, "2 fields, where an entry has 2 coordinates and a value"),
        ("1 1 1\n1 1 1 1\n", 2, "4 fields"),
        ("1,1,1\n", 1, "separated by spaces"),
        ("i j value\n1 1 1\n", 1, "the coordinate 'i'"),
        ("1 1 1\n\n1 -1 1\n", 3, "-1 on axis 1, which runs from 0"),
        ("2\n3 3\n1 1 1\n4 1 1\n", 4, "4 on axis 0, which runs from 1 to 3"),
        ("3\n3 3\n1 1 1 1\n", 2, "the extents of 3 axes"),
        ("sptensor\n2\n3 3\n1\n1 1 1\n2 2 2\n", 6, "announces 1 entry, and it has 2"),
        ("ktensor\n2\n", 1, "only its sptensor"),
        ("1 1 1\n".encode("utf-16"), 1, "not text in UTF-8"),
        ("1" * 2**21, 1, "more than 1,048,576 characters"),
        (MARKET + "2 2 1\n0 1 5\n", 3, "give base=0"),
        (MARKET + "2 2\n", 2, "2 extents and the count of entries"),
        (MARKET.replace("real", "quaternion"), 1, "'quaternion' where one of real"),
        (MARKET.replace("real", "integer") + "2 2 1\n1 1 0.5\n", 3, "the value '0.5' is not an integer"),
        (MARKET.replace("general", "symmetric") + "2 3 0\n", 2, "only a square matrix"),
        (MARKET.replace("general", "symmetric") + "2 2 2\n2 1 5\n1 2 5\n", 4, "lists both"),
    ],
    ids=lambda given: str(given)[-24:],
)
def test_a_malformed_line_is_refused_with_its_file_number_and_cause(text, line, cause, load):
    with pytest.raises(dm.FormatError, match=rf"t\.tns, line {line}: .*{cause}"):
        load(text)


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("# nothing\n", "t.tns", "Give it with shape="),
        (MARKET + "2 2 2\n1 1 1\n", "a.mtx", "announces 2 entries, and it has 1"),
        (MARKET.replace("coordinate", "array") + f"{2**40} {2**40}\n1\n", "a.mtx", "announces"),
        (MARKET, "a.mtx", "ends within its header"),
        ("2 2 1\n1 1 1\n", "a.mtx", "should start with a banner"),
        (gzip.compress(b"1 1 1\n" * 99)[:-9], "t.tns.gz", "not a whole gzip file"),
        ("1 1 1\n", "t.tns.gz", "not a whole gzip file"),
    ],
    ids=lambda given: given if isinstance(given, str) else "bytes",
)
def test_a_damaged_file_is_refused(content, name, cause, load):
    with pytest.raises(dm.FormatError, match=f"{name}.*{cause}"):
        load(content, name)
