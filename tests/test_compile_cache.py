import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from paths import EXAMPLES, GOLDEN
from targets import AVX2

from daskmap.kernels.codegen import cpu, slots
from daskmap.kernels.codegen.cache import cached
from daskmap.kernels.codegen.ir import Function
from daskmap.kernels.loops import cuda
from daskmap.kernels.loops.nest import Loop, nest_of
from daskmap.program.expr import FLOAT32, Expr, operand, store


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "daskmap" / "kernels"


def test_an_entry_is_compiled_once(folder):
    assert [cached("key", lambda code=code: code) for code in (b"first", b"second")] == [b"first", b"first"]


@pytest.mark.parametrize(
    "damage",
    [lambda own, other: b"", lambda own, other: own[:-1], lambda own, other: own[:-1] + b"!", lambda own, other: other],
    ids=["empty", "cut short", "changed", "another's"],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    cached("key", lambda: b"code")
    (entry,) = folder.iterdir()
    cached("other", lambda: b"other code")
    (other,) = set(folder.iterdir()) - {entry}
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    assert [cached("key", lambda code=code: code) for code in (b"anew", b"again")] == [b"anew", b"anew"]


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.parent.write_text("a file where the folder should be")
    assert cached("key", lambda: b"code") == b"code"


def test_each_processor_has_its_own_entries(folder):
    for name in ("haswell", "znver2"):
        cpu.load(f"{Function()}; {folder}", cpu.Processor(AVX2.triple, name, AVX2.features))
    assert len(list(folder.iterdir())) == 2


@pytest.mark.slow
def test_processes_that_start_together_share_a_cache(folder):
    example = [sys.executable, EXAMPLES / "primitives.py"]
    processes = [subprocess.Popen(example, env=os.environ, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [process.wait() for process in processes] == [0] * 3
    entries = {entry: entry.stat().st_mtime_ns for entry in folder.iterdir()}
    subprocess.run(example, check=True, stdout=subprocess.DEVNULL)
    assert entries == {entry: entry.stat().st_mtime_ns for entry in folder.iterdir()}
    assert entries and not any(entry.suffix for entry in entries)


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
    nest = nest_of(stores, [Loop(9, (400, 400), False), Loop(100, (4, 4), True)], is_fold=False)
    assert cuda.source(nest, is_huge=False) == (GOLDEN / "normalise.cu").read_text()
