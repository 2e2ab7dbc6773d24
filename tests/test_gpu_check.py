"""The stages of `make gpu-check`. `test_gpu_standin.py` runs the real ones."""

import os
import sys

import psutil
import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Stage


def test_all_stages_fit_in_eight_minutes_with_time_to_install():
    assert sum(stage.seconds for stage in gpu_check.STAGES.values()) <= 8 * 60 - 20


@pytest.mark.slow
def test_no_stage_stops_a_later_one_and_each_leaves_its_result(tmp_path, monkeypatch):
    def stage(code, **options):
        return Stage(code[:5], 3, (("-c", code),), **options)

    hangs = (
        "import subprocess as s; child = s.Popen(['sleep', '99']); print('child', child.pid, flush=True); child.wait()"
    )
    fits = "open('model.json', 'w').write('{}'); print(open('out/report.md').read().count('## '))"
    stages = {
        "fails": stage("raise SystemExit('the cause')"),
        "hangs": stage(hangs),
        "lacks": stage("print('never')", needs="none_such"),
        "fits": stage(fits, model="model.json"),
        "unnamed": stage("print('never')"),
    }
    (tmp_path / "daskmap/kernels").mkdir(parents=True)
    (tmp_path / "daskmap/__init__.py").touch()
    (tmp_path / "daskmap/kernels/arrays.py").write_text("gpu_count = lambda: 1")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "STAGES", stages)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path / "out"), *list(stages)[:4]])
    with pytest.raises(SystemExit, match=r"Did not pass: fails, hangs$"):
        gpu_check.main()

    report = (tmp_path / "out/report.md").read_text()
    assert all(each in report for each in ("FAILED", "the cause", "OUT OF TIME", "skipped", "```\n3\n"))
    assert "never" not in report and (tmp_path / "out/model.json").exists()
    child = int(report.split("child ")[1].split()[0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE

    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path / "out"), "lacks"])
    with pytest.raises(SystemExit, match="0"):
        gpu_check.main()
    assert (tmp_path / "out/report.md").read_text().startswith(report)
