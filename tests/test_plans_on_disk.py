"""Plans are kept on disk between processes."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import dask.config
import numpy as np
import pytest
from arrays import assert_same, sample

import daskmap as dm
from daskmap.api.batches.ragged import _needs_no_plan
from daskmap.compiler import compile as compiler
from daskmap.compiler import disk_cache
from daskmap.compiler.disk_cache import stable_hash
from daskmap.kernels.codegen.cache import read_checked, write_checked
from daskmap.mapping.mapper import Infeasible
from daskmap.program.items import Items
from daskmap.program.layout import Layout
from daskmap.program.op import Combine

SPREAD = {"machine": dm.Machine(2, 2), "spread": True}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The directory of a cache that is turned on, with none in memory before it."""
    monkeypatch.setattr(compiler, "_MAX_CACHED_PLANS", 0)
    monkeypatch.setattr(compiler, "plan_cache", compiler.PlanCache())
    monkeypatch.setattr(disk_cache, "_code_fingerprint", lambda: "this code")
    with dask.config.set({"daskmap.plan-cache": tmp_path / "plans"}):
        yield tmp_path / "plans"


@pytest.fixture
def searches(spy):
    return spy(compiler, "best_schedule")


def product(size=8, dtype="float64", name=None, **options):
    a = dm.symbol((size, size), dtype, name=name)
    return dm.plan(a @ a, **SPREAD | options)


def network(_):
    a, b, c = dm.symbol((4000, 3000)), dm.symbol((3000, 4000)), dm.symbol((4000, 3100))
    return dm.plan(dm.einsum("ij,jk,kl->il", a, b, c), machine=dm.Machine(2, 2, flop_rate=10**12), spread=True)


def streamed(directory):
    np.save(directory / "a.npy", sample((40, 4000)))
    a = dm.load(directory / "a.npy")
    return dm.plan(a @ a.T, memory="200 kB", **SPREAD)


def loop(_):
    a = dm.symbol((8, 8))
    return dm.plan(dm.fori_loop(0, 3, lambda _, x: dm.roll(a @ x, 1, 0).reshape(4, 16).reshape(8, 8), a), **SPREAD)


def batch(_):
    matrices = [sample((size, size)) for size in (2, 5, 3, 4, 6)]
    return dm.plan(dm.gemm_batch(matrices, matrices), **SPREAD)


def factorisation(_):
    return dm.plan(*dm.linalg.qr(dm.symbol((64, 4))), dm.symbol((8, 8), "complex64").var(0), **SPREAD)


@pytest.mark.parametrize("make", [network, streamed, loop, batch, factorisation])
def test_a_hit_gives_the_plan_of_the_search(make, folder, searches, tmp_path):
    searched = make(tmp_path)
    searches.clear()
    found = make(tmp_path)
    assert not searches
    assert found._compiled is not searched._compiled
    assert found._compiled == searched._compiled
    assert found.to_json() == searched.to_json()


def test_a_hit_keeps_the_contraction_path(folder, searches, monkeypatch):
    monkeypatch.setattr(compiler, "choose_paths", lambda _, einsums, *rest: dict.fromkeys(einsums, 1))
    a, b = sample((6, 5)), sample((5, 6))
    plans = [dm.plan(dm.einsum("ij,jk,kl->il", a, b, a), into="client", **SPREAD) for _ in range(2)]
    assert (len(searches), plans[1]._compiled.paths) == (1, (1,))
    assert_same(plans[1].run().results[0], a @ b @ a)


def test_a_hit_stays_unfused(folder, searches, monkeypatch):
    search = compiler._search

    def refuse_fused(*arguments, fuses, **_):
        if fuses:
            return arguments[1], Infeasible("too large", 1, False, frozenset())
        return search(*arguments, fuses)

    monkeypatch.setattr(compiler, "_may_need_less", lambda *_: True)
    monkeypatch.setattr(compiler, "_search", refuse_fused)
    a = sample((6, 5))
    plans = [dm.plan(dm.exp(a) + 1, into="client", **SPREAD) for _ in range(2)]
    assert (len(searches), plans[1]._compiled.is_fused) == (1, False)
    assert_same(plans[1].run().results[0], np.exp(a) + 1)


def test_pinned_plans_and_those_of_recovery_are_kept(folder, searches):
    a = dm.asarray(sample((8, 8)))
    compiled = product()._compiled

    def ask():
        placed = a.persist(used_in=a @ a, **SPREAD)
        return placed._view.value.tiles.layout, compiler.compile_program(compiled.program, compiled.request)

    first = ask()
    searches.clear()
    assert ask() == first
    assert not searches


def test_each_question_has_its_own_entry_and_names_do_not_count(folder, searches):
    product()
    product(size=9)
    product(dtype="float32")
    product(effort=2)
    product(memory="1 MiB")
    product(into="client")
    product(machine=dm.Machine(2, 2, latency=1e-3))
    assert len(searches) == len(list(folder.iterdir())) == 7
    assert "[A, A]" in str(product(name="A"))
    assert len(searches) == 7


def test_the_hash_sees_what_a_repr_leaves_out():
    offsets = np.arange(5000)
    changed = np.where(offsets == 2500, 2499, offsets)
    values = [
        Items(offsets, offsets),
        Items(changed, offsets),
        Items(offsets, changed),
        Layout(((0, 2, 4),), ((0,), (1,))),
        Layout(((0, 2, 4),), ((1,), (0,))),
        Combine("add"),
        Combine(product),
        *map(np.dtype, ("<f2", ">f2", "<i2")),
    ]
    assert len(set(map(stable_hash, values))) == len(values)
    assert stable_hash(Items(offsets.copy(), offsets.copy())) == stable_hash(values[0])


def test_a_program_with_no_stable_key_is_not_kept(folder):
    compiled = product()._compiled
    assert disk_cache.disk_cache.entry_for(compiled.program, compiled.request, context=object()) is None


def test_edited_sources_change_the_key_or_turn_the_cache_off(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_PACKAGE", tmp_path)
    source = tmp_path / "mapping" / "solve" / "search.py"
    source.parent.mkdir(parents=True)

    def fingerprint(text, seconds_after_import):
        source.write_text(text)
        os.utime(source, (0, disk_cache._IMPORT_TIME + seconds_after_import))
        return disk_cache._code_fingerprint.__wrapped__()

    assert fingerprint("old", -9) == fingerprint("old", -5) != fingerprint("new", -5)
    assert fingerprint("new", 5) is None


def rewrite(entry, **changes):
    write_checked(entry, json.dumps(json.loads(read_checked(entry)) | changes).encode())


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry, other: entry.write_bytes(b""),
        lambda entry, other: entry.write_bytes(entry.read_bytes()[:-9]),
        lambda entry, other: entry.write_bytes(entry.read_bytes().replace(b'"memory":8', b'"memory":9')),
        lambda entry, other: entry.write_bytes(other.read_bytes()),
        lambda entry, other: write_checked(entry, read_checked(other)),
        lambda entry, other: write_checked(entry, b"\xff[]"),
        lambda entry, other: rewrite(entry, version=disk_cache.VERSION + 1),
        lambda entry, other: rewrite(entry, schedule={}),
        lambda entry, other: rewrite(entry, paths=[3]),
    ],
    ids=["empty", "cut short", "changed", "renamed", "another's", "no JSON", "later", "no schedule", "unknown path"],
)
def test_a_damaged_entry_costs_one_search(folder, searches, damage):
    expected = product().to_json()
    (entry,) = folder.iterdir()
    product(size=9)
    (other,) = set(folder.iterdir()) - {entry}
    damage(entry, other)
    searches.clear()
    assert [product().to_json() for _ in range(2)] == [expected] * 2
    assert len(searches) == 1


def test_an_unusable_directory_or_entry_costs_only_searches(folder, searches):
    folder.write_text("a file where the folder should be")
    expected = product().to_json()
    folder.unlink()
    product()
    (entry,) = folder.iterdir()
    entry.unlink()
    entry.mkdir()
    assert product().to_json() == expected
    assert (len(searches), list(folder.iterdir())) == (3, [entry])


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, searches, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2 * disk_cache._BLOCK_BYTES)
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(1 << 16))
    (folder / f"plan-{'0' * 32}.{'1' * 32}").write_text("the draft of a process that died")
    for size in (8, 9, 8, 10):
        for path in folder.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
        product(size)
    assert len(list(folder.iterdir())) == 3
    assert (folder / "notes.txt").exists()
    searches.clear()
    product(8)
    product(10)
    assert not searches


def test_writers_that_evict_each_other_get_the_right_plans(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", disk_cache._BLOCK_BYTES)
    expected = [product(size).to_json() for size in (8, 9)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda size: product(size).to_json(), [8, 9] * 6)) == expected * 6
    assert len(list(folder.iterdir())) <= 1


def test_plans_without_a_search_neither_hash_nor_touch_the_disk(folder, spy):
    hashes = spy(disk_cache, "stable_hash")
    chain = dm.symbol((1000, 1000))
    for _ in range(9):
        chain = chain @ chain
    plans = [product(spread=False), product(20_000, machine=None), dm.plan(chain, memory="60 MB")]
    assert all("kept on one device" in str(plan) for plan in plans)
    assert not hashes
    assert not folder.exists()


def test_a_search_for_rounds_on_one_device_is_kept(folder, tmp_path):
    np.save(tmp_path / "a.npy", sample((40, 4000)))
    assert "rounds" in str(dm.plan(dm.load(tmp_path / "a.npy").sum(1), memory="200 kB"))
    assert len(list(folder.iterdir())) == 1


def test_the_setting_turns_the_cache_off_or_gives_the_default(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with dask.config.set({"daskmap.plan-cache": False}):
        product()
    assert not list(tmp_path.iterdir())
    with dask.config.set(daskmap={}):
        product()
    assert len(list((tmp_path / "daskmap" / "plans").iterdir())) == 1


@pytest.mark.parametrize("setting", [3, "memory://plans"])
def test_a_bad_setting_is_named(folder, setting):
    with dask.config.set({"daskmap.plan-cache": setting}), pytest.raises(ValueError, match="plan-cache must be a dir"):
        product()


def test_the_setting_does_not_make_a_batch_take_a_plan(folder):
    view = dm.asarray(np.ones(3))._view
    assert _needs_no_plan(view)
    with dask.config.set({"daskmap.spread": True}):
        assert not _needs_no_plan(view)


QUESTION = """
import sys
import daskmap as dm
a, b = dm.symbol((4096, 4096)), dm.symbol((4096, 4096))
c = dm.einsum("ji,jk,kl->il", a, b, a)
print(dm.plan(c @ b + c, machine=dm.Machine(4, 2), spread=True, memory="200 MiB").to_json())
print("z3" in sys.modules)
"""


@pytest.mark.slow
def test_another_process_gets_the_same_plan_without_z3(tmp_path):
    def ask(seed):
        environment = os.environ | {"DASK_DASKMAP__PLAN_CACHE": str(tmp_path), "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", QUESTION], env=environment, text=True).splitlines()

    plan, has_z3 = ask("1")
    assert has_z3 == "True"
    assert ask("2") == [plan, "False"]
