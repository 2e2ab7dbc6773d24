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
"""The most words that a GPU sums at once. Their positions take a temporary array of that length."""
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15
"""SplitMix64's increment, which is 2⁶⁴ over the golden ratio."""


def checksum(arrays: Iterable[Array]) -> int:
    """Return one 128-bit hash of the elements of all the arrays."""
    hasher = xxh3_128()
    for array in arrays:
        if on_gpu(array):
            words = as_contiguous(array).reshape(-1).view(f"u{min(array.itemsize, 8)}")
            for start in range(0, len(words), _GPU_BLOCK):
                total = _sum_on_gpu(words[start : start + _GPU_BLOCK])
                hasher.update(total.to_bytes(8, "little"))
        else:
            hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.intdigest()


def _sum_on_gpu(words: Array) -> int:
    """Sum the words, each mixed with its position, so that the sum also changes when elements trade places."""
    positions = namespace(gpu=True).arange(len(words), dtype=UINT32)
    key = _mix(cast(operand(1, UINT32), UINT64) + _GOLDEN_GAMMA)
    term = _mix(cast(operand(0, words.dtype), UINT64) ^ key)
    return loops.fold(Expr("sum", UINT64, (term,), (0,)), [words, positions]).item()


def _mix(bits: Expr) -> Expr:
    """Apply SplitMix64's finaliser, in which each bit of the input flips half of the output's."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)
