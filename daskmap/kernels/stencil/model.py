"""AN5D's performance model: which configurations of the GPU's kernel fit, and how fast each should be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from daskmap.errors import LimitExceeded
from daskmap.kernels.codegen.cuda import REGISTERS
from daskmap.kernels.stencil.domain import Boundary, Domain
from daskmap.kernels.stencil.pipeline import Pipeline, pipeline_of
from daskmap.kernels.stencil.taps import GRID
from daskmap.program.box import Shape

_BLOCKS: dict[int, list[Shape]] = {
    1: [(128,), (256,), (512,), (1024,)],
    2: [(8, 32), (16, 16), (16, 32), (32, 32), (16, 64), (8, 128), (64, 16), (128, 8), (256, 4), (4, 256)],
}
"""By the rank of a plane."""
_MOST_DEGREE = 16
_SPANS = (32, 64, 128, 256, 512, 1024)
_MOST_REGISTERS = 255
"""Of a thread."""
_MOST_SHARED = 48 << 10
"""Bytes that a block may declare."""
_MOST_INSTRUCTIONS = 8000
"""In the unrolled loop, which should stay in the instruction cache."""
_LANES, _BANKS = 128, 32
"""Instructions that a multiprocessor issues in a cycle, and words that its shared memory delivers."""
_LEVEL, _PLANE, _FIELD = 5, 20, 12
"""Instructions beside the formula's: for each level, for each plane's load and store, and for a coefficient's load."""
_BUSY = 768
"""Threads that a multiprocessor needs to hide its barriers and its loads."""
_LAUNCH_SECONDS = 3e-5


@dataclass(frozen=True, slots=True)
class Gpu:
    """The defaults are an H100's."""

    multiprocessors: int = 132
    hertz: float = 1.98e9
    bandwidth: float = 3.35e12
    float64_ratio: int = 2
    """How much slower it is in float64."""
    threads: int = 2048
    shared_bytes: int = 228 << 10
    """Both of one multiprocessor."""


class Configuration(NamedTuple):
    degree: int
    block: Shape
    span: int
    """The planes that a block writes."""


def blocks_for(domain: Domain, shape: Shape, configuration: Configuration) -> int:
    degree, block, span = configuration
    useful = [span, *domain.update.widened(block, -degree)]
    return math.prod(-(-extent // length) for extent, length in zip(shape, useful, strict=True))


def _fields(domain: Domain) -> int:
    return sum(array != GRID for array, _ in domain.update.taps)


def _registers(domain: Domain, pipeline: Pipeline, degree: int) -> int:
    """About what NVRTC takes: the levels' own, the values in flight, and the addresses of the unrolled loop."""
    in_flight = min(pipeline.result.need + 4, 24) * domain.update.dtype.itemsize // 4
    level, addresses = pipeline.words + 1 + 4 * _fields(domain), 6 * _fields(domain) + 2 * pipeline.period + 26
    return degree * level + in_flight + addresses


def _shared_bytes(domain: Domain, block: Shape) -> int:
    return 2 * math.prod(domain.update.widened(block, 1)) * domain.update.dtype.itemsize


def predicted_seconds(domain: Domain, shape: Shape, steps: int, configuration: Configuration, gpu: Gpu) -> float:
    """For a box of `shape`: the longest of the times for arithmetic, shared memory and global memory, over the share
    of the GPU that is busy."""
    update, pipeline, (degree, block, span) = domain.update, pipeline_of(domain.update), configuration
    threads, blocks, words = math.prod(block), blocks_for(domain, shape, configuration), update.dtype.itemsize // 4
    planes = shape[0] / -(-shape[0] // span) + 2 * degree * update.radius[0]
    loaded, accesses = blocks * threads * planes, pipeline.neighbours + bool(pipeline.neighbours)
    arithmetic = update.operations * (gpu.float64_ratio if words > 1 else 1)
    issued = _PLANE + degree * (arithmetic + accesses + _LEVEL + _FIELD * _fields(domain))
    cycles = loaded * max(issued / _LANES, degree * accesses * words / _BANKS) / gpu.multiprocessors
    arrays = len({array for array, _ in update.taps} | {GRID})
    memory = (loaded * arrays + math.prod(shape)) * update.dtype.itemsize / gpu.bandwidth

    limits = gpu.threads // threads, REGISTERS // (threads * _registers(domain, pipeline, degree))
    resident = max(min(*limits, gpu.shared_bytes // _shared_bytes(domain, block)), 1)
    waves = blocks / (resident * gpu.multiprocessors)
    busy = waves / math.ceil(waves) * min(resident * threads / _BUSY, 1)
    return -(-steps // degree) * (max(cycles / gpu.hertz, memory) / busy + _LAUNCH_SECONDS)


def most_degree(domain: Domain) -> int | None:
    """Planes beyond a mirror across the stream take the formula as it is, which is right only if it is symmetric."""
    is_mirrored = domain.axes[0].boundary is Boundary.REFLECT and domain.update.radius[0]
    return 1 if is_mirrored and not domain.update.is_symmetric else None


def _fitting(domain: Domain, degrees: range, is_strict: bool) -> Iterator[Configuration]:
    """Unless `is_strict`, also those that would spill registers or overflow the instruction cache."""
    update, pipeline = domain.update, pipeline_of(domain.update)
    for degree in degrees:
        instructions = pipeline.period * degree * (update.operations + pipeline.neighbours + _LEVEL)
        for block in _BLOCKS[update.rank - 1]:
            has_room = min(update.widened(block, -degree)) > 0
            is_lean = _registers(domain, pipeline, degree) <= min(REGISTERS // math.prod(block), _MOST_REGISTERS)
            is_lean &= degree == 1 or instructions <= _MOST_INSTRUCTIONS
            if has_room and _shared_bytes(domain, block) <= _MOST_SHARED and (is_lean or not is_strict):
                yield from (Configuration(degree, block, span) for span in _SPANS)


@lru_cache(maxsize=256)
def ranked(domain: Domain, shape: Shape, steps: int, gpu: Gpu, degree: int | None = None) -> list[Configuration]:
    """Fastest first, and of that degree if it is given. Each degree and block is listed once, with its best span."""
    most = min(degree or _MOST_DEGREE, steps, most_degree(domain) or steps)
    degrees = range(most if degree else 1, most + 1)
    fitting = list(_fitting(domain, degrees, is_strict=True)) or list(_fitting(domain, degrees[:1], is_strict=False))
    if not fitting:
        raise LimitExceeded(
            f"no block of a GPU's threads holds a stencil of radius {domain.update.radius} at degree {degrees[0]}. "
            + ("Take a lower degree." if degrees[0] > 1 else "In three dimensions the radius can be 15 at most.")
        )
    best: dict[tuple[int, Shape], Configuration] = {}
    for each in sorted(fitting, key=lambda each: predicted_seconds(domain, shape, steps, each, gpu)):
        best.setdefault(each[:2], each)
    return list(best.values())
