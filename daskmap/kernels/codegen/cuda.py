"""Formulas as CUDA C, and CUDA C as kernels."""

import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from daskmap.kernels.arrays import namespace
from daskmap.kernels.codegen.cache import cached
from daskmap.program.expr import FLOAT32, Expr, is_bfloat16, number_of, ordered
from daskmap.program.op import DType

THREADS = 256
"""In a block, unless a kernel says otherwise."""
REGISTERS = 1 << 16
"""Of a multiprocessor."""
OPTIONS = ("--fmad=false",)
"""Only a `multiply_add` is fused, so that results round as NumPy's and the CPU kernels' do."""

_TYPES = {
    "b1": "bool", "f4": "float", "f8": "double", "i1": "signed char", "i2": "short", "i4": "int", "i8": "long long",
    "u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned", "u8": "unsigned long long",
}  # fmt: skip
_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "bitwise_and": "&", "bitwise_or": "|",
    "bitwise_xor": "^", "left_shift": "<<", "right_shift": ">>", "less": "<", "less_equal": "<=", "greater": ">",
    "greater_equal": ">=", "equal": "==", "not_equal": "!=",
}  # fmt: skip
_FUNCTIONS = {"absolute": "fabs", "sqrt": "sqrt", "rint": "rint", "multiply_add": "fma"}
_VIEWS = {
    ("float", "unsigned"): "__float_as_uint",
    ("unsigned", "float"): "__uint_as_float",
    ("double", "unsigned long long"): "__double_as_longlong",
    ("unsigned long long", "double"): "__longlong_as_double",
}


def c_type(dtype: DType) -> str:
    """A bfloat16 is its bits."""
    return _TYPES["u2" if is_bfloat16(dtype) else dtype.str[1:]]


def element(place: str, dtype: DType) -> str:
    return f"*({c_type(dtype)}*)({place})"


def c_function(name: str, dtype: DType) -> str:
    """Of math.h, for a real dtype."""
    return name + "f" * (dtype == FLOAT32)


class Source:
    """One kernel. Each parameter fills a slot."""

    def __init__(self, threads: int = THREADS, resident_blocks: int | None = None) -> None:
        """So many blocks must fit a multiprocessor at once, which sets the registers of a thread."""
        self._bounds = f"{threads}, {resident_blocks}" if resident_blocks else threads
        self._declarations: list[str] = []
        self._parameters: list[str] = []
        self._lines: list[str] = []
        self._depth, self._numbers = 1, itertools.count()

    def __str__(self) -> str:
        words = ", ".join(each.replace(" ", "\0") for each in self._parameters)
        parameters = textwrap.fill(words, 116, initial_indent="    ", subsequent_indent="    ").replace("\0", " ")
        head = f'extern "C" __global__ void __launch_bounds__({self._bounds}) kernel(\n{parameters}\n) {{'
        return "\n".join([*self._declarations, head, *self._lines, "}", ""])

    def declare(self, *paragraphs: str) -> None:
        """Types and functions for the kernel to use."""
        self._declarations += [each.strip() + "\n" for each in paragraphs]

    def parameter(self, type_: str, name: str) -> str:
        self._parameters.append(f"{type_} {name}")
        return name

    def line(self, *lines: str) -> None:
        self._lines += [("    " * self._depth + each).rstrip() for each in lines]

    def let(self, type_: str, value: str, name: str | None = None) -> str:
        name = name or f"v{next(self._numbers)}"
        self.line(f"{type_} {name} = {value};")
        return name

    @contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + tail)

    def unrolled(self, name: str, count: int) -> AbstractContextManager[None]:
        self.line("#pragma unroll")
        return self.block(f"for (int {name} = 0; {name} < {count}; ++{name})")

    def evaluate(
        self, *roots: Expr, given: Mapping[Expr, str], read: Callable[[Expr, list[str]], str] | None = None
    ) -> dict[Expr, str]:
        """A name for each node. `read` gives an operand's value, from its arguments'."""
        names = dict(given)
        for node in ordered(roots, given):
            arguments = [names[each] for each in node.args]
            value = read(node, arguments) if read and node.op == "operand" else _spelt(node, arguments)
            names[node] = value if node.op == "constant" else self.let(c_type(node.dtype), value)
        return names


def _spelt(node: Expr, arguments: Sequence[str]) -> str:
    match node.op:
        case "constant":
            return _literal(node)
        case "where":
            return "{} ? {} : {}".format(*arguments)
        case "negative":
            return f"-{arguments[0]}"
        case "cast":
            return f"({c_type(node.dtype)}){arguments[0]}"
        case "view":
            return f"{_VIEWS.get((c_type(node.args[0].dtype), c_type(node.dtype)), '')}({arguments[0]})"
        case op if op in _FUNCTIONS:
            return f"{c_function(_FUNCTIONS[op], node.dtype)}({', '.join(arguments)})"
    return f" {_OPERATORS[node.op]} ".join(arguments)


def _literal(node: Expr) -> str:
    bits = f"{int.from_bytes(node.value, 'little'):#x}u{'ll' * (len(node.value) == 8)}"
    if c_type(node.dtype) not in ("float", "double"):
        return f"({c_type(node.dtype)}){bits}" if node.dtype.kind != "u" else bits
    number = number_of(node)
    if not np.isfinite(number):
        return f"{'__uint_as_float' if node.dtype == FLOAT32 else '__longlong_as_double'}({bits})"
    digits = f"{number!s}{'f' * (node.dtype == FLOAT32)}"
    return f"({digits})" if np.signbit(number) else digits


@dataclass(frozen=True, slots=True)
class Launch:
    source: str
    grid: tuple[int, ...]
    threads: int = THREADS

    def __call__(self, slots: bytes) -> None:
        function = _load(self.source, namespace(gpu=True).cuda.Device().id)
        function(self.grid, (self.threads,), tuple(np.frombuffer(slots, np.int64)))


@lru_cache(maxsize=1024)
def _load(source: str, device: int) -> Any:
    # Not RawModule, which always has denormals flushed to zero.
    cuda = namespace(gpu=True).cuda
    key = f"{cuda.nvrtc.getVersion()} {cuda.Device().compute_capability} {OPTIONS}\n{source}"
    module = cuda.Module()
    module.load(cached(key, lambda: cuda.compiler.compile_using_nvrtc(source, OPTIONS)[0]))
    return module.get_function("kernel")
