"""Each example runs and gives the right answer."""

import re
import subprocess
import sys

import dask.config
import numpy as np
import pytest
from demo import assert_mp2_crossed_nodes
from paths import DATA, EXAMPLES

from benchmarks.example_code import example
from daskmap.compiler import compile as compiler


def errors_in(printed, words=r"differs from \S+"):
    return [float(each) for each in re.findall(rf"{words} by (\S+)", printed)]


def errors_of(name, capsys, *arguments):
    example(name)["compare"](*arguments)
    printed = capsys.readouterr().out
    return printed, errors_in(printed)


@pytest.mark.slow
def test_the_demo_gives_pyscfs_energy_on_four_devices():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "mp2.py"], text=True)
    assert_mp2_crossed_nodes(printed, devices=4)
    assert "Plan for 2 nodes × 2 devices" in printed


@pytest.mark.slow
@pytest.mark.skipif(not DATA.exists(), reason=f"{DATA} is absent")
def test_mp2_on_the_public_integrals(cluster):
    water = np.load(DATA / "water_ccpvdz.npz")
    energy = example("mp2")["mp2_energy"](water["eri"], water["mo_coeff"], water["mo_energy"], int(water["nocc"]))
    _, run = cluster.run([energy])
    assert run.results[0] == pytest.approx(float(water["e_mp2"]), abs=1e-9)
    assert run.devices_used == 4


def test_the_examples_of_primitives_match_numpy(capsys):
    example("primitives", run_name="__main__")
    errors = errors_in(capsys.readouterr().out, "differs from NumPy")
    assert len(errors) == 5 and max(errors) < 1e-5


@pytest.mark.slow
def test_the_examples_of_batches_match_numpy_on_four_devices(client, capsys):
    batches = example("gemm_batches")
    with client.as_current():
        batches["block_sparse"]()
        batches["inception"]()
    errors = errors_in(capsys.readouterr().out, "on 4 devices; differs from NumPy")
    assert len(errors) == 2 and max(errors) < 1e-5


@pytest.mark.slow
def test_the_heat_example_meets_the_analytic_solution_and_plots_it(client, capsys, tmp_path):
    with client.as_current():
        example("heat")["solve"](129, tmp_path / "heat.png")
    (error,) = errors_in(capsys.readouterr().out, "on 4 devices; differs from the analytic solution")
    assert error < 1e-3
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_sparse_tucker_and_cp_match_tensorlys_fits_on_four_devices(client, capsys):
    with client.as_current(), dask.config.set({"daskmap.spread": True}):
        printed, errors = errors_of("sparse_decompositions", capsys, (60, 48, 36), 2)
    assert "on 4 devices" in printed and len(errors) == 2 and max(errors) < 1e-9


@pytest.mark.slow
def test_mp2_and_the_ladder_term_match_pyscf_with_integrals_from_the_workers(client, capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    with client.as_current():
        printed, errors = errors_of("chemistry", capsys, "O 0 0 0; H 0 0.757 0.587; H 0 -0.757 0.587", "cc-pvdz")
    assert "on 4 devices" in printed and len(errors) == 2 and max(errors) < 1e-9


@pytest.mark.slow
def test_a_circuits_amplitude_matches_its_state_vector(client, capsys):
    with client.as_current():
        printed, errors = errors_of("circuit", capsys, 3, 5)
    assert "on 4 devices" in printed and errors[0] < 1e-9


@pytest.mark.slow
def test_cp_and_tucker_of_indian_pines_match_numpy_and_solve_each_program_once(client, capsys, spy):
    from tensorly.datasets import load_indian_pines

    searches, cube = spy(compiler, "_search"), load_indian_pines().tensor
    with client.as_current():
        _, errors = errors_of("indian_pines", capsys, cube)
    assert len(errors) == 2 and max(errors) < 1e-9
    solved = [given[1].program for given in searches]
    assert len(solved) == len(set(solved))
    sweeps = [program for program in solved if any(step.op.label == "solve" for step in program.steps)]
    to_place, to_run = (any(each.layout for each in program.tensors) for program in sweeps)
    assert to_run and not to_place


@pytest.mark.slow
def test_the_eofs_of_a_dataset_larger_than_the_cluster_match_numpy(client, capsys, tmp_path, runs):
    with client.as_current():
        printed, errors = errors_of("eofs", capsys, tmp_path, 64, 120, 480, 5 << 20)
    assert "28 MiB of temperatures, with 5 MiB" in printed and len(errors) == 3 and max(errors) < 1e-9
    (_, compiled, *_), *_ = runs
    assert max(mapping.device_count for mapping in compiled.executable.plan.schedule.mappings) > 1


@pytest.mark.slow
@pytest.mark.parametrize("point_group", ["C2v", False])
def test_coupled_cluster_gives_pyscfs_energies_on_real_workers(client, point_group):
    from pyscf import cc

    chemistry = example("coupled_cluster")
    field = chemistry["hartree_fock"]("O 0 0 0; H 0 0.757 0.587; H 0 -0.757 0.587", "cc-pvdz", point_group)
    expected = cc.CCSD(field).run(conv_tol=1e-11, conv_tol_normt=1e-9)
    with client.as_current():
        solver = chemistry["Ccsd"](chemistry["integrals_of"](field))
        t1, t2 = solver.solve()
        triples = chemistry["triples_energy"](t1, t2, solver.integrals).compute(spread=True)
    assert solver.energy == pytest.approx(expected.e_corr, abs=1e-9)
    assert triples == pytest.approx(expected.ccsd_t(), abs=1e-9)
    assert t2.symmetry.permutations == (((1, 0, 3, 2), 1),)


@pytest.mark.slow
def test_dmrg_gives_the_exact_ground_state_of_a_short_chain():
    spin = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]]) / 2
    bond = sum(np.kron(each, each) for each in spin).real
    hamiltonian = sum(np.kron(np.kron(np.eye(2**n), bond), np.eye(2 ** (6 - n))) for n in range(7))
    energy, sites = example("dmrg")["ground_energy"](length=8, bond=16, sweeps=5)
    assert energy == pytest.approx(np.linalg.eigvalsh(hamiltonian)[0], abs=1e-9)
    assert all(site.symmetry for site in sites)
