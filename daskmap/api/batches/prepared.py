"""A batch of products, scheduled once and called often."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from daskmap.api.batches.gemm_batch import RESULTS_HAVE, is_lazy, pairs_of, scaling_of
from daskmap.api.batches.ragged import BatchLike, Ragged, matrices_of
from daskmap.formatting import format_count
from daskmap.kernels.arrays import address, aligned_empty
from daskmap.kernels.checks import check_current, check_writable, numeric_dtype
from daskmap.kernels.gemm_batch import Batch
from daskmap.kernels.gemm_batch.arguments import Scaling
from daskmap.kernels.gemm_batch.matrices import Matrices, Packed
from daskmap.kernels.gemm_batch.shapes import Shapes
from daskmap.ops import gemm_batch as ops
from daskmap.program.op import Array, DType


class _Checked(NamedTuple):
    """A call on three Raggeds that passed its checks, which take longer than a GPU does for a small batch."""

    a: weakref.ref[Ragged]
    b: weakref.ref[Ragged]
    out: weakref.ref[Ragged]
    launch: Callable[[], None]

    def is_of(self, a: BatchLike, b: BatchLike, out: BatchLike) -> bool:
        """A dead reference gives None, so None is never taken for one of the three."""
        are_given = a is not None and b is not None and out is not None
        return are_given and self.a() is a and self.b() is b and self.out() is out


class GemmBatch:
    """`gemm_batch` on NumPy or CuPy matrices, scheduled once for their shapes, dtype and device."""

    _latest: _Checked | None = None

    def __init__(
        self,
        As: BatchLike,
        Bs: BatchLike,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        """The operands are examples, and are not kept. `dtype`, of the results, is by default theirs."""
        a, b = _arrays(As, "As"), _arrays(Bs, "Bs")
        pairs = pairs_of(a, b, transpose_a, transpose_b)
        dtype = numeric_dtype(np.result_type(a.dtype, b.dtype) if dtype is None else dtype, "dtype=")
        self._device = a.device
        check_current(self._device)
        self._check(a, "As", pairs.a, dtype)
        self._check(b, "Bs", pairs.b, dtype)
        self._batch = Batch(pairs, dtype, gpu=a.device is not None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_latest"}

    @property
    def shapes(self) -> NDArray[np.int64]:
        """The rows and columns of each result."""
        return self._batch.pairs.results.table

    @property
    def dtype(self) -> DType:
        return self._batch.dtype

    def __repr__(self) -> str:
        return (
            f"<GemmBatch of {format_count(len(self.shapes), 'product')}, dtype={self.dtype}, on {_place(self._device)}>"
        )

    def __call__(
        self,
        As: BatchLike,
        Bs: BatchLike,
        Cs: BatchLike = None,
        *,
        alpha: complex = 1,
        beta: complex = 0,
        out: BatchLike = None,
    ) -> Any:
        """Gives `out`, or a new Ragged. A Ragged `out` is written directly, and may be `Cs` itself."""
        check_current(self._device)
        if (latest := self._latest) and latest.is_of(As, Bs, out) and _is_unscaled(alpha, beta, Cs):
            latest.launch()
            return out
        pairs, dtype = self._batch.pairs, self._batch.dtype
        a = self._check(_arrays(As, "As"), "As", pairs.a, dtype)
        b = self._check(_arrays(Bs, "Bs"), "Bs", pairs.b, dtype)
        scaling = self._scaling(alpha, beta, Cs)
        target = None if out is None else self._target(out)
        if isinstance(target, Packed) and _can_take_results(target.data, a, b, scaling.c):
            self._batch(a, b, scaling, target.data)
            are_ragged = all(isinstance(each, Ragged) for each in (As, Bs, out)) and self._device is not None
            if are_ragged and scaling is _UNSCALED and (launch := self._batch.single_launch(a, b, target.data)):
                self._latest = _Checked(weakref.ref(As), weakref.ref(Bs), weakref.ref(out), launch)
            return out
        made = Packed(aligned_empty([pairs.results.size], dtype, self._device is not None), pairs.results)
        self._batch(a, b, scaling, made.data)
        if target is None:
            return Ragged._of(made)
        for number, matrix in enumerate(out):
            matrix[...] = made[number]
        return out

    def _check(self, given: Matrices, name: str, shapes: Shapes, dtype: DType) -> Matrices:
        shapes.expect(given.shapes, name, "the batch was prepared for" if name in ("As", "Bs") else RESULTS_HAVE)
        if given.dtype != dtype and len(shapes) and not np.can_cast(given.dtype, dtype):
            raise TypeError(f"{name} has dtype {given.dtype}, which does not fit the batch's {dtype}; see its dtype=")
        if given.device != self._device and len(shapes):
            raise TypeError(f"{name} is on {_place(given.device)}, and the batch on {_place(self._device)}")
        return given

    def _scaling(self, alpha: Any, beta: Any, Cs: BatchLike) -> Scaling:
        if _is_unscaled(alpha, beta, Cs):
            return _UNSCALED
        ops.check_scaling(alpha, beta, Cs is not None)
        if not np.can_cast(ops.result_type([self.dtype], alpha, beta), self.dtype, "same_kind"):
            raise TypeError(f"alpha={alpha} and beta={beta} do not fit the batch's {self.dtype}; see its dtype=")
        c = None if Cs is None else self._check(_arrays(Cs, "Cs"), "Cs", self._batch.pairs.results, self.dtype)
        return scaling_of(self.dtype, alpha, beta, c)

    def _target(self, out: BatchLike) -> Matrices:
        target = self._check(_arrays(out, "out"), "out", self._batch.pairs.results, self.dtype)
        if isinstance(out, Ragged) or hasattr(out, "shape"):
            arrays: list[Array] = [getattr(target, "data", out)]
        elif not isinstance(out, list | tuple) or not all(hasattr(each, "flags") for each in out):
            raise TypeError("out must be a Ragged, or a list of arrays")
        else:
            arrays = list(out)
        for each in arrays:
            if each.dtype != self.dtype:
                raise TypeError(f"out has dtype {each.dtype}, and the results {self.dtype}")
            check_writable(each)
        return target


_UNSCALED = Scaling()


def _is_unscaled(alpha: Any, beta: Any, Cs: BatchLike) -> bool:
    return Cs is None and type(alpha) is type(beta) is int and (alpha, beta) == (1, 0)


def _arrays(given: BatchLike, name: str) -> Matrices:
    if is_lazy(matrices := matrices_of(given, name)):
        raise TypeError(f"{name} must be all NumPy arrays, or all on one GPU. For any others, use daskmap.gemm_batch.")
    return matrices


def _place(device: int | None) -> str:
    return "the host" if device is None else f"GPU {device}"


def _can_take_results(out: Array, a: Matrices, b: Matrices, c: Array | None) -> bool:
    if not out.flags.c_contiguous or a.may_overlap(out) or b.may_overlap(out):
        return False
    return c is None or not 0 < abs(address(c) - address(out)) < out.nbytes
