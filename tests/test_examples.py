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


@pytest.mark.slow
def test_the_readmes_program_runs(tmp_path):
    (tmp_path / "readme.py").write_text(re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1])
    assert "Plan for 2 nodes" in subprocess.check_output([sys.executable, tmp_path / "readme.py"], text=True)


def test_the_examples_of_primitives_match_numpy(capsys):
    runpy.run_path(str(ROOT / "examples" / "primitives.py"), run_name="__main__")
    errors = re.findall(r"differs from NumPy by (\S+)", capsys.readouterr().out)
    assert len(errors) == 5 and max(map(float, errors)) < 1e-5


def run_page(name, directory):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / name).read_text())
    (directory / "page.py").write_text("\n".join(blocks))
    return runpy.run_path(str(directory / "page.py"))


def test_the_code_in_the_page_on_primitives_runs(tmp_path):
    assert run_page("tpp.md", tmp_path)["layer"].temporaries == 0


def test_the_code_in_the_page_on_batches_runs(tmp_path):
    names = run_page("batches.md", tmp_path)
    np.testing.assert_allclose(names["c"][3].T @ names["c"][3], names["grams"][3])


def test_the_examples_of_batches_match_numpy_on_four_devices(client, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "gemm_batches.py"))
    with client.as_current():
        example["block_sparse"]()
        example["inception"]()
    errors = re.findall(r"on 4 devices; differs from NumPy by (\S+)", capsys.readouterr().out)
    assert len(errors) == 2 and max(map(float, errors)) < 1e-5


def test_the_code_in_the_page_on_stencils_runs(tmp_path):
    names = run_page("stencils.md", tmp_path)
    np.testing.assert_allclose(names["from_c"].compute(), names["later"].compute(), rtol=1e-5)


def test_the_heat_example_meets_the_analytic_solution_and_plots_it(client, capsys, tmp_path):
    with client.as_current():
        runpy.run_path(str(ROOT / "examples" / "heat.py"))["solve"](129, tmp_path / "heat.png")
    assert (
        float(re.search(r"on 4 devices; differs from the analytic solution by (\S+)", capsys.readouterr().out)[1])
        < 1e-3
    )
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")


def test_the_code_in_the_page_on_sparse_tensors_runs(tmp_path):
    names = run_page("sparse.md", tmp_path)
    np.testing.assert_allclose(np.einsum("ijr,jr->ir", names["first"].todense(), names["b"]), 2 * names["mttkrp"])


def test_sparse_tucker_and_cp_match_tensorlys_fits_on_four_devices(client, capsys):
    with client.as_current(), dask.config.set({"daskmap.spread": True}):
        runpy.run_path(str(ROOT / "examples" / "sparse_decompositions.py"))["compare"]((60, 48, 36), 2)
    errors = re.findall(r"differs from TensorLy's by (\S+)", printed := capsys.readouterr().out)
    assert "on 4 devices" in printed and len(errors) == 2 and max(map(float, errors)) < 1e-9
