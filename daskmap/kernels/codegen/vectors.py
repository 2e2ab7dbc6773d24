"""Writes formulas as LLVM vector instructions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from daskmap.kernels.codegen.ir import Function, Integer, IRValue, vector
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
_INTRINSICS = {
    "absolute": "fabs", "multiply_add": "fmuladd", "sqrt": "sqrt", "rint": "rint", "floor": "floor", "ceil": "ceil",
    "trunc": "trunc",
}  # fmt: skip


def storage_type(dtype: DType) -> str:
    """Return the LLVM type of an element in memory, or of each part of a complex one.

    A half-precision number is held as its bits, in an i16.
    """
    return _FLOATS.get(part_dtype(dtype), f"i{8 * dtype.itemsize}")


def parts_per_element(dtype: DType) -> int:
    """Return how many places an element takes in a vector. The two parts of a complex number lie side by side."""
    return 2 if dtype.kind == "c" else 1


@dataclass(frozen=True, slots=True)
class Lanes:
    """Writes instructions that work on `count` elements at once.

    At the edge of an array, a mask keeps the lanes beyond it from touching memory.
    """

    code: Function
    count: int
    mask: IRValue | None = None

    def first(self, count: Integer) -> "Lanes":
        """Return these lanes with all but the first `count` masked off."""
        if isinstance(count, int):
            # Hide the constant: LLVM 22 turns a narrowing store under a constant mask of one lane into a wide one.
            hidden = self.code.variable(self.code.integer(count))
            count = self.code.emit("i64", f"load volatile i64, {hidden.place}")
        limit = count.to("trunc", "i32").broadcast(self.count)
        mask = self.code.emit(self.type(BOOL), f"icmp slt {self.numbers('i32')}, {limit.name}")
        return Lanes(self.code, self.count, mask)

    def type(self, dtype: DType) -> str:
        """Return the vector type that holds elements of this dtype in a register."""
        element = "i1" if dtype == BOOL else storage_type(dtype)
        return vector(self.count * parts_per_element(dtype), element)

    def numbers(self, element: str) -> IRValue:
        """Return the constant vector 0, 1, 2, ... of that integer type."""
        lanes = ", ".join(f"{element} {lane}" for lane in range(self.count))
        return IRValue(self.code, vector(self.count, element), f"<{lanes}>")

    # Memory

    def strided_pointers(self, start: IRValue, stride: IRValue) -> IRValue:
        """Return a pointer for each lane, `stride` bytes apart from `start` on."""
        return self.add_offsets(start, self.numbers("i64") * stride.broadcast(self.count))

    def add_offsets(self, pointers: IRValue, offsets: IRValue) -> IRValue:
        """Return a pointer for each lane, moved by that lane's offset in bytes."""
        return self.code.emit(vector(self.count, "ptr"), f"getelementptr i8, {pointers}, {offsets}")

    def load(self, place: IRValue, dtype: DType) -> IRValue:
        """Load consecutive elements from one pointer, or gather them from a pointer for each lane."""
        type_ = vector(self.count * parts_per_element(dtype), storage_type(dtype))
        if place.type == "ptr" and not self.mask:
            value = place.load(type_)
        else:
            name = "masked.load" if place.type == "ptr" else "masked.gather"
            zeros = self.code.zeros(type_)
            value = self.code.intrinsic(name, type_, *self._access_arguments(place, zeros), zeros)
        return self._is_nonzero(value, "icmp ne") if dtype == BOOL else value

    def store(self, place: IRValue, value: IRValue) -> None:
        """Store consecutive elements to one pointer, or scatter them to a pointer for each lane."""
        if value.element == "i1":
            value = value.to("zext", vector(self.count, "i8"))
        if place.type == "ptr" and not self.mask:
            place.store(value)
        else:
            name = "masked.store" if place.type == "ptr" else "masked.scatter"
            self.code.intrinsic(name, "void", value, *self._access_arguments(place, value))

    def _access_arguments(self, place: IRValue, like: IRValue) -> tuple[IRValue, IRValue, IRValue]:
        """Return the pointers, the alignment and the mask by which an intrinsic loads or stores a value like this."""
        if place.type != "ptr" and like.lanes > self.count:
            # Each part of a complex number needs a pointer of its own.
            part_bytes = 4 if like.element == "float" else 8
            steps = ", ".join(["i64 0", f"i64 {part_bytes}"] * self.count)
            offsets = IRValue(self.code, vector(like.lanes, "i64"), f"<{steps}>")
            pairs = self._repeat_for_parts(place, like)
            place = self.code.emit(pairs.type, f"getelementptr i8, {pairs}, {offsets}")
        mask = self.mask or IRValue(self.code, self.type(BOOL), "splat (i1 true)")
        alignment = self.code.integer(1, "i32")
        return place, alignment, self._repeat_for_parts(mask, like)

    # Formulas

    def select(self, condition: IRValue, a: IRValue, b: IRValue) -> IRValue:
        """Return `a` in the lanes where the condition holds, and `b` in the others. Both may be complex."""
        return self._repeat_for_parts(condition, a).select(a, b)

    def evaluate(
        self, *roots: Expr, given: Mapping[Expr, IRValue], read: Callable[[Expr, list[IRValue]], IRValue] | None = None
    ) -> dict[Expr, IRValue]:
        """Write the instructions that compute the roots, and return the value of each node.

        The nodes in `given` have values already, which may be single elements. `read(node, arguments)` loads an
        operand.
        """
        values = dict(given)
        for node in topological_order(roots, given):
            arguments = [self._broadcast(values[each], each.dtype) for each in node.args]
            if read and node.op == "operand":
                values[node] = read(node, arguments)
            else:
                values[node] = self._apply(node, *arguments)
        return values | {root: self._broadcast(values[root], root.dtype) for root in roots}

    def _broadcast(self, value: IRValue, dtype: DType) -> IRValue:
        """Copy a single element to every lane. A full vector is left as it is."""
        if dtype.kind != "c":
            return value.broadcast(self.count)
        return value if value.lanes == 2 * self.count else value.shuffle([0, 1] * self.count)

    def _apply(self, node: Expr, *arguments: IRValue) -> IRValue:
        """Write the instructions for one node, given the values of its arguments."""
        if node.op == "constant":
            return self._constant(node)
        type_ = self.type(node.dtype)
        first = arguments[0]
        argument_dtype = node.args[0].dtype
        match node.op:
            case "where":
                return first.select(*arguments[1:])
            case "negative":
                return self.code.emit(type_, f"fneg {first}")
            case "view":
                return first.to("bitcast", type_)
            case "cast":
                return self.cast(first, argument_dtype, node.dtype)
            case "real":
                return first.shuffle(range(0, 2 * self.count, 2))
            case "imag":
                return first.shuffle(range(1, 2 * self.count, 2))
            case "complex":
                interleaved = [n // 2 + n % 2 * self.count for n in range(2 * self.count)]
                return first.shuffle(interleaved, arguments[1])
            case "fallback":
                return self._fall_back(node, *arguments)
            case "loop":
                return self._write_loop(node, arguments)
            case "divide" if argument_dtype not in _FLOATS and argument_dtype.itemsize <= 4:
                # Processors divide integers one at a time, and float64 holds these quotients' whole parts exactly.
                dividend = self.cast(first, argument_dtype, FLOAT64)
                divisor = self.cast(arguments[1], argument_dtype, FLOAT64)
                return self.cast(dividend.binary("fdiv", divisor), FLOAT64, argument_dtype)
            case op if op in _INTRINSICS:
                return self.code.intrinsic(_INTRINSICS[op], type_, *arguments)
        instruction = _binary_instruction(node.op, argument_dtype)
        return self.code.emit(type_, f"{instruction} {first}, {arguments[1].name}")

    def _constant(self, node: Expr) -> IRValue:
        integer_type = "i1" if node.dtype == BOOL else f"i{8 * len(node.value)}"
        bits = int.from_bytes(node.value, "little", signed=True)
        splat = IRValue(self.code, vector(self.count, integer_type), f"splat ({integer_type} {bits})")
        return splat.to("bitcast", self.type(node.dtype))

    def _fall_back(self, node: Expr, is_hard: IRValue, easy: IRValue, *arguments: IRValue) -> IRValue:
        """Return `easy`, with the result of C's math library in each lane where `is_hard` holds."""
        code = self.code
        function = f"{node.value}f" if node.dtype == FLOAT32 else node.value
        result = code.variable(easy)
        with (
            code.if_(self._any(is_hard)),
            code.loop(0, self.count) as lane,
            code.if_(code.emit("i1", f"extractelement {is_hard}, {lane}")),
        ):
            numbers = [code.emit(each.element, f"extractelement {each}, {lane}") for each in arguments]
            answer = code.call(function, easy.element, *numbers)
            result.set(code.emit(easy.type, f"insertelement {result.get()}, {answer}, {lane}"))
        return result.get()

    def _write_loop(self, node: Expr, start: Sequence[IRValue]) -> IRValue:
        """Write a formula's while loop. It goes on while any lane does, and lanes that have ended keep their values."""
        symbols, condition, updates = node.value
        variables = [self.code.variable(each) for each in start]

        def evaluate_now(*roots: Expr) -> dict[Expr, IRValue]:
            current = {symbol: variable.get() for symbol, variable in zip(symbols, variables, strict=True)}
            return self.evaluate(*roots, given=current)

        with self.code.while_(lambda: self._any(evaluate_now(condition)[condition])):
            values = evaluate_now(condition, *updates)
            for symbol, variable, update in zip(symbols, variables, updates, strict=True):
                variable.set(self.select(values[condition], values[update], values[symbol]))
        return variables[0].get()

    def cast(self, value: IRValue, old: DType, new: DType) -> IRValue:
        """Convert a value between two dtypes, by one of the casts that devices have."""
        if old == new:
            return value
        if old == FLOAT16:
            return value.to("bitcast", vector(self.count, "half")).to("fpext", self.type(new))
        if new == FLOAT16:
            return value.to("fptrunc", vector(self.count, "half")).to("bitcast", self.type(new))
        if new == BOOL:
            return self._is_nonzero(value, "fcmp une" if old in _FLOATS else "icmp ne")
        if old.kind in "fc" and new.kind in "iu":
            # Without the freeze, LLVM would leave a result out of range undefined, and all that follows from it.
            integer = value.to("fptosi" if new.kind == "i" else "fptoui", self.type(new))
            return self.code.emit(integer.type, f"freeze {integer}")
        return value.to(_cast_instruction(old, new), self.type(new))

    def _any(self, condition: IRValue) -> IRValue:
        return self.code.intrinsic("vector.reduce.or", "i1", condition)

    def _is_nonzero(self, value: IRValue, comparison: str) -> IRValue:
        return self.code.emit(self.type(BOOL), f"{comparison} {value}, zeroinitializer")

    def _repeat_for_parts(self, per_lane: IRValue, like: IRValue) -> IRValue:
        """Repeat each lane for the real and the imaginary part, if `like` is complex."""
        if like.lanes == self.count:
            return per_lane
        return per_lane.shuffle([n // 2 for n in range(like.lanes)])


def _binary_instruction(op: str, dtype: DType) -> str | None:
    on_floats, on_unsigned, on_signed = _INSTRUCTIONS[op]
    if dtype in _FLOATS:
        return on_floats
    return on_signed if dtype.kind == "i" else on_unsigned


def _cast_instruction(old: DType, new: DType) -> str:
    """Return the instruction that converts a float to a float, or an integer to a float or an integer."""
    is_wider = new.itemsize > old.itemsize or old == BOOL
    is_signed = old.kind == "i"
    if old.kind in "fc":
        return "fpext" if is_wider else "fptrunc"
    if new in _FLOATS:
        return "sitofp" if is_signed else "uitofp"
    if is_wider:
        return "sext" if is_signed else "zext"
    return "trunc" if new.itemsize < old.itemsize else "bitcast"


def transpose_block(rows: Sequence[IRValue]) -> Sequence[IRValue]:
    """Transpose a square block that is held as a vector for each row. An element may take several lanes.

    It swaps the off-diagonal corners of blocks of 2, then of 4, and so on.
    """
    rows = list(rows)
    side = len(rows)
    lanes = rows[0].lanes
    for level in range(side.bit_length() - 1):
        half = 1 << level
        shift = half * lanes // side
        upper_picks = [lanes + lane - shift if lane & shift else lane for lane in range(lanes)]
        lower_picks = [pick + shift for pick in upper_picks]
        for n in range(side):
            if not n & half:
                upper = rows[n]
                lower = rows[n + half]
                rows[n] = upper.shuffle(upper_picks, lower)
                rows[n + half] = upper.shuffle(lower_picks, lower)
    return rows
