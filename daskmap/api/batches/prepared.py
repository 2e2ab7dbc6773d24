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
from daskmap.kernels.gemm_batch.matrices import Matrices, PackedMatrices
from daskmap.kernels.gemm_batch.shapes import Shapes
from daskmap.ops import gemm_batch as ops
from daskmap.program.op import Array, DType

_UNSCALED = Scaling()


class _CheckedCall(NamedTuple):
    """A call on three Raggeds that passed its checks, which take longer than a GPU does for a small batch."""

    a: weakref.ref[Ragged]
    b: weakref.ref[Ragged]
    out: weakref.ref[Ragged]
    launch: Callable[[], None]

    def has_arguments(self, a: BatchLike, b: BatchLike, out: BatchLike) -> bool:
        """Return whether these are the very three Raggeds of the call."""
        # A dead reference gives None, which must not be taken for one of the three.
        are_given = a is not None and b is not None and out is not None
        return are_given and self.a() is a and self.b() is b and self.out() is out


class GemmBatch:
    """The eager form of `daskmap.gemm_batch`, scheduled once for the shapes, dtype and device of some matrices.

    It can be pickled, and several threads may call it.

    Parameters
    ----------
    As, Bs : Ragged, list of matrices, or array of three axes
        Examples of the factors, which are not kept. They are all NumPy arrays, or all CuPy arrays on the current GPU.
    transpose_a, transpose_b : bool, default False
        Whether to transpose every matrix of `As`, or of `Bs`. It does not conjugate.
    dtype : dtype, optional
        The type of the results. By default, the common type of the factors.

    Examples
    --------
    >>> from daskmap.prepared import GemmBatch
    >>> As = dm.Ragged.pack([np.ones((2, 1)), np.ones((3, 2))])
    >>> gram = GemmBatch(As, As, transpose_a=True)
    >>> gram(As, As)[1]
    array([[3., 3.],
           [3., 3.]])
    """

    _latest: _CheckedCall | None = None

    def __init__(
        self,
        As: BatchLike,
        Bs: BatchLike,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        a = _eager_matrices(As, "As")
        b = _eager_matrices(Bs, "Bs")
        pairs = pairs_of(a, b, transpose_a, transpose_b)
        if dtype is None:
            dtype = np.result_type(a.dtype, b.dtype)
        dtype = numeric_dtype(dtype, "dtype=")
        self._device = a.device
        check_current(self._device)
        self._check(a, "As", pairs.a, dtype)
        self._check(b, "Bs", pairs.b, dtype)
        self._batch = Batch(pairs, dtype, gpu=a.device is not None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_latest"}

    @property
    def shapes(self) -> NDArray[np.int64]:
        """A table with the numbers of rows and columns of each result."""
        return self._batch.pairs.results.table

    @property
    def dtype(self) -> DType:
        """The type of the results."""
        return self._batch.dtype

    def __repr__(self) -> str:
        products = format_count(len(self.shapes), "product")
        return f"<GemmBatch of {products}, dtype={self.dtype}, on {_device_name(self._device)}>"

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
        """Compute `alpha * As[i] @ Bs[i] + beta * Cs[i]` for each `i`.

        On a GPU, it queues its work on the current stream. It raises before it writes if an argument does not suit.

        A repeated call with the same three Raggeds and no scaling skips its checks.

        Parameters
        ----------
        As, Bs : Ragged, list of matrices, or array of three axes
            The factors, of the shapes and on the device that it was prepared for. Their dtypes must convert safely.
        Cs : Ragged, list of matrices, or array of three axes, optional
            The matrices to add.
        alpha, beta : scalar, default 1 and 0
            The factors of the products and of `Cs`. As in BLAS, `beta=0` does not read `Cs`.
        out : Ragged, list of matrices, or array of three axes, optional
            Where to put the results. It may be `Cs` itself, or overlap the factors. It is fastest as a `Ragged` that
            lies apart from the factors; a list is filled by copies.

        Returns
        -------
        Ragged
            A new one, or else `out`.

        Examples
        --------
        >>> from daskmap.prepared import GemmBatch
        >>> As, Bs = [np.ones((1, 2)), np.ones((1, 3))], [np.ones((2, 1)), np.ones((3, 1))]
        >>> batch = GemmBatch(As, Bs)
        >>> Cs = batch(As, Bs)
        >>> batch(As, Bs, Cs, alpha=10, beta=1, out=Cs).data
        array([22., 33.])
        """
        check_current(self._device)
        latest = self._latest
        if latest and latest.has_arguments(As, Bs, out) and _is_unscaled(alpha, beta, Cs):
            latest.launch()
            return out

        pairs = self._batch.pairs
        dtype = self._batch.dtype
        a = self._check(_eager_matrices(As, "As"), "As", pairs.a, dtype)
        b = self._check(_eager_matrices(Bs, "Bs"), "Bs", pairs.b, dtype)
        scaling = self._check_scaling(alpha, beta, Cs)
        target = None if out is None else self._check_out(out)

        if isinstance(target, PackedMatrices) and _can_take_results(target.data, a, b, scaling.c):
            self._batch(a, b, scaling, target.data)
            are_ragged = all(isinstance(each, Ragged) for each in (As, Bs, out))
            if are_ragged and self._device is not None and scaling is _UNSCALED:
                launch = self._batch.bind_launch(a, b, target.data)
                if launch:
                    self._latest = _CheckedCall(weakref.ref(As), weakref.ref(Bs), weakref.ref(out), launch)
            return out

        elements = aligned_empty([pairs.results.size], dtype, gpu=self._device is not None)
        self._batch(a, b, scaling, elements)
        results = PackedMatrices(elements, pairs.results)
        if target is None:
            return Ragged._of(results)
        for number, matrix in enumerate(out):
            matrix[...] = results[number]
        return out

    def _check(self, given: Matrices, name: str, shapes: Shapes, dtype: DType) -> Matrices:
        """Return the matrices, after checking their shapes, their dtype and their device."""
        expectation = "the batch was prepared for" if name in ("As", "Bs") else RESULTS_HAVE
        shapes.expect(given.shapes, name, expectation)
        if given.dtype != dtype and len(shapes) and not np.can_cast(given.dtype, dtype):
            raise TypeError(f"{name} has dtype {given.dtype}, which does not fit the batch's {dtype}; see its dtype=")
        if given.device != self._device and len(shapes):
            raise TypeError(f"{name} is on {_device_name(given.device)}, and the batch on {_device_name(self._device)}")
        return given

    def _check_scaling(self, alpha: Any, beta: Any, Cs: BatchLike) -> Scaling:
        """Return these arguments as the kernel takes them, after checking that they suit the results."""
        if _is_unscaled(alpha, beta, Cs):
            return _UNSCALED
        ops.check_scaling(alpha, beta, Cs is not None)
        if not np.can_cast(ops.result_type([self.dtype], alpha, beta), self.dtype, "same_kind"):
            raise TypeError(f"alpha={alpha} and beta={beta} do not fit the batch's {self.dtype}; see its dtype=")
        c = None
        if Cs is not None:
            c = self._check(_eager_matrices(Cs, "Cs"), "Cs", self._batch.pairs.results, self.dtype)
        return scaling_of(self.dtype, alpha, beta, c)

    def _check_out(self, out: BatchLike) -> Matrices:
        """Return the matrices of `out`, after checking that the results can be written to them."""
        target = _eager_matrices(out, "out")
        self._check(target, "out", self._batch.pairs.results, self.dtype)
        if isinstance(out, Ragged) or hasattr(out, "shape"):
            arrays: list[Array] = [getattr(target, "data", out)]
        elif isinstance(out, list | tuple) and all(hasattr(each, "flags") for each in out):
            arrays = list(out)
        else:
            raise TypeError("out must be a Ragged, or a list of arrays")
        for each in arrays:
            if each.dtype != self.dtype:
                raise TypeError(f"out has dtype {each.dtype}, and the results {self.dtype}")
            check_writable(each)
        return target


def _is_unscaled(alpha: Any, beta: Any, Cs: BatchLike) -> bool:
    """Return whether these arguments have their defaults."""
    return Cs is None and type(alpha) is type(beta) is int and alpha == 1 and beta == 0


def _eager_matrices(given: BatchLike, name: str) -> Matrices:
    """Return the matrices of an argument, which must be arrays on one device."""
    matrices = matrices_of(given, name)
    if is_lazy(matrices):
        raise TypeError(f"{name} must be all NumPy arrays, or all on one GPU. For any others, use daskmap.gemm_batch.")
    return matrices


def _device_name(device: int | None) -> str:
    return "the host" if device is None else f"GPU {device}"


def _can_take_results(out: Array, a: Matrices, b: Matrices, c: Array | None) -> bool:
    """Return whether the kernel can write straight to `out`. That may be `c` itself, but must overlap nothing else."""
    if not out.flags.c_contiguous or a.may_overlap(out) or b.may_overlap(out):
        return False
    if c is None:
        return True
    distance = abs(address(c) - address(out))
    return distance == 0 or distance >= out.nbytes
