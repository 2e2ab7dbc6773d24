"""Reading block by block, chunks that must be there, and the less common kinds of Zarr store."""

import dask
import fsspec
import ml_dtypes
import numpy as np
import pytest
import zarr
from arrays import assert_same, sample
from test_storage import FORMATS, in_zarr

import daskmap as dm
from daskmap.program.box import relative_slices, slices_of
from daskmap.program.program import Variable
from daskmap.program.values import Origin, Source, Storage, View

A = sample((61, 47))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def at_a_url(array, path, **options):
    in_zarr(array, path, **options)
    return dm.load(path.as_uri())


OTHER_FORMATS = {
    "Zarr, large chunks": lambda array, path: in_zarr(array, path, 100),
    "Zarr, large raw chunks": lambda array, path: in_zarr(array, path, 100, compressors=None),
    "Zarr at a URL": at_a_url,
}


@pytest.mark.slow
@pytest.mark.parametrize("stored", (FORMATS | OTHER_FORMATS).values(), ids=FORMATS | OTHER_FORMATS)
def test_the_blocks_of_a_box_cover_it_once(stored, tmp_path):
    array = sample((301, 203))
    source = stored(array, tmp_path / "x")._view.value
    for box in [(range(301), range(203)), (range(7, 290, 3), range(99, 102)), (range(0), range(203))]:
        tile = np.zeros_like(array[slices_of(box)])
        visits = np.zeros(tile.shape, int)
        for block, elements in source.read_blocks(box):
            assert (type(elements), elements.dtype) == (np.ndarray, array.dtype)
            tile[relative_slices(block, box)] = elements
            visits[relative_slices(block, box)] += 1
        assert_same(tile, array[slices_of(box)])
        assert (visits == 1).all()


@pytest.mark.slow
def test_a_chunk_that_goes_from_scratch_during_a_run_is_an_error(tmp_path, monkeypatch, whole_tensors):
    replace = type(tmp_path).replace

    def lose_the_first_chunk(torn, path):
        return torn.unlink() if path.match("c/0/0") else replace(torn, path)

    a = sample((300, 40))
    tensor = dm.abs(in_zarr(a, tmp_path / "a", 20) @ a.T).sum(0)
    monkeypatch.setattr(type(tmp_path), "replace", lose_the_first_chunk)
    with (
        dask.config.set({"daskmap.scratch": tmp_path / "scratch"}),
        pytest.raises(dm.FormatError, match=r"chunk c/0/0 of .*scratch.* is missing"),
    ):
        tensor.compute(machine=dm.Machine(2, 2), spread=True, memory=150_000)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(61, 47), (600, 500)], ids=["small chunks", "large chunks"])
def test_a_missing_chunk_of_a_checkpoint_or_of_a_runs_result_is_an_error(cluster, shape, tmp_path):
    x = dm.asarray(sample(shape))
    x.persist(checkpoint=tmp_path / "state", **cluster.options)
    (written,) = dm.plan(x, into=tmp_path / "result", **cluster.options).run().results
    for name, tensor in {"state": dm.load(tmp_path / "state"), "result": written}.items():
        cluster.check(-tensor, -sample(shape))
        (tmp_path / name / "c/1/0").unlink()
        with pytest.raises(dm.FormatError, match=f"chunk c/1/0 of {tmp_path / name} is missing"):
            tensor.compute(**cluster.options)


def test_a_store_is_the_clients_own_by_its_type_and_not_by_its_name(cluster, tmp_path):
    assert cluster.check(-at_a_url(A, tmp_path / "memory_study.zarr"), -A).client_bytes == A.nbytes
    url = f"memory://{tmp_path.name}/x"
    dm.asarray(A).to_zarr(url)
    assert cluster.check(-dm.load(url), -A).client_bytes == 2 * A.nbytes
    with pytest.raises(ValueError, match="in the client's memory"):
        dm.asarray(A).to_zarr(url, overwrite=True, **cluster.options)
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_a_file_url_is_written_as_a_path(cluster, tmp_path):
    path = tmp_path / "x.zarr"
    dm.asarray(A).to_zarr(f"file://{path}", **cluster.options)
    assert_same(zarr.open(path)[...], A)


def test_storage_options_are_refused_for_a_path(tmp_path):
    for use in (dm.load, dm.asarray(A).to_zarr):
        with pytest.raises(ValueError, match="storage_options= is for a Zarr array at a URL"):
            use(tmp_path / "x.zarr", storage_options={"anon": True})


def test_a_url_is_refused_as_scratch():
    with dask.config.set({"daskmap.scratch": "memory://scratch"}), pytest.raises(ValueError, match="not a URL"):
        dm.plan(A)


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="this Zarr has only regular chunk grids")
@pytest.mark.parametrize("is_url", [False, True], ids=["path", "URL"])
@pytest.mark.parametrize("is_sharded", [False, True], ids=["chunks", "shards"])
def test_a_rectilinear_chunk_grid_is_read(cluster, is_url, is_sharded, tmp_path):
    array, grid = sample((300, 200)), [[10, 200, 30, 60], [150, 10, 40]]
    layout = {"chunks": (10, 10), "shards": grid} if is_sharded else {"chunks": grid}
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array(tmp_path / "x", shape=array.shape, dtype=array.dtype, **layout)[...] = array
        x = dm.load((tmp_path / "x").as_uri() if is_url else tmp_path / "x")
        assert cluster.check(-x, -array).client_bytes == array.nbytes
        cluster.check([x[290:3:-7, 5::3], x.T @ x], [array[290:3:-7, 5::3], array.T @ array])


def test_a_scratch_store_holds_bfloat16_as_its_bits(tmp_path):
    from daskmap.io.zarr.targets import LocalTarget

    bits = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    variable = Variable("t", bits.shape, BFLOAT16, Origin.STORED, storage=Storage.chunked((100, 64), BFLOAT16))
    target = LocalTarget.create(tmp_path / "t", variable, compressors=None)
    target.write((range(256), range(256)), np.asfortranarray(bits).view(BFLOAT16))
    elements = target.read((range(3, 250), range(0, 256, 5)))
    assert elements.dtype == BFLOAT16
    assert_same(elements.view(np.uint16), bits[3:250, ::5])


class Unreadable(Source):
    origin = Origin.CLIENT


@pytest.mark.parametrize("call", ["to_zarr", "checkpoint", "plan"])
def test_bfloat16_is_not_written_where_others_would_read_it(call, tmp_path):
    x = dm.Tensor(View.of(Unreadable((4, 4), BFLOAT16, "x")))
    calls = {
        "to_zarr": x.to_zarr,
        "checkpoint": lambda path: x.persist(checkpoint=path),
        "plan": lambda path: dm.plan(x, into=path),
    }
    with pytest.raises(TypeError, match=r'astype\("float32"\)'):
        calls[call](tmp_path / "x.zarr")
    assert not any(tmp_path.iterdir())
