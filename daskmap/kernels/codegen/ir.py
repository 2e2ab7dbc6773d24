"""Writes one function of LLVM IR as text. Loop variables live in memory, and LLVM makes registers of them."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar

from daskmap.kernels.codegen import SLOT_BYTES

Integer: TypeAlias = "IRValue | int"
"""An integer that the kernel computes, or one that is known while the kernel is written."""

PointerSlot: TypeAlias = Annotated[Any, "ptr"]
IntegerSlot: TypeAlias = Annotated[Any, "i64"]
"""A named tuple with fields of these two types describes a kernel's slots, to the kernel and to its callers alike.

A field holds an IRValue in generated code, and an integer in Python.
"""

_Slots = TypeVar("_Slots")


@dataclass(frozen=True, slots=True)
class IRValue:
    """An SSA value or a constant. Its methods and operators append instructions to its function, in Python's order.

    Integers have `+`, `-` and `*`. Adding an integer to a pointer moves it by that many bytes.
    """

    code: "Function"
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_vector(self) -> bool:
        return self.type.startswith("<")

    @property
    def lanes(self) -> int:
        """The length of a vector."""
        return int(self.type[1:].split()[0])

    @property
    def element(self) -> str:
        """The type of a vector's elements."""
        return self.type[:-1].split()[-1]

    def __add__(self, other: Integer) -> "IRValue":
        if self.type == "ptr":
            return self.code.emit("ptr", f"getelementptr i8, {self}, {self.code.integer(other)}")
        return self.binary("add", other)

    def __sub__(self, other: Integer) -> "IRValue":
        return self.binary("sub", other)

    def __mul__(self, other: Integer) -> "IRValue":
        return self.binary("mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def binary(self, instruction: str, other: Integer) -> "IRValue":
        """Apply an instruction with two operands of this type. With a vector, a Python integer fills every lane."""
        if isinstance(other, IRValue):
            operand = other.name
        elif self.is_vector:
            operand = f"splat ({self.element} {other})"
        else:
            operand = str(other)
        return self.code.emit(self.type, f"{instruction} {self}, {operand}")

    def compare(self, predicate: str, other: Integer) -> "IRValue":
        """Compare two integers by one of `icmp`'s predicates, such as "slt"."""
        return self.code.emit("i1", f"icmp {predicate} {self}, {self.code.integer(other).name}")

    def select(self, a: Integer, b: Integer) -> "IRValue":
        """Return `a` where this condition is true, and `b` elsewhere."""
        a = self.code.integer(a)
        b = self.code.integer(b)
        return self.code.emit(a.type, f"select {self}, {a}, {b}")

    def to(self, instruction: str, type_: str) -> "IRValue":
        """Convert to another type by an instruction such as "zext" or "bitcast"."""
        return self.code.emit(type_, f"{instruction} {self} to {type_}")

    def load(self, type_: str) -> "IRValue":
        """Load from this pointer, which need not be aligned."""
        return self.code.emit(type_, f"load {type_}, {self}, align 1")

    def store(self, value: "IRValue") -> None:
        """Store to this pointer, which need not be aligned."""
        self.code.do(f"store {value}, {self}, align 1")

    def prefetch(self, level: int = 2) -> None:
        """Prefetch this address into the cache of that level. An invalid address does no harm."""
        for_reading = self.code.integer(0, "i32")
        locality = self.code.integer(4 - level, "i32")
        data_cache = self.code.integer(1, "i32")
        self.code.intrinsic("prefetch", "void", self, for_reading, locality, data_cache)

    def load_entry(self, number: Integer, size: int = 8) -> "IRValue":
        """Load an entry, as an i64, from the table at this pointer, whose integers have `size` bytes.

        Single bytes, as in a `Function.table`, are unsigned. Wider integers are signed.
        """
        value = (self + number * size).load(f"i{8 * size}")
        if size == 8:
            return value
        return value.to("zext" if size == 1 else "sext", "i64")

    def atomic_increment(self) -> "IRValue":
        """Atomically add one to the counter at this pointer, and return what it held before."""
        return self.code.emit("i64", f"atomicrmw add {self}, i64 1 acq_rel")

    def atomic_load(self) -> "IRValue":
        """Atomically read the counter at this pointer."""
        return self.code.emit("i64", f"load atomic i64, {self} acquire, align 8")

    def shuffle(self, picks: Sequence[int], other: "IRValue | None" = None) -> "IRValue":
        """Return a vector of the picked lanes. Those of `other` are numbered on from this vector's."""
        lanes = ", ".join(f"i32 {pick}" for pick in picks)
        mask = f"{vector(len(picks), 'i32')} <{lanes}>"
        type_ = vector(len(picks), self.element)
        return self.code.emit(type_, f"shufflevector {self}, {other or self}, {mask}")

    def broadcast(self, lanes: int) -> "IRValue":
        """Broadcast a number, or a vector of one, to that many lanes. A vector of that length is left as it is."""
        as_vector = self if self.is_vector else self.to("bitcast", vector(1, self.type))
        return as_vector if as_vector.lanes == lanes else as_vector.shuffle([0] * lanes)


@dataclass(frozen=True, slots=True)
class StackVariable:
    """A mutable local variable, on the stack."""

    place: IRValue
    type: str

    def get(self) -> IRValue:
        return self.place.load(self.type)

    def set(self, value: IRValue) -> None:
        self.place.store(value)


def vector(lanes: int, element: str) -> str:
    """Return the name of a vector type, such as `<8 x float>`."""
    return f"<{lanes} x {element}>"


class Function:
    """Builds the function `kernel`, whose one argument points to its slots. `str()` gives the whole module."""

    def __init__(self) -> None:
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count()
        self._slot_numbers = itertools.count()

    def __str__(self) -> str:
        head = "define void @kernel(ptr noalias readonly %slots) nounwind {"
        body = [*self._allocations, *self._lines, "  ret void"]
        return "\n".join([head, *body, "}", *self._declarations, ""])

    # Instructions

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(f"  {instruction}")

    def emit(self, type_: str, instruction: str) -> IRValue:
        """Append an instruction, and return its result."""
        value = IRValue(self, type_, f"%v{next(self._numbers)}")
        self.do(f"{value.name} = {instruction}")
        return value

    def intrinsic(self, name: str, type_: str, *arguments: IRValue) -> IRValue:
        """Call the intrinsic `llvm.<name>`, which returns that type."""
        # LLVM completes the name from the types. The suffix only keeps the declarations apart.
        types = type_ + "".join(each.type for each in arguments)
        suffix = "".join(filter(str.isalnum, types))
        return self.call(f"llvm.{name}.{suffix}", type_, *arguments)

    def call(self, name: str, type_: str, *arguments: IRValue) -> IRValue:
        """Call an intrinsic by its full name, or a function of this process."""
        callee = f"{type_} @{name}"
        parameters = ", ".join(each.type for each in arguments)
        self._declarations[f"declare {callee}({parameters})"] = None
        call = f"call {callee}({', '.join(map(str, arguments))})"
        if type_ == "void":
            self.do(call)
            return IRValue(self, type_, "")
        return self.emit(type_, call)

    def call_kernel(self, kernel: IRValue, arguments: Sequence[Integer]) -> None:
        """Call the generated kernel at that address, with an argument in each of its slots."""
        slots = self.buffer(f"[{len(arguments)} x i64]")
        for number, argument in enumerate(arguments):
            (slots + number * SLOT_BYTES).store(self.integer(argument))
        self.do(f"call void {kernel.name}({slots})")

    def integer(self, number: Integer, type_: str = "i64") -> IRValue:
        """Return a Python integer as a constant of that type, and a Value as it is."""
        return number if isinstance(number, IRValue) else IRValue(self, type_, str(number))

    def zeros(self, type_: str) -> IRValue:
        return IRValue(self, type_, "zeroinitializer")

    def minimum(self, a: Integer, b: Integer) -> IRValue:
        """Return the smaller of two signed 64-bit integers."""
        return self.intrinsic("smin", "i64", self.integer(a), self.integer(b))

    # Memory

    def next_slot(self, type_: str = "i64") -> IRValue:
        """Load the kernel's next argument."""
        offset = SLOT_BYTES * next(self._slot_numbers)
        return (IRValue(self, "ptr", "%slots") + offset).load(type_)

    def next_slots(self, fields: type[_Slots]) -> _Slots:
        """Load an argument for each field of a named tuple of `PointerSlot`s and `IntegerSlot`s."""
        types = [annotation.__metadata__[0] for annotation in fields.__annotations__.values()]
        return fields(*map(self.next_slot, types))

    def buffer(self, type_: str) -> IRValue:
        """Return a pointer to stack memory for that type. It is allocated once, even if it is asked for in a loop."""
        place = IRValue(self, "ptr", f"%v{next(self._numbers)}")
        self._allocations.append(f"  {place.name} = alloca {type_}, align 64")
        return place

    def table(self, entries: Sequence[int]) -> IRValue:
        """Return a pointer to a constant array of these bytes."""
        place = IRValue(self, "ptr", f"@table{next(self._numbers)}")
        contents = ", ".join(f"i8 {entry}" for entry in entries)
        self._declarations[f"{place.name} = private constant [{len(entries)} x i8] [{contents}]"] = None
        return place

    def variable(self, initial: IRValue) -> StackVariable:
        """Return a new variable, which is set to `initial` at this point of the kernel."""
        variable = StackVariable(self.buffer(initial.type), initial.type)
        variable.set(initial)
        return variable

    # Control flow

    @contextmanager
    def if_(self, condition: IRValue) -> Iterator[None]:
        """Run the body if the condition holds."""
        label = f"if{next(self._numbers)}"
        self._branch(condition, label)
        yield
        self._jump(f"{label}.end", next_label=f"{label}.end")

    def if_less(self, a: Integer, b: Integer) -> AbstractContextManager[None]:
        return self.if_(self.integer(a).compare("slt", b))

    def either(self, condition: IRValue) -> Iterator[bool]:
        """Write an if and its else, and yield True and False. What the caller writes for each runs in that case."""
        label = f"either{next(self._numbers)}"
        self.do(f"br {condition}, label %{label}.then, label %{label}.else")
        self._lines.append(f"{label}.then:")
        yield True
        self._jump(f"{label}.end", next_label=f"{label}.else")
        yield False
        self._jump(f"{label}.end", next_label=f"{label}.end")

    def cases(self, value: IRValue, keys: Collection[int]) -> Iterator[int]:
        """Write a switch, and yield each key. What the caller writes for a key runs if the value equals it."""
        label = f"case{next(self._numbers)}"
        targets = " ".join(f"i64 {key}, label %{label}.{key}" for key in keys)
        self.do(f"switch {value}, label %{label}.end [{targets}]")
        for key in keys:
            self._lines.append(f"{label}.{key}:")
            yield key
            self.do(f"br label %{label}.end")
        self._lines.append(f"{label}.end:")

    @contextmanager
    def while_(self, condition: Callable[[], IRValue]) -> Iterator[None]:
        """Repeat the body while a condition holds. `condition()` writes the instructions that test it."""
        label = f"loop{next(self._numbers)}"
        self._jump(label, next_label=label)
        self._branch(condition(), label)
        yield
        self._jump(label, next_label=f"{label}.end")

    @contextmanager
    def while_less(self, variable: StackVariable, stop: Integer) -> Iterator[IRValue]:
        """Repeat the body while the variable is below `stop`, and yield its value. The body must advance it."""
        with self.while_(lambda: variable.get().compare("slt", stop)):
            yield variable.get()

    @contextmanager
    def loop(self, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[IRValue]:
        """Repeat the body for each index of `range(start, stop, step)`, and yield the index."""
        counter = self.variable(self.integer(start))
        with self.while_less(counter, stop) as index:
            yield index
            counter.set(index + step)

    @contextmanager
    def blocks(self, start: Integer, stop: Integer, size: Integer) -> Iterator[tuple[IRValue, IRValue]]:
        """Repeat the body for each block of a range, and yield its start and its length. The last may be short."""
        with self.loop(start, stop, size) as first:
            yield first, self.minimum(size, self.integer(stop) - first)

    def _branch(self, condition: IRValue, label: str) -> None:
        """Branch to the label's body or to its end, and start writing the body."""
        self.do(f"br {condition}, label %{label}.body, label %{label}.end")
        self._lines.append(f"{label}.body:")

    def _jump(self, label: str, next_label: str) -> None:
        """End the basic block with a jump to `label`, and start the block `next_label`."""
        self.do(f"br label %{label}")
        self._lines.append(f"{next_label}:")
