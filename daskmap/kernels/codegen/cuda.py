"""Writes formulas as CUDA C, and compiles and launches CUDA C as kernels."""

import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from daskmap.kernels.arrays import namespace
from daskmap.kernels.codegen.cache import read_or_compile
from daskmap.program.expr import FLOAT16, FLOAT32, Expr, constant_value, is_half, topological_order
from daskmap.program.op import DType

THREADS = 256
"""A block has this many threads, unless a kernel says otherwise."""
WARP = 32
REGISTERS = 1 << 16
"""A multiprocessor has this many registers."""
OPTIONS = ("--fmad=false",)
"""Only a `multiply_add` is fused, so that results round as NumPy's and the CPU kernels' do."""

_LINE_LENGTH = 116
_INDENT = "    "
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
"""In C these are undefined when a signed integer overflows, so they are done on unsigned integers."""
_FUNCTIONS = {
    "absolute": "fabs", "multiply_add": "fma", "sqrt": "sqrt", "rint": "rint", "floor": "floor", "ceil": "ceil",
    "trunc": "trunc",
}  # fmt: skip
_BIT_CASTS = {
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
    """Return the C type of a dtype. A half-precision number is held as its bits, in an unsigned short."""
    return _TYPES["u2" if is_half(dtype) else dtype.str[1:]]


def element(place: str, dtype: DType) -> str:
    """Return the C expression for the element at an address."""
    return f"*({c_type(dtype)}*)({place})"


def c_function(name: str, dtype: DType) -> str:
    """Return the name of a function of math.h for a real dtype, such as `sqrtf` for float32."""
    return f"{name}f" if dtype == FLOAT32 else name


class CudaSource:
    """Builds the CUDA C of one kernel, line by line. `str()` gives the text. Each parameter fills a slot."""

    def __init__(self, threads: int = THREADS, resident_blocks: int | None = None) -> None:
        """`resident_blocks` blocks must fit a multiprocessor at once, which limits the registers of a thread."""
        self._launch_bounds = f"{threads}, {resident_blocks}" if resident_blocks else threads
        self._declarations: dict[str, None] = {}
        self._parameters: list[str] = []
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()

    def __str__(self) -> str:
        # The spaces within a parameter are hidden, so that lines break only between parameters.
        unbreakable = ", ".join(each.replace(" ", "\0") for each in self._parameters)
        wrapped = textwrap.fill(unbreakable, _LINE_LENGTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
        parameters = wrapped.replace("\0", " ")
        head = f'extern "C" __global__ void __launch_bounds__({self._launch_bounds}) kernel(\n{parameters}\n) {{'
        return "\n".join([*self._declarations, head, *self._lines, "}", ""])

    def declare(self, *paragraphs: str) -> None:
        """Put types and functions before the kernel. Each appears once, however often it is declared."""
        self._declarations |= {each.strip() + "\n": None for each in paragraphs}

    def parameter(self, type_: str, name: str) -> str:
        """Add a parameter to the kernel, and return its name."""
        self._parameters.append(f"{type_} {name}")
        return name

    def line(self, *lines: str) -> None:
        """Append lines to the kernel's body, at the current indentation."""
        self._lines += [(_INDENT * self._depth + each).rstrip() for each in lines]

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def let(self, type_: str, value: str, name: str | None = None) -> str:
        """Define a local variable, and return its name. By default that is a new one."""
        name = name or self.new_name()
        self.line(f"{type_} {name} = {value};")
        return name

    @contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        """Write `head { ... }tail` around the lines of the `with` statement's body."""
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + tail)

    def unrolled(self, name: str, count: int) -> AbstractContextManager[None]:
        """Open an unrolled loop, in which the variable `name` counts up to `count`."""
        self.line("#pragma unroll")
        return self.block(f"for (int {name} = 0; {name} < {count}; ++{name})")

    def evaluate(
        self, *roots: Expr, given: Mapping[Expr, str], read: Callable[[Expr, list[str]], str] | None = None
    ) -> dict[Expr, str]:
        """Write the statements that compute the roots, and return the name of each node.

        The nodes in `given` have names already. `read(node, arguments)` gives the C expression for an operand.
        """
        names = dict(given)
        for node in topological_order(roots, given):
            arguments = [names[each] for each in node.args]
            if read and node.op == "operand":
                names[node] = self.let(c_type(node.dtype), read(node, arguments))
            elif node.op == "constant":
                names[node] = _literal(node)
            else:
                names[node] = self.let(c_type(node.dtype), self._expression(node, arguments))
        return names

    def _expression(self, node: Expr, arguments: Sequence[str]) -> str:
        """Return the C expression for one node, after writing any statements or declarations that it needs."""
        if node.op == "loop":
            return self._write_loop(node, arguments)
        if node.op == "fallback":
            is_hard, easy, *numbers = arguments
            function = self._declare_library_call(node.value, node.dtype, len(numbers))
            return f"{is_hard} ? {function}({', '.join(numbers)}) : {easy}"
        if node.op == "cast" and FLOAT16 in (node.dtype, node.args[0].dtype):
            self.declare(_FLOAT16)
            function = "to_float16" if node.dtype == FLOAT16 else "from_float16"
            return f"{function}({arguments[0]})"
        return _plain_expression(node, arguments)

    def _declare_library_call(self, function: str, dtype: DType, arity: int) -> str:
        """Wrap a function of the math library, which is long and seldom needed, so that it is not inlined."""
        name = c_function(function, dtype)
        type_ = c_type(dtype)
        letters = "xy"[:arity]
        parameters = ", ".join(f"{type_} {letter}" for letter in letters)
        body = f"return {name}({', '.join(letters)});"
        self.declare(f"__device__ __noinline__ {type_} library_{name}({parameters}) {{ {body} }}")
        return f"library_{name}"

    def _write_loop(self, node: Expr, start: Sequence[str]) -> str:
        """Write a formula's while loop, and return the name of its first variable, which holds the result."""
        variables, condition, updates = node.value
        names = {}
        for variable, value in zip(variables, start, strict=True):
            names[variable] = self.let(c_type(variable.dtype), value)
        with self.block("while (true)"):
            goes_on = self.evaluate(condition, given=names)[condition]
            self.line(f"if (!{goes_on}) break;")
            values = self.evaluate(*updates, given=names)
            # One variable's next value may be another's present one.
            copies = [self.let(c_type(update.dtype), values[update]) for update in updates]
            for name, copy in zip(names.values(), copies, strict=True):
                self.line(f"{name} = {copy};")
        return names[variables[0]]


def _plain_expression(node: Expr, arguments: Sequence[str]) -> str:
    """Return the C expression for a node that needs no statements or declarations."""
    match node.op:
        case "where":
            return "{} ? {} : {}".format(*arguments)
        case "negative":
            return f"-{arguments[0]}"
        case "cast":
            return f"({c_type(node.dtype)}){arguments[0]}"
        case "view":
            bit_cast = _BIT_CASTS.get((c_type(node.args[0].dtype), c_type(node.dtype)), "")
            return f"{bit_cast}({arguments[0]})"
        case "real":
            return f"{arguments[0]}.x"
        case "imag":
            return f"{arguments[0]}.y"
        case "complex":
            return "{" + ", ".join(arguments) + "}"
        case op if op in _FUNCTIONS:
            return f"{c_function(_FUNCTIONS[op], node.dtype)}({', '.join(arguments)})"
        case op if op in _WRAPPING and node.dtype.kind in "iu":
            unsigned = _TYPES["u8" if node.dtype.itemsize == 8 else "u4"]
            arguments = [f"({unsigned}){each}" for each in arguments]
    return f" {_OPERATORS[node.op]} ".join(arguments)


def _literal(node: Expr) -> str:
    """Return a constant in C. A finite float is written in decimal, and any other number as its bits."""
    type_ = c_type(node.dtype)
    suffix = "ull" if len(node.value) == 8 else "u"
    bits = f"{int.from_bytes(node.value, 'little'):#x}{suffix}"
    if type_ not in ("float", "double"):
        return bits if node.dtype.str[1:] in ("u4", "u8") else f"({type_}){bits}"
    number = constant_value(node)
    is_single = node.dtype == FLOAT32
    if not np.isfinite(number):
        return f"__uint_as_float({bits})" if is_single else f"__longlong_as_double({bits})"
    digits = f"{number!s}f" if is_single else str(number)
    return f"({digits})" if np.signbit(number) else digits


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel's CUDA C, and the grid of blocks that runs it. Calling it with its slots launches it."""

    source: str
    grid: tuple[int, ...]
    threads: int = THREADS

    def __call__(self, slots: bytes) -> None:
        self.bind(slots)()

    def bind(self, slots: bytes) -> Callable[[], None]:
        """Bind the kernel to its arguments and the current GPU. Each call launches it on the stream current then."""
        device = namespace(gpu=True).cuda.runtime.getDevice()
        arguments = tuple(np.frombuffer(slots, np.int64))
        return partial(_load(self.source, device), self.grid, (self.threads,), arguments)


@lru_cache(maxsize=1024)
def _load(source: str, device: int) -> Any:
    """Compile and load a kernel on the current GPU. `device` is its number, which keys the cache."""
    # CuPy's RawModule would always flush denormals to zero.
    cuda = namespace(gpu=True).cuda
    key = f"{cuda.nvrtc.getVersion()} {cuda.Device().compute_capability} {OPTIONS}\n{source}"
    module = cuda.Module()
    module.load(read_or_compile(key, lambda: cuda.compiler.compile_using_nvrtc(source, OPTIONS)[0]))
    return module.get_function("kernel")
