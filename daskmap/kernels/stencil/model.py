"""AN5D's performance model: which configurations of the GPU's kernel fit, and how fast each should be.

A stencil that reflects on its first axis runs at degree 1, unless it is symmetric along that axis. If it is, the last
bits of its result may depend on the degree.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from daskmap.errors import LimitExceeded
from daskmap.kernels.codegen.cuda import REGISTERS
from daskmap.kernels.stencil.domain import Boundary, Domain
from daskmap.kernels.stencil.pipeline import WORD_BYTES, Pipeline, pipeline_of
from daskmap.kernels.stencil.taps import GRID
from daskmap.program.box import Shape

_BLOCKS: dict[int, list[Shape]] = {
    1: [(128,), (256,), (512,), (1024,)],
    2: [(8, 32), (16, 16), (16, 32), (32, 32), (16, 64), (8, 128), (64, 16), (128, 8), (256, 4), (4, 256)],
}
"""The shapes of thread blocks to try, by the rank of a plane."""
_SPANS = (32, 64, 128, 256, 512, 1024)
_MAX_DEGREE = 16
_MAX_THREAD_REGISTERS = 255
_MAX_SHARED_BYTES = 48 << 10
"""The shared memory that a block may declare."""
_MAX_INSTRUCTIONS = 8000
"""The limit on the unrolled loop, which should stay in the instruction cache."""

# What a multiprocessor does in one cycle.
_INSTRUCTIONS_PER_CYCLE = 128
_SHARED_WORDS_PER_CYCLE = 32

# Instructions beside the formula's: for each level, for each plane's load and store, and for a coefficient's load.
_LEVEL_INSTRUCTIONS = 5
_PLANE_INSTRUCTIONS = 20
_COEFFICIENT_INSTRUCTIONS = 12

_SATURATING_THREADS = 768
"""The threads that a multiprocessor needs to hide its barriers and its loads."""
_LAUNCH_SECONDS = 3e-5


@dataclass(frozen=True, slots=True)
class Gpu:
    """What the model knows of a GPU. The defaults are an H100's."""

    multiprocessors: int = 132
    hertz: float = 1.98e9
    bandwidth: float = 3.35e12
    """The bytes of global memory that it moves in a second."""
    float64_ratio: int = 2
    """How many times slower it is in float64 than in float32."""
    threads: int = 2048
    """The most threads on one multiprocessor."""
    shared_bytes: int = 228 << 10
    """The shared memory of one multiprocessor."""


class Configuration(NamedTuple):
    """The parameters of the kernel that the model and tuning choose."""

    degree: int
    """The most steps in one pass."""
    block: Shape
    """The threads of a block along each axis but the first."""
    span: int
    """The planes that a block writes."""


def count_blocks(domain: Domain, shape: Shape, configuration: Configuration) -> int:
    """Return how many thread blocks cover a box of `shape`, given that they overlap."""
    degree, block, span = configuration
    useful = [span, *domain.update.widen(block, -degree)]
    return math.prod(-(-extent // length) for extent, length in zip(shape, useful, strict=True))


def _count_coefficient_taps(domain: Domain) -> int:
    return sum(tap.array != GRID for tap in domain.update.taps)


def _estimate_registers(domain: Domain, pipeline: Pipeline, degree: int) -> int:
    """Return about how many registers NVRTC takes for a thread."""
    coefficient_taps = _count_coefficient_taps(domain)
    for_each_level = pipeline.words + 1 + 4 * coefficient_taps
    values_in_flight = min(pipeline.result.need + 4, 24) * domain.update.dtype.itemsize // WORD_BYTES
    loop_addresses = 6 * coefficient_taps + 2 * pipeline.period + 26
    return degree * for_each_level + values_in_flight + loop_addresses


def _shared_bytes(domain: Domain, block: Shape) -> int:
    """Return the size of a block's two shared planes, each of which is padded by the radius."""
    return 2 * math.prod(domain.update.widen(block, 1)) * domain.update.dtype.itemsize


def predict_seconds(domain: Domain, shape: Shape, steps: int, configuration: Configuration, gpu: Gpu) -> float:
    """Return the time of so many steps on a box of `shape`.

    A pass takes the longest of its times for arithmetic, shared memory and global memory, divided by the share of the
    GPU that is busy.
    """
    update = domain.update
    degree, block, span = configuration
    blocks = count_blocks(domain, shape, configuration)
    spans = -(-shape[0] // span)
    planes_per_block = shape[0] / spans + 2 * degree * update.radius[0]
    cells_loaded = blocks * math.prod(block) * planes_per_block

    cycles = cells_loaded * _cycles_per_cell(domain, degree, gpu) / gpu.multiprocessors
    arrays_read = len({tap.array for tap in update.taps} | {GRID})
    bytes_moved = (cells_loaded * arrays_read + math.prod(shape)) * update.dtype.itemsize
    ideal_seconds = max(cycles / gpu.hertz, bytes_moved / gpu.bandwidth)

    pass_seconds = ideal_seconds / _busy_share(domain, configuration, blocks, gpu)
    passes = -(-steps // degree)
    return passes * (pass_seconds + _LAUNCH_SECONDS)


def _cycles_per_cell(domain: Domain, degree: int, gpu: Gpu) -> float:
    """Return a multiprocessor's cycles for one cell at all levels: to issue instructions, or to use shared memory."""
    update = domain.update
    words = update.dtype.itemsize // WORD_BYTES
    neighbours = pipeline_of(update).neighbours
    # A level that loads its neighbours' cells also stores its own.
    shared_accesses = neighbours + 1 if neighbours else 0
    arithmetic = update.operations * (gpu.float64_ratio if words > 1 else 1)
    overhead = _LEVEL_INSTRUCTIONS + _COEFFICIENT_INSTRUCTIONS * _count_coefficient_taps(domain)
    instructions = _PLANE_INSTRUCTIONS + degree * (arithmetic + shared_accesses + overhead)
    shared_words = degree * shared_accesses * words
    return max(instructions / _INSTRUCTIONS_PER_CYCLE, shared_words / _SHARED_WORDS_PER_CYCLE)


def _busy_share(domain: Domain, configuration: Configuration, blocks: int, gpu: Gpu) -> float:
    """Return the share of the GPU that is busy. Low occupancy reduces it, and so does a last wave that is not full."""
    threads = math.prod(configuration.block)
    registers = _estimate_registers(domain, pipeline_of(domain.update), configuration.degree)
    by_threads = gpu.threads // threads
    by_registers = REGISTERS // (threads * registers)
    by_shared_memory = gpu.shared_bytes // _shared_bytes(domain, configuration.block)
    resident_blocks = max(min(by_threads, by_registers, by_shared_memory), 1)
    waves = blocks / (resident_blocks * gpu.multiprocessors)
    saturation = min(resident_blocks * threads / _SATURATING_THREADS, 1)
    return waves / math.ceil(waves) * saturation


def _degree_limit(domain: Domain) -> int | None:
    """Return 1 if the boundary allows only one step in a pass, and otherwise None.

    Planes beyond a mirror across the stream take the formula as it is, which is right only if it is symmetric.
    """
    is_mirrored = domain.axes[0].boundary is Boundary.REFLECT and domain.update.radius[0]
    return 1 if is_mirrored and not domain.update.is_symmetric else None


def _feasible_configurations(domain: Domain, degrees: range, may_spill: bool) -> Iterator[Configuration]:
    """Yield the configurations that can run.

    Those that would spill registers or overflow the instruction cache are left out, unless `may_spill`.
    """
    update = domain.update
    pipeline = pipeline_of(update)
    level_instructions = update.operations + pipeline.neighbours + _LEVEL_INSTRUCTIONS
    for degree in degrees:
        registers = _estimate_registers(domain, pipeline, degree)
        instructions = pipeline.period * degree * level_instructions
        fits_instruction_cache = degree == 1 or instructions <= _MAX_INSTRUCTIONS
        for block in _BLOCKS[update.rank - 1]:
            has_useful_cells = min(update.widen(block, -degree)) > 0
            if not has_useful_cells or _shared_bytes(domain, block) > _MAX_SHARED_BYTES:
                continue
            fits_registers = registers <= min(REGISTERS // math.prod(block), _MAX_THREAD_REGISTERS)
            if may_spill or (fits_registers and fits_instruction_cache):
                yield from (Configuration(degree, block, span) for span in _SPANS)


@lru_cache(maxsize=256)
def rank_configurations(
    domain: Domain, shape: Shape, steps: int, gpu: Gpu, degree: int | None = None
) -> list[Configuration]:
    """Return the configurations that fit, fastest first, and only those of that degree if one is given.

    Each pair of a degree and a block is listed once, with its best span.
    """
    highest = min(degree or _MAX_DEGREE, steps, _degree_limit(domain) or steps)
    lowest = highest if degree else 1
    degrees = range(lowest, highest + 1)
    feasible = list(_feasible_configurations(domain, degrees, may_spill=False))
    if not feasible:
        feasible = list(_feasible_configurations(domain, degrees[:1], may_spill=True))
    if not feasible:
        advice = "Take a lower degree." if lowest > 1 else "In three dimensions the radius can be 15 at most."
        raise LimitExceeded(
            f"no block of a GPU's threads holds a stencil of radius {domain.update.radius} at degree {lowest}. {advice}"
        )
    feasible.sort(key=lambda each: predict_seconds(domain, shape, steps, each, gpu))
    best: dict[tuple[int, Shape], Configuration] = {}
    for each in feasible:
        best.setdefault((each.degree, each.block), each)
    return list(best.values())
