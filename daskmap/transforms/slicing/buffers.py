"""Decides where each inner step of a chain puts its block: in a buffer, in a result, or straight into a sum."""

from daskmap.program.box import Shape
from daskmap.program.op import Primitive
from daskmap.transforms.slicing.dataflow import Dataflow


class Buffers:
    """The place of each tensor that a chain makes. Nothing here depends on the blocks."""

    def __init__(self, flow: Dataflow, mirrored: int | None) -> None:
        self._flow = flow
        self._mirrored = mirrored
        self._kept = set(flow.results)
        """The tensors that are needed after the last inner step."""
        if mirrored is not None:
            self._kept.update(flow.outputs[mirrored])

        self.weighted: list[int | None] = []
        """For each inner step, the read of a formula that it only weights and sums, and so evaluates itself."""
        self.takes_target: list[bool] = []
        """For each inner step, whether its kernel can write into an array that it is given."""
        self.terms: list[tuple[int, ...]] = []
        """For each inner step, the reads whose makers add them straight into its result."""
        self.absorbed: set[int] = set()
        """The tensors of both kinds of read. They never exist, and their makers run when their readers do."""
        for position, inputs in enumerate(flow.inputs):
            weighted = self._weighted_read(position)
            self.weighted.append(weighted)
            self.takes_target.append(weighted is None and self._takes_target(position))
            self.terms.append(self._terms_of(position))
            self.absorbed.update(inputs[read] for read in (*self.terms[position], weighted) if read is not None)
        self.direct = {result for result in flow.results if self._is_direct(result, mirrored)}
        """The results that are written in place, without a buffer."""

        self.orders: list[Shape] = [tuple(range(len(each.shape))) for each in flow.tensors]
        """For each tensor, its axes as they lie in memory, outermost first."""
        for position, (first, *_) in enumerate(flow.outputs):
            if self.takes_target[position]:
                self.orders[first] = self._natural_order(position)

        self.buffer_of: dict[int, int] = {}
        """The buffer of each tensor that has one. Tensors that are never needed at once share it."""
        self._assign()

    def _weighted_read(self, position: int) -> int | None:
        """Return the read of a formula's result, if the step multiplies it by a vector or any such smaller operand."""
        flow = self._flow
        op = flow.steps[position].op
        if op.primitive is not Primitive.CONTRACTION or len(op.reads) != 2 or len(op.writes[0].axes) == len(op.indices):
            return None
        (dtype,) = op.partial_dtypes
        if dtype.kind not in "fc" or any(flow.tensors[tensor].dtype != dtype for tensor in flow.inputs[position]):
            return None
        for read, tensor in enumerate(flow.inputs[position]):
            maker = self._maker_for_one_reader(tensor)
            is_formula = maker is not None and flow.steps[maker].op.primitive is Primitive.ELEMENTWISE
            has_every_index = len(op.reads[read].indices) == len(op.reads[read].spans) == len(op.indices)
            if maker is not None and is_formula and has_every_index and not self.terms[maker]:
                return read
        return None

    def _maker_for_one_reader(self, tensor: int) -> int | None:
        """Return the inner step that makes a tensor, if just one read needs that."""
        is_needed_once = len(self._flow.readers[tensor]) == 1 and tensor not in self._kept
        return self._flow.tensors[tensor].maker if is_needed_once else None

    def _takes_target(self, position: int) -> bool:
        op = self._flow.steps[position].op
        is_product = op.primitive is Primitive.CONTRACTION and op.partial_dtypes[0] == op.writes[0].dtype
        return is_product or op.primitive is Primitive.ELEMENTWISE

    def _terms_of(self, position: int) -> tuple[int, ...]:
        flow = self._flow

        op = flow.steps[position].op

        def is_added(read: int) -> bool:
            maker = self._maker_for_one_reader(flow.inputs[position][read])
            if maker is None or not self.takes_target[maker]:
                return False
            # Scaling each term of another sum could overflow where scaling that sum would not.
            return flow.steps[maker].op.primitive is Primitive.CONTRACTION or read in op.addends

        return tuple(filter(is_added, op.scaled_reads))

    def _is_direct(self, result: int, mirrored: int | None) -> bool:
        maker = self._flow.tensors[result].maker
        assert maker is not None
        return self.takes_target[maker] and not self._flow.readers[result] and maker != mirrored

    def _natural_order(self, position: int) -> Shape:
        """Return the order in which the step would lay its result out by itself, if the operands lie in C order."""
        flow = self._flow
        op = flow.steps[position].op
        written = op.writes[0].axes
        operands = [self._indices_in_memory(position, read) for read in range(len(op.reads))]
        if op.primitive is Primitive.ELEMENTWISE:
            order = max(operands, key=len)
            if len(order) < len(written):
                return tuple(range(len(written)))
        else:
            # As in GEMM: the batch, the rows and then the columns. The result's last index stays among the columns.
            batch = [index for index in operands[0] if all(index in each for each in operands)]
            operands.sort(key=lambda indices: bool(written) and written[-1] in indices)
            order = [*batch, *(index for indices in operands for index in indices)]
        return tuple(written.index(index) for index in dict.fromkeys([*order, *written]) if index in written)

    def _indices_in_memory(self, position: int, read: int) -> list[int]:
        """Return the step's own indices along an operand's axes, outermost first."""
        spans = self._flow.steps[position].op.reads[read].spans
        order = self.orders[self._flow.inputs[position][read]]
        return [index for axis in order for index in spans[axis].indices]

    def _assign(self) -> None:
        flow = self._flow
        runs_at = list(range(len(flow.steps)))
        for position in reversed(range(len(flow.steps))):
            for tensor in self.absorbed.intersection(flow.inputs[position]):
                maker = flow.tensors[tensor].maker
                assert maker is not None
                runs_at[maker] = runs_at[position]
        last_read = [max((runs_at[reader] for reader in readers), default=-1) for readers in flow.readers]
        for tensor in self._kept:
            last_read[tensor] = len(flow.steps)

        occupants: list[int] = []
        for position, (tensor, *_) in enumerate(flow.outputs):
            if not self.takes_target[position] or tensor in self.absorbed or tensor in self.direct:
                continue
            free = [each for each in occupants if last_read[each] < position]
            replaced = [each for each in occupants if last_read[each] == position and self._is_in_place(each, position)]
            size = flow.tensors[tensor].size
            nearest = min(replaced or free, key=lambda each: abs(flow.tensors[each].size - size), default=None)
            # The steps before a mirrored product run again for its image, and must not overwrite it then.
            if nearest is None or position == self._mirrored:
                self.buffer_of[tensor] = len(occupants)
                occupants.append(tensor)
            else:
                self.buffer_of[tensor] = self.buffer_of[nearest]
                occupants[self.buffer_of[tensor]] = tensor

    def _is_in_place(self, operand: int, position: int) -> bool:
        """Return whether the step may overwrite this tensor, since it reads each element just where it writes one."""
        flow = self._flow
        op = flow.steps[position].op
        if op.primitive is not Primitive.ELEMENTWISE or self.terms[position]:
            return False
        if flow.inputs[position].count(operand) != 1:
            return False
        (result,) = flow.outputs[position]
        read = self._indices_in_memory(position, flow.inputs[position].index(operand))
        return read == list(self.orders[result]) and flow.tensors[operand].dtype == flow.tensors[result].dtype
