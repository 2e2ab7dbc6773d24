"""Batch-reduce GEMM with a fused epilogue. As in `loops`, callers check the arguments."""

from collections.abc import Callable

from daskmap.kernels.brgemm import cpu, cuda
from daskmap.kernels.brgemm.product import Product
from daskmap.kernels.codegen.cpu import Processor, load


def load_kernel(product: Product, target: Processor | None) -> Callable[[bytes], None]:
    """Return the product's kernel for a processor, or for the current GPU if `target` is None. It takes its slots."""
    if target:
        return load(cpu.source(product, target), target)
    return cuda.plan_launch(product)
