"""Writes one function of LLVM IR as text. Loop variables live in memory, and LLVM makes registers of them."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

Integer: TypeAlias = "Value | int"


@dataclass(frozen=True, slots=True)
class Value:
    """Integers have arithmetic, and a pointer plus an integer is that many bytes on."""

    code: "Function"
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def lanes(self) -> int:
        return int(self.type[1:].split()[0])

    @property
    def element(self) -> str:
        return self.type[:-1].split()[-1]

    def __add__(self, other: Integer) -> "Value":
        if self.type == "ptr":
            return self.code.emit("ptr", f"getelementptr i8, {self}, {self.code.integer(other)}")
        return self.binary("add", other)

    def __sub__(self, other: Integer) -> "Value":
        return self.binary("sub", other)

    def __mul__(self, other: Integer) -> "Value":
        return self.binary("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def binary(self, instruction: str, other: Integer) -> "Value":
        literal = f"splat ({self.element} {other})" if self.type[0] == "<" else other
        return self.code.emit(self.type, f"{instruction} {self}, {other.name if isinstance(other, Value) else literal}")

    def compare(self, predicate: str, other: Integer) -> "Value":
        return self.code.emit("i1", f"icmp {predicate} {self}, {self.code.integer(other).name}")

    def select(self, a: Integer, b: Integer) -> "Value":
        """`a` where this is true, and `b` elsewhere."""
        a, b = self.code.integer(a), self.code.integer(b)
        return self.code.emit(a.type, f"select {self}, {a}, {b}")

    def to(self, instruction: str, type_: str) -> "Value":
        return self.code.emit(type_, f"{instruction} {self} to {type_}")

    def load(self, type_: str) -> "Value":
        return self.code.emit(type_, f"load {type_}, {self}, align 1")

    def store(self, value: "Value") -> None:
        self.code.do(f"store {value}, {self}, align 1")

    def prefetch(self, level: int = 2) -> None:
        """Into the cache of that level. Any address will do."""
        self.code.intrinsic("prefetch", "void", self, *(self.code.integer(n, "i32") for n in (0, 4 - level, 1)))

    def entry(self, number: Integer, size: int = 8) -> "Value":
        """Of a table of integers of so many bytes. Single bytes, as in a `Function.table`, have no sign."""
        value = (self + number * size).load(f"i{8 * size}")
        return value if size == 8 else value.to("zext" if size == 1 else "sext", "i64")

    def count(self) -> "Value":
        """Adds one to a counter that threads share, and gives what it held."""
        return self.code.emit("i64", f"atomicrmw add {self}, i64 1 acq_rel")

    def counted(self) -> "Value":
        return self.code.emit("i64", f"load atomic i64, {self} acquire, align 8")

    def shuffled(self, picks: Sequence[int], other: "Value | None" = None) -> "Value":
        """These lanes of the two vectors laid end to end."""
        mask = f"{vector(len(picks), 'i32')} <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.code.emit(vector(len(picks), self.element), f"shufflevector {self}, {other or self}, {mask}")

    def spread(self, lanes: int) -> "Value":
        """A number, or a vector of one, in every lane."""
        single = self if self.type[0] == "<" else self.to("bitcast", vector(1, self.type))
        return single if single.lanes == lanes else single.shuffled([0] * lanes)


@dataclass(frozen=True, slots=True)
class Variable:
    place: Value
    type: str

    def get(self) -> Value:
        return self.place.load(self.type)

    def set(self, value: Value) -> None:
        self.place.store(value)


def vector(lanes: int, element: str) -> str:
    return f"<{lanes} x {element}>"


class Function:
    def __init__(self) -> None:
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._declared: dict[str, None] = {}
        self._numbers, self._slots = itertools.count(), itertools.count()

    def __str__(self) -> str:
        head = ["define void @kernel(ptr noalias readonly %slots) nounwind {", *self._entry]
        return "\n".join([*head, *self._lines, "  ret void", "}", *self._declared, ""])

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def emit(self, type_: str, instruction: str) -> Value:
        value = Value(self, type_, f"%v{next(self._numbers)}")
        self.do(f"{value.name} = {instruction}")
        return value

    def intrinsic(self, name: str, type_: str, *arguments: Value) -> Value:
        """LLVM completes the name from the types. The suffix only keeps the declarations apart."""
        suffix = "".join(filter(str.isalnum, type_ + "".join(each.type for each in arguments)))
        return self.call(f"llvm.{name}.{suffix}", type_, *arguments)

    def call(self, name: str, type_: str, *arguments: Value) -> Value:
        """Calls an intrinsic, or a function of this process."""
        callee = f"{type_} @{name}"
        self._declared[f"declare {callee}({', '.join(each.type for each in arguments)})"] = None
        call = f"call {callee}({', '.join(map(str, arguments))})"
        if type_ == "void":
            self.do(call)
            return Value(self, type_, "")
        return self.emit(type_, call)

    def integer(self, number: Integer, type_: str = "i64") -> Value:
        return number if isinstance(number, Value) else Value(self, type_, str(number))

    def zeros(self, type_: str) -> Value:
        return Value(self, type_, "zeroinitializer")

    def least(self, a: Integer, b: Integer) -> Value:
        return self.intrinsic("smin", "i64", self.integer(a), self.integer(b))

    def next_slot(self, type_: str = "i64") -> Value:
        return (Value(self, "ptr", "%slots") + 8 * next(self._slots)).load(type_)

    def buffer(self, type_: str) -> Value:
        place = Value(self, "ptr", f"%v{next(self._numbers)}")
        self._entry.append(f"  {place.name} = alloca {type_}, align 64")
        return place

    def table(self, entries: Sequence[int]) -> Value:
        """Constant bytes."""
        place, listed = Value(self, "ptr", f"@table{next(self._numbers)}"), ", ".join(f"i8 {n}" for n in entries)
        self._declared[f"{place.name} = private constant [{len(entries)} x i8] [{listed}]"] = None
        return place

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self.buffer(initial.type), initial.type)
        variable.set(initial)
        return variable

    @contextmanager
    def if_(self, condition: Value) -> Iterator[None]:
        self._branch(condition, label := f"if{next(self._numbers)}")
        yield
        self._jump(f"{label}.end", then=f"{label}.end")

    def if_less(self, a: Integer, b: Integer) -> AbstractContextManager[None]:
        return self.if_(self.integer(a).compare("slt", b))

    def cases(self, value: Value, keys: Collection[int]) -> Iterator[int]:
        """What is written for each key runs if the value equals it."""
        label = f"case{next(self._numbers)}"
        self.do(f"switch {value}, label %{label}.end [{' '.join(f'i64 {n}, label %{label}.{n}' for n in keys)}]")
        for key in keys:
            self._lines.append(f"{label}.{key}:")
            yield key
            self.do(f"br label %{label}.end")
        self._lines.append(f"{label}.end:")

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        self._jump(label := f"loop{next(self._numbers)}", then=label)
        self._branch(condition(), label)
        yield
        self._jump(label, then=f"{label}.end")

    @contextmanager
    def while_less(self, variable: Variable, stop: Integer) -> Iterator[Value]:
        with self.while_(lambda: variable.get().compare("slt", stop)):
            yield variable.get()

    @contextmanager
    def loop(self, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Value]:
        with self.while_less(counter := self.variable(self.integer(start)), stop) as index:
            yield index
            counter.set(index + step)

    def _branch(self, condition: Value, label: str) -> None:
        self.do(f"br {condition}, label %{label}.body, label %{label}.end")
        self._lines.append(f"{label}.body:")

    def _jump(self, label: str, then: str) -> None:
        self.do(f"br label %{label}")
        self._lines.append(f"{then}:")
