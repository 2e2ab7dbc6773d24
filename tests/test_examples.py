import re
import runpy
import subprocess
import sys
from pathlib import Path

import dask.config
import numpy as np
import pytest
from support import DATA, assert_as_planned

import daskmap as dm
from daskmap.api import planning

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_demo_gives_pyscfs_energy_on_four_devices():
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "mp2.py"], text=True)
    assert float(re.search(r"energy +(\S+) hartree, on 4 devices", printed)[1]) == pytest.approx(
        -0.2040199672, abs=1e-9
    )
    assert "chosen by Z3" in printed
    assert re.search(r"between nodes +([1-9][\d,]*) +\1\n", printed)


@pytest.mark.skipif(not DATA.exists(), reason=f"{DATA} is absent")
def test_mp2_on_the_public_integrals(cluster):
    water = np.load(DATA / "water_ccpvdz.npz")
    mp2_energy = runpy.run_path(str(ROOT / "examples" / "mp2.py"))["mp2_energy"]
    energy = mp2_energy(water["eri"], water["mo_coeff"], water["mo_energy"], int(water["nocc"]))
    plan = dm.plan(energy, into="client", **cluster.options)
    run = plan.run()
    assert run.results[0] == pytest.approx(float(water["e_mp2"]), abs=1e-9)
    assert run.devices_used == 4
    assert_as_planned(plan, run)


def test_the_examples_of_primitives_match_numpy(capsys):
    runpy.run_path(str(ROOT / "examples" / "primitives.py"), run_name="__main__")
    errors = re.findall(r"differs from NumPy by (\S+)", capsys.readouterr().out)
    assert len(errors) == 5 and max(map(float, errors)) < 1e-5


def test_the_examples_of_batches_match_numpy_on_four_devices(client, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "gemm_batches.py"))
    with client.as_current():
        example["block_sparse"]()
        example["inception"]()
    errors = re.findall(r"on 4 devices; differs from NumPy by (\S+)", capsys.readouterr().out)
    assert len(errors) == 2 and max(map(float, errors)) < 1e-5


def test_the_heat_example_meets_the_analytic_solution_and_plots_it(client, capsys, tmp_path):
    with client.as_current():
        runpy.run_path(str(ROOT / "examples" / "heat.py"))["solve"](129, tmp_path / "heat.png")
    assert (
        float(re.search(r"on 4 devices; differs from the analytic solution by (\S+)", capsys.readouterr().out)[1])
        < 1e-3
    )
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")


def test_sparse_tucker_and_cp_match_tensorlys_fits_on_four_devices(client, capsys):
    with client.as_current(), dask.config.set({"daskmap.spread": True}):
        printed, errors = errors_of("sparse_decompositions.py", capsys, (60, 48, 36), 2)
    assert "on 4 devices" in printed and len(errors) == 2 and max(errors) < 1e-9


def errors_of(example, capsys, *arguments):
    runpy.run_path(str(ROOT / "examples" / example))["compare"](*arguments)
    printed = capsys.readouterr().out
    return printed, [float(each) for each in re.findall(r"differs from \S+ by (\S+)", printed)]


@pytest.mark.slow
def test_mp2_and_the_ladder_term_match_pyscf_with_integrals_from_the_workers(client, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    with client.as_current():
        printed, errors = errors_of("chemistry.py", capsys, "O 0 0 0; H 0 0.757 0.587; H 0 -0.757 0.587", "cc-pvdz")
    assert "on 4 devices" in printed and len(errors) == 2 and max(errors) < 1e-9


def test_a_circuits_amplitude_matches_its_state_vector(client, capsys):
    with client.as_current():
        printed, errors = errors_of("circuit.py", capsys, 3, 5)
    assert "on 4 devices" in printed and errors[0] < 1e-9


@pytest.mark.slow
def test_cp_and_tucker_of_indian_pines_match_numpy_and_solve_each_program_once(client, capsys, monkeypatch):
    from tensorly.datasets import load_indian_pines

    solved, search, cube = [], planning._search, load_indian_pines().tensor
    monkeypatch.setattr(planning, "_search", lambda *given: solved.append(given[1].program) or search(*given))
    with client.as_current():
        _, errors = errors_of("indian_pines.py", capsys, cube)
    assert len(errors) == 2 and max(errors) < 1e-9
    assert len(solved) == len(set(solved))
    sweeps = [program for program in solved if any(step.op.label == "solve" for step in program.steps)]
    assert [any(each.layout for each in program.tensors) for program in sweeps] == [
        False,
        True,
    ]  # To place, and to run.
