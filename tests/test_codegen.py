"""What generated code is like, beyond its answers."""

import threading

import numpy as np
from paths import GOLDEN

from daskmap.kernels.codegen import cpu, slots
from daskmap.kernels.codegen.ir import Function
from daskmap.kernels.loops import cuda
from daskmap.kernels.loops.nest import Loop, nest_of
from daskmap.program.expr import FLOAT32, Expr, operand, store


def test_a_kernel_releases_the_gil():
    """This thread could otherwise see only the last of the numbers that the kernel counts through."""
    code, counter, last = Function(), np.zeros(1, np.int64), 2**29
    place = code.next_slot("ptr")
    with code.loop(1, last + 1) as count:
        code.do(f"store volatile {count}, {place}")
    thread = threading.Thread(target=cpu.load(str(code), cpu.processor()), args=[slots([counter.ctypes.data])])
    thread.start()
    while not (seen := counter[0]):
        pass
    thread.join()
    assert seen < last == counter[0]


def test_the_generated_cuda_is_the_golden_one():
    x = operand(0, FLOAT32)
    stores = [store(1, x / Expr("sum", FLOAT32, (x * x,), (1,)))]
    loops = [Loop(9, (400, 400), False), Loop(100, (4, 4), True)]
    nest = nest_of(stores, loops, is_fold=False)
    assert cuda.prepare(nest, loops, alignments=(16, 16))[0].source == (GOLDEN / "normalise.cu").read_text()
