"""Workers read their own boxes from files, and write Zarr."""

import collections
import contextlib
import json
import os
import shutil

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from arrays import assert_same, sample, seq
from boxes import ones
from hypothesis import given, settings
from hypothesis import strategies as st
from places import Place, assert_as_planned
from plans import plan_within, schedule_of, tasks_of
from programs import machines, programs
from zarr.codecs import BytesCodec

import daskmap as dm
from daskmap.lowering.graph import Load, Store
from daskmap.program.box import blocks

A, B = sample((61, 47)), sample((47, 53))
SMALL = dm.Machine(2, 2, task_seconds=1e-7, latency=0)


def in_npy(array, path, order="C"):
    np.save(path.with_suffix(".npy"), np.asarray(array, order=order))
    return dm.load(path.with_suffix(".npy"))


def in_zarr(array, path, length=16, **options):
    zarr.create_array(path, data=array, chunks=(length,) * array.ndim, **options)
    return dm.load(path)


def in_hdf5(array, path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/x", data=array, **options)
    with h5py.File(path) as file:
        return dm.asarray(file["group/x"])


def big_endian(array):
    return array.astype(array.dtype.newbyteorder(">"))


FORMATS = {
    "npy": in_npy,
    "npy, Fortran": lambda array, path: in_npy(array, path, order="F"),
    "npy, big-endian": lambda array, path: in_npy(big_endian(array), path),
    "npy, Fortran, big-endian": lambda array, path: in_npy(big_endian(array), path, order="F"),
    "Zarr": in_zarr,
    "Zarr 2, Fortran, big-endian": lambda a, path: in_zarr(big_endian(a), path, zarr_format=2, order="F"),
    "Zarr, sharded": lambda array, path: in_zarr(array, path, 8, shards=(32,) * array.ndim),
    "HDF5": in_hdf5,
    "HDF5, big-endian, gzip": lambda a, path: in_hdf5(big_endian(a), path, chunks=True, compression="gzip"),
}


def listing(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("stored", FORMATS.values(), ids=FORMATS)
def test_workers_read_their_own_boxes(cluster, stored, tmp_path):
    a, b = stored(A, tmp_path / "a"), stored(B.astype("int32"), tmp_path / "b")
    assert cluster.check(a @ b, A @ B).client_bytes == (A @ B).nbytes
    expected = [A[3:50:7, ::-2], np.roll(B, 5, 0).astype("int32")]
    Place(machine=dm.Machine(1, 3)).check([a[3:50:7, ::-2], dm.roll(b, 5, 0)], expected)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [in_npy, in_zarr, in_hdf5])
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (5, 1, 20)], ids=str)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "complex64"])
def test_any_shape_and_dtype_goes_from_a_file_to_zarr(stored, shape, dtype, tmp_path):
    array = sample(shape, dtype)
    stored(array, tmp_path / "x").T.to_zarr(tmp_path / "y.zarr", machine=SMALL, spread=True)
    assert_same(np.asarray(zarr.open(tmp_path / "y.zarr")[...])[()], array.T)


@pytest.mark.slow
@pytest.mark.parametrize("compressors", ["auto", None, zarr.codecs.GzipCodec()], ids=["Zstandard", "raw", "gzip"])
@pytest.mark.parametrize("endian", ["little", "big"])
def test_large_chunks_read_as_zarr_reads_them_even_if_missing_or_damaged(cluster, compressors, endian, tmp_path):
    options = {"dtype": "f8", "fill_value": 7, "compressors": compressors, "serializer": BytesCodec(endian=endian)}
    stored = zarr.create_array(tmp_path / "x", shape=(250, 330), chunks=(100, 100), **options)
    stored[:200] = np.random.default_rng(0).integers(0, 2**62, (200, 330)).view(float)
    x = dm.load(tmp_path / "x")
    cluster.check([-x, x[240:3:-7, 5::3]], [-stored[...], stored[...][240:3:-7, 5::3]])
    zarr.create_array(tmp_path / "short", shape=(99, 100), chunks=(99, 100), **options)[...] = 1
    for damage in ((tmp_path / "short/c/0/0").read_bytes(), (tmp_path / "x/c/0/0").read_bytes()[:-9], b""):
        (tmp_path / "x/c/1/1").write_bytes(damage)
        with pytest.raises(Exception) as by_zarr:
            stored[...]
        with pytest.raises(by_zarr.type):
            x.compute()


def test_files_are_read_afresh_at_each_run(cluster, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = dm.asarray(dataset := file.create_dataset("x", data=A))
        kept = x.persist(**cluster.options)
        dataset[...] = 2 * A
        cluster.check(x + kept, 3 * A)
    y = in_npy(A, tmp_path / "y")
    in_npy(B, tmp_path / "y")
    with pytest.raises(dm.FormatError, match=r"had shape \(61, 47\).*now has \(47, 53\)"):
        y.compute(**cluster.options)


def test_stores_that_only_the_client_can_read_are_sent(cluster):
    assert cluster.check(dm.matmul(zarr.array(A), B), A @ B).client_bytes > A.nbytes


def test_what_is_not_an_array_of_numbers_is_refused_with_the_cause(tmp_path):
    in_npy(A, tmp_path / "short")
    os.truncate(tmp_path / "short.npy", 1000)
    np.save(tmp_path / "pickled.npy", np.array([{}]), allow_pickle=True)
    np.savez(tmp_path / "several.npz", A)
    (tmp_path / "text.npy").write_text("1 2 3\n4 5 6\n")
    (tmp_path / "empty.npy").touch()
    (tmp_path / "folder").mkdir()
    zarr.open_group(tmp_path / "group.zarr").create_array("inner", data=A)
    causes = {"short.npy": "shorter", "pickled.npy": "objects", "several.npz": "numpy.load", "text.npy": "magic"}
    causes |= {"empty.npy": "magic", "folder": "not a finished", "group.zarr": "holds inner"}
    for name, cause in causes.items():
        with pytest.raises(dm.FormatError, match=cause):
            dm.load(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        dm.load(tmp_path / "absent.zarr")
    with pytest.raises(TypeError, match=r"use daskmap\.load"):
        dm.asarray(tmp_path / "short.npy")


def streamed_product(tmp_path, **options):
    a, b = sample((250, 240)), sample((240, 230))
    tensor = in_zarr(a, tmp_path / "a", 22) @ in_npy(b, tmp_path / "b", order="F")
    return dm.plan(tensor, into=tmp_path / "c.zarr", spread=True, **options), a @ b


@pytest.mark.slow
def test_operands_larger_than_the_cluster_stream_from_and_to_storage(cluster, tmp_path):
    budget = 250 * 240 * 8 // 8
    plan, expected = streamed_product(tmp_path, client=cluster.client, memory=budget)
    run = plan.run()
    assert_same(zarr.open(tmp_path / "c.zarr")[...], expected)
    assert_same(run.results[0].compute(), expected)
    assert_as_planned(plan, run)
    assert (run.client_bytes, run.devices_used) == (0, 4)
    assert run.peak_bytes <= plan.peak_bytes <= budget
    assert "Streamed from or to storage: a, b.npy, t1" in str(plan)


@pytest.mark.slow
def test_the_plan_counts_what_is_read_again(tmp_path):
    read = {}
    for budget in (60_000, 120_000, 10**7):
        plan, _ = streamed_product(tmp_path / str(budget), machine=SMALL, memory=budget)
        tensors, read[budget] = plan._compiled.streamed_program.tensors, 0
        for work in (task.work for task in tasks_of(plan) if isinstance(task.work, Load | Store)):
            chunks, shape = tensors[work.tensor].storage.chunks, tensors[work.tensor].shape
            ends = [
                (r.start // c * c, min(-(-r.stop // c) * c, n)) for r, c, n in zip(work.box, chunks, shape, strict=True)
            ]
            read[budget] += 8 * np.prod([stop - start for start, stop in ends])
        assert schedule_of(plan).storage_bytes == pytest.approx(read[budget], rel=0.1)
    assert read[60_000] > read[120_000] > read[10**7]


@pytest.mark.slow
@pytest.mark.timeout(900)
@settings(max_examples=25)
@given(program=programs(most_steps=4), machine=machines(), share=st.floats(0.1, 1.2))
def test_any_program_goes_to_zarr_and_each_chunk_has_one_writer(tmp_path_factory, program, machine, share):
    (tensor, *_), (expected, *_) = program
    directory, options = tmp_path_factory.mktemp("zarr"), {"machine": machine, "spread": True}
    asked = max(int(share * dm.plan(tensor, **options).peak_bytes), 1)
    plan, budget = plan_within(asked, tensor, into=directory / "x.zarr", **options)
    run = plan.run()
    assert_same(np.asarray(zarr.open(directory / "x.zarr")[...])[()], expected)
    assert_as_planned(plan, run)
    assert plan.peak_bytes <= budget
    assert listing(directory) == ["x.zarr"]
    writers = collections.Counter()
    for work in (task.work for task in tasks_of(plan) if isinstance(task.work, Store)):
        chunks = plan._compiled.streamed_program.tensors[work.tensor].storage.chunks
        for block in blocks(work.box, chunks):
            writers[work.tensor, *(axis.start // length for axis, length in zip(block, chunks, strict=True))] += 1
    assert set(writers.values()) <= {1}


def test_a_worker_that_is_still_encoding_does_not_bring_back_a_deleted_draft(tmp_path, monkeypatch):
    encode = zarr.Array.__setitem__

    def delete_meanwhile(array, *arguments):
        for draft in tmp_path.iterdir():
            shutil.rmtree(draft)
        encode(array, *arguments)

    monkeypatch.setattr(zarr.Array, "__setitem__", delete_meanwhile)
    with pytest.raises(FileNotFoundError, match="share a file system"):
        (dm.asarray(sample((30, 20))) + 1).to_zarr(tmp_path / "x.zarr")
    assert listing(tmp_path) == []


@pytest.mark.slow
def test_an_intermediate_result_that_does_not_fit_passes_through_scratch(cluster, tmp_path, whole_tensors):
    a = sample((300, 40))
    tensor, options = dm.abs(in_zarr(a, tmp_path / "a", 20) @ a.T).sum(0), {"memory": 150_000, **cluster.options}
    with pytest.raises(dm.DoesNotFit, match=r"t\d \(300 × 300 float64\).*daskmap.scratch"):
        tensor.compute(**options)
    with dask.config.set({"daskmap.scratch": tmp_path / "scratch"}):
        cluster.check(tensor, np.abs(a @ a.T).sum(0), memory=150_000)
        assert_same(tensor.persist(**options).compute(), np.abs(a @ a.T).sum(0))
    assert listing(tmp_path / "scratch") == []


@pytest.mark.slow
def test_a_stored_plan_streams_again(tmp_path):
    plan, expected = streamed_product(tmp_path, machine=SMALL, memory=60_000)
    dm.Plan.from_json(plan.to_json(), dm.load(tmp_path / "a") @ dm.load(tmp_path / "b.npy")).run()
    assert_same(zarr.open(tmp_path / "c.zarr")[...], expected)
    with pytest.raises(ValueError, match="streams one that is not in storage"):
        dm.Plan.from_json(plan.to_json(), dm.matmul(sample((250, 240)), sample((240, 230))))


def test_overwriting_takes_overwrite_and_may_read_the_old_store(place, tmp_path):
    path = tmp_path / "x.zarr"
    dm.asarray(A).to_zarr(path, **place.options)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dm.asarray(B).to_zarr(path, **place.options)
    (dm.load(path) @ B).to_zarr(path, overwrite=True, **place.options)
    assert_same(zarr.open(path)[...], A @ B)
    assert listing(tmp_path) == ["x.zarr"]


def test_nothing_but_a_zarr_array_is_ever_overwritten(tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "final.tex").write_text("years")
    zarr.open_group(tmp_path / "group.zarr")
    for name in ("thesis", "thesis/final.tex", "group.zarr"):
        with pytest.raises(FileExistsError, match="will not be replaced"):
            dm.asarray(A).to_zarr(tmp_path / name, overwrite=True)
        with pytest.raises(FileExistsError, match="not a checkpoint"):
            dm.asarray(A).persist(checkpoint=tmp_path / name)
    assert (tmp_path / "thesis" / "final.tex").read_text() == "years"


def test_a_failed_write_leaves_no_store_and_harms_none(place, tmp_path):
    def fails_late(slices):
        if slices[0].stop == 4000:
            raise ZeroDivisionError("as asked")
        return ones(slices)

    dm.asarray(A).to_zarr(tmp_path / "old.zarr")
    for name in ("old.zarr", "new.zarr"):
        with pytest.raises(ZeroDivisionError):
            dm.from_function(fails_late, 4000, float).to_zarr(tmp_path / name, True, memory=8000, **place.options)
    assert listing(tmp_path) == ["old.zarr"]
    assert_same(zarr.open(tmp_path / "old.zarr")[...], A)


def test_a_store_in_the_making_does_not_open(tmp_path):
    opened = []

    def look(slices):
        for path in tmp_path.iterdir():
            with contextlib.suppress(dm.FormatError):
                opened.append(dm.load(path))
            opened.append(None)
        return ones(slices)

    dm.from_function(look, 4000, float).to_zarr(tmp_path / "x.zarr", memory=8000)
    assert len(opened) > 3 and all(each is None for each in opened)


def test_checkpoints_are_zarr_with_a_version_and_replace_each_other(place, tmp_path):
    path = tmp_path / "state"
    x = dm.asarray(A).T.persist(checkpoint=path, **place.options)
    assert_same(dm.load(path).compute(), A.T)
    assert json.loads((path / "zarr.json").read_text())["attributes"]["daskmap"]["version"] == 1
    dm.persist(x + 1, x.sum(), checkpoint=path, **place.options)
    assert_same(dm.load(path / "0").compute(), A.T + 1)
    assert_same(dm.load(path / "1").compute(), A.sum())
    assert listing(tmp_path) == ["state"]


def test_an_hdf5_dataset_is_never_read_from_another_file_of_its_name(cluster, tmp_path, monkeypatch):
    for name, values in {"here": A, "there": 2 * A}.items():
        (tmp_path / name).mkdir()
        in_hdf5(values, tmp_path / name / "x.h5")
    monkeypatch.chdir(tmp_path / "here")
    with h5py.File("x.h5") as file:
        earlier = dm.asarray(file["group/x"])
        monkeypatch.chdir(tmp_path / "there")
        cluster.check(-dm.asarray(file["group/x"]), -A)
        os.replace(tmp_path / "there/x.h5", tmp_path / "here/x.h5")
        with pytest.raises(dm.FormatError, match="no longer the file that h5py has open"):
            earlier.compute(**cluster.options)


def test_groups_see_a_new_array_and_refuse_a_checkpoint_that_they_would_not_see(tmp_path):
    zarr.open_group(tmp_path / "old", zarr_format=2).create_array("x", data=A)
    zarr.open_group(tmp_path / "indexed").create_group("inner").create_array("x", data=A)
    with pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata(tmp_path / "indexed")
    for member, cause in {"old/x": "Zarr 2 group", "indexed/inner/x": "consolidated"}.items():
        dm.asarray(B).to_zarr(tmp_path / member, overwrite=True)
        group, _, path = member.partition("/")
        assert_same(zarr.open_group(tmp_path / group)[path][...], B)
        with pytest.raises(ValueError, match=cause):
            dm.persist(B, checkpoint=tmp_path / f"{member}2")
    zarr.open_group(tmp_path / "plain")
    dm.asarray(B).to_zarr(tmp_path / "plain/x")
    assert_same(zarr.open_group(tmp_path / "plain")["x"][...], B)


def test_a_checkpoint_replaces_nothing_but_a_checkpoint_of_its_version(tmp_path):
    zarr.open_group(tmp_path / "theirs").attrs["daskmap"] = "0.1.0"
    dm.persist(A, B, checkpoint=tmp_path / "added to")
    dm.asarray(A).to_zarr(tmp_path / "added to/result")
    for name in ("theirs", "added to"):
        with pytest.raises(FileExistsError, match="not a checkpoint"):
            dm.persist(A, B, checkpoint=tmp_path / name)
    zarr.create_array(tmp_path / "later", data=A, attributes={"daskmap": {"format": "checkpoint", "version": 3}})
    for use in (dm.load, lambda path: dm.persist(A, checkpoint=path)):
        with pytest.raises(dm.FormatError, match="version 3"):
            use(tmp_path / "later")


def test_zeros_keep_their_signs(tmp_path):
    zeros = np.full(4, complex(-0.0, -0.0))
    dm.asarray(zeros).to_zarr(tmp_path / "x")
    assert zarr.open(tmp_path / "x")[...].tobytes() == zeros.tobytes()


def test_a_refusal_says_when_scratch_would_help(tmp_path):
    a = in_npy(sample((400, 400)), tmp_path / "a")
    with pytest.raises(dm.DoesNotFit, match=r"daskmap\.scratch"):
        dm.roll(a @ a, 1, axis=0).max(axis=0).compute(memory="200 KiB")


def test_a_slice_of_a_huge_store_reads_only_its_chunks(tmp_path):
    store = zarr.create_array(tmp_path / "x", shape=(10**6, 10**6), chunks=(100, 100), dtype="f8")
    store[:3, :4] = seq(3, 4)
    assert_same(dm.load(tmp_path / "x")[:3, :4].compute(), seq(3, 4))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*FORMATS, "function", "dask.array"])
def test_every_source_streams_slices_with_steps(kind, tmp_path, slices_as_written):
    def function(box):
        return array[tuple(slice(each.start, each.stop) for each in box)]

    array = sample((301, 203))
    others = {"function": lambda *_: dm.from_function(function, array.shape, float)}
    others["dask.array"] = lambda *_: dm.asarray(da.from_array(array, chunks=16))
    source = (FORMATS | others)[kind](array, tmp_path / "x")
    for key in (np.s_[::2, ::-3], np.s_[300:0:-7, 1:]):
        plan = dm.plan(source[key], into="client", machine=dm.Machine(1, 1), memory=array.nbytes * 3 // 4)
        assert schedule_of(plan).stored
        assert_same(plan.run().results[0], array[key])
