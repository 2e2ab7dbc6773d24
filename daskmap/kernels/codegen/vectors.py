"""Formulas as LLVM vector instructions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from daskmap.kernels.codegen.ir import Function, Integer, Value, vector
from daskmap.program.expr import BOOL, FLOAT16, FLOAT32, FLOAT64, Expr, part_dtype, topological_order
from daskmap.program.op import DType

_FLOATS = {FLOAT32: "float", FLOAT64: "double"}
_INSTRUCTIONS = {  # On floats, on unsigned integers, and on signed ones.
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "udiv", "sdiv"),
    "bitwise_and": (None, "and", "and"),
    "bitwise_or": (None, "or", "or"),
    "bitwise_xor": (None, "xor", "xor"),
    "shift_left": (None, "shl", "shl"),
    "shift_right": (None, "lshr", "ashr"),
    "less": ("fcmp olt", "icmp ult", "icmp slt"),
    "less_equal": ("fcmp ole", "icmp ule", "icmp sle"),
    "greater": ("fcmp ogt", "icmp ugt", "icmp sgt"),
    "greater_equal": ("fcmp oge", "icmp uge", "icmp sge"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {"absolute": "fabs", "multiply_add": "fmuladd"} | {
    n: n for n in ("sqrt", "rint", "floor", "ceil", "trunc")
}


def stored(dtype: DType) -> str:
    """The type of an element in memory, or of each part of a complex one. A half-precision number is its bits."""
    return _FLOATS.get(part_dtype(dtype), f"i{8 * dtype.itemsize}")


def width_of(dtype: DType) -> int:
    """The places that an element takes in a vector. The parts of a complex number lie side by side."""
    return 2 if dtype.kind == "c" else 1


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
        return vector(self.count * width_of(dtype), "i1" if dtype == BOOL else stored(dtype))

    def strided(self, start: Value, stride: Value) -> Value:
        """A pointer for each lane."""
        return self.displaced(start, self._ramp("i64") * stride.spread(self.count))

    def displaced(self, pointers: Value, offsets: Value) -> Value:
        return self.code.emit(vector(self.count, "ptr"), f"getelementptr i8, {pointers}, {offsets}")

    def load(self, place: Value, dtype: DType) -> Value:
        """From one pointer on, or from a pointer for each lane."""
        type_ = vector(self.count * width_of(dtype), stored(dtype))
        if place.type == "ptr" and not self.mask:
            value = place.load(type_)
        else:
            name = "masked.load" if place.type == "ptr" else "masked.gather"
            zeros = self.code.zeros(type_)
            value = self.code.intrinsic(name, type_, *self._masked(place, zeros), zeros)
        return self._is_nonzero(value, "icmp ne") if dtype == BOOL else value

    def store(self, place: Value, value: Value) -> None:
        if value.element == "i1":
            value = value.to("zext", vector(self.count, "i8"))
        if place.type == "ptr" and not self.mask:
            place.store(value)
        else:
            name = "masked.store" if place.type == "ptr" else "masked.scatter"
            self.code.intrinsic(name, "void", value, *self._masked(place, value))

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self._for_each_part(condition, a).select(a, b)

    def evaluate(
        self, *roots: Expr, given: Mapping[Expr, Value], read: Callable[[Expr, list[Value]], Value] | None = None
    ) -> dict[Expr, Value]:
        """The value of each node. `read` gives an operand's, from its arguments'."""
        values = dict(given)
        for node in topological_order(roots, given):
            arguments = [self._spread(values[each], each.dtype) for each in node.args]
            values[node] = read(node, arguments) if read and node.op == "operand" else self._apply(node, *arguments)
        return values | {root: self._spread(values[root], root.dtype) for root in roots}

    def _spread(self, value: Value, dtype: DType) -> Value:
        """A single element goes to every lane."""
        if dtype.kind != "c":
            return value.spread(self.count)
        return value if value.lanes == 2 * self.count else value.shuffled([0, 1] * self.count)

    def _apply(self, node: Expr, *arguments: Value) -> Value:
        code, type_ = self.code, self.type(node.dtype)
        if node.op == "constant":
            bits = "i1" if node.dtype == BOOL else f"i{8 * len(node.value)}"
            number = int.from_bytes(node.value, "little", signed=True)
            return Value(code, vector(self.count, bits), f"splat ({bits} {number})").to("bitcast", type_)
        first, given = arguments[0], node.args[0].dtype
        match node.op:
            case "where":
                return first.select(*arguments[1:])
            case "negative":
                return code.emit(type_, f"fneg {first}")
            case "view":
                return first.to("bitcast", type_)
            case "cast":
                return self.cast(first, given, node.dtype)
            case "real" | "imag":
                return first.shuffled(range(node.op == "imag", 2 * self.count, 2))
            case "complex":
                return first.shuffled([n // 2 + n % 2 * self.count for n in range(2 * self.count)], arguments[1])
            case "fallback":
                return self._fall_back(node, *arguments)
            case "loop":
                return self._loop(node, arguments)
            case "divide" if given not in _FLOATS and given.itemsize <= 4:
                # Processors divide integers one at a time, and float64 holds these quotients' whole parts exactly.
                a, b = (self.cast(each, given, FLOAT64) for each in arguments)
                return self.cast(a.binary("fdiv", b), FLOAT64, given)
            case op if op in _INTRINSICS:
                return code.intrinsic(_INTRINSICS[op], type_, *arguments)
        instruction = _INSTRUCTIONS[node.op][0 if given in _FLOATS else 2 if given.kind == "i" else 1]
        return code.emit(type_, f"{instruction} {first}, {arguments[1].name}")

    def _fall_back(self, node: Expr, is_hard: Value, easy: Value, *arguments: Value) -> Value:
        code, result = self.code, self.code.variable(easy)
        with (
            code.if_(self._any(is_hard)),
            code.loop(0, self.count) as lane,
            code.if_(code.emit("i1", f"extractelement {is_hard}, {lane}")),
        ):
            numbers = [code.emit(each.element, f"extractelement {each}, {lane}") for each in arguments]
            made = code.call(node.value + "f" * (node.dtype == FLOAT32), easy.element, *numbers)
            result.set(code.emit(easy.type, f"insertelement {result.get()}, {made}, {lane}"))
        return result.get()

    def _loop(self, node: Expr, start: Sequence[Value]) -> Value:
        """It goes on while any lane does. The lanes that have ended keep their values."""
        names, goes_on, updates = node.value
        variables = [self.code.variable(each) for each in start]

        def evaluated(*roots: Expr) -> dict[Expr, Value]:
            return self.evaluate(*roots, given={name: each.get() for name, each in zip(names, variables, strict=True)})

        with self.code.while_(lambda: self._any(evaluated(goes_on)[goes_on])):
            values = evaluated(goes_on, *updates)
            for name, variable, update in zip(names, variables, updates, strict=True):
                variable.set(self.select(values[goes_on], values[update], values[name]))
        return variables[0].get()

    def cast(self, value: Value, old: DType, new: DType) -> Value:
        if old == new:
            return value
        if old == FLOAT16:
            return value.to("bitcast", vector(self.count, "half")).to("fpext", self.type(new))
        if new == FLOAT16:
            return value.to("fptrunc", vector(self.count, "half")).to("bitcast", self.type(new))
        if new == BOOL:
            return self._is_nonzero(value, "fcmp une" if old in _FLOATS else "icmp ne")
        is_wider, sign = new.itemsize > old.itemsize or old == BOOL, "s" if old.kind == "i" else "u"
        if old.kind in "fc" and new.kind in "iu":
            # Out of range, LLVM would leave the result undefined, and all that follows from it.
            whole = value.to("fptosi" if new.kind == "i" else "fptoui", self.type(new))
            return self.code.emit(whole.type, f"freeze {whole}")
        if old.kind in "fc":
            instruction = "fpext" if is_wider else "fptrunc"
        elif new in _FLOATS:
            instruction = f"{sign}itofp"
        elif is_wider:
            instruction = "sext" if sign == "s" else "zext"
        else:
            instruction = "trunc" if new.itemsize < old.itemsize else "bitcast"
        return value.to(instruction, self.type(new))

    def _any(self, condition: Value) -> Value:
        return self.code.intrinsic("vector.reduce.or", "i1", condition)

    def _is_nonzero(self, value: Value, comparison: str) -> Value:
        return self.code.emit(self.type(BOOL), f"{comparison} {value}, zeroinitializer")

    def _ramp(self, element: str) -> Value:
        lanes = ", ".join(f"{element} {lane}" for lane in range(self.count))
        return Value(self.code, vector(self.count, element), f"<{lanes}>")

    def _for_each_part(self, per_lane: Value, like: Value) -> Value:
        """Each lane twice, if `like` is complex."""
        return per_lane if like.lanes == self.count else per_lane.shuffled([n // 2 for n in range(like.lanes)])

    def _masked(self, place: Value, like: Value) -> tuple[Value, Value, Value]:
        """The pointers, the alignment and the mask by which a value of that type is loaded or stored."""
        if place.type != "ptr" and like.lanes > self.count:
            steps = ", ".join(["i64 0", f"i64 {4 if like.element == 'float' else 8}"] * self.count)
            offsets = Value(self.code, vector(like.lanes, "i64"), f"<{steps}>")
            pairs = self._for_each_part(place, like)
            place = self.code.emit(pairs.type, f"getelementptr i8, {pairs}, {offsets}")
        mask = self.mask or Value(self.code, self.type(BOOL), "splat (i1 true)")
        return place, self.code.integer(1, "i32"), self._for_each_part(mask, like)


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
