"""The HTML views of tensors, machines, plans and runs."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest
import scipy.sparse
from arrays import sample
from plans import tasks_of

import daskmap as dm
from daskmap import prepared, tpp

HARMLESS_TAGS = {"div", "span", "b", "style", "table", "thead", "tbody", "tr", "th", "td", "svg", "path", "text"}
HOSTILE = '<script>alert("x")</script><img src=x onerror=y> & $a$'


class Page(HTMLParser):
    def __init__(self, thing):
        super().__init__()
        self.html, self.elements, self.text = thing._repr_html_(), [], ""
        self.feed(self.html)
        assert {tag for tag, _ in self.elements} <= HARMLESS_TAGS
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


@pytest.mark.slow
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
    assert all(0 <= busy.stop - busy.start <= run.seconds for busy in run._record[1].timeline)
    assert "persisted" in (kept := Page(run.results[0])).text and kept.shapes("the tiles of ")


def test_each_object_says_in_text_what_it_is():
    matrix, eye = sample((3, 3)), scipy.sparse.eye_array(3)
    described = {
        "Machine(nodes=2, devices_per_node=3, device_memory='80.0 GiB', flop_rate=5e+13": dm.Machine(2, 3),
        "on 1 device: 0 B between nodes": dm.plan(dm.exp(matrix)).run(),
        "shape=(3, 3) dtype=float64, sparse along (0, 1)": dm.asarray(eye),
        "Ragged of 2 matrices, 18 elements, dtype=float64, lazy": dm.gemm_batch([matrix] * 2, [matrix] * 2),
        "GemmBatch of 1 product, dtype=float64, on the host": prepared.GemmBatch([matrix], [matrix]),
        "StencilSweep of 1 step at degree 1, shape=(3, 3)": prepared.StencilSweep(lambda u: u[0, 1], matrix, 1),
        "Ttm along mode 1 of shape (3, 3), with 3 fibres": prepared.Ttm(eye, 1),
        "Kernel of 1 stage, giving Tile(shape=(3, 3)": tpp.dispatch(tpp.relu, matrix),
    }
    for words, each in described.items():
        assert words in repr(each)


def test_a_run_that_only_loads_says_so():
    assert "Run without kernels" in Page(dm.plan(sample((4, 3))).run()).text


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
