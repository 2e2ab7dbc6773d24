"""C's integer constants and their types, as on 64-bit Linux: an int has 32 bits, and a long has 64."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self


class IntegerType(NamedTuple):
    """An int or a wider type. The types sort by rank, so an operator converts its operands to the larger of theirs."""

    bits: int
    is_unsigned: bool

    @classmethod
    def named(cls, keywords: Sequence[str]) -> Self:
        """Return the type in which C computes with one that keywords such as `unsigned short` name."""
        is_narrow = "char" in keywords or "short" in keywords
        return cls(64 if "long" in keywords else 32, "unsigned" in keywords and not is_narrow)

    @property
    def lowest(self) -> int:
        return 0 if self.is_unsigned else -(2 ** (self.bits - 1))

    def holds(self, number: int) -> bool:
        return self.lowest <= number < self.lowest + 2**self.bits

    def convert(self, number: int) -> int:
        """Return the number as a cast to this type leaves it, which wraps it around."""
        wrapped = (number - self.lowest) % 2**self.bits + self.lowest
        return wrapped if self == INT else TypedInt(wrapped, self)


INT = IntegerType(32, is_unsigned=False)
LONG = IntegerType(64, is_unsigned=False)
_TYPES = (INT, IntegerType(32, is_unsigned=True), LONG, IntegerType(64, is_unsigned=True))


class TypedInt(int):
    """A constant that is unsigned or long."""

    type: IntegerType

    def __new__(cls, number: int, type_: IntegerType) -> Self:
        constant = super().__new__(cls, number)
        constant.type = type_
        return constant


def type_of(number: int) -> IntegerType:
    """Return a constant's type. A plain Python integer is an int if it fits one."""
    if isinstance(number, TypedInt):
        return number.type
    return INT if INT.holds(number) else LONG


def as_offset(number: int) -> int:
    """Return what adding the constant does to an index. An unsigned one that has wrapped around moves it back."""
    type_ = type_of(number)
    return int(IntegerType(type_.bits, is_unsigned=False).convert(number))


def parse_integer(text: str) -> int | None:
    """Return a literal in the first type that holds it and that its suffix and base allow, or None if there is none."""
    digits = text.rstrip("uUlL")
    suffix = text[len(digits) :].lower()
    number = int(digits, base=8 if re.fullmatch(r"0\d+", digits) else 0)
    is_decimal = not digits.startswith("0")
    for type_ in _TYPES:
        has_sign = type_.is_unsigned if "u" in suffix else not (is_decimal and type_.is_unsigned)
        has_width = type_.bits == LONG.bits or "l" not in suffix
        if has_sign and has_width and type_.holds(number):
            return type_.convert(number)
    return None
