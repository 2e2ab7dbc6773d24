"""How a run shows what it is doing: its progress bar, and its names in Dask's dashboard."""

import sys

import pytest
from arrays import sample
from boxes import logged
from clusters import task_names

import daskmap as dm
from daskmap.runtime.progress import Progress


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


def test_the_dashboard_names_a_run_for_its_longest_step(cluster):
    dm.exp(dm.einsum("ab,bd->da", sample((9, 900)), sample((900, 9)))[1:] - 1).compute(**cluster.options)
    assert {"daskmap:run ab,bd→da", "daskmap:tile"} <= set(task_names(cluster.client))


@pytest.mark.slow
def test_workers_report_their_progress_while_they_run(cluster, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(Progress, "show", lambda _, done, total: shown.append(done / total))
    dm.from_function(logged(tmp_path, 0.15), 400_000, float).sum().compute(memory=100_000, **cluster.options)
    assert shown == sorted(shown)
    assert any(0 < share < 1 for share in shown)
