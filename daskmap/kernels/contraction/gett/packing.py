"""Packs a block of an operand into strips, from any strides.

A strip holds `width` of the operand's free indices, as one vector for each summed index. The free indices are called
lanes here, and the summed ones terms. How the block is read depends on where the operand is contiguous.
"""

from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from daskmap.kernels.codegen.ir import Function, IntegerSlot, IRValue, PointerSlot
from daskmap.kernels.codegen.vectors import Lanes, storage_type, transpose_block
from daskmap.kernels.contraction.gett.offsets import ENTRY_BYTES, Run, runs
from daskmap.program.op import DType

SWEEP = 8
"""So many terms are read side by side, each as a stream, while the next so many are prefetched."""


class Contiguity(Enum):
    """Which of a block's indices lead to neighbours in memory."""

    LANES = auto()
    """The lanes of a strip, so vectors are copied as they are."""
    TERMS = auto()
    """Consecutive terms, so squares are transposed in registers."""
    SPACED_TERMS = auto()
    """Terms that are `step` apart, because the other operand has its contiguous axis inside this one's."""
    STRIPS = auto()
    """Strips that are `step` lanes apart, because the result has its contiguous axis inside this operand's."""
    NONE = auto()
    """None, so elements are copied one by one."""


class Arguments(NamedTuple):
    """The slots of a kernel that packs."""

    source: PointerSlot
    lane_offsets: PointerSlot
    """It is padded to whole strips, and then by one more strip."""
    strips: IntegerSlot
    term_offsets: PointerSlot
    """It is padded by `SWEEP` entries."""
    terms: IntegerSlot
    step: IntegerSlot
    target: PointerSlot
    strip_bytes: IntegerSlot


@cache
def source(dtype: DType, width: int, contiguity: Contiguity) -> str:
    """Return the LLVM IR of the kernel that packs such operands."""
    packer = _Packer(dtype, width)
    match contiguity:
        case Contiguity.LANES:
            packer.copy_vectors()
        case Contiguity.TERMS | Contiguity.SPACED_TERMS:
            packer.transpose_terms(is_spaced=contiguity is Contiguity.SPACED_TERMS)
        case Contiguity.STRIPS:
            packer.transpose_strips()
        case Contiguity.NONE:
            packer.copy_elements()
    return str(packer.code)


class _Packer:
    """Writes one kernel. Each public method is the whole body of one."""

    def __init__(self, dtype: DType, width: int) -> None:
        self.code = Function()
        self._given = self.code.next_slots(Arguments)
        self._dtype = dtype
        self._lanes = Lanes(self.code, width)
        self._width = width
        self._vector_bytes = width * dtype.itemsize

    def copy_vectors(self) -> None:
        code = self.code
        given = self._given
        itemsize = self._dtype.itemsize
        with code.blocks(0, given.terms, SWEEP) as (first, terms), code.loop(0, given.strips) as strip:
            table = given.lane_offsets + strip * self._width * ENTRY_BYTES
            for run in runs(self._lanes, table, self._width, itemsize):
                start = given.source + table.load_entry(run.entry)
                with code.loop(first, first + terms) as term:
                    (start + given.term_offsets.load_entry(term + SWEEP)).prefetch()
                    value = run.lanes.load(start + given.term_offsets.load_entry(term), self._dtype)
                    run.lanes.store(self._place(strip, term) + run.entry * itemsize, value)

    def transpose_terms(self, is_spaced: bool) -> None:
        given = self._given
        step = given.step if is_spaced else 1
        with self.code.loop(0, given.strips) as strip:
            starts = self._lane_starts(strip)
            for run in runs(self._lanes, given.term_offsets, given.terms, self._dtype.itemsize, step):
                offset = given.term_offsets.load_entry(run.entry)
                for next_start in self._lane_starts(strip + 1):
                    (next_start + offset).prefetch()
                sources = [start + offset for start in starts]
                target_step = self.code.integer(step * self._vector_bytes)
                self._transpose_square(sources, run, self._place(strip, run.entry), target_step)

    def transpose_strips(self) -> None:
        code = self.code
        given = self._given
        strip_step = given.step.binary("udiv", self._width)
        # The first lane of a strip speaks for all, since each strip lies within one pass of the innermost axis.
        lane_count = given.strips * self._width
        with code.blocks(0, given.terms, SWEEP) as (first, terms):
            itemsize = self._dtype.itemsize
            for run in runs(self._lanes, given.lane_offsets, lane_count, itemsize, given.step, spacing=self._width):
                strip = run.entry.binary("udiv", self._width)
                starts = self._lane_starts(strip)
                with code.loop(first, first + terms) as term:
                    for start in starts:
                        (start + given.term_offsets.load_entry(term + SWEEP)).prefetch()
                    sources = [start + given.term_offsets.load_entry(term) for start in starts]
                    self._transpose_square(sources, run, self._place(strip, term), strip_step * given.strip_bytes)

    def copy_elements(self) -> None:
        code = self.code
        given = self._given
        with code.blocks(0, given.terms, SWEEP) as (first, terms), code.loop(0, given.strips) as strip:
            starts = self._lane_starts(strip)
            with code.loop(first, first + terms) as term:
                offset = given.term_offsets.load_entry(term)
                place = self._place(strip, term)
                for lane, start in enumerate(starts):
                    value = (start + offset).load(storage_type(self._dtype))
                    (place + lane * self._dtype.itemsize).store(value)

    def _lane_starts(self, strip: IRValue) -> list[IRValue]:
        """Return the address of each lane of a strip, to which a term's offset is still to be added."""
        table = self._given.lane_offsets + strip * self._width * ENTRY_BYTES
        return [self._given.source + table.load_entry(lane) for lane in range(self._width)]

    def _place(self, strip: IRValue, term: IRValue) -> IRValue:
        """Return the address of a packed vector."""
        return self._given.target + strip * self._given.strip_bytes + term * self._vector_bytes

    def _transpose_square(self, sources: list[IRValue], run: Run, target: IRValue, target_step: IRValue) -> None:
        """Load a run for each lane, and store a vector for each element of the run, `target_step` bytes apart."""
        square = [run.lanes.load(each, self._dtype) for each in sources]
        discarded = self.code.buffer(square[0].type)
        for number, value in enumerate(transpose_block(square)):
            is_in_run = self.code.integer(number).compare("slt", run.length)
            is_in_run.select(target + number * target_step, discarded).store(value)
