"""`daskmap stencil`, and the CUDA program that it writes."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from c_files import WITH_COEFFICIENTS, assigning, file_with
from standins.host_cuda import build_for_the_host
from stencil_answers import assert_close, by_gcc, pointer
from stencil_cases import grid

from benchmarks.stencils_in_c import BENCHMARKS
from daskmap.cli import main


def emitted(directory, source, *options):
    (directory / "in.c").write_text(source)
    assert main(["stencil", str(directory / "in.c"), "--emit", "cuda", "-o", str(directory / "out.cu"), *options]) == 0
    return directory / "out.cu"


def on_the_host(path):
    """The emitted program, with a runtime that keeps its arrays in the host's memory."""
    text = path.read_text().replace('extern "C" __global__', "__global__").replace("typedef", "LAUNCHER(1)\ntypedef", 1)
    build_for_the_host("g++", text, path.with_suffix(".so"))
    return ctypes.CDLL(path.with_suffix(".so"))


@pytest.mark.slow
def test_the_emitted_host_code_sweeps_as_gcc_does(tmp_path):
    x, k, dy, mask = grid((37, 131)), grid((2, 37, 131)), grid((37,)), (grid((131, 37)) > 0.5).astype(np.intc)
    expected = by_gcc(WITH_COEFFICIENTS, x, 7, ctypes.c_double(0.3), *map(pointer, (k, dy, np.arange(3.0), mask)))
    fields = [np.array(0.3), k[1], k[0], dy, np.array(2.0), mask.astype(float), np.array(2.0)]
    library = on_the_host(emitted(tmp_path, WITH_COEFFICIENTS, "--degree", "3"))
    assert library.stencil(pointer(x), *map(pointer, fields), *map(ctypes.c_longlong, (*x.shape, 7))) == 0
    assert_close(x, expected)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_the_emitted_program_on_its_own(tmp_path):
    options = "-DREAL=double", "--boundary", "periodic", "reflect", "constant"
    path = emitted(tmp_path, BENCHMARKS["j3d27pt"].source, *options)
    subprocess.run(["nvcc", "-arch=sm_90", "-Werror", "all-warnings", path, "-o", tmp_path / "a.out"], check=True)
    assert "EXTENT2 STEPS" in subprocess.run([tmp_path / "a.out"], capture_output=True, text=True).stderr


def test_the_command_describes_a_file_and_a_mistake_is_one_line(tmp_path, capsys):
    (path := tmp_path / "a.c").write_text(file_with())
    assert main(["stencil", str(path)]) == 0
    assert "3 points, float64, radius (1, 1)" in capsys.readouterr().out
    (bad := tmp_path / "b.c").write_text(assigning("i"))
    for arguments, words in [
        ([bad], "b.c, line 8"),
        ([tmp_path / "c.c"], "No such file"),
        ([path, "--emit", "cuda", "--boundary", "wrap"], "boundary must be"),
        ([path, "--emit", "cuda", "--degree", "0"], "at least 1"),
        ([path, "--emit", "cuda", "-o", path, "--overwrite"], "is the source"),
    ]:
        assert main(["stencil", *map(str, arguments)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert words in line
