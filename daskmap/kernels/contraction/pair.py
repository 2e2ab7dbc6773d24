"""Contracts two tiles that have a label to sum, by the route that suits them."""

import numpy as np

from daskmap.kernels import cublas
from daskmap.kernels.arithmetic import convert, sum_along
from daskmap.kernels.arrays import address, aligned_empty, on_gpu, permute
from daskmap.kernels.contraction import cutensor, gett, routes, symmetric
from daskmap.kernels.contraction.accumulation import Accumulation
from daskmap.kernels.contraction.gemm import Labels, StridedOperand
from daskmap.kernels.contraction.routes import Route
from daskmap.kernels.cublas import matmul_scaled, suits_cublas
from daskmap.kernels.gemm_batch import stacks
from daskmap.program.access import axes_with
from daskmap.program.expr import working_dtype
from daskmap.program.op import Array, DType


class Pair:
    """Two operands such as `plan_gemm` takes, with the labels and the dtype of their product."""

    def __init__(self, a: Array, a_labels: Labels, b: Array, b_labels: Labels, output: Labels, dtype: DType) -> None:
        if twins := _twin_labels(a, a_labels, b, b_labels):
            b_labels = twins
        # Tensor cores take half precision as it is, and add up in float32.
        suits_tensor_cores = on_gpu(a) and a.dtype == b.dtype and working_dtype(a.dtype) == dtype
        operand_dtype = a.dtype if suits_tensor_cores else dtype
        self._a = convert(a, operand_dtype)
        self._b = self._a if twins else convert(b, operand_dtype)
        self._a_labels = a_labels
        self._b_labels = b_labels
        self._output = output
        self._dtype = dtype
        self._is_symmetric = bool(twins) and symmetric.is_symmetric(a_labels, b_labels)
        a_layout = StridedOperand.of(self._a, a_labels)
        b_layout = StridedOperand.of(self._b, b_labels)
        self._problem = routes.describe(a_layout, b_layout, output)

    def multiply(self) -> Array:
        """Return the product, with the axes of the output in whichever order in memory is fastest to make."""
        return self._multiply_by(self._choose_route())

    def add_into(self, accumulation: Accumulation) -> None:
        """Add the product into a total with the axes of the output. Where a route can, it does so as it stores."""
        total = accumulation.total
        total_stack = self._as_stack(total)
        # NumPy's `matmul` has neither an alpha nor a beta.
        can_store = total_stack is not None and (on_gpu(total) or accumulation.only_assigns)
        route = self._choose_route(total, needs_pass=not can_store)
        if route is Route.GETT:
            gett.add_into(accumulation, self._output, self._a, self._a_labels, self._b, self._b_labels)
        elif not (route is Route.GEMM and can_store and self._try_gemm_into(total_stack, accumulation)):
            accumulation.add(self._multiply_by(route))

    def _choose_route(self, *results: Array, needs_pass: bool = False) -> Route:
        if on_gpu(self._a):
            return routes.choose_on_gpu(self._problem, self._a.dtype, self._is_symmetric)
        is_aligned = all(each.flags.aligned for each in (self._a, self._b, *results))
        return routes.choose_on_cpu(self._problem, self._dtype, self._is_symmetric, is_aligned, needs_pass)

    def _multiply_by(self, route: Route) -> Array:
        operands = (self._a, self._a_labels, self._b, self._b_labels)
        match route:
            case Route.EINSUM:
                return self._run_einsum()
            case Route.CUTENSOR if (product := cutensor.contract(*operands, self._output)) is not None:
                return product
            case Route.GETT:
                product, labels = gett.contract(*operands, self._output)
            case Route.SYRK:
                product, labels = symmetric.multiply(self._a, self._a_labels, self._b_labels, self._output)
            case _:
                product, labels = self._run_gemm()
        return permute(product, axes_with(self._output, labels))

    def _run_einsum(self) -> Array:
        labels = tuple(dict.fromkeys(self._a_labels + self._b_labels))
        a_axes = [labels.index(label) for label in self._a_labels]
        b_axes = [labels.index(label) for label in self._b_labels]
        out_axes = [labels.index(label) for label in self._output]
        return np.asarray(np.einsum(self._a, a_axes, self._b, b_axes, out_axes))

    def _run_gemm(self) -> tuple[Array, Labels]:
        gemm = self._problem.gemm
        left, right = self._matricize()
        out = aligned_empty(gemm.stacked_shape, self._dtype, on_gpu(left))
        if stacks.is_preferred(left, right, out):
            stacks.matmul(left, right, out)
        elif on_gpu(out):
            cublas.matmul(left, right, out=out)
        else:
            np.matmul(left, right, out=out)
        out = out.reshape(gemm.shape)
        if unsummed := tuple(axis for axis, label in enumerate(gemm.labels) if label not in self._output):
            out = sum_along(out, unsummed, self._dtype)
        return out, tuple(label for label in gemm.labels if label in self._output)

    def _try_gemm_into(self, out: Array, accumulation: Accumulation) -> bool:
        """Have BLAS or cuBLAS store into the total, which `out` views as a stack. Returns whether it could."""
        if on_gpu(out) and not suits_cublas(out):
            return False
        left, right = self._matricize()
        if stacks.is_preferred(left, right, out):
            return False
        if not on_gpu(out):
            np.matmul(left, right, out=out)
            return True
        if not (suits_cublas(left) and suits_cublas(right)):
            return False
        matmul_scaled(left, right, out, alpha=accumulation.factor, beta=int(not accumulation.overwrites))
        return True

    def _matricize(self) -> tuple[Array, Array]:
        """Return the two stacks that `matmul` multiplies."""
        gemm = self._problem.gemm
        left, right = (self._b, self._a) if gemm.is_swapped else (self._a, self._b)
        return gemm.left.apply(left), gemm.right.apply(right).swapaxes(-1, -2)

    def _as_stack(self, total: Array) -> Array | None:
        """Return the total as the stack of matrices that GEMM makes, or None if it has no such view."""
        gemm = self._problem.gemm
        if len(gemm.labels) > len(self._output):
            return None
        layout = StridedOperand.of(total, self._output)
        sides = [side for side in (gemm.rows, gemm.columns) if side]
        if any(len(layout.runs(side)) > 1 for side in sides):
            return None
        if len(sides) == 2 and all(layout.stride(side[-1]) != 1 for side in sides):
            return None
        return permute(total, axes_with(gemm.labels, self._output)).reshape(gemm.stacked_shape)


def _twin_labels(a: Array, a_labels: Labels, b: Array, b_labels: Labels) -> Labels | None:
    """Return the label that `b` gives each axis of `a`, if the two are views of the same elements."""
    if address(a) != address(b) or a.dtype != b.dtype:
        return None
    if any(stride % a.itemsize for stride in a.strides + b.strides):
        return None
    return symmetric.twin_labels(StridedOperand.of(a, a_labels), StridedOperand.of(b, b_labels))
