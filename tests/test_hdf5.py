"""Workers read HDF5 files that the client is writing, that need plugins, or that cannot be locked."""

import errno
import os
import shutil
import subprocess
import sys

import h5py
import hdf5plugin
import pytest
from arrays import assert_same, sample

import daskmap as dm

A = sample((61, 47))
ENOTSUPP = 524
"""Linux's own code, which NFS and Lustre let out."""


@pytest.mark.parametrize("swmr", [False, True], ids=["plain", "SWMR"])
def test_workers_read_a_file_of_the_latest_format_while_the_client_writes_it_and_after(cluster, swmr, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w", libver="latest") as file:
        dataset = file.create_dataset("x", data=A, chunks=(8, 8), maxshape=(None, 47), compression="gzip")
        if swmr:
            file.swmr_mode = True
        x = dm.asarray(dataset)
        assert cluster.check(-x, -A).client_bytes == A.nbytes
        dataset[...] = 2 * A
        cluster.check(-x, -2 * A)
    assert cluster.check(-x, -2 * A).client_bytes == A.nbytes


def test_workers_see_what_the_client_writes_through_a_later_handle(cluster, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w", libver="latest") as file:
        x = dm.asarray(file.create_dataset("x", data=A, chunks=(8, 8)))
    dataset = h5py.File(tmp_path / "x.h5", "r+", libver="latest")["x"]
    dataset[...] = 3 * A
    cluster.check(-x, -3 * A)


def test_a_file_that_another_program_is_in_the_middle_of_writing_is_refused(cluster, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w", libver="latest") as file:
        x = dm.asarray(file.create_dataset("x", data=A))
    script = "import h5py; file = h5py.File('x.h5', 'r+', libver='latest'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(OSError, match=r"lock|already open"):
            x.compute(**cluster.options)
        writer.communicate(b"\n")


@pytest.mark.parametrize("still_open", ["part.h5", "virtual.h5"])
def test_a_virtual_dataset_is_read_while_the_client_writes_one_of_its_files(cluster, still_open, tmp_path):
    layout = h5py.VirtualLayout(A.shape, A.dtype)
    with h5py.File(tmp_path / "part.h5", "w", libver="latest") as file:
        layout[...] = h5py.VirtualSource(file.create_dataset("x", data=A))
    with h5py.File(tmp_path / "virtual.h5", "w", libver="latest") as file:
        file.create_virtual_dataset("x", layout)
    with h5py.File(tmp_path / still_open, "r+", libver="latest"), h5py.File(tmp_path / "virtual.h5") as file:
        x = dm.asarray(file["x"])
        cluster.check(-x, -A)
    assert cluster.check(-x, -A).client_bytes == A.nbytes


def test_workers_load_the_filters_of_hdf5plugin(cluster, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = dm.asarray(file.create_dataset("x", data=A, chunks=(32, 32), **hdf5plugin.Zstd()))
    cluster.check(-x, -A)


def read_in_a_new_process(path, prelude="", **environment):
    script = f"""{prelude}
import h5py, numpy, daskmap
with h5py.File("{path.name}", locking=False) as file:
    x = daskmap.asarray(file["x"])
numpy.save("read.npy", x.compute())
"""
    options = {"cwd": path.parent, "env": os.environ | environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-c", script], **options)


def test_a_filter_that_is_not_installed_is_named(tmp_path, monkeypatch):
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)  # Importing netCDF4 sets it to that package's filters.
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=A, chunks=(32, 32), **hdf5plugin.Zstd())
    outcome = read_in_a_new_process(tmp_path / "x.h5", "import sys; sys.modules['hdf5plugin'] = None")
    assert f"filters [{hdf5plugin.ZSTD_ID}]. Install hdf5plugin" in outcome.stderr


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="replaces Linux's flock")
@pytest.mark.parametrize("code", [errno.ENOLCK, ENOTSUPP])
def test_a_file_system_without_locks_is_read(code, tmp_path):
    (tmp_path / "flock.c").write_text(
        f"#include <errno.h>\nint flock(int fd, int how) {{ errno = {code}; return -1; }}"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "flock.so", "flock.c"], cwd=tmp_path, check=True)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = A
    outcome = read_in_a_new_process(tmp_path / "x.h5", LD_PRELOAD=str(tmp_path / "flock.so"))
    assert outcome.returncode == 0, outcome.stderr
    assert_same(dm.load(tmp_path / "read.npy").compute(), A)
