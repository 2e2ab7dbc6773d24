"""One question gets one plan, and one plan gives the same bits."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import daskmap as dm
from daskmap.compiler.compile import plan_cache

QUESTION = """
import daskmap as dm
a, b = dm.symbol((4096, 4096)), dm.symbol((4096, 4096))
c = (a @ b).T @ a
answer = dm.plan(c @ b + c, machine=dm.Machine(4, 2), spread=True, memory="230 MiB").to_json()
"""


@pytest.mark.slow
def test_the_same_question_gets_the_same_plan_in_any_thread_or_process():
    def ask(_):
        plan_cache.clear()
        exec(QUESTION, scope := {})
        return scope["answer"]

    with ThreadPoolExecutor(3) as pool:
        answers = set(pool.map(ask, range(3)))
    answers.add(subprocess.check_output([sys.executable, "-c", QUESTION + "print(answer, end='')"], text=True))
    assert len(answers) == 1


def test_one_plan_gives_the_same_bits_on_every_run(cluster):
    rng = np.random.default_rng(0)
    a, b = (dm.asarray(rng.standard_normal((60, 4000)) * 10.0 ** rng.integers(-6, 7, 4000)) for _ in range(2))
    plan = dm.plan(a @ b.T, (a * b).sum(), dm.tanh(a @ a.T) @ b, into="client", **cluster.options)
    assert len({b"".join(result.tobytes() for result in plan.run().results) for _ in range(5)}) == 1


def test_sums_over_rounds_give_the_same_bits_on_every_run(cluster, tmp_path):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).standard_normal((40, 8000)))
    a = dm.load(tmp_path / "a.npy")
    plan = dm.plan(a @ a.T, into="client", memory="400 kB", **cluster.options)
    assert "rounds" in str(plan)
    assert len({plan.run().results[0].tobytes() for _ in range(5)}) == 1
