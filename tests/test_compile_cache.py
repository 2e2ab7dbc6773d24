"""Compiled kernels on disk."""

import subprocess
import sys

import pytest
from paths import EXAMPLES
from targets import AVX2

from daskmap.kernels.codegen import cpu
from daskmap.kernels.codegen.cache import read_or_compile
from daskmap.kernels.codegen.ir import Function


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "daskmap" / "kernels"


def test_an_entry_is_compiled_once(folder):
    assert [read_or_compile("key", lambda code=code: code) for code in (b"first", b"second")] == [b"first", b"first"]


@pytest.mark.parametrize(
    "damage",
    [lambda own, other: b"", lambda own, other: own[:-1], lambda own, other: own[:-1] + b"!", lambda own, other: other],
    ids=["empty", "cut short", "changed", "another's"],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    read_or_compile("key", lambda: b"code")
    (entry,) = folder.iterdir()
    read_or_compile("other", lambda: b"other code")
    (other,) = set(folder.iterdir()) - {entry}
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    assert [read_or_compile("key", lambda code=code: code) for code in (b"anew", b"again")] == [b"anew", b"anew"]


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.parent.write_text("a file where the folder should be")
    assert read_or_compile("key", lambda: b"code") == b"code"


def test_each_processor_has_its_own_entries(folder):
    for name in ("haswell", "znver2"):
        cpu.load(f"{Function()}; {folder}", cpu.Processor(AVX2.triple, name, AVX2.features))
    assert len(list(folder.iterdir())) == 2


@pytest.mark.slow
def test_processes_that_start_together_share_a_cache(folder):
    example = [sys.executable, EXAMPLES / "primitives.py"]
    processes = [subprocess.Popen(example, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [process.wait() for process in processes] == [0] * 3
    entries = {entry: entry.stat().st_mtime_ns for entry in folder.iterdir()}
    subprocess.run(example, check=True, stdout=subprocess.DEVNULL)
    assert entries == {entry: entry.stat().st_mtime_ns for entry in folder.iterdir()}
    assert entries and not any(entry.suffix for entry in entries)
