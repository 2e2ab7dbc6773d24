"""The methods of a Tensor that only call the lazy form of one of NumPy's functions."""

from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from daskmap.api.arguments import refuse_out
from daskmap.api.dispatch import IMPLEMENTATIONS
from daskmap.api.handles import Handle
from daskmap.ops.reduction import Axis


class Methods(Handle):
    """The part of `Tensor` that spells NumPy's functions as methods."""

    __slots__ = ()

    # Shape

    def ravel(self, order: str = "C") -> Self:
        """Return the elements along one axis: row by row if `order` is "C", and column by column if it is "F".

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).ravel("F").compute()
        array([1, 3, 2, 4])
        """
        return IMPLEMENTATIONS[np.ravel](self, order)

    def flatten(self, order: str = "C") -> Self:
        """Return the elements along one axis, in this `order`. Unlike `ravel`, it gives a copy.

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).flatten().compute()
        array([1, 2, 3, 4])
        """
        return self.ravel(order).copy()

    def squeeze(self, axis: Axis = None) -> Self:
        """Drop the axes of extent 1: all of them, or those that `axis` names.

        Examples
        --------
        >>> dm.ones((1, 3, 1)).squeeze(axis=0).shape
        (3, 1)
        """
        return IMPLEMENTATIONS[np.squeeze](self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """Exchange the axes `axis1` and `axis2`. It moves no data.

        Examples
        --------
        >>> dm.ones((2, 3, 4)).swapaxes(0, 2).shape
        (4, 3, 2)
        """
        return IMPLEMENTATIONS[np.swapaxes](self, axis1, axis2)

    # Picking elements

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Self:
        """Return a diagonal. `offset`, `axis1` and `axis2` are as for `daskmap.diagonal`.

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).diagonal().compute()
        array([1, 4])
        """
        return IMPLEMENTATIONS[np.diagonal](self, offset, axis1, axis2)

    def take(self, indices: Any, axis: int | None = None, out: None = None, mode: str = "raise") -> Self:
        """Pick elements along an axis. `indices`, `axis`, `out` and `mode` are as for `daskmap.take`.

        Examples
        --------
        >>> dm.asarray([[1, 2, 3], [4, 5, 6]]).take([2, 0], axis=1).compute()
        array([[3, 1],
               [6, 4]])
        """
        refuse_out(out, "take")
        return IMPLEMENTATIONS[np.take](self, indices, axis, mode=mode)

    def compress(self, condition: Any, axis: int | None = None, out: None = None) -> Self:
        """Keep the slices along `axis` where `condition` is true, as `daskmap.compress` does. `out` must be None.

        Examples
        --------
        >>> dm.asarray([5, 6, 7]).compress([True, False, True]).compute()
        array([5, 7])
        """
        refuse_out(out, "compress")
        return IMPLEMENTATIONS[np.compress](condition, self, axis)

    def repeat(self, repeats: Any, axis: int | None = None) -> Self:
        """Repeat each element. `repeats` and `axis` are as for `daskmap.repeat`.

        Examples
        --------
        >>> dm.asarray([1, 2]).repeat(2).compute()
        array([1, 1, 2, 2])
        """
        return IMPLEMENTATIONS[np.repeat](self, repeats, axis)

    def nonzero(self) -> tuple[Self, ...]:
        """Return the positions of the elements that are not 0, along each axis. It computes how many there are.

        Examples
        --------
        >>> dm.asarray([0, 3, 0, 5]).nonzero()[0].compute()
        array([1, 3])
        """
        return IMPLEMENTATIONS[np.nonzero](self)

    # Sorting and searching

    def argsort(
        self, axis: int | None = -1, kind: str | None = None, order: None = None, *, stable: bool | None = None
    ) -> Self:
        """Return the positions that sort it. `axis`, `kind`, `order` and `stable` are as for `numpy.argsort`.

        Examples
        --------
        >>> dm.asarray([30, 10, 20]).argsort().compute()
        array([1, 2, 0])
        """
        return IMPLEMENTATIONS[np.argsort](self, axis=axis, kind=kind, order=order, stable=stable)

    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> Self:
        """Find where `v` belongs in this sorted vector. `side` and `sorter` are as for `daskmap.searchsorted`.

        Examples
        --------
        >>> dm.asarray([10, 20, 30]).searchsorted([25, 5]).compute()
        array([2, 0])
        """
        return IMPLEMENTATIONS[np.searchsorted](self, v, side=side, sorter=sorter)

    def argmax(self, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Self:
        """Return where the largest elements are. `axis`, `out` and `keepdims` are as for `daskmap.argmax`.

        Examples
        --------
        >>> dm.asarray([[1, 5], [3, 4]]).argmax(axis=0).compute()
        array([1, 0])
        """
        refuse_out(out, "argmax")
        return IMPLEMENTATIONS[np.argmax](self, axis=axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> Self:
        """Return where the smallest elements are. `axis`, `out` and `keepdims` are as for `daskmap.argmin`.

        Examples
        --------
        >>> dm.asarray([[1, 5], [3, 4]]).argmin(axis=0).compute()
        array([0, 1])
        """
        refuse_out(out, "argmin")
        return IMPLEMENTATIONS[np.argmin](self, axis=axis, keepdims=keepdims)

    # Scans

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None) -> Self:
        """Return the running sums. `axis`, `dtype` and `out` are as for `daskmap.cumsum`.

        Examples
        --------
        >>> dm.asarray([2, 3, 4]).cumsum().compute()
        array([2, 5, 9])
        """
        refuse_out(out, "cumsum")
        return IMPLEMENTATIONS[np.cumsum](self, axis=axis, dtype=dtype)

    def cumprod(self, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None) -> Self:
        """Return the running products. `axis`, `dtype` and `out` are as for `daskmap.cumprod`.

        Examples
        --------
        >>> dm.asarray([2, 3, 4]).cumprod().compute()
        array([ 2,  6, 24])
        """
        refuse_out(out, "cumprod")
        return IMPLEMENTATIONS[np.cumprod](self, axis=axis, dtype=dtype)

    # Arithmetic

    def trace(
        self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None, out: None = None
    ) -> Self:
        """Sum a diagonal. `offset`, `axis1`, `axis2`, `dtype` and `out` are as for `daskmap.trace`.

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).trace().compute()
        np.int64(5)
        """
        refuse_out(out, "trace")
        return IMPLEMENTATIONS[np.trace](self, offset, axis1, axis2, dtype)

    def clip(self, a_min: Any = None, a_max: Any = None, out: None = None, *, min: Any = None, max: Any = None) -> Self:
        """Limit the elements to an interval, as `numpy.clip` does.

        Parameters
        ----------
        a_min, a_max : Tensor or array_like, optional
            The lower and the upper bound, which broadcast against the tensor. Either may be left out.
        out : None
            Only None is taken, since the result is lazy.
        min, max : Tensor or array_like, optional
            Other names for the two bounds.

        Returns
        -------
        Tensor

        Examples
        --------
        >>> dm.asarray([-2, 3, 9]).clip(0, 5).compute()
        array([0, 3, 5])
        """
        refuse_out(out, "clip")
        return IMPLEMENTATIONS[np.clip](self, a_min, a_max, min=min, max=max)

    def round(self, decimals: int = 0, out: None = None) -> Self:
        """Round to so many `decimals`, and halves to even, as `numpy.round` does. `out` must be None.

        Examples
        --------
        >>> dm.asarray([0.5, 1.5, 2.26]).round().compute()
        array([0., 2., 2.])
        """
        refuse_out(out, "round")
        return IMPLEMENTATIONS[np.round](self, decimals)

    @property
    def real(self) -> Self:
        """The real part of each element."""
        return IMPLEMENTATIONS[np.real](self)

    @property
    def imag(self) -> Self:
        """The imaginary part of each element, which is 0 for a real one."""
        return IMPLEMENTATIONS[np.imag](self)

    def conj(self) -> Self:
        """Return the complex conjugate. Elements that are not complex stay as they are.

        Examples
        --------
        >>> dm.asarray([1 + 2j]).conj().compute()
        array([1.-2.j])
        """
        return IMPLEMENTATIONS[np.conjugate](self) if self.dtype.kind == "c" else self.copy()

    def conjugate(self, out: None = None) -> Self:
        """Return the complex conjugate, as the ufunc `numpy.conjugate` does. `out` must be None.

        Examples
        --------
        >>> dm.asarray([1 + 2j]).conjugate().compute()
        array([1.-2.j])
        """
        refuse_out(out, "conjugate")
        return IMPLEMENTATIONS[np.conjugate](self)

    def dot(self, b: Any, out: None = None) -> Self:
        """Return the product with `b`, as `numpy.dot` does. `out` must be None.

        It sums over the last axis of this tensor, and the last but one of `b`, or its only one.

        Examples
        --------
        >>> dm.asarray([[1, 2], [3, 4]]).dot([1, 10]).compute()
        array([21, 43])
        """
        return IMPLEMENTATIONS[np.dot](self, b, out)
