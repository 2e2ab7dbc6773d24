"""One pass of a stencil on a GPU, in the configuration that the model ranks first or that tuning found fastest."""

import json
import math
import time
from collections.abc import Callable, Sequence
from functools import cache

from daskmap.kernels.arrays import address, namespace, synchronize
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cache import read_entry, read_or_compile
from daskmap.kernels.codegen.cuda import Launch
from daskmap.kernels.stencil import streaming
from daskmap.kernels.stencil.domain import Domain
from daskmap.kernels.stencil.model import Configuration, Gpu, count_blocks, rank_configurations
from daskmap.program.box import Box, Shape, shape_of
from daskmap.program.op import Array

_FINALISTS = 5
"""How many of the model's best configurations are timed."""
_TIMINGS = 3
"""How often each of them is timed."""
_TUNING_VERSION = 1
"""The version of what tuning stores in the kernel cache: a Configuration, as JSON."""


def axis_order(shape: Shape) -> tuple[int | None, ...]:
    """Return the axes as the kernel takes them. A line gets a new first axis, None, and is a stream of one plane."""
    return (None, 0) if len(shape) == 1 else tuple(range(len(shape)))


@cache
def _describe_gpu(device: int) -> Gpu:
    attributes = namespace(gpu=True).cuda.Device(device).attributes
    # Clock rates are in kHz, the bus's width is in bits, and memory makes two transfers in each cycle.
    return Gpu(
        multiprocessors=attributes["MultiProcessorCount"],
        hertz=1e3 * attributes["ClockRate"],
        bandwidth=2e3 * attributes["MemoryClockRate"] * attributes["GlobalMemoryBusWidth"] / 8,
        float64_ratio=attributes["SingleToDoublePrecisionPerfRatio"],
        threads=attributes["MaxThreadsPerMultiProcessor"],
        shared_bytes=attributes["MaxSharedMemoryPerMultiprocessor"],
    )


def source(domain: Domain, coefficients: int, configuration: Configuration) -> str:
    """Return the CUDA C of the kernel in that configuration."""
    variant = streaming.Variant(
        update=domain.update,
        boundaries=tuple(axis.boundary for axis in domain.axes),
        value=domain.value,
        coefficients=coefficients,
        degree=configuration.degree,
        block=configuration.block,
    )
    return streaming.source(variant)


class CudaStencilKernel:
    """The kernel of one sweep on the current GPU, and the configuration in which it is launched."""

    def __init__(self, domain: Domain, box: Box, coefficients: int, steps: int, degree: int | None) -> None:
        self.domain = domain
        self._coefficients = coefficients
        self._steps = steps
        self.gpu = _describe_gpu(namespace(gpu=True).cuda.Device().id)
        self._finalists = rank_configurations(domain, shape_of(box), steps, self.gpu, degree)[:_FINALISTS]
        self.configuration = self._finalists[0]

        # Sweeps of one stencil at about one size share what was learnt. Its plainest kernel stands for the stencil.
        magnitudes = [extent.bit_length() for extent in (*shape_of(box), min(steps, 32))]
        plainest = Configuration(degree=1, block=(32,) * (len(box) - 1), span=1)
        plainest_source = source(domain, coefficients, plainest)
        self._tuning_key = f"stencil tuning {_TUNING_VERSION} {self.gpu} {magnitudes} {degree}\n{plainest_source}"
        if stored := read_entry(self._tuning_key):
            self.configuration = _decode_configuration(stored)

    @property
    def degree(self) -> int:
        """The most steps in one pass."""
        return self.configuration.degree

    def tune(self, arrays: Sequence[Array], box: Box, target: Array) -> None:
        """Time a pass of each of the model's best and keep the fastest, unless that was done on such a GPU before."""

        def run_pass() -> None:
            self(arrays, self.degree, box, target)

        def time_sweep(configuration: Configuration) -> float:
            self.configuration = configuration
            passes = -(-self._steps // self.degree)
            return passes * min(_time_launch(run_pass) for _ in range(_TIMINGS))

        def find_fastest() -> bytes:
            return json.dumps(min(self._finalists, key=time_sweep)).encode()

        self.configuration = _decode_configuration(read_or_compile(self._tuning_key, find_fastest))

    def __call__(self, arrays: Sequence[Array], steps: int, box: Box, target: Array) -> None:
        """Write to `target` that box of the first array, after so many steps. The other arrays are coefficients."""
        configuration = self.configuration
        arguments: list[int] = []
        for array in (*arrays, target):
            arguments += (address(array), *array.strides)
        for axis, cells in zip(self.domain.axes, box, strict=True):
            arguments += (axis.extent, axis.updated.start, axis.updated.stop, cells.start, cells.stop)
        arguments += (configuration.span, steps)

        blocks = count_blocks(self.domain, shape_of(box), configuration)
        threads = math.prod(configuration.block)
        launch = Launch(source(self.domain, self._coefficients, configuration), (blocks,), threads)
        launch(slots(arguments))


def _decode_configuration(stored: bytes) -> Configuration:
    degree, block, span = json.loads(stored)
    return Configuration(degree, tuple(block), span)


def _time_launch(work: Callable[[], None]) -> float:
    """Return the seconds until the GPU has finished what `work` launches."""
    synchronize(gpu=True)
    start = time.perf_counter()
    work()
    synchronize(gpu=True)
    return time.perf_counter() - start
