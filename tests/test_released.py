"""What a release offered is still there, and what it wrote still opens. `released.py` wrote the golden files."""

import builtins
import io
import json
import pickle
import shutil

import numpy as np
import pytest
import released
from arrays import assert_same
from batch_cases import assert_all_same
from paths import GOLDEN
from places import assert_as_planned
from plans import schedule_of
from released import A, B

import daskmap as dm

FOLDERS = [path.parent for path in sorted(GOLDEN.glob("*/interface.json"))]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
MADE_BY_DASKMAP = {"Plan", "Run", "Kernel"}
"""Classes whose constructors were never public."""
FORWARDED = ["arguments", "VAR_POSITIONAL", False]
"""Some functions of 0.2.0 only passed their arguments on, so their signatures do not say which calls they took."""


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def release(request):
    return request.param


class BatchUnpickler(pickle.Unpickler):
    """Builds nothing but a batch. These are the names that users' pickles hold, so they must stay."""

    NAMES = frozenset(
        {
            "daskmap.api.eager.batch.GemmBatch",
            "daskmap.kernels.gemm_batch.Batch",
            "daskmap.kernels.gemm_batch.shapes.Pairs",
            "daskmap.kernels.gemm_batch.shapes.Shapes",
            "numpy._core.multiarray._reconstruct",
            "numpy.dtype",
            "numpy.ndarray",
        }
    )

    def find_class(self, module, name):
        assert f"{module}.{name}" in self.NAMES
        return super().find_class(module, name)


def assert_takes_the_same_calls(old, new):
    """Each parameter is a name, a kind, and whether it has a default."""
    old_positional = [each for each in old if each[1] in POSITIONAL]
    new_positional = [each for each in new if each[1] in POSITIONAL]
    assert len(new_positional) >= len(old_positional)
    new_names = {name: old_name for (old_name, *_), (name, *_) in zip(old_positional, new_positional, strict=False)}
    keywords = {name for name, kind, _ in new if kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")}
    for name, kind, _ in old:
        if kind == "POSITIONAL_OR_KEYWORD":
            assert new_names.get(name) == name
        if kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"):
            assert name in keywords
        if kind.startswith("VAR"):
            assert kind in [each[1] for each in new]
    was_required = {name for name, _, has_default in old if not has_default}
    for name, kind, has_default in new:
        assert has_default or kind.startswith("VAR") or new_names.get(name, name) in was_required


@pytest.mark.parametrize("module", released.PUBLIC_MODULES)
def test_each_public_name_takes_the_calls_that_it_took(release, module):
    then = json.loads((release / "interface.json").read_text())[module]
    now = released.interface_of(module)
    assert then.keys() <= now.keys()
    for name, parameters in then.items():
        is_forwarder = module == "daskmap" and FORWARDED in (parameters or ())
        if parameters is not None and name not in MADE_BY_DASKMAP and not is_forwarder:
            try:
                assert_takes_the_same_calls(parameters, now[name])
            except AssertionError as error:
                error.add_note(f"of {module}.{name}")
                raise


@pytest.mark.parametrize("program", released.PLANS, ids=lambda program: program.__name__)
def test_a_saved_plan_opens_and_runs_with_its_mappings(release, program):
    text = (release / f"plan-{program.__name__}.json").read_text()
    saved = json.loads(text)["plan"]["schedule"]
    assert dm.Plan.from_json(text).peak_bytes == max(cost["peak_bytes"] for cost in saved["costs"])

    tensor, expected = program()
    plan = dm.Plan.from_json(text, tensor)
    cuts = [[list(each.nodes), list(each.devices), list(each.rounds)] for each in schedule_of(plan).mappings]
    assert cuts == [[each["nodes"], each["devices"], each["rounds"]] for each in saved["mappings"]]
    # Tiles are scattered as they were, so the plan keeps to the memory that it was made for.
    for name in ("inter_node_bytes", "intra_node_bytes", "peak_bytes"):
        assert [getattr(cost, name) for cost in schedule_of(plan).costs] == [cost[name] for cost in saved["costs"]]
    run = plan.run()
    assert_as_planned(plan, run)
    np.testing.assert_allclose(run.results[0], expected, rtol=1e-9, atol=1e-12)


def test_a_calibration_gives_its_figures(release):
    saved = json.loads((release / "calibration.json").read_text())
    unmeasured = {"storage_bandwidth": 1e9, "host_bandwidth": 1e9, "half_precision_speedup": 1, "copy_bandwidth": 1e9}
    unmeasured["cache_bytes"] = 1e6
    machine = dm.Machine.load(release / "calibration.json", **unmeasured)
    link = saved["between_nodes"]
    assert machine == dm.Machine(
        2,
        1,
        saved["device_memory"],
        flop_rate=saved["flop_rate"],
        memory_bandwidth=saved["memory_bandwidth"],
        intra_node_bandwidth=link["bandwidth"],
        inter_node_bandwidth=link["bandwidth"],
        client_bandwidth=saved["client_bandwidth"],
        start_seconds=link["latency"] / 2,
        dispatch_seconds=saved["task_seconds"],
        **unmeasured,
    )


def test_stores_open_whole(release):
    assert_same(dm.load(release / "result.zarr").compute(), B @ A)
    assert_same(dm.load(release / "checkpoint.zarr").compute(), A.T)
    assert_same(dm.load(release / "checkpoints.zarr" / "0").compute(), A)
    assert_same(dm.load(release / "checkpoints.zarr" / "1").compute(), B.sum())


@pytest.mark.parametrize("name", ["checkpoint.zarr", "checkpoints.zarr"])
def test_a_new_checkpoint_replaces_an_old_one(release, name, tmp_path):
    path = shutil.copytree(release / name, tmp_path / name)
    dm.persist(2 * B, checkpoint=path)
    assert_same(dm.load(path).compute(), 2 * B)


@pytest.mark.parametrize("name", released.BATCHES)
def test_a_pickled_batch_multiplies(release, name):
    batch = BatchUnpickler(io.BytesIO((release / f"batch-{name}.pickle").read_bytes())).load()
    a, b, products = released.batch_operands(*released.BATCHES[name])
    assert_all_same(batch(a, b), products)


def test_a_star_import_hides_no_further_builtins():
    assert set(dm.__all__) & set(dir(builtins)) == {"abs", "all", "any", "max", "min", "sum"}
