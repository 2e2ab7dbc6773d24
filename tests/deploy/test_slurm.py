"""A real SLURM of two nodes on this host. Its GPUs are only names, so Dask-CUDA's workers compute on the CPU."""

import os
import re
import stat
import sys
import tempfile
from pathlib import Path

import pytest
from demo import assert_mp2_crossed_nodes
from paths import EXAMPLES, ROOT
from services import HEAD, MARKS, output_of, services, until

pytestmark = MARKS

SCRIPT = ROOT / "deploy" / "slurm" / "daskmap.sbatch"
MUNGE_FILES = ("socket", "key-file", "pid-file", "seed-file")
SETTINGS = """
ClusterName=test
SlurmctldHost=head({head})
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MpiDefault=none
KillWait=2
GresTypes=gpu
NodeName=DEFAULT CPUs=2 RealMemory=8000 Gres=gpu:2
NodeName=left NodeHostname=head NodeAddr={head} Port=7001
NodeName=right NodeHostname=head NodeAddr={head} Port=7002
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm():
    home = Path(tempfile.mkdtemp(dir="/run"))
    home.chmod(0o755)
    (home / "slurm.conf").write_text(SETTINGS.format(home=home, head=HEAD))
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Or it looks for the host's.
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-1] Flags=nvidia_gpu_env\n")
    for number in range(2):
        os.mknod(home / f"gpu{number}", stat.S_IFCHR, os.stat("/dev/null").st_rdev)
    env = {"SLURM_CONF": str(home / "slurm.conf")}
    output_of("mungekey", "--keyfile", home / "munge.key")
    with services() as start:
        start("munged", "-F", "-f", *(f"--{name}={home}/munge.{name.split('-')[0]}" for name in MUNGE_FILES))
        until((home / "munge.socket").exists)
        start("slurmctld", "-D", env=env)
        for node in ("left", "right"):
            start("slurmd", "-D", "-N", node, env=env)
        until(lambda: output_of("sinfo", "-h", "-o", "%t %D", env=env, check=False).strip() == "idle 2", seconds=30)
        yield env


def sbatch(env, directory, *arguments):
    """The job's output, and whether it succeeded."""
    job = output_of("sbatch", "--parsable", "-o", "out", *arguments, env=env, cwd=directory).strip()
    until(lambda: not output_of("squeue", "-h", "-j", job, env=env), seconds=150)
    state = output_of("scontrol", "show", "job", job, env=env)
    assert [path.name for path in directory.iterdir()] == ["out"]
    return (directory / "out").read_text(), "ExitCode=0:0" in state


def test_the_batch_script_starts_a_worker_for_each_gpu_with_tls(slurm, tmp_path):
    command = "--gpus-per-node=2", SCRIPT, "python", EXAMPLES / "mp2.py"
    printed, succeeded = sbatch(slurm | {"DASKMAP_PROTOCOL": "tls"}, tmp_path, *command)
    assert succeeded, printed
    assert_mp2_crossed_nodes(printed, devices=4)
    assert re.findall(r"^  node (\w+):", printed, re.MULTILINE) == ["left", "right"]
    assert "tiles between nodes: tls" in printed
    assert "a Dask-CUDA worker finds no NVIDIA driver" in printed


def test_the_batch_script_starts_cpu_workers_over_ucx(slurm, tmp_path):
    command = "--gres=none", SCRIPT, "python", EXAMPLES / "mp2.py"
    printed, succeeded = sbatch(slurm | {"DASKMAP_PROTOCOL": "ucx"}, tmp_path, *command)
    assert succeeded, printed
    assert_mp2_crossed_nodes(printed, devices=2)
    assert "tiles between nodes: ucx (tcp/net0)" in printed


def test_the_batch_script_fails_at_once_if_the_cluster_cannot_start(slurm, tmp_path):
    printed, succeeded = sbatch(slurm | {"DASKMAP_INTERFACE": "none0"}, tmp_path, SCRIPT, "true")
    assert not succeeded
    assert "the scheduler did not start" in printed


def test_the_jobqueue_example_multiplies_on_two_nodes(slurm, tmp_path):
    options = ["--gpus", "2", "--cores", "2", "--memory", "4GiB", "--protocol", "tls"]
    printed = output_of(sys.executable, SCRIPT.with_name("with_jobqueue.py"), *options, env=slurm, cwd=tmp_path)
    assert "Plan for 2 nodes × 2 devices" in printed
    assert re.search(r"on 4 devices: [1-9].* between nodes", printed)
    assert "The product is NumPy's." in printed
