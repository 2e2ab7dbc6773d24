"""The HTML views, the names in Dask's dashboard, and the tour in JupyterLab."""

import os
import re
import secrets
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from arrays import sample
from clusters import task_names
from paths import EXAMPLES
from plans import tasks_of
from waiting import eventually

import daskmap as dm

HOSTILE = '<script>alert("x")</script><img src=x onerror=y> & $a$'
TOUR = EXAMPLES / "tour.ipynb"


class Page(HTMLParser):
    def __init__(self, thing):
        super().__init__()
        self.html, self.elements, self.text = thing._repr_html_(), [], ""
        self.feed(self.html)
        assert {tag for tag, _ in self.elements} <= {
            "div",
            "span",
            "b",
            "style",
            "table",
            "thead",
            "tbody",
            "tr",
            "th",
            "td",
            "svg",
            "path",
            "text",
        }
        assert not any(name.startswith("on") or name in ("src", "href") for _, each in self.elements for name in each)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def shapes(self, label):
        """The paths of the picture with that label."""
        start = next(n for n, (_, each) in enumerate(self.elements) if each.get("aria-label") == label)
        stop = next((n for n, (tag, _) in enumerate(self.elements) if n > start and tag == "div"), None)
        return [each for tag, each in self.elements[start:stop] if tag == "path"]


def test_a_plan_shows_steps_tiles_traffic_and_memory():
    a = dm.symbol((4096, 4096), name="A")
    plan = dm.plan(a @ a.T, machine=dm.Machine(2, 2), spread=True, memory="1 GiB")
    page = Page(plan)
    assert "ik,kj->ij" in page.text and "budget 1.00 GiB" in page.text
    colours = [re.findall(r"\d+", path["fill"]) for path in page.shapes("the tiles of A")]
    assert len(colours) == 4 and len({hue for hue, *_ in colours}) == 2
    pairs = {(task.device, task.destination) for task in tasks_of(plan) if task.destination is not None}
    assert sum(path["d"].count("M") for path in page.shapes("traffic between devices")[1:]) == len(pairs) > 0
    assert page.shapes("memory by step")[1]["d"].count("M") == len(plan._summary.steps)


def test_views_stay_small_at_a_thousand_devices():
    machine, x = dm.Machine(128, 8), dm.symbol((2**16, 2**16))
    assert len(Page(dm.plan(dm.exp(x @ x).sum(0), machine=machine, spread=True)).html) < 120_000
    assert len(Page(machine).html) < 30_000


def test_a_long_plan_is_shortened():
    x = dm.symbol((9, 9))
    for _ in range(200):
        x = x @ x
    assert "140 more steps" in (page := Page(dm.plan(x))).text and len(page.html) < 50_000


def test_a_run_shows_predicted_beside_measured_and_a_lane_for_each_device(place):
    run = dm.plan(dm.matmul(sample((40, 30)), sample((30, 20))), **place.options).run()
    page = Page(run)
    assert "predicted\nmeasured" in page.text and len(re.findall(r"node \d, device \d", page.text)) == run.devices_used
    assert page.shapes("a timeline for each device")[2]["d"].count("M") >= run.devices_used
    assert all(0 <= span.stop - span.start <= run.seconds for span in run._record[1].spans)
    assert "persisted" in (kept := Page(run.results[0])).text and kept.shapes("the tiles of ")


def test_names_stay_text_in_every_view():
    def function(x):
        return x

    function.__name__ = HOSTILE
    x = dm.asarray(sample((4, 4)), name=HOSTILE)
    plan = dm.plan(made := dm.apply(function, x, shape=(4, 4), dtype=float))
    reloaded = dm.Plan.from_json(plan.to_json()), dm.Plan.from_json(plan.to_json(), made)
    for thing in (x, made, plan, *reloaded, dm.asarray(scipy.sparse.eye_array(3), name=HOSTILE)):
        assert HOSTILE in Page(thing).text


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (2, 3, 4, 5, 6)])
def test_any_shape_has_a_view(shape, tiling):
    plan = dm.plan(dm.asarray(np.ones(shape)) + 1, **tiling.options)
    run = plan.run()
    assert "Plan for" in Page(plan).text and "Run on" in Page(run).text and "persisted" in Page(run.results[0]).text
    assert "Plan for" in Page(dm.plan(*run.results, **tiling.options)).text


def test_the_dashboard_names_kernels_for_their_steps(cluster):
    dm.exp(dm.einsum("ab,bd->da", sample((9, 9)), sample((9, 9)))[1:] - 1).compute(**cluster.options)
    names = task_names(cluster.client)
    assert {"daskmap:ab,bd→da", "daskmap:slice", "daskmap:subtract+exp", "daskmap:send"} <= set(names)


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
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *flags], cwd=tmp_path, env=environment, stderr=log
        )
    try:
        eventually(lambda: re.search(r"127\.0\.0\.1:\d+", (tmp_path / "log").read_text()))
        address = re.search(r"127\.0\.0\.1:\d+", (tmp_path / "log").read_text())[0]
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
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1400, "height": 4200}
        )
        page.set_default_timeout(60_000)
        page.goto(jupyterlab)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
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
