"""The manual's code runs, and its links lead somewhere."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import dask.config
import h5py
import numpy as np
import pytest
import zarr
from paths import GOLDEN, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {page.name: "\n".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text())) for page in PAGES}
PAIRS = {
    "batches.md": lambda c, grams, **_: (c[3].T @ c[3], grams[3]),
    "ecosystem.md": lambda by_opt_einsum, by_cotengra, **_: (by_opt_einsum.compute(), by_cotengra.compute()),
    "sparse.md": lambda first, b, mttkrp, **_: (np.einsum("ijr,jr->ir", first.todense(), b), 2 * mttkrp),
    "stencils.md": lambda from_c, later, **_: (from_c.compute(), later.compute()),
    "storage.md": lambda **_: (zarr.open("c.zarr")[:], np.full((4, 2), 3)),
    "tpp.md": lambda layer, **_: (layer.temporaries, 0),
}
"""What the code of a page must leave equal."""


@pytest.mark.parametrize("name", [name for name, code in CODE.items() if code and name != "README.md"])
def test_the_code_of_a_page_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(GOLDEN / "calibration-v1.json", "machine.json")
    zarr.create_array("a.zarr", data=np.ones((4, 3)))
    with h5py.File("b.h5", "w") as file:
        file["integrals"] = np.ones((3, 2))
    Path("page.py").write_text(CODE[name])
    with dask.config.set(daskmap={}):
        names = runpy.run_path("page.py")
    if name in PAIRS:
        np.testing.assert_allclose(*PAIRS[name](**names), rtol=1e-5)


@pytest.mark.slow
def test_the_readmes_program_runs(tmp_path):
    (tmp_path / "readme.py").write_text(CODE["README.md"])
    assert "Plan for 2 nodes" in subprocess.check_output([sys.executable, tmp_path / "readme.py"], text=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
