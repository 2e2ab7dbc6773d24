"""The tour, in a real JupyterLab and a real browser."""

import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from paths import EXAMPLES
from waiting import eventually

TOUR = EXAMPLES / "tour.ipynb"


@pytest.fixture
def jupyterlab(tmp_path):
    """The address of the tour, on a server that shares nothing with the user's own."""
    shutil.copy(TOUR, tmp_path)
    places = {
        f"JUPYTER{name}_DIR": str(tmp_path / name)
        for name in ("_CONFIG", "_DATA", "_RUNTIME", "LAB_SETTINGS", "LAB_WORKSPACES")
    }
    token, path = secrets.token_hex(), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser", "--LabApp.news_url="]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.extension_manager=readonly"]
    with (tmp_path / "log").open("w") as log:
        environment = os.environ | places | {"JUPYTER_TOKEN": token, "PATH": path}
        command = [sys.executable, "-m", "jupyterlab", *flags]
        server = subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=log)
    try:
        address = eventually(lambda: re.search(r"127\.0\.0\.1:\d+", (tmp_path / "log").read_text()))[0]
        yield f"http://{address}/lab/tree/tour.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(30)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_the_tour_runs_in_jupyterlab_and_shows_the_plans_picture_in_both_themes(jupyterlab, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 4200})
        page.set_default_timeout(60_000)
        page.goto(jupyterlab)
        status = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
        page.wait_for_function(f"{status} == 'idle'")
        assert page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        assert not page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts()
        expect(page.locator(".jp-OutputArea-output pre")).to_have_text(["True"])
        bar = page.locator("progress.daskmap-progress").first
        assert bar.get_attribute("value") == bar.get_attribute("max")

        for theme, is_dark in (("Light", False), ("Dark", True)):
            page.evaluate(f"jupyterapp.commands.execute('apputils:change-theme', {{theme: 'JupyterLab {theme}'}})")
            page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {theme}']", state="attached")
            page.wait_for_selector("#jupyterlab-splash", state="detached")
            for label in ("the tiles of A", "traffic between devices", "memory by step", "a timeline for each device"):
                assert page.get_by_role("img", name=label).last.bounding_box()["height"] > 50
            ink = page.locator(".daskmap svg text").first.evaluate("each => getComputedStyle(each).fill")
            assert (int(re.search(r"\d+", ink)[0]) > 128) == is_dark
            page.screenshot(path=tmp_path / f"{theme}.png")
