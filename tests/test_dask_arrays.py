"""dask.array as an input and as a result."""

import os
import time
import uuid

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from arrays import assert_same, sample, seq
from boxes import count

import daskmap as dm

A, B, C = sample((301, 211)), sample((211, 257)), sample((61, 47))


@pytest.mark.parametrize("chunks", [(301, 211), (100, 50), ((1, 0, 300), (200, 11))], ids=str)
@pytest.mark.parametrize("persisted", [False, True], ids=["lazy", "persisted"])
def test_dask_arrays_with_any_chunks(cluster, chunks, persisted):
    array = da.from_array(A, chunks=chunks) + 1
    run = cluster.check(dm.matmul(cluster.client.persist(array) if persisted else array, B), (A + 1) @ B)
    assert run.client_bytes == B.nbytes + 301 * 257 * 8


def test_to_dask_is_backed_by_the_tiles(cluster):
    array = dm.matmul(A, B).T[None].to_dask(**cluster.options)
    assert array.npartitions == 4
    assert_same(cluster.client.compute(array + 1).result(), (A @ B).T[None] + 1)
    assert_same(dm.sum(A).to_dask(**cluster.options).compute(scheduler=cluster.client)[()], A.sum())
    assert_same(dm.matmul(A, B).to_dask().compute(), A @ B)


def test_cancelled_chunks_are_an_error_that_says_so(client):
    array = client.persist(da.ones(9, chunks=3) + 5)
    client.cancel(array)
    with pytest.raises(dm.DaskmapError, match="cancelled"):
        dm.sum(array).compute(client=client)


def test_a_lazy_dask_array_is_made_chunk_by_chunk_where_it_is_needed(cluster, tmp_path):
    def noted(chunk, block_id=None):
        (tmp_path / f"{block_id}-{os.getpid()}").touch()
        return chunk

    array = da.ones((800, 400), chunks=(50, 400)).map_blocks(noted, meta=np.empty((0, 0)))
    run = cluster.check(dm.sum(array, axis=1), np.full(800, 400.0), memory=array.nbytes // 3)
    assert (run.inter_node_bytes, run.intra_node_bytes, run.client_bytes) == (0, 0, 800 * 8)
    assert count(tmp_path) == 16
    assert len({path.name.rpartition("-")[2] for path in tmp_path.iterdir()}) == 4


@pytest.mark.parametrize(
    "derive",
    [
        lambda x: x - x.mean(axis=0),
        lambda x: x.rechunk((61, 5)),
        lambda x: x @ x.T,
        lambda x: da.map_overlap(lambda c: c, x, depth=1, boundary="none"),
    ],
    ids=["shared mean", "rechunked", "product", "overlap"],
)
def test_lazy_dask_arrays_whose_chunks_share_work(place, derive):
    array = derive(da.from_array(C, chunks=(7, 20)))
    place.check(dm.asarray(array) * 2, array.compute(scheduler="sync") * 2)


def test_lazy_dask_arrays_over_futures_and_shuffles(cluster):
    persisted = cluster.client.persist(da.from_array(C, chunks=(7, 20)))
    cluster.check(dm.asarray(persisted + 1).T @ C, (C + 1).T @ C)
    cluster.check(dm.asarray(persisted.rechunk((61, 5), method="p2p") + 1) * 2, (C + 1) * 2)


def test_work_that_many_chunks_share_is_done_once(place, tmp_path):
    def noted(chunk):
        (tmp_path / uuid.uuid4().hex).touch()
        return chunk

    row = da.from_delayed(dask.delayed(noted)(seq(40)), (40,), float)
    place.check(dm.asarray(da.zeros((60, 40), chunks=(20, 40)) + row) * 2, np.tile(2 * seq(40), (60, 1)))
    assert count(tmp_path) == 1
    rows = da.from_array(C, chunks=(5, 47)).map_blocks(noted, meta=C[:0, :0])
    place.check(dm.asarray(rows.rechunk((61, 6), method="tasks")) * 2, 2 * C)
    assert count(tmp_path) == 1 + 13


def test_the_budget_counts_the_chunks_behind_a_lazy_dask_array(tmp_path):
    stored = zarr.create_array(tmp_path / "x", shape=(1000, 1000), chunks=(1000, 1000), dtype="f8")
    for array in (da.from_zarr(stored, chunks=100), da.ones((1000, 1000), chunks=1000).rechunk(250)):
        with pytest.raises(dm.DoesNotFit):
            dm.plan(dm.sum(array), machine=dm.Machine(2, 2, task_seconds=1e-7, latency=0), memory=7_000_000)


@pytest.mark.parametrize("wrong", [lambda chunk: chunk[:1], lambda chunk: chunk / 2], ids=["shape", "dtype"])
def test_a_chunk_that_is_not_as_declared_is_an_error(wrong):
    with pytest.raises((TypeError, ValueError), match="array's task"):
        dm.sum(da.ones((8, 8), chunks=4, dtype=int).map_blocks(wrong, dtype=int)).compute()


def test_persist_has_read_a_lazy_dask_arrays_store_when_it_returns(cluster, tmp_path):
    stored = zarr.create_array(tmp_path / "x", data=C, chunks=(16, 16))
    busy = [cluster.client.submit(time.sleep, 0.5, workers=[each], pure=False) for each in cluster.client.nthreads()]
    kept = dm.asarray(da.from_zarr(stored)).persist(**cluster.options)
    stored[...] = 5
    cluster.client.gather(busy)
    assert_same(kept.compute(), C)
