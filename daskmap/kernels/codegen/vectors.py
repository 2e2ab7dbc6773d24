"""Formulas as LLVM vector instructions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from daskmap.kernels.codegen.ir import Function, Integer, Value, vector
from daskmap.program.expr import BOOL, FLOAT32, FLOAT64, Expr, ordered
from daskmap.program.op import DType

_FLOATS = {FLOAT32: "float", FLOAT64: "double"}
_INSTRUCTIONS = {  # On floats, and on unsigned integers.
    "add": ("fadd", "add"),
    "subtract": ("fsub", "sub"),
    "multiply": ("fmul", "mul"),
    "divide": ("fdiv", None),
    "bitwise_and": (None, "and"),
    "bitwise_or": (None, "or"),
    "bitwise_xor": (None, "xor"),
    "left_shift": (None, "shl"),
    "right_shift": (None, "lshr"),
}
_PREDICATES = {
    "less": ("fcmp olt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp ule"),
    "greater": ("fcmp ogt", "icmp ugt"),
    "greater_equal": ("fcmp oge", "icmp uge"),
    "equal": ("fcmp oeq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne"),
}
_INTRINSICS = {"absolute": "fabs", "sqrt": "sqrt", "rint": "rint", "multiply_add": "fmuladd"}


def stored(dtype: DType) -> str:
    """The type of an element in memory. A bfloat16 is its bits."""
    return _FLOATS.get(dtype, f"i{8 * dtype.itemsize}")


@dataclass(frozen=True, slots=True)
class Lanes:
    """One vector's worth of elements. At an edge, a mask keeps the lanes beyond it from touching memory."""

    code: Function
    count: int
    mask: Value | None = None

    def first(self, count: Integer) -> "Lanes":
        if isinstance(count, int):
            # Hidden from LLVM 22, which turns a narrowing store under a constant mask of one lane into a wide one.
            count = self.code.emit("i64", f"load volatile i64, {self.code.variable(self.code.integer(count)).place}")
        limit = count.to("trunc", "i32").spread(self.count)
        mask = self.code.emit(self.type(BOOL), f"icmp slt {self._ramp('i32')}, {limit.name}")
        return Lanes(self.code, self.count, mask)

    def type(self, dtype: DType) -> str:
        return vector(self.count, "i1" if dtype == BOOL else stored(dtype))

    def strided(self, start: Value, stride: Value) -> Value:
        """A pointer for each lane."""
        return self.displaced(start, self._ramp("i64") * stride.spread(self.count))

    def displaced(self, pointers: Value, offsets: Value) -> Value:
        return self.code.emit(vector(self.count, "ptr"), f"getelementptr i8, {pointers}, {offsets}")

    def load(self, place: Value, dtype: DType) -> Value:
        """From one pointer on, or from a pointer for each lane."""
        type_ = vector(self.count, stored(dtype))
        if place.type == "ptr" and not self.mask:
            value = place.load(type_)
        else:
            name, zeros = "load" if place.type == "ptr" else "gather", self.code.zeros(type_)
            value = self.code.intrinsic(f"masked.{name}", type_, place, *self._masking(), zeros)
        return self._is_nonzero(value, "icmp ne") if dtype == BOOL else value

    def store(self, place: Value, value: Value) -> None:
        if value.element == "i1":
            value = value.to("zext", vector(self.count, "i8"))
        if place.type == "ptr" and not self.mask:
            place.store(value)
        else:
            name = "store" if place.type == "ptr" else "scatter"
            self.code.intrinsic(f"masked.{name}", "void", value, place, *self._masking())

    def evaluate(
        self, *roots: Expr, given: Mapping[Expr, Value], read: Callable[[Expr, list[Value]], Value] | None = None
    ) -> dict[Expr, Value]:
        """The value of each node. `read` gives an operand's, from its arguments'."""
        values = dict(given)
        for node in ordered(roots, given):
            arguments = [values[each].spread(self.count) for each in node.args]
            values[node] = read(node, arguments) if read and node.op == "operand" else self._apply(node, *arguments)
        return values | {root: values[root].spread(self.count) for root in roots}

    def _apply(self, node: Expr, *arguments: Value) -> Value:
        code, type_ = self.code, self.type(node.dtype)
        if node.op == "constant":
            bits = "i1" if node.dtype == BOOL else f"i{8 * len(node.value)}"
            number = int.from_bytes(node.value, "little", signed=True)
            return Value(code, vector(self.count, bits), f"splat ({bits} {number})").to("bitcast", type_)
        first, is_integer = arguments[0], node.args[0].dtype not in _FLOATS
        match node.op:
            case "where":
                return first.select(*arguments[1:])
            case "negative":
                return code.emit(type_, f"fneg {first}")
            case "view":
                return first.to("bitcast", type_)
            case "cast":
                return self.cast(first, node.args[0].dtype, node.dtype)
            case op if op in _INTRINSICS:
                return code.intrinsic(_INTRINSICS[op], type_, *arguments)
        instruction = (_INSTRUCTIONS.get(node.op) or _PREDICATES[node.op])[is_integer]
        return code.emit(type_, f"{instruction} {first}, {arguments[1].name}")

    def cast(self, value: Value, old: DType, new: DType) -> Value:
        if old == new:
            return value
        is_wider, sign = new.itemsize > old.itemsize or old == BOOL, "s" if old.kind == "i" else "u"
        if new == BOOL:
            return self._is_nonzero(value, "fcmp une" if old in _FLOATS else "icmp ne")
        if old in _FLOATS:
            instruction = "fptosi" if new not in _FLOATS else "fpext" if is_wider else "fptrunc"
        elif new in _FLOATS:
            instruction = f"{sign}itofp"
        elif is_wider:
            instruction = "sext" if sign == "s" else "zext"
        else:
            instruction = "trunc" if new.itemsize < old.itemsize else "bitcast"
        return value.to(instruction, self.type(new))

    def _is_nonzero(self, value: Value, comparison: str) -> Value:
        return self.code.emit(self.type(BOOL), f"{comparison} {value}, zeroinitializer")

    def _ramp(self, element: str) -> Value:
        lanes = ", ".join(f"{element} {lane}" for lane in range(self.count))
        return Value(self.code, vector(self.count, element), f"<{lanes}>")

    def _masking(self) -> tuple[Value, Value]:
        """An alignment and a mask."""
        return self.code.integer(1, "i32"), self.mask or Value(self.code, self.type(BOOL), "splat (i1 true)")


def transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """Swaps the off-diagonal corners of blocks of 2, then of 4, and so on. An element may take several lanes."""
    side, lanes, rows = len(rows), rows[0].lanes, list(rows)
    for half in (1 << level for level in range(side.bit_length() - 1)):
        shift = half * lanes // side
        upper = [lanes + lane - shift if lane & shift else lane for lane in range(lanes)]
        for n in (n for n in range(side) if not n & half):
            a, b = rows[n], rows[n + half]
            rows[n], rows[n + half] = a.shuffled(upper, b), a.shuffled([lane + shift for lane in upper], b)
    return rows
