"""Formulas as CUDA C, and CUDA C as kernels."""

import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from daskmap.kernels.arrays import namespace
from daskmap.kernels.codegen.cache import cached
from daskmap.program.expr import FLOAT16, FLOAT32, Expr, is_half, number_of, topological_order
from daskmap.program.op import DType

THREADS = 256
"""In a block, unless a kernel says otherwise."""
WARP = 32
REGISTERS = 1 << 16
"""Of a multiprocessor."""
OPTIONS = ("--fmad=false",)
"""Only a `multiply_add` is fused, so that results round as NumPy's and the CPU kernels' do."""

_TYPES = {
    "b1": "bool", "f4": "float", "f8": "double", "c8": "float2", "c16": "double2", "i1": "signed char", "i2": "short",
    "i4": "int", "i8": "long long", "u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned",
    "u8": "unsigned long long",
}  # fmt: skip
_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "bitwise_and": "&", "bitwise_or": "|",
    "bitwise_xor": "^", "shift_left": "<<", "shift_right": ">>", "less": "<", "less_equal": "<=", "greater": ">",
    "greater_equal": ">=", "equal": "==", "not_equal": "!=",
}  # fmt: skip
_WRAPPING = ("add", "subtract", "multiply", "shift_left")
"""In C these are undefined when a signed integer overflows, so they are done without a sign."""
_FUNCTIONS = {"absolute": "fabs", "multiply_add": "fma"} | {n: n for n in ("sqrt", "rint", "floor", "ceil", "trunc")}
_VIEWS = {
    ("float", "unsigned"): "__float_as_uint",
    ("unsigned", "float"): "__uint_as_float",
    ("double", "unsigned long long"): "__double_as_longlong",
    ("unsigned long long", "double"): "__longlong_as_double",
}
_FLOAT16 = """
// The header for float16 is not always installed, and is slow to compile.
#ifdef __CUDA_ARCH__
__device__ inline float from_float16(unsigned short bits) {
    float number;
    asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
    return number;
}
__device__ inline unsigned short to_float16(float number) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(number));
    return bits;
}
#endif
"""


def c_type(dtype: DType) -> str:
    """A half-precision number is its bits."""
    return _TYPES["u2" if is_half(dtype) else dtype.str[1:]]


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
        self._declarations: dict[str, None] = {}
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
        self._declarations |= {each.strip() + "\n": None for each in paragraphs}

    def parameter(self, type_: str, name: str) -> str:
        self._parameters.append(f"{type_} {name}")
        return name

    def line(self, *lines: str) -> None:
        self._lines += [("    " * self._depth + each).rstrip() for each in lines]

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def let(self, type_: str, value: str, name: str | None = None) -> str:
        name = name or self.new_name()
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
        for node in topological_order(roots, given):
            arguments = [names[each] for each in node.args]
            value = read(node, arguments) if read and node.op == "operand" else self._value(node, arguments)
            names[node] = value if node.op == "constant" else self.let(c_type(node.dtype), value)
        return names

    def _value(self, node: Expr, arguments: Sequence[str]) -> str:
        if node.op == "loop":
            return self._loop(node, arguments)
        if node.op == "fallback":
            is_hard, easy, *numbers = arguments
            function = self._out_of_line(node.value, node.dtype, len(numbers))
            return f"{is_hard} ? {function}({', '.join(numbers)}) : {easy}"
        if node.op == "cast" and FLOAT16 in (node.dtype, node.args[0].dtype):
            self.declare(_FLOAT16)
            return f"{'to' if node.dtype == FLOAT16 else 'from'}_float16({arguments[0]})"
        return _spelt(node, arguments)

    def _out_of_line(self, function: str, dtype: DType, arity: int) -> str:
        """Declares a call of the math library that is not inlined, since it is long and seldom needed."""
        name, real, letters = c_function(function, dtype), c_type(dtype), "xy"[:arity]
        parameters = ", ".join(f"{real} {letter}" for letter in letters)
        body = f"return {name}({', '.join(letters)});"
        self.declare(f"__device__ __noinline__ {real} library_{name}({parameters}) {{ {body} }}")
        return f"library_{name}"

    def _loop(self, node: Expr, start: Sequence[str]) -> str:
        variables, goes_on, updates = node.value
        names = {each: self.let(c_type(each.dtype), value) for each, value in zip(variables, start, strict=True)}
        with self.block("while (true)"):
            self.line(f"if (!{self.evaluate(goes_on, given=names)[goes_on]}) break;")
            values = self.evaluate(*updates, given=names)
            # One variable's next value may be another's present one.
            copies = [self.let(c_type(each.dtype), values[each]) for each in updates]
            self.line(*(f"{name} = {copy};" for name, copy in zip(names.values(), copies, strict=True)))
        return names[variables[0]]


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
        case "real" | "imag":
            return f"{arguments[0]}.{'x' if node.op == 'real' else 'y'}"
        case "complex":
            return f"{{{', '.join(arguments)}}}"
        case op if op in _FUNCTIONS:
            return f"{c_function(_FUNCTIONS[op], node.dtype)}({', '.join(arguments)})"
        case op if op in _WRAPPING and node.dtype.kind in "iu":
            arguments = [f"({_TYPES['u8' if node.dtype.itemsize == 8 else 'u4']}){each}" for each in arguments]
    return f" {_OPERATORS[node.op]} ".join(arguments)


def _literal(node: Expr) -> str:
    bits = f"{int.from_bytes(node.value, 'little'):#x}u{'ll' * (len(node.value) == 8)}"
    if c_type(node.dtype) not in ("float", "double"):
        return bits if node.dtype.str[1:] in ("u4", "u8") else f"({c_type(node.dtype)}){bits}"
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
        self.bound(slots)()

    def bound(self, slots: bytes) -> Callable[[], None]:
        """With its arguments, for the current GPU. Each call launches it on the stream that is current then."""
        function = _load(self.source, namespace(gpu=True).cuda.runtime.getDevice())
        return partial(function, self.grid, (self.threads,), tuple(np.frombuffer(slots, np.int64)))


@lru_cache(maxsize=1024)
def _load(source: str, device: int) -> Any:
    # Not RawModule, which always has denormals flushed to zero.
    cuda = namespace(gpu=True).cuda
    key = f"{cuda.nvrtc.getVersion()} {cuda.Device().compute_capability} {OPTIONS}\n{source}"
    module = cuda.Module()
    module.load(cached(key, lambda: cuda.compiler.compile_using_nvrtc(source, OPTIONS)[0]))
    return module.get_function("kernel")
