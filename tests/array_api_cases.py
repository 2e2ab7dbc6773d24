"""A call of each function of the array API, which any namespace can make on seeded inputs."""

from types import SimpleNamespace

import numpy as np
from arrays import sample


def inputs_for(seed, wrap, xp):
    """Arrays whose shapes and dtypes follow from the seed. `wrap` turns each into an array of the namespace `xp`."""
    rng = np.random.default_rng(seed)
    depth, rows, columns = rng.integers((2, 5, 4), (5, 24, 18)).tolist()
    real, complex_ = [("float64", "complex128"), ("float32", "complex64")][seed % 2]
    integer = ["int64", "int16", "uint8", "int32"][seed % 4]
    shape = (rows, columns)
    cube = sample((depth, *shape), real, seed)
    special = sample(shape, real, seed) / 2
    special.flat[rng.choice(special.size, 4, replace=False)] = np.nan, np.inf, -np.inf, -0.0
    arrays = {
        "real": sample(shape, real, seed + 1) / 2,
        "row": sample((columns,), real, seed + 2) + 0.5,
        "special": special,
        "cube": cube,
        "complex": sample(shape, complex_, seed) + 0.5,
        "ints": sample(shape, integer, seed),
        "counts": rng.integers(1, 4, columns).astype(integer),
        "bools": sample(shape, bool, seed),
        "flags": sample((columns,), bool, seed + 1),
        "indices": rng.integers(0, 2, 7),
        "picks": rng.integers(0, columns, (rows, 3)),
        "sorted": np.sort(sample((columns,), real, seed)),
        "vectors": sample((rows, 3), real, seed),
        "definite": (cube.mT @ cube / rows + 4 * np.eye(columns)).astype(real),
    }
    return SimpleNamespace(
        **{name: wrap(array) for name, array in arrays.items()},
        array=cube,
        axis=int(rng.integers(-3, 3)),
        axes=[None, 0, (0, -1), (1, 2), -1][rng.integers(5)],
        keepdims=bool(rng.integers(2)),
        k=int(rng.integers(-3, 4)),
        m=rows,
        n=columns,
        dtype=getattr(xp, real),
    )


def _calls(names, call):
    """The same call for each of these functions, which it gets first."""
    return {name: lambda xp, x, name=name: call(_function(xp, name), x) for name in names.split()}


def _function(xp, name):
    module, _, function = name.rpartition(".")
    return getattr(getattr(xp, module) if module else xp, function)


def _rebuilt_by_eig(xp, x):
    """Eigenvectors are fixed only up to a factor, so each factorisation is checked by what it multiplies to."""
    values, vectors = xp.linalg.eig(x.definite + xp.triu(x.definite) / 8)
    return (vectors * values[..., None, :]) @ xp.linalg.inv(vectors)


def _rebuilt_by_eigh(xp, x):
    result = xp.linalg.eigh(x.definite)
    return result.eigenvalues, (result.eigenvectors * result.eigenvalues[..., None, :]) @ result.eigenvectors.mT


def _rebuilt_by_svd(xp, x):
    result = xp.linalg.svd(x.cube, full_matrices=False)
    return result.S, (result.U * result.S[..., None, :]) @ result.Vh


def _unique_all(xp, x):
    """The standard leaves the order open."""
    result = xp.unique_all(x.ints)
    order = xp.argsort(result.values)
    return result.values[order], result.indices[order], result.counts[order], result.values[result.inverse_indices]


def _unique_counts(xp, x):
    values, counts = xp.unique_counts(x.ints)
    return counts[xp.argsort(values)]


def _unique_inverse(xp, x):
    values, inverse = xp.unique_inverse(x.real)
    return values[inverse]


ELEMENTWISE = {
    **_calls(
        "abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan log log1p log2 log10 "
        "negative positive reciprocal round sign signbit sin sinh sqrt square tan tanh trunc",
        lambda f, x: f(x.special),
    ),
    **_calls(
        "add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp maximum "
        "minimum multiply nextafter not_equal pow remainder subtract",
        lambda f, x: (f(x.special, x.row), f(2, x.real)),
    ),
    **_calls(
        "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor", lambda f, x: f(x.ints, x.counts)
    ),
    **_calls("logical_and logical_or logical_xor", lambda f, x: f(x.bools, x.flags)),
    **_calls("conj imag real", lambda f, x: f(x.complex)),
    "bitwise_invert": lambda xp, x: xp.bitwise_invert(x.ints),
    "logical_not": lambda xp, x: xp.logical_not(x.bools),
    "clip": lambda xp, x: (xp.clip(x.special, min=-1, max=xp.abs(x.row)), xp.clip(x.ints, 1)),
    "where": lambda xp, x: (xp.where(x.bools, x.real, x.row), xp.where(x.flags, 1, x.ints)),
    "astype": lambda xp, x: xp.astype(x.real, xp.int8, copy=False, device=x.real.device),
}

CREATION = {
    "asarray": lambda xp, x: xp.asarray(x.array, dtype=xp.complex128, device=x.real.device, copy=True),
    "from_dlpack": lambda xp, x: xp.from_dlpack(x.array, copy=True),
    "arange": lambda xp, x: (xp.arange(x.m * x.n), xp.arange(x.m, x.k, -0.3, dtype=x.dtype)),
    "linspace": lambda xp, x: xp.linspace(x.k, 7.5, x.m * x.n, dtype=x.dtype, endpoint=x.keepdims),
    "eye": lambda xp, x: xp.eye(x.m, x.n, k=x.k, dtype=x.dtype),
    "meshgrid": lambda xp, x: xp.meshgrid(x.row, x.real[:, 0], indexing="xy" if x.keepdims else "ij"),
    "full": lambda xp, x: xp.full((x.m, x.n), x.k, device=x.real.device),
    "full_like": lambda xp, x: xp.full_like(x.ints, 3, dtype=x.dtype),
    "empty": lambda xp, x: xp.zeros_like(xp.empty((x.m, x.n), dtype=x.dtype)),
    "empty_like": lambda xp, x: xp.zeros_like(xp.empty_like(x.ints)),
    **_calls("ones zeros", lambda f, x: f((x.m, x.n), dtype=None, device=x.real.device)),
    **_calls("ones_like zeros_like", lambda f, x: f(x.ints)),
    **_calls("tril triu", lambda f, x: f(x.cube, k=x.k)),
}

MANIPULATION = {
    "broadcast_arrays": lambda xp, x: xp.broadcast_arrays(x.row, x.ints[:, :1]),
    "broadcast_to": lambda xp, x: xp.broadcast_to(x.row, shape=(2, x.m, x.n)),
    "concat": lambda xp, x: xp.concat([x.cube, -x.cube], axis=x.axis),
    "stack": lambda xp, x: xp.stack([x.real, x.special], axis=x.axis),
    "unstack": lambda xp, x: xp.unstack(x.vectors, axis=-1),
    "expand_dims": lambda xp, x: xp.expand_dims(x.real, axis=(0, -1)),
    "squeeze": lambda xp, x: xp.squeeze(x.cube[:1, ...], axis=0),
    "flip": lambda xp, x: xp.flip(x.cube, axis=x.axes),
    "moveaxis": lambda xp, x: xp.moveaxis(x.cube, x.axis, 1),
    "permute_dims": lambda xp, x: xp.permute_dims(x.cube, axes=(2, 0, 1)),
    "reshape": lambda xp, x: xp.reshape(x.cube, shape=(x.n, -1), copy=True),
    "roll": lambda xp, x: xp.roll(x.cube, shift=x.k, axis=x.axes),
    "repeat": lambda xp, x: (xp.repeat(x.cube, 2, axis=x.axis), xp.repeat(x.real, x.counts, axis=1)),
    "tile": lambda xp, x: xp.tile(x.real, (2, 1, 3)),
    "take": lambda xp, x: xp.take(x.cube, x.indices, axis=x.axis),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x.real, x.picks),
    **_calls("matrix_transpose linalg.matrix_transpose", lambda f, x: f(x.cube)),
}

REDUCTIONS = {
    **_calls("all any count_nonzero max mean min prod sum", lambda f, x: f(x.cube, axis=x.axes, keepdims=x.keepdims)),
    **_calls("std var", lambda f, x: f(x.cube, axis=x.axes, correction=1, keepdims=x.keepdims)),
    **_calls("argmax argmin", lambda f, x: f(x.cube, axis=x.axis, keepdims=x.keepdims)),
    **_calls("cumulative_sum cumulative_prod", lambda f, x: f(x.cube, axis=x.axis, include_initial=x.keepdims)),
    "diff": lambda xp, x: xp.diff(x.cube, axis=x.axis, n=2, prepend=x.cube),
}

SORTING = {
    **_calls("sort argsort", lambda f, x: f(x.cube, axis=x.axis, descending=x.keepdims, stable=True)),
    "searchsorted": lambda xp, x: xp.searchsorted(x.sorted, x.real, side="left" if x.keepdims else "right"),
    "isin": lambda xp, x: xp.isin(x.ints, x.counts[:2]),  # array-api-strict ignores `invert`, so NumPy checks that.
    "nonzero": lambda xp, x: xp.nonzero(x.ints),
    "unique_all": _unique_all,
    "unique_counts": _unique_counts,
    "unique_inverse": _unique_inverse,
    "unique_values": lambda xp, x: xp.sort(xp.unique_values(x.real)),
}

LINEAR_ALGEBRA = {
    **_calls("matmul linalg.matmul", lambda f, x: f(x.cube, x.real.T)),
    **_calls("tensordot linalg.tensordot", lambda f, x: f(x.cube, x.real, axes=2)),
    **_calls("vecdot linalg.vecdot", lambda f, x: f(x.complex, x.cube, axis=-1 - x.keepdims)),
    **_calls("linalg.det linalg.eigvalsh linalg.inv linalg.slogdet", lambda f, x: f(x.definite)),
    **_calls("linalg.diagonal linalg.trace", lambda f, x: f(x.cube, offset=x.k)),
    **_calls("linalg.matrix_rank linalg.pinv", lambda f, x: f(x.cube, rtol=0.1)),
    "linalg.cholesky": lambda xp, x: xp.linalg.cholesky(x.definite, upper=x.keepdims),
    "linalg.cross": lambda xp, x: xp.linalg.cross(x.vectors, x.row[:3]),
    "linalg.eig": _rebuilt_by_eig,
    "linalg.eigh": _rebuilt_by_eigh,
    "linalg.eigvals": lambda xp, x: xp.sum(xp.linalg.eigvals(x.definite + xp.triu(x.definite)) ** 2, axis=-1),
    "linalg.matrix_norm": lambda xp, x: xp.linalg.matrix_norm(
        x.cube, keepdims=x.keepdims, ord=["nuc", 1, "fro"][x.k % 3]
    ),
    "linalg.matrix_power": lambda xp, x: xp.linalg.matrix_power(x.definite, x.k),
    "linalg.outer": lambda xp, x: xp.linalg.outer(x.row, x.sorted),
    "linalg.qr": lambda xp, x: xp.matmul(*xp.linalg.qr(x.cube, mode="complete" if x.keepdims else "reduced")),
    "linalg.solve": lambda xp, x: xp.linalg.solve(x.definite, x.real.T),
    "linalg.svd": _rebuilt_by_svd,
    "linalg.svdvals": lambda xp, x: xp.linalg.svdvals(x.complex),
    "linalg.vector_norm": lambda xp, x: xp.linalg.vector_norm(x.cube, axis=x.axes, keepdims=x.keepdims, ord=abs(x.k)),
}

FOURIER = {
    **_calls("fft.fft fft.ifft fft.irfft fft.hfft", lambda f, x: f(x.complex, n=x.n + x.k + 1, axis=0, norm="ortho")),
    **_calls("fft.rfft fft.ihfft", lambda f, x: f(x.cube, axis=x.axis, norm="forward")),
    **_calls("fft.fftn fft.ifftn fft.irfftn", lambda f, x: f(x.complex, s=(x.n, x.m), axes=(0, 1))),
    "fft.rfftn": lambda xp, x: xp.fft.rfftn(x.cube, norm="backward"),
    **_calls("fft.fftfreq fft.rfftfreq", lambda f, x: f(x.m * x.n, d=0.5, dtype=x.dtype, device=x.real.device)),
    **_calls("fft.fftshift fft.ifftshift", lambda f, x: f(x.cube, axes=x.axes)),
}

GROUPS = {
    "elementwise": ELEMENTWISE,
    "creation": CREATION,
    "manipulation": MANIPULATION,
    "reductions": REDUCTIONS,
    "sorting": SORTING,
    "linear algebra": LINEAR_ALGEBRA,
    "fourier": FOURIER,
}
CALLS = {name: call for group in GROUPS.values() for name, call in group.items()}

QUESTIONS = {
    "broadcast_shapes": lambda xp, x: xp.broadcast_shapes((x.m, 1), (x.n,), ()),
    "can_cast": lambda xp, x: [xp.can_cast(x.ints, to) for to in (xp.int8, xp.int32, xp.int64)],
    "finfo": lambda xp, x: [getattr(xp.finfo(x.complex), name) for name in ("bits", "eps", "max", "smallest_normal")],
    "iinfo": lambda xp, x: [getattr(xp.iinfo(x.ints.dtype), name) for name in ("bits", "min", "max")],
    "isdtype": lambda xp, x: [xp.isdtype(x.ints.dtype, kind) for kind in ("signed integer", ("bool", xp.int16))],
    "result_type": lambda xp, x: xp.result_type(x.real, 2.0, xp.float32) == x.dtype,
    "__array_namespace_info__": lambda xp, x: list(xp.__array_namespace_info__().dtypes(kind="integral")),
}
"""The functions that return no array."""
