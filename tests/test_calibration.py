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
from daskmap.report.calibration import dumps, load_calibration

VERSION_1 = GOLDEN / "calibration-v1.json"
SIZES = {"nodes": 2, "devices_per_node": 4, "device_memory": 68_000_000_000}
RATES = {
    "flop_rate": 45e12,
    "memory_bandwidth": 2e12,
    "intra_node_bandwidth": 200e9,
    "inter_node_bandwidth": 40e9,
    "client_bandwidth": 2e9,
    "start_seconds": 0.006,
    "dispatch_seconds": 4e-4,
}
"""Version 1 timed Dask's scheduler, which now only starts a run. Messages and instructions take their nominal times."""
VERSION_2 = GOLDEN / "calibration-v2.json"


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
    assert alone == dm.Machine(**SIZES, **RATES | {"inter_node_bandwidth": 200e9, "start_seconds": 0.004})


def test_a_slow_network_is_not_taken_for_the_link_within_a_node(tmp_path):
    slow = edited(tmp_path, within_nodes=None, between_nodes={"bandwidth": 5e7, "latency": 0.01})
    rates = dm.Machine.load(slow)._topology.rates
    assert rates.intra_node_bandwidth == 10 * rates.inter_node_bandwidth == 5e8


def test_version_2_gives_the_times_of_messages_and_instructions():
    measured = {"latency": 4e-4, "task_seconds": 3e-5, "start_seconds": 0.007, "dispatch_seconds": 2e-4}
    assert dm.Machine.load(VERSION_2) == dm.Machine(**SIZES, **RATES | measured)
    assert json.loads(dumps(load_calibration(VERSION_2))) == json.loads(VERSION_2.read_text())


def test_version_1_is_left_as_it_is_and_means_the_same_when_saved_again(tmp_path):
    old = edited(tmp_path)
    text = old.read_text()
    (new := tmp_path / "new.json").write_text(dumps(load_calibration(old)))
    assert dm.Machine.load(new) == dm.Machine.load(old)
    assert old.read_text() == text


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"version": 3}, "version 3.*Upgrade"),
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
    assert json.loads(path.read_text()).keys() == json.loads(VERSION_2.read_text()).keys()
    Place(client, dm.Machine.load(path)).check(dm.matmul(seq(9, 9), seq(9, 9)), seq(9, 9) @ seq(9, 9))


@pytest.mark.parametrize(
    ("output", "reason"), [("kept", "--overwrite"), ("no/file", "cannot write"), (".", "cannot write")]
)
def test_an_output_that_would_fail_or_harm_is_refused_first(tmp_path, capsys, output, reason):
    (tmp_path / "kept").write_text("mine")
    assert main(["calibrate", "-o", str(tmp_path / output)]) == 2
    assert reason in capsys.readouterr().err
    assert (tmp_path / "kept").read_text() == "mine"
