"""Python numbers that are arguments of a traced function.

Arithmetic among them is recorded, and repeated by Python at each call. Where one meets a tensor, it becomes an input
without axes, in the dtype that NumPy would convert it to. So it promotes weakly, and the devices do no work for it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from daskmap.api.tensor import Tensor
from daskmap.io.placeholders import Trace
from daskmap.io.sources import ArraySource
from daskmap.program.op import DType
from daskmap.program.values import Source, View

Number = bool | int | float | complex
NUMBER_TYPES = (bool, int, float, complex)
"""Only these very types promote weakly. Their subclasses, such as `numpy.float64`, do not."""


class _Entry(NamedTuple):
    """One number of a tape: a function of earlier numbers, or the leaf of the arguments at some position."""

    name: str
    kind: type
    function: Callable[..., Number] | None
    operands: tuple[int, ...]


class NumberTape:
    """The Python arithmetic that one trace has done on its number arguments."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.inputs: dict[Source, int] = {}
        """For each placeholder that stands for a number, that number's position on the tape."""
        self._entries: list[_Entry] = []

    def add_argument(self, leaf: int, kind: type, name: str) -> "TracedNumber":
        """Record the number that is this leaf of the arguments."""
        return self._append(_Entry(name, kind, None, (leaf,)))

    def add_operation(self, function: Callable[..., Number], *operands: "TracedNumber | Number") -> "TracedNumber":
        """Record a Python operator. Its result has the type that it gives when each traced operand is 1."""
        traced = [each for each in operands if isinstance(each, TracedNumber)]
        samples = [each.sample if isinstance(each, TracedNumber) else each for each in operands]
        kind = type(function(*samples))
        positions = tuple(map(self._position_of, operands))
        name = self._entries[traced[0].position].name
        return self._append(_Entry(name, kind, function, positions))

    def add_input(self, position: int, dtype: DType) -> View:
        """Return a new input of the program, which holds this number in this dtype."""
        placeholder = self.trace.placeholder((), dtype, self._entries[position].name)
        self.inputs[placeholder] = position
        return View.of(placeholder)

    def evaluate(self, leaves: Sequence[Any]) -> list[Number]:
        """Return each number of the tape, for a call with these leaves."""
        numbers: list[Number] = []
        for _, _, function, operands in self._entries:
            if function:
                numbers.append(function(*[numbers[position] for position in operands]))
            else:
                numbers.append(leaves[operands[0]])
        return numbers

    def source_for(self, placeholder: Source, numbers: Sequence[Number]) -> Source:
        """Return the data of one of the `inputs`, given what `evaluate` returned."""
        position = self.inputs[placeholder]
        number = numbers[position]
        kind = self._entries[position].kind
        if type(number) is not kind and not np.can_cast(type(number), placeholder.dtype, "same_kind"):
            raise TypeError(
                f"a power of {placeholder.name} is {number!r}, but {self.trace.subject} was traced for a result of "
                f"type {kind.__name__}. Write its base as a {type(number).__name__}."
            )
        with np.errstate(all="ignore"):
            array = np.array(number, placeholder.dtype)
        return ArraySource((), placeholder.dtype, placeholder.name, array)

    def _position_of(self, number: "TracedNumber | Number") -> int:
        if isinstance(number, TracedNumber):
            return number.position
        self._entries.append(_Entry("a constant", type(number), lambda: number, ()))
        return len(self._entries) - 1

    def _append(self, entry: _Entry) -> "TracedNumber":
        self._entries.append(entry)
        return TracedNumber(self, len(self._entries) - 1, entry.kind)


def _operator(name: str, function: Callable[..., Number], is_reflected: bool = False) -> Any:
    """Return the method of an operator: Python's among numbers, and that of Tensor with anything else."""
    on_tensors = getattr(Tensor, name)

    def method(self: "TracedNumber", *others: Any) -> Any:
        if not self.tape.trace.is_open or not all(map(self.is_python_number, others)):
            return on_tensors(self, *others)
        operands = (*others, self) if is_reflected else (self, *others)
        return self.tape.add_operation(function, *operands)

    return method


class TracedNumber(Tensor):
    """A Python number while a function is traced. Outside elementwise operations it is a Tensor without axes."""

    __slots__ = ("position", "sample", "tape")

    def __init__(self, tape: NumberTape, position: int, kind: type) -> None:
        super().__init__(tape.add_input(position, np.dtype(kind)))
        self.tape = tape
        self.position = position
        self.sample: Number = kind(1)
        """A number of its type, to find dtypes with."""

    def as_tensor(self, dtype: DType) -> Tensor:
        """Return it as a Tensor of this dtype. A call raises `OverflowError` if the dtype cannot hold its integer."""
        return Tensor(self._view if dtype == self.dtype else self.tape.add_input(self.position, dtype))

    def is_python_number(self, other: Any) -> bool:
        """Return whether the other operand is a Python number too: a constant, or one of the same trace."""
        return type(other) in NUMBER_TYPES or (isinstance(other, TracedNumber) and other.tape is self.tape)

    def copy(self, order: str = "K", subok: bool = False) -> Self:
        return self

    def _check_assignable(self) -> NoReturn:
        raise TypeError(f"a Python {type(self.sample).__name__} cannot be assigned into")

    def __index__(self) -> NoReturn:
        """Raise the error of its placeholder, so that `range(n)` and `x[:n]` tell the user what to do."""
        int(self)
        raise AssertionError("a placeholder has no value")

    __neg__ = _operator("__neg__", operator.neg)
    __pos__ = _operator("__pos__", operator.pos)
    __abs__ = _operator("__abs__", operator.abs)
    __add__ = _operator("__add__", operator.add)
    __radd__ = _operator("__radd__", operator.add, is_reflected=True)
    __sub__ = _operator("__sub__", operator.sub)
    __rsub__ = _operator("__rsub__", operator.sub, is_reflected=True)
    __mul__ = _operator("__mul__", operator.mul)
    __rmul__ = _operator("__rmul__", operator.mul, is_reflected=True)
    __truediv__ = _operator("__truediv__", operator.truediv)
    __rtruediv__ = _operator("__rtruediv__", operator.truediv, is_reflected=True)
    __floordiv__ = _operator("__floordiv__", operator.floordiv)
    __rfloordiv__ = _operator("__rfloordiv__", operator.floordiv, is_reflected=True)
    __mod__ = _operator("__mod__", operator.mod)
    __rmod__ = _operator("__rmod__", operator.mod, is_reflected=True)
    __pow__ = _operator("__pow__", operator.pow)
    __rpow__ = _operator("__rpow__", operator.pow, is_reflected=True)
    __and__ = _operator("__and__", operator.and_)
    __rand__ = _operator("__rand__", operator.and_, is_reflected=True)
    __or__ = _operator("__or__", operator.or_)
    __ror__ = _operator("__ror__", operator.or_, is_reflected=True)
    __xor__ = _operator("__xor__", operator.xor)
    __rxor__ = _operator("__rxor__", operator.xor, is_reflected=True)
    __lshift__ = _operator("__lshift__", operator.lshift)
    __rlshift__ = _operator("__rlshift__", operator.lshift, is_reflected=True)
    __rshift__ = _operator("__rshift__", operator.rshift)
    __rrshift__ = _operator("__rrshift__", operator.rshift, is_reflected=True)
    __lt__ = _operator("__lt__", operator.lt)
    __le__ = _operator("__le__", operator.le)
    __gt__ = _operator("__gt__", operator.gt)
    __ge__ = _operator("__ge__", operator.ge)
    __eq__ = _operator("__eq__", operator.eq)
    __ne__ = _operator("__ne__", operator.ne)
