"""Batch-reduce GEMM with a fused epilogue. As in `loops`, callers check the arguments."""

from collections.abc import Callable

from daskmap.kernels.brgemm import cpu, cuda
from daskmap.kernels.brgemm.product import Product
from daskmap.kernels.codegen.cpu import Processor, load


def kernel(product: Product, target: Processor | None) -> Callable[[bytes], None]:
    """For that processor, or else for the current GPU."""
    return load(cpu.source(product, target), target) if target else cuda.launch(product)
