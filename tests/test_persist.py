"""What `persist` keeps, where `used_in` puts it, and how later programs find it."""

import numpy as np
import pytest
from arrays import sample
from places import Place, tiles_of
from waiting import eventually

import daskmap as dm
from benchmarks.regimes import FREE

A, B = sample((301, 211)), sample((211, 257))


def test_used_in_leaves_nothing_to_gather(cluster):
    a, b = dm.asarray(A), dm.asarray(B)
    a, b = dm.persist(a, b, used_in=a @ b, **cluster.options)
    dm.wait(a, b)
    plan = dm.plan(a @ b, **cluster.options)
    assert (plan.inter_node_bytes, plan.intra_node_bytes, plan.client_bytes) == (0, 0, 0)
    assert cluster.check(a @ b, A @ B).devices_used == 4


def test_used_in_takes_computed_tensors_views_and_symbols(cluster):
    doubled = (dm.asarray(A) * 2).T
    kept = doubled.persist(used_in=[doubled.T @ dm.symbol(B.shape)], **cluster.options)
    cluster.check(kept.T @ B, 2 * A @ B)
    with pytest.raises(ValueError, match="used_in does not use tensor 0"):
        doubled.persist(used_in=dm.exp(B), **cluster.options)


def test_used_in_gives_up_copies_that_do_not_fit():
    machine = dm.Machine(2, 2, **FREE)
    a, b = dm.asarray(sample((64, 64))), dm.asarray(sample((64, 64), seed=1))
    options = {"machine": machine, "spread": True, "memory": 40_000}
    kept = dm.persist(a, b, used_in=a @ b, **options)
    tilings = [tiles_of(each) for each in kept]
    assert min(np.mean([len(copies) for copies in tiles]) for tiles in tilings) == 1
    Place(machine=machine).check(kept[0] @ kept[1], sample((64, 64)) @ sample((64, 64), seed=1), memory=40_000)


def test_used_in_sees_a_tensor_through_its_slices(cluster):
    x = dm.asarray(A)
    kept = x.persist(used_in=x[:9] @ x[:7].T, **cluster.options)
    cluster.check(kept[:9] @ kept[:7].T, A[:9] @ A[:7].T)


@pytest.mark.parametrize("size", [60, 400], ids=["sent in the graph", "scattered"])
def test_persist_freezes_its_input_before_it_returns(place, size):
    buffer, kept = np.empty((size, size)), []
    for value in range(5):
        buffer[:] = value
        kept.append((dm.asarray(buffer) * 1).persist(**place.options))
    buffer[:] = -1
    assert [float(each.mean()) for each in kept] == [0, 1, 2, 3, 4]


def test_persist_freezes_what_a_function_returns_from_its_own_buffer():
    buffer = np.ones(4)
    kept = dm.persist(dm.from_function(lambda _: buffer, 4, float), dm.apply(lambda _: buffer, 0, shape=4, dtype=float))
    buffer[:] = 3
    assert [each.compute().tolist() for each in kept] == [[1] * 4] * 2


def test_tiles_that_dask_has_moved_are_found_again(cluster):
    client = cluster.client
    kept = dm.asarray(A).persist(**cluster.options)
    plan = dm.plan(kept * 2, **cluster.options)
    assert plan.inter_node_bytes + plan.intra_node_bytes == 0
    (future,) = tiles_of(kept)[0]
    (home,) = client.who_has([future])[future.key]
    elsewhere = min(set(client.nthreads()) - {home})
    client.submit(len, future, workers=[elsewhere]).result()
    client.run_on_scheduler(
        lambda dask_scheduler, key: dask_scheduler.request_remove_replicas(home, [key], stimulus_id="test"),
        key=future.key,
    )
    eventually(lambda: list(client.who_has([future])[future.key]) == [elsewhere])
    run = cluster.check(kept * 2, A * 2)
    assert run.inter_node_bytes + run.intra_node_bytes > 0


def test_fetching_resident_tiles_is_counted(cluster):
    kept = dm.asarray(A).persist(**cluster.options)
    assert cluster.check(kept, A, spreads=False).client_bytes == A.nbytes
    cluster.check([kept, kept + 1], [A, A + 1])
    assert dm.plan(kept).peak_bytes >= A.nbytes / 4
