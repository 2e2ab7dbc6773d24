"""CUDA without a GPU. NVRTC must compile each kernel for sm_90 without spills, and g++ makes it run on the CPU."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

backwards = False
"""The order in which threads and blocks take turns. A missing barrier shows in one order or the other."""


def check_with_nvrtc(source, options):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    flags = [each.encode() for each in (*options, "-arch=sm_90", "--ptxas-options=-v", "--no-cache")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == 0, f"{log.decode()}\n{source}"
    # The math library keeps a table on the stack to reduce huge angles.
    unwanted = rb"(\d+) bytes spill" if "__noinline__" in source else rb"(\d+) bytes (?:spill|stack)"
    assert set(re.findall(unwanted, log)) == {b"0"}, f"{log.decode()}\n{source}"


def build_for_the_host(compiler, text, library):
    flags = ["-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w", f"-I{Path(__file__).parent}"]
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # A GPU faults on a misaligned access.
    # This process has libc and libm already, and linking against them would double the time of a small kernel.
    libraries = ["-nostdlib", "-lgcc"] if compiler == "gcc" else ["-lm"]
    subprocess.run([compiler, "-x", "c++", "-", *flags, *libraries, "-o", library], input=text.encode(), check=True)


def compile_using_nvrtc(source, options):
    check_with_nvrtc(source, options)
    has_barriers = int("__syncthreads" in source or "__shfl" in source)
    text = '#include "host_cuda.h"\n' + source.replace('extern "C" ', "") + f"LAUNCHER({has_barriers})\n"
    with tempfile.TemporaryDirectory() as directory:
        build_for_the_host("gcc", text, library := Path(directory) / "kernel.so")
        return library.read_bytes(), None


class Library:
    """A compiled kernel, loaded into this process."""

    def __init__(self, code):
        with tempfile.NamedTemporaryFile() as file:
            file.write(code)
            file.flush()
            self._launch = ctypes.PyDLL(file.name).launch  # It keeps the GIL, since its state is static.
        self._launch.restype = ctypes.c_bool

    def launcher(self, grid, block, arguments):
        """A function that runs the kernel with these arguments, as they are now."""
        x, y = (*grid, 1)[:2]
        assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < block[0] <= 1024, "CUDA_ERROR_INVALID_VALUE"
        slots, order = np.array(arguments, np.int64).tobytes(), backwards

        def launch():
            assert self._launch(slots, len(arguments), x, y, *block, order), "wrong arity, or a divergent barrier"

        return launch
