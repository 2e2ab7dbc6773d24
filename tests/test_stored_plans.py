"""Plans as JSON, in each version of the format."""

import json

import numpy as np
import pytest
from arrays import assert_same, sample
from paths import GOLDEN
from places import assert_as_planned
from plans import labels_of

import daskmap as dm

VERSION_1 = GOLDEN / "plan-v1.json"
A, B = sample((30, 40)), sample((40, 30))


def program(a, b):
    return dm.einsum("ij,jk,kl->il", a, b, a, optimize=[(0, 1), (0, 1)]).reshape(-1) * 2


def test_a_plan_survives_the_round_trip_and_runs_on_other_data(cluster):
    def tensor(a, b):
        return dm.einsum("ij,jk,kl,lm->im", a, b, a, b)

    plan = dm.plan(tensor(dm.symbol(A.shape), dm.symbol(B.shape)), into="client", **cluster.options)
    loaded = dm.Plan.from_json(plan.to_json())
    assert (str(loaded), loaded.to_json(), loaded.task_count) == (str(plan), plan.to_json(), plan.task_count)
    with pytest.raises(ValueError, match="no tensors to run on"):
        loaded.run()

    bound = dm.Plan.from_json(plan.to_json(), tensor(A, B), client=cluster.client)
    run = bound.run()
    assert_same(run.results[0], A @ B @ A @ B)
    assert_as_planned(bound, run)
    assert (run.inter_node_bytes, run.devices_used) == (plan.inter_node_bytes, 4)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        str.encode,
        lambda text: "\ufeff" + json.dumps(json.loads(text), indent=2).replace("\n", "\r\n"),
    ],
    ids=["text", "bytes", "edited on Windows"],
)
def test_version_1_opens_and_runs(saved):
    text = saved(VERSION_1.read_text())
    costs = json.loads(VERSION_1.read_text())["plan"]["schedule"]["costs"]
    assert dm.Plan.from_json(text).peak_bytes == max(each["peak_bytes"] for each in costs)
    assert_same(dm.Plan.from_json(text, program(A, B)).run().results[0], (A @ B @ A).ravel() * 2)


def chain(a, b):
    return np.tanh((a @ b) / 50 + 1).sum(0)


@pytest.mark.parametrize(("name", "steps"), [("plan-v1-chain.json", 5), ("plan-v2.json", 2), ("plan-v3.json", 2)])
def test_a_plan_keeps_the_steps_that_it_was_made_with(name, steps):
    text = VERSION_1.with_name(name).read_text()
    for _ in range(2):
        plan = dm.Plan.from_json(text, chain(dm.asarray(A), B))
        assert len(labels_of(plan)) == steps
        assert_same(plan.run().results[0], chain(A, B))
        text = plan.to_json()


def test_a_plan_refuses_other_tensors():
    with pytest.raises(ValueError, match=r"step 1 is ij,jk->ik over \(30, 30, 40\), and theirs is .* \(40, 40, 30\)"):
        dm.Plan.from_json(VERSION_1.read_text(), program(B, A))
    with pytest.raises(ValueError, match="step 5 is missing"):
        dm.Plan.from_json(VERSION_1.read_text(), np.exp(program(A, B)))


def edited(*path, value):
    root = place = json.loads(VERSION_1.read_text())
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return json.dumps(root)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: "", "not a daskmap plan"),
        (lambda: VERSION_1.read_text()[:200], "Unterminated"),
        (lambda: '{"a": 1}', "missing required field `format`"),
        (lambda: edited("version", value=4), "format version 4"),
        (lambda: edited("plan", "steps", value=[]), "differ in number"),
        (lambda: edited("plan", "schedule", "decided_by", value="me"), "decided_by"),
        (lambda: edited("plan", "schedule", "topology", "node_sizes", value=[1]), "more devices"),
        (lambda: edited("plan", "schedule", "topology", "node_sizes", value=[]), "needs a node"),
        (lambda: edited("plan", "schedule", "mappings", 0, "nodes", value=[0, 1, 1]), "cuts index 'i'"),
        (lambda: edited("plan", "schedule", "mappings", 0, "order", value=[0, 0, 1]), "does not match"),
        (lambda: edited("plan", "schedule", "mappings", 0, "rounds", value="many"), r"mappings\[0\].rounds"),
    ],
)
def test_damaged_plans_are_refused_with_the_cause(damage, message):
    with pytest.raises(dm.FormatError, match=message):
        dm.Plan.from_json(damage())
