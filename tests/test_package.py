"""The package as a user gets it: installed, and imported."""

import os
import subprocess
import sys
import zipfile

import pytest
from paths import EXAMPLES, ROOT


@pytest.mark.release
@pytest.mark.timeout(1200)
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_wheel_and_a_git_url_each_install_a_typed_package_that_runs_the_main_job(tmp_path):
    # With a checkout on PYTHONPATH, the clean Python would import that and not what it has installed.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    python = tmp_path / "clean" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", "clean")
    pip = sys.executable, "-m", "pip", "--quiet", "--python", python
    run(sys.executable, "-m", "pip", "--quiet", "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    easily_left_out = {"daskmap/py.typed", "daskmap/kernels/sparse/trees/cpu.json", "_daskmap_xarray.py"}
    assert easily_left_out <= set(zipfile.ZipFile(wheel).namelist())
    for name in ("mp2.py", "water.npz"):
        (tmp_path / name).write_bytes((EXAMPLES / name).read_bytes())
    for source in (wheel, f"git+{ROOT.as_uri()}"):
        run(*pip, "install", "--no-compile", source)
        assert run(python, "-c", "import daskmap; print(daskmap.__file__)").startswith(str(tmp_path))
        assert "-0.20401996" in run(python, "mp2.py")
        question = "ik,kj->ij", "ijk=65536", "--nodes", "16", "--devices", "8"
        assert "Plan for 16" in run(python.with_name("daskmap"), "plan", *question)
        run(*pip, "uninstall", "--yes", "daskmap")


def test_importing_loads_nothing_heavy():
    script = "import sys, daskmap; daskmap.matmul([1], [2]).compute(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "daskmap" in loaded
    assert not {"distributed", "z3", "llvmlite", "cupy"} & set(loaded)
    subprocess.run([sys.executable, "-c", "import sys, daskmap; assert 'dask' not in sys.modules"], check=True)
