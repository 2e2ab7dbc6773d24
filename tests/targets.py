"""The devices that generated kernels are tested on. Their arrays notice a stray access."""

import ctypes
import importlib.util
import mmap
from dataclasses import dataclass

import numpy as np
import pytest

from daskmap.kernels.arrays import gpu_count
from daskmap.kernels.codegen import cpu
from daskmap.kernels.transfer import to_device

AVX2 = cpu.Processor("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma")
NEON = cpu.Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
GPUS = ["CUDA forwards", "CUDA backwards"] if importlib.util.find_spec("host_cuda") else ["CUDA"] * gpu_count()
DEVICES = [
    "host",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("AVX2", "NEON")),
    *(pytest.param(name, marks=pytest.mark.gpu) for name in GPUS),
]
needs_gpu = pytest.mark.skipif(not GPUS, reason="no CUDA device")
_MARGIN = 0x5A


def fenced(size):
    """Bytes that end where a page begins that cannot be read."""
    pages = -(-size // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 1) * mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + pages * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
    return memory[: pages * mmap.PAGESIZE][pages * mmap.PAGESIZE - size :]


@dataclass
class Device:
    name: str

    @property
    def gpu(self):
        return self.name.startswith("CUDA")

    def put(self, array, slack=0):
        """A copy here whose rows are `slack` elements further apart than they need be."""
        array = np.asarray(array)
        if not array.size:
            return to_device(array, self.gpu)
        *outer, columns = array.shape
        if self.gpu:
            wide = np.full((*outer, (columns + slack) * array.itemsize), _MARGIN, np.uint8).view(array.dtype)
            wide[..., :columns] = array
            return to_device(wide, gpu=True)[..., :columns]
        strides = np.empty((*outer, columns + slack), array.dtype).strides
        memory = fenced(max(array.size // columns * (columns + slack) - slack, 0) * array.itemsize)
        memory.fill(_MARGIN)
        placed = np.ndarray(array.shape, array.dtype, memory, strides=strides)
        placed[...] = array
        return placed

    def get(self, array):
        return to_device(array, gpu=False)

    def margins_are_intact(self, tile):
        if tile.shape[0] == 1 or not (gap := tile.strides[0] - tile.shape[1] * tile.itemsize):
            return True
        memory = self.get(tile.base).reshape(-1).view(np.uint8)
        memory = memory if self.gpu else memory[tile.ctypes.data - memory.ctypes.data :]
        return (memory[: (tile.shape[0] - 1) * tile.strides[0]].reshape(-1, tile.strides[0])[:, -gap:] == _MARGIN).all()


@pytest.fixture(params=DEVICES, scope="module")
def device(request):
    """For NEON, each kernel is compiled for AArch64, and the same IR is then compiled for the host and run."""
    host, compiled = cpu.processor(), cpu.compile_ir
    if request.param == "AVX2" and "+avx2" not in host.features:
        pytest.skip("the host cannot run AVX2")

    def for_both(source, target):
        if target == NEON:
            assert compiled(source, NEON)[18:20] == b"\xb7\x00"  # ELF's number for AArch64.
        return compiled(source, host if target == NEON else target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "compile_ir", for_both)
        if request.param.startswith("CUDA "):
            patch.setattr("host_cuda.backwards", request.param.endswith("backwards"))
        token = cpu.stand_in.set({"AVX2": AVX2, "NEON": NEON}.get(request.param))
        yield Device(request.param)
        cpu.stand_in.reset(token)
