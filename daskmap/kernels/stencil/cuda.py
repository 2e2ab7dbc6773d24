"""One pass of a stencil on a GPU, in the configuration that the model ranks first or that tuning found fastest."""

import json
import math
import time
from collections.abc import Callable, Sequence
from functools import cache

from daskmap.kernels.arrays import address, finish_work, namespace
from daskmap.kernels.codegen import slots
from daskmap.kernels.codegen.cache import cached, remembered
from daskmap.kernels.codegen.cuda import Launch
from daskmap.kernels.stencil import streaming
from daskmap.kernels.stencil.domain import Domain
from daskmap.kernels.stencil.model import Configuration, Gpu, blocks_for, ranked
from daskmap.program.box import Box, Shape, shape_of
from daskmap.program.op import Array

_FINALISTS = 5
_VERSION = 1
"""Of what tuning remembers: a Configuration, as JSON."""


def order_for(shape: Shape) -> tuple[int | None, ...]:
    """The axes as the kernel takes them. A line is a stream of one plane."""
    return (None, 0) if len(shape) == 1 else tuple(range(len(shape)))


@cache
def gpu_of(device: int) -> Gpu:
    given = namespace(gpu=True).cuda.Device(device).attributes
    return Gpu(
        given["MultiProcessorCount"],
        1e3 * given["ClockRate"],
        2e3 * given["MemoryClockRate"] * given["GlobalMemoryBusWidth"] / 8,
        given["SingleToDoublePrecisionPerfRatio"],
        given["MaxThreadsPerMultiProcessor"],
        given["MaxSharedMemoryPerMultiprocessor"],
    )


def source(domain: Domain, coefficients: int, configuration: Configuration) -> str:
    boundaries = tuple(axis.boundary for axis in domain.axes)
    shape = configuration.degree, configuration.block
    return streaming.source(streaming.Variant(domain.update, boundaries, domain.value, coefficients, *shape))


class Kernel:
    def __init__(self, domain: Domain, box: Box, coefficients: int, steps: int, degree: int | None) -> None:
        self.domain, self._coefficients, self._steps = domain, coefficients, steps
        self.gpu = gpu_of(namespace(gpu=True).cuda.Device().id)
        self._finalists = ranked(domain, shape_of(box), steps, self.gpu, degree)[:_FINALISTS]
        # Sweeps of about one size share what was learnt.
        sizes = [extent.bit_length() for extent in (*shape_of(box), min(steps, 32))]
        plainest = source(domain, coefficients, Configuration(1, (32,) * (len(box) - 1), 1))
        self._key = f"stencil tuning {_VERSION} {self.gpu} {sizes} {degree}\n{plainest}"
        self.configuration = self._finalists[0]
        if known := remembered(self._key):
            self._adopt(known)

    @property
    def degree(self) -> int:
        return self.configuration.degree

    def tune(self, arrays: Sequence[Array], box: Box, target: Array) -> None:
        """Times a pass of each of the model's best, unless that has been done on such a GPU before."""

        def seconds(configuration: Configuration) -> float:
            self.configuration = configuration
            passes = -(-self._steps // self.degree)
            return passes * min(_timed(lambda: self(arrays, self.degree, box, target)) for _ in range(3))

        self._adopt(cached(self._key, lambda: json.dumps(min(self._finalists, key=seconds)).encode()))

    def _adopt(self, stored: bytes) -> None:
        degree, block, span = json.loads(stored)
        self.configuration = Configuration(degree, tuple(block), span)

    def __call__(self, arrays: Sequence[Array], steps: int, box: Box, target: Array) -> None:
        """`target` gets that box of the first array, after so many steps."""
        configuration = self.configuration
        numbers = [each for array in (*arrays, target) for each in (address(array), *array.strides)]
        for axis, cells in zip(self.domain.axes, box, strict=True):
            numbers += axis.extent, axis.updated.start, axis.updated.stop, cells.start, cells.stop
        blocks, threads = blocks_for(self.domain, shape_of(box), configuration), math.prod(configuration.block)
        launch = Launch(source(self.domain, self._coefficients, configuration), (blocks,), threads)
        launch(slots([*numbers, configuration.span, steps]))


def _timed(work: Callable[[], None]) -> float:
    finish_work(gpu=True)
    start = time.perf_counter()
    work()
    finish_work(gpu=True)
    return time.perf_counter() - start
