"""How a run shows what it is doing: its progress bar, and its names in Dask's dashboard."""

import sys

from arrays import sample
from clusters import task_names

import daskmap as dm


def test_a_progress_bar_shows_when_asked_for_or_on_a_terminal(place, capsys, monkeypatch):
    tensor = dm.matmul(sample((301, 211)), sample((211, 257)))
    tensor.compute(**place.options)
    assert "daskmap" not in capsys.readouterr().err
    tensor.compute(progress=True, **place.options)
    assert "daskmap: 100%" in capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("daskmap.runtime.progress._LONG_RUN_SECONDS", 0)
    tensor.compute(progress=False, **place.options)
    assert "daskmap" not in capsys.readouterr().err
    tensor.compute(**place.options)
    assert "daskmap: 100%" in capsys.readouterr().err


def test_the_dashboard_names_kernels_for_their_steps(cluster):
    dm.exp(dm.einsum("ab,bd->da", sample((9, 9)), sample((9, 9)))[1:] - 1).compute(**cluster.options)
    names = task_names(cluster.client)
    assert {"daskmap:ab,bd→da", "daskmap:slice", "daskmap:subtract+exp", "daskmap:send"} <= set(names)
