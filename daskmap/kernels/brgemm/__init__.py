"""Batch-reduce GEMM with a fused epilogue. As in `loops`, callers check the arguments."""

from collections.abc import Callable
from functools import lru_cache

from daskmap.kernels.brgemm import cpu, cuda
from daskmap.kernels.brgemm.product import Product
from daskmap.kernels.codegen.cpu import Processor, load, processor


def kernel(product: Product, gpu: bool) -> Callable[[bytes], None]:
    return cuda.launch(product) if gpu else _on_cpu(product, processor())


@lru_cache(maxsize=1024)
def _on_cpu(product: Product, target: Processor) -> Callable[[bytes], None]:
    return load(cpu.source(product, target), target)
