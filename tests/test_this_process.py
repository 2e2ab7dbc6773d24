"""What a run in this process takes of its host: memory and threads."""

import os

import pytest
from threadpoolctl import ThreadpoolController

import daskmap as dm
from daskmap.kernels import threads
from daskmap.runtime import free_memory, local

MIB = 1 << 20
LAYOUTS = {
    "a container": ("0::/\n", "sys/fs/cgroup", "memory.max", "anon"),
    "a SLURM job": ("0::/slurm/job_7/step_0\n", "sys/fs/cgroup/slurm/job_7", "memory.max", "anon"),
    "cgroups 1": ("5:cpu:/\n4:memory:/job_7\n", "sys/fs/cgroup/memory/job_7", "memory.limit_in_bytes", "total_rss"),
}


@pytest.fixture(params=LAYOUTS)
def limit_to(request, tmp_path, monkeypatch):
    """Puts this process in a made-up cgroup with so many MiB, of which some are taken."""
    membership, folder, limit_file, counter = LAYOUTS[request.param]
    for each in ("proc/self", f"{folder}/step_0"):
        (tmp_path / each).mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    (tmp_path / folder / "step_0" / limit_file).write_text("max\n")
    monkeypatch.setattr(free_memory, "ROOT", tmp_path)

    def limit(total, taken):
        (tmp_path / folder / limit_file).write_text(f"{total * MIB}\n")
        (tmp_path / folder / "memory.stat").write_text(f"file 123456789\n{counter} {taken * MIB}\n")
        local._topology.cache_clear()

    yield limit
    local._topology.cache_clear()


def test_the_budget_is_a_share_of_the_cgroups_limit_less_what_is_taken(limit_to):
    total = dm.zeros((16384, 16384)).sum()
    limit_to(1000, taken=0)
    assert "900 MiB each" in repr(dm.plan(total))
    limit_to(4000, taken=3800)
    assert dm.plan(total).peak_bytes <= 180 * MIB


def test_a_result_beyond_the_cgroups_limit_is_refused(limit_to):
    limit_to(1000, taken=900)
    with pytest.raises(dm.DoesNotFit, match="the client has 100 MiB free"):
        dm.zeros(200 * MIB, "u1").compute()


def test_kernels_have_threads_where_blas_is_unknown(monkeypatch):
    monkeypatch.setattr(threads, "blas", lambda: ThreadpoolController().select(user_api="none such"))
    assert threads.max_threads() == os.cpu_count()
    with threads.limit_threads(5):
        assert threads.max_threads() == 5
