"""`daskmap calibrate`, and the files that it writes."""

import json

import dask
import pytest
from arrays import seq
from paths import GOLDEN
from places import Place
from plans import schedule_of

import daskmap as dm
from daskmap.cli import main

VERSION_1 = GOLDEN / "calibration-v1.json"
SIZES = {"nodes": 2, "devices_per_node": 4, "device_memory": 68_000_000_000}
RATES = {
    "flop_rate": 45e12,
    "memory_bandwidth": 2e12,
    "intra_node_bandwidth": 200e9,
    "inter_node_bandwidth": 40e9,
    "client_bandwidth": 2e9,
    "latency": 0.012,
    "task_seconds": 4e-4,
}


def edited(tmp_path, **changes):
    (path := tmp_path / "machine.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | changes))
    return path


def test_version_1_loads_and_any_figure_can_be_replaced():
    assert dm.Machine.load(VERSION_1) == dm.Machine(**SIZES, **RATES)
    changes = {"nodes": 128, "latency": 0}
    assert dm.Machine.load(str(VERSION_1), **changes) == dm.Machine(**SIZES | RATES | changes)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_loads_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "machine.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert dm.Machine.load(tmp_path / "machine.json") == dm.Machine.load(VERSION_1)


def test_unequal_nodes_cannot_be_multiplied(tmp_path):
    with pytest.raises(ValueError, match="needs devices_per_node= too"):
        dm.Machine.load(edited(tmp_path, node_sizes=[4, 2]), nodes=8)


def test_a_link_that_was_not_measured_is_like_the_other(tmp_path):
    alone = dm.Machine.load(edited(tmp_path, between_nodes=None))
    assert alone == dm.Machine(**SIZES, **RATES | {"inter_node_bandwidth": 200e9, "latency": 0.008})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"version": 2}, "version 2.*Upgrade"),
        ({"format": "daskmap-plan"}, "its format is 'daskmap-plan'"),
        ({"flop_rate": "fast"}, "flop_rate"),
        ({"flop_rate": float("nan")}, "flop_rate must be finite"),
        ({"between_nodes": {"bandwidth": -1, "latency": 0}}, "inter_node_bandwidth"),
        ({"node_sizes": []}, "needs a node"),
        ({"device_memory": 0}, "device_memory"),
        ({"protocol": "x" * 2**20}, "larger than"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_reason(tmp_path, changes, reason):
    with pytest.raises(dm.FormatError, match=f"machine.json: .*{reason}"):
        dm.Machine.load(edited(tmp_path, **changes))


@pytest.mark.slow
def test_the_configured_calibration_gives_its_speeds_to_a_cluster_of_any_size(client, tmp_path):
    with dask.config.set({"daskmap.calibration": edited(tmp_path, gpu=False)}):
        assert dm.Machine.from_client(client) == dm.Machine.from_client(client, **RATES)
        planned = dm.plan(dm.matmul(seq(9, 9), seq(9, 9)), client=client)
    assert schedule_of(planned).topology == dm.Machine.from_client(client, **RATES)._topology
    with dask.config.set({"daskmap.calibration": VERSION_1}), pytest.raises(ValueError, match="of GPU workers"):
        dm.Machine.from_client(client)


@pytest.mark.slow
def test_a_measured_machine_runs_programs(client, tmp_path, capsys):
    path = tmp_path / "machine.json"
    assert main(["calibrate", client.scheduler.address, "-o", str(path)]) == 0
    assert "2 nodes × 2 devices: CPU workers over tcp" in capsys.readouterr().out
    assert json.loads(path.read_text()).keys() == json.loads(VERSION_1.read_text()).keys()
    Place(client, dm.Machine.load(path)).check(dm.matmul(seq(9, 9), seq(9, 9)), seq(9, 9) @ seq(9, 9))


@pytest.mark.parametrize(
    ("output", "reason"), [("kept", "--overwrite"), ("no/file", "cannot write"), (".", "cannot write")]
)
def test_an_output_that_would_fail_or_harm_is_refused_first(tmp_path, capsys, output, reason):
    (tmp_path / "kept").write_text("mine")
    assert main(["calibrate", "-o", str(tmp_path / output)]) == 2
    assert reason in capsys.readouterr().err
    assert (tmp_path / "kept").read_text() == "mine"
