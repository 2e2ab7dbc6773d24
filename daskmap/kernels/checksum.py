"""A checksum of arrays' bits, by which a later change to one is noticed. An array on a GPU is summed there."""

from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_128

from daskmap.kernels import loops
from daskmap.kernels.arrays import namespace, on_gpu
from daskmap.kernels.codegen.functions.basics import UINT32, UINT64
from daskmap.kernels.transpose import as_contiguous
from daskmap.program.expr import Expr, cast, operand
from daskmap.program.op import Array

_GPU_BLOCK = 1 << 24
"""Words. Each is numbered by an element of a temporary array."""


def checksum(arrays: Iterable[Array]) -> int:
    hasher = xxh3_128()
    for each in arrays:
        if on_gpu(each):
            words = as_contiguous(each).reshape(-1).view(f"u{min(each.itemsize, 8)}")
            for start in range(0, len(words), _GPU_BLOCK):
                hasher.update(_sum_on_gpu(words[start : start + _GPU_BLOCK]).to_bytes(8, "little"))
        else:
            hasher.update(np.ascontiguousarray(each).reshape(-1).view(np.uint8).data)
    return hasher.intdigest()


def _sum_on_gpu(words: Array) -> int:
    """Each word is mixed with its position, so that the sum also changes when elements trade places."""
    positions = namespace(gpu=True).arange(len(words), dtype=UINT32)
    key = _mixed(cast(operand(1, UINT32), UINT64) + 0x9E3779B97F4A7C15)
    term = _mixed(cast(operand(0, words.dtype), UINT64) ^ key)
    return loops.fold(Expr("sum", UINT64, (term,), (0,)), [words, positions]).item()


def _mixed(bits: Expr) -> Expr:
    """SplitMix64's finaliser, in which each bit of the input flips half of the output's."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)
