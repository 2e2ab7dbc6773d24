"""The kernel of a chain, which works through its box in blocks, and runs all the inner steps on each.

It calls the inner steps' own kernels, and the blocks are the Op's workspace. On a CPU, each thread takes a part of the
box. After a symmetric product, the rest of the chain runs on each computed block and on its transpose.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from daskmap.kernels.arrays import on_gpu
from daskmap.kernels.chain.blocks import ALIGNMENT, LEAST_ALIGNED_LENGTH, computed_blocks, parts_along
from daskmap.kernels.chain.halos import WideningRunner
from daskmap.kernels.chain.runner import BlockRunner, empty_results, merge_into
from daskmap.kernels.chain.wiring import Wiring
from daskmap.kernels.recycling import recycled_in_a_loop
from daskmap.kernels.repetition import repeated
from daskmap.kernels.threads import max_threads, own_threads, parallel_for
from daskmap.program.box import Box, Shape
from daskmap.program.op import Array, KernelAndArguments

_LEAST_LENGTH_PER_THREAD = 32
"""Threads that would each have less of a block along an index leave it whole, and share each inner kernel instead."""
_LEAST_BLOCKS_FOR_THREADS = 4
_MAX_RESULT_BYTES_PER_THREAD = 1 << 16


@dataclass(frozen=True, slots=True)
class RunChain:
    """The kernel of a chain's Op. It is given the kernels of the inner steps, and a check to call between blocks."""

    wiring: Wiring

    def __call__(
        self, box: Box, *tiles: Array, inner: Sequence[KernelAndArguments], check_stopped: Callable[[], None]
    ) -> Array | tuple[Array, ...]:
        wiring = self.wiring
        run = _BoxRun(wiring, inner, box[: len(wiring.block)], tiles, check_stopped)
        with repeated(run.block_count):
            results = run.in_threads() or run.alone()
        return results[0] if len(results) == 1 else tuple(results)


class _BoxRun:
    """One call of the kernel. Its box has only the sliced indices."""

    def __init__(
        self,
        wiring: Wiring,
        inner: Sequence[KernelAndArguments],
        box: Box,
        tiles: Sequence[Array],
        check_stopped: Callable[[], None],
    ) -> None:
        self._wiring = wiring
        self._inner = inner
        self._box = box
        self._tiles = tiles
        self._check_stopped = check_stopped
        self._gpu = any(map(on_gpu, tiles))
        self._results = empty_results(wiring, box, self._gpu)
        self.block_count = math.prod(map(len, parts_along(wiring, box, wiring.block)))

    def alone(self) -> list[Array]:
        """Run the blocks in this thread. The inner kernels may use others."""
        self._run_part(self._box, self._wiring.block, self._results)
        return self._results

    def in_threads(self) -> list[Array] | None:
        """Give each thread a part of the box, in smaller blocks. Returns None if that cannot pay."""
        if self._gpu or self._wiring.mirror or self.block_count < _LEAST_BLOCKS_FOR_THREADS:
            return None
        threads = max_threads()
        index = self._index_for_threads(threads)
        if threads == 1 or index is None:
            return None
        wiring = self._wiring
        box = self._box
        length = min(wiring.block[index], len(box[index])) // threads
        if length >= LEAST_ALIGNED_LENGTH:
            length -= length % ALIGNMENT
        lengths = (*wiring.block[:index], length, *wiring.block[index + 1 :])
        further_results: dict[int, list[Array]] = {}

        def run_part(part: slice) -> None:
            results = self._results
            if part.start and wiring.is_reduced[index]:
                results = further_results[part.start] = empty_results(wiring, box, gpu=False)
            self._run_part((*box[:index], box[index][part], *box[index + 1 :]), lengths, results)

        with own_threads():
            parallel_for(run_part, len(box[index]), threads)
        for start in sorted(further_results):
            merge_into(wiring, self._results, further_results[start])
        return self._results

    def _index_for_threads(self, threads: int) -> int | None:
        """Return a long index that every inner step has. Along a reduced one, each thread needs results of its own."""
        wiring = self._wiring
        are_results_small = sum(result.nbytes for result in self._results) <= _MAX_RESULT_BYTES_PER_THREAD
        lengths = {
            index: min(length, len(self._box[index]))
            for index, length in enumerate(wiring.block)
            if all(index in call.indices for call in wiring.calls)
            and (are_results_small or not wiring.is_reduced[index])
        }
        long = [index for index, length in lengths.items() if length >= _LEAST_LENGTH_PER_THREAD * threads]
        return max(long, key=lambda index: (not wiring.is_reduced[index], lengths[index]), default=None)

    def _run_part(self, part: Box, lengths: Shape, results: Sequence[Array]) -> None:
        wiring = self._wiring
        parts = parts_along(wiring, part, lengths)
        longest = tuple(max(map(len, each)) for each in parts)
        runner: BlockRunner | WideningRunner
        recycling: AbstractContextManager[None] = nullcontext()
        if wiring.halos:
            runner = WideningRunner(wiring, self._inner, self._box, self._tiles, results)
            recycling = recycled_in_a_loop(2 * runner.bytes_made(longest))  # Half is for the kernels' temporaries.
        else:
            runner = BlockRunner(wiring, self._inner, self._box, self._tiles, results, longest)
            if own_bytes := wiring.bytes_in_own_arrays(longest):
                recycling = recycled_in_a_loop(own_bytes)
        reduced = [index for index, is_reduced in enumerate(wiring.is_reduced) if is_reduced]
        with recycling:
            for block, has_mirror_image in computed_blocks(wiring, parts):
                self._check_stopped()
                is_first = all(block[index].start == part[index].start for index in reduced)
                runner.run(block, is_first, has_mirror_image)
