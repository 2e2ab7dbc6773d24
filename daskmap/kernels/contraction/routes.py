"""Chooses the routine that contracts two tiles.

The choice is by rule and never by timing, so a plan rounds alike at each run.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from daskmap.kernels.codegen.cpu import can_generate
from daskmap.kernels.contraction import cutensor, gett
from daskmap.kernels.contraction.gemm import GemmPlan, Labels, StridedOperand, plan_gemm
from daskmap.kernels.precision import can_use_tf32
from daskmap.kernels.repetition import expected_calls
from daskmap.program.op import DType

MIN_GETT_ELEMENTS = 1 << 19
"""The fewest elements, in the operands and the result together, that repay a generated kernel."""
MIN_GETT_CALL_ELEMENTS = 1 << 16
"""The fewest for each call, where a chain makes many."""
MIN_GETT_PRODUCT_ELEMENTS = 1 << 13
"""The fewest for each product of a batch. Smaller products have kernels of their own."""
MIN_GETT_SIDE = 8
"""The fewest rows, or else columns, that fill enough of a register block."""
MAX_THIN_SIDE = 256
"""If m, n or k is at most this, BLAS spends much of its time on packing and on passes over the result."""

MIN_SYRK_SIDE = 32
MIN_SYRK_TERMS = 64
"""With fewer rows or terms than these, a product is bound by memory, and mirroring costs more than it saves."""
MIN_GPU_SYRK_SIDE = 512
"""A smaller triangle has too few blocks to fill a GPU."""

_MAX_EINSUM_LABELS = 52
"""`numpy.einsum` has a label for each letter, in either case."""


class Route(Enum):
    """A routine that contracts two tiles."""

    GEMM = auto()
    """BLAS or cuBLAS, on views of the operands or on copies."""
    SYRK = auto()
    """The same, for half of a symmetric product."""
    GETT = auto()
    """The generated CPU kernel, which takes any strides."""
    EINSUM = auto()
    """NumPy's own loops."""
    CUTENSOR = auto()


@dataclass(frozen=True, slots=True)
class Problem:
    """A contraction as a batch of products of m × k and k × n matrices."""

    gemm: GemmPlan
    batch: int
    m: int
    n: int
    k: int
    label_count: int
    is_plain: bool
    """Whether BLAS can take each product as it lies, in one call."""
    has_contiguous_batch: bool
    """Whether neighbours in the larger operand belong to different products."""

    @property
    def product_elements(self) -> int:
        return self.m * self.k + self.k * self.n + self.m * self.n


@lru_cache(maxsize=4096)
def describe(a: StridedOperand, b: StridedOperand, output: Labels) -> Problem:
    """Return the problem of two operands such as `plan_gemm` takes."""
    gemm = plan_gemm(a, b, output)
    larger = a if a.size >= b.size else b
    batch = tuple(label for label in output if label in a.labels and label in b.labels)
    loops = gemm.stacked_shape[:-2]
    return Problem(
        gemm=gemm,
        batch=a.extent(batch),
        m=a.extent(a.free_labels(b)),
        n=b.extent(b.free_labels(a)),
        k=a.extent(tuple(label for label in a.labels if label not in output)),
        label_count=len({*a.labels, *b.labels}),
        is_plain=not gemm.copied_elements and len(loops) == len(batch),
        has_contiguous_batch=any(larger.stride(label) == 1 for label in batch),
    )


def choose_on_cpu(problem: Problem, dtype: DType, is_symmetric: bool, is_aligned: bool, needs_pass: bool) -> Route:
    """Return the route on a CPU. `needs_pass` says that what BLAS makes would still have to be added to a total."""
    if is_symmetric and _suits_syrk(problem, dtype):
        return Route.SYRK
    is_thin = min(problem.m, problem.n, problem.k) <= MAX_THIN_SIDE
    suits_blas = problem.is_plain and not is_thin and not needs_pass
    if not suits_blas and is_aligned and _suits_gett(problem, dtype):
        return Route.GETT
    if problem.gemm.has_wasteful_copy and problem.label_count <= _MAX_EINSUM_LABELS:
        return Route.EINSUM
    return Route.GEMM


def choose_on_gpu(problem: Problem, dtype: DType, is_symmetric: bool) -> Route:
    """Return the route on a GPU, for operands of that dtype."""
    # cuBLAS's SYRK takes no batch, and cannot be told to use TF32.
    suits_cublas = problem.batch == 1 and problem.m >= MIN_GPU_SYRK_SIDE and not can_use_tf32(dtype)
    if is_symmetric and suits_cublas and _suits_syrk(problem, dtype):
        return Route.SYRK
    if cutensor.is_preferred(problem.gemm) and cutensor.is_installed():
        return Route.CUTENSOR
    return Route.GEMM


def gains_by_halving(problem: Problem) -> bool:
    """Return whether a symmetric product is large enough to make half of it and mirror that."""
    return problem.m >= MIN_SYRK_SIDE and problem.k >= MIN_SYRK_TERMS


def _suits_syrk(problem: Problem, dtype: DType) -> bool:
    return dtype.char in "fdFD" and gains_by_halving(problem)


def _suits_gett(problem: Problem, dtype: DType) -> bool:
    elements = problem.batch * problem.product_elements
    is_large = elements >= MIN_GETT_CALL_ELEMENTS and elements * expected_calls() >= MIN_GETT_ELEMENTS
    has_large_products = problem.product_elements >= MIN_GETT_PRODUCT_ELEMENTS
    # A product with a vector uses each element once, so it gains nothing from register blocks.
    fills_registers = min(problem.m, problem.n) > 1 and max(problem.m, problem.n) >= MIN_GETT_SIDE
    has_good_shape = is_large and has_large_products and fills_registers and not problem.has_contiguous_batch
    return has_good_shape and dtype in gett.DTYPES and can_generate()
