"""`daskmap plan` and `daskmap run`, and the help of each command."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import zarr
from arrays import assert_same, sample
from clusters import task_names

import daskmap as dm
from daskmap.cli import main

PLAN = 'plan "ik,kj->ij" i=65536 j=65536 k=65536 --nodes 16 --devices 8'


@pytest.fixture
def daskmap(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", sample((30, 20)))
    zarr.create_array("b.zarr", data=sample((20, 10)))

    zarr.create_array("damaged.zarr", data=np.ones((2, 2)))
    Path("damaged.zarr/c/0/0").write_bytes(b"junk")

    def command(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return command


def test_plan_prints_what_the_library_plans_in_each_form(daskmap):
    expected = dm.plan(dm.einsum("ik,kj->ij", *(dm.symbol((65536,) * 2) for _ in "ab")), machine=dm.Machine(16, 8))
    assert daskmap(PLAN) == (0, f"{expected}\n", "")
    assert dm.Plan.from_json(daskmap(f"{PLAN} --json")[1]).inter_node_bytes == expected.inter_node_bytes
    assert daskmap('plan "ik,kj->ij" --nodes 16 --devices 8 ijk=65,536 --html p.html') == (0, "", "")
    assert expected._repr_html_() in Path("p.html").read_text("utf-8") == daskmap(f"{PLAN} --html")[1]


@pytest.mark.slow
def test_run_writes_the_einsum_of_files_here_and_on_a_cluster(daskmap, client):
    assert daskmap('run "ik,kj->ji" a.npy b.zarr -o c.zarr')[0] == 0
    assert_same(zarr.open("c.zarr")[:], (sample((30, 20)) @ sample((20, 10))).T)
    Path("s.tns").write_text("1 20 2\n3 1 -1\n")
    line = f'run "ik,kj" s.tns b.zarr -o c.zarr --overwrite --spread --scheduler {client.scheduler.address}'
    assert daskmap(line) == (0, "Wrote c.zarr: shape (3, 10), float64\n", "")
    assert_same(zarr.open("c.zarr")[:], sample((20, 10))[[19, 0, 0]] * [[2], [0], [-1]])
    assert any("sparse" in name for name in task_names(client))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: COMMAND"),
        ("plan ik,kj- i=1 j=1 k=1", "put them in quotes"),
        ("plan ik,kj i=1 j=1", "no extent is given for k"),
        ("plan ij i=1 j=x", "'j=x' is not an index and its extent"),
        ("plan ij i=1 j=1 z=1", "z is not in the subscripts"),
        ("plan ij ij=1 j=2", "j is given twice"),
        ("plan 'ij->k' ij=1", "which no operand has"),
        ("plan ij ij=1 --nodes 0", "positive integer"),
        ("plan ij ij=1 --nodes many", "invalid int value"),
        ("plan ij ij=1 --dtype fish", "not understood"),
        ("plan ij ij=1 --dtype f8,,", "not a dtype"),
        ("plan ij --json ij=1", "taken for a file"),
        ("run ij a.npy -o c.npy", "should end in .zarr"),
        ("run ij damaged.zarr -o c.zarr", "damaged.zarr cannot be decoded"),
        ("plan ij ij=1 --memory lots", "positive number of bytes"),
        ("plan ij ij=1 --html a.npy", "a.npy exists"),
        ("plan ij ij=1 --machine a.npy", "not a daskmap calibration"),
        ("plan ik,kj ijk=1000000", "the budget is 80.0 GiB"),
        ("run ij a.npy", "required: -o"),
        ("run ij missing.npy -o c.zarr", "missing.npy"),
        ("run ij,jk a.npy -o c.zarr", "2 operands, but 1 were given"),
        ("run ij,ij a.npy b.zarr -o c.zarr", "index 'i' has size 30"),
        ("run ij a.npy -o b.zarr", "b.zarr exists"),
        ("run ij a.npy -o c.zarr --scheduler nonsense://x", "cannot connect"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(daskmap, line, cause):
    status, printed, error = daskmap(line)
    assert (status, printed, error.count("\n")) == (2, "", 1) and cause in error
    assert not Path("c.zarr").exists()


@pytest.mark.parametrize("command", ["plan", "run", "doctor", "calibrate", "stencil"])
def test_help_has_examples(daskmap, command):
    assert f"examples:\n  daskmap {command}" in daskmap(f"{command} --help")[1]
