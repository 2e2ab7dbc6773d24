"""A plan's table keeps the user's index letters and names."""

import numpy as np
import pytest
from arrays import assert_same, sample

import daskmap as dm
from daskmap.compiler import compile as compiler
from daskmap.compiler import executable

SPREAD = {"machine": dm.Machine(2, 2), "spread": True}


def letters_of(*tensors):
    return {step.label: " ".join(step.indices) for step in dm.plan(*tensors, **SPREAD)._summary.steps}


def amplitudes():
    return dm.einsum("ijcd,cdab->ijab", dm.symbol((2, 2, 6, 6)), dm.symbol((6, 6, 6, 6)))


@pytest.mark.parametrize(
    ("follow", "label", "letters"),
    [
        (lambda t: t + 1, "add", "i j a b"),
        (lambda t: t + t.transpose(1, 0, 3, 2), "add", "i j a b"),
        (lambda t: t.transpose(2, 0, 3, 1) / dm.symbol((2,)), "divide", "a i b j"),
        (lambda t: dm.exp(t.sum((0, 2))), "exp", "j b"),
        (lambda t: t.max(1), "max", "i j a b"),
        (lambda t: t[1:, :, ::2], "slice", "i j a b"),
        (lambda t: dm.roll(t, 1, 2), "roll", "i j a b"),
        (lambda t: dm.concatenate([t, t], 3), "concatenate", "i j a b"),
        (lambda t: t.reshape(4, 6, 6), "reshape", "i a b"),
        (lambda t: dm.fori_loop(0, 2, lambda _, x: dm.sin(x), t), "sin", "i j a b"),
    ],
)
def test_a_step_shows_the_letters_of_the_einsum_that_made_its_operand(follow, label, letters):
    assert letters_of(follow(amplitudes()))[label] == letters


def test_otherwise_it_shows_those_of_the_einsum_that_reads_it():
    x = dm.symbol((6, 5))
    read = dm.einsum("pq,qr->pr", dm.exp(dm.roll(x, 1, 0)), dm.symbol((5, 4)))
    letters = letters_of(x.sum(0), read, dm.einsum("uv,uv->u", dm.sin(read), read))
    assert [letters[label] for label in ("sum", "roll", "exp")] == ["p q"] * 3
    assert letters["sin"] == "p r"


def test_no_step_shows_a_letter_twice():
    v = dm.einsum("jk,k->j", dm.symbol((4, 4)), dm.symbol((4,)))
    assert letters_of(v[:, None, None] * v[None, :, None] + dm.symbol((4, 4, 4)))["multiply"] == "j i k"


def test_the_table_cuts_those_letters_and_equal_ops_stay_equal():
    x = dm.symbol((64, 64))
    plan = dm.plan(dm.exp(dm.einsum("ac,cb->ab", x, x)), dm.exp(dm.einsum("pr,qr->pq", x, x)), **SPREAD)
    first, second = (line for line in str(plan).splitlines() if "exp" in line)
    assert "a:" in first or "b:" in first
    assert "p:" in second or "q:" in second
    assert len({step.op for step in plan._compiled.program.steps if step.op.label == "exp"}) == 1


def test_a_persisted_input_keeps_its_name(place, tmp_path):
    array = sample((6, 6))
    a = dm.asarray(array, name="A")
    for persisted in (
        a.persist(**place.options).persist(**place.options),
        a.T.persist(used_in=a @ a, **place.options).T,
        a.persist(checkpoint=tmp_path / "a.zarr", **place.options),
    ):
        plan = dm.plan(persisted + 1, into="client", **place.options)
        assert "add [A]" in str(plan)
        assert_same(plan.run().results[0], array + 1)


def test_another_name_takes_no_search_and_no_lowering(spy):
    def plan(name):
        return dm.plan(dm.asarray(np.ones((6, 7)), name=name).sum(0), **SPREAD)

    tasks = plan("A").task_count
    searches, lowerings = spy(compiler, "best_schedule"), spy(executable, "lower")
    for name in ("B", "A", "C"):
        assert f"sum [{name}]" in str(plan(name))
        assert plan(name).task_count == tasks
    assert not searches + lowerings


@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_name_adds_no_work_to_a_loop(is_jitted, spy, monkeypatch):
    searches, lowerings = spy(compiler, "best_schedule"), spy(executable, "lower")

    def count_work(name):
        monkeypatch.setattr(compiler, "plan_cache", compiler.PlanCache())
        searches.clear()
        lowerings.clear()
        step = dm.jit(lambda x: x * 2, **SPREAD) if is_jitted else lambda x: (x * 2).persist(**SPREAD)
        x = dm.asarray(np.ones((8, 8)), name=name).persist(**SPREAD)
        for _ in range(4):
            x = step(x)
        return len(searches), len(lowerings)

    assert count_work("x") == count_work(None)
