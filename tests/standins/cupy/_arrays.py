"""The array, and how a function of NumPy's becomes one that runs later on a stream."""

import contextlib
import operator
import warnings
from collections import Counter
from types import SimpleNamespace

import numpy as np

from cupy import _streams
from cupy._real import NAMES

usage = Counter()
"""Bytes `uploaded` and `downloaded`, and the bytes of host memory that are `pinned`."""

_UNWRITTEN = 0xFF
"""Each byte of memory that no work has written yet. It makes a float NaN."""
_WAITING = {"item", "tolist", "nonzero", "flatnonzero", "unique", "tobytes", "__bool__", "__int__", "__float__"}
"""These give a number or a shape that depends on the elements, so they wait for the stream."""
_MOVING = {
    "ascontiguousarray", "astype", "broadcast_to", "concatenate", "copy", "diagonal", "flip", "getitem", "ravel",
    "reshape", "squeeze", "stack", "swapaxes", "tile", "transpose", "view", "where", "may_share_memory",
    "shares_memory", "empty_like", "expand_dims", "moveaxis",
}  # fmt: skip
"""These do no arithmetic, unless they change the dtype."""


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value._host if isinstance(value, ndarray) else value


def _wrap(value):
    if isinstance(value, tuple):
        return tuple(map(_wrap, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _arrays_in(value):
    if isinstance(value, list | tuple):
        return [array for each in value for array in _arrays_in(each)]
    return [value] if isinstance(value, np.ndarray) else []


def flushed(value):
    """CuPy compiles its kernels to take float32 denormals for zero."""
    if isinstance(value, list | tuple):
        return type(value)(map(flushed, value))
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.char not in "fF":
        return value
    value = np.array(value)
    for part in (value.real, value.imag) if value.dtype.kind == "c" else (value,):
        part[abs(part) < np.finfo(np.float32).smallest_normal] *= 0
    return value


def _spoil(array):
    array[...] = np.full(array.itemsize, _UNWRITTEN, np.uint8).view(array.dtype)[0]
    return array


@contextlib.contextmanager
def _quietly():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


def deferred(function, name):
    """It is called at once for the shape of its result and for its errors, and again on the stream for the values."""

    def call(*arguments, out=None, **options):
        arguments, options = _unwrap(arguments), {key: _unwrap(each) for key, each in options.items()}
        given = _arrays_in(arguments)
        if name in _WAITING or (name == "getitem" and given[1:]):
            _streams.get_current_stream().synchronize()
            made = function(*arguments, **options)
            return made if name.startswith("__") or name == "item" else _wrap(made)
        with _quietly():
            outline = function(*arguments, **options)
        if not isinstance(outline, np.ndarray | np.generic):
            return outline
        if out is None and (not outline.size or any(np.may_share_memory(outline, each) for each in given)):
            return _wrap(outline)
        target = _spoil(np.asarray(outline)) if out is None else _unwrap(out)
        is_exact = name in _MOVING and all(each.dtype == target.dtype for each in given[name == "where" :])
        change = (lambda value: value) if is_exact else flushed

        def work():
            with _quietly():
                np.copyto(target, change(function(*change(arguments), **options)), "same_kind")

        _streams.enqueue(work)
        return ndarray(target) if out is None else out

    call.__name__ = name
    return call


class Device:
    compute_capability = "stand-in"
    cusparse_handle = 0

    def __init__(self, id=0):
        self.id = id

    def __enter__(self):
        return self

    def __exit__(self, *_):
        return None

    def synchronize(self):
        _streams.synchronize_all()

    @property
    def mem_info(self):
        from cupy._gpus import free_bytes, own_memory

        return free_bytes(), own_memory()

    @property
    def attributes(self):
        return {
            "MultiProcessorCount": 2, "MaxThreadsPerMultiProcessor": 2048, "ClockRate": 1_980_000,
            "MemoryClockRate": 40_000, "GlobalMemoryBusWidth": 5120, "SingleToDoublePrecisionPerfRatio": 2,
            "MaxSharedMemoryPerMultiprocessor": 228 << 10,
        }  # fmt: skip


class ndarray:
    __module__ = "host_cupy"  # Dask then pickles it, and does not reach for its CUDA serialisers.
    __array_priority__ = 100
    __hash__ = None
    device = Device()

    def __init__(self, host):
        if host.dtype.char in "gG" or host.dtype.kind in "OSUmM":
            raise ValueError(f"Unsupported dtype {host.dtype}")
        self._host = host

    def __del__(self):
        if _streams is not None and "_host" in vars(self):
            _streams.free(self._host)

    def __getattr__(self, name):
        if name not in NAMES["ndarray"]:
            raise AttributeError(f"'ndarray' object has no attribute {name!r}")
        if callable(value := getattr(self._host, name)):
            return lambda *arguments, **options: deferred(getattr(np.ndarray, name), name)(self, *arguments, **options)
        return value if isinstance(value, tuple) else _wrap(value)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        import cupy

        return getattr(cupy, ufunc.__name__)(*arguments, **options) if method == "__call__" else NotImplemented

    def __array_function__(self, function, types, arguments, options):
        import cupy

        module = cupy.linalg if "linalg" in function.__module__ else cupy
        return getattr(module, function.__name__)(*arguments, **options)

    def __reduce__(self):
        _streams.get_current_stream().synchronize()
        return _received, (self._host.copy(order="A"),)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key):
        given = key if type(key) is tuple else [key]
        parts = [asarray(each) if isinstance(each, np.ndarray) else each for each in given]
        parts += [] if any(each is ... for each in parts) else [...]  # So that a single element is a view too.
        return deferred(operator.getitem, "getitem")(self, tuple(parts))

    def __setitem__(self, key, value):
        key, value = _unwrap(key), _unwrap(value)
        change = flushed if getattr(value, "dtype", self.dtype) != self.dtype else lambda value: value
        _streams.enqueue(lambda host=self._host: host.__setitem__(key, change(value)))

    def fill(self, value):
        self[...] = value

    def sort(self, axis=-1):
        if not self._host.flags.c_contiguous:
            raise NotImplementedError("Sorting non-contiguous array is not supported.")
        _streams.enqueue(lambda host=self._host: host.sort(axis, stable=True))

    def get(self, stream=None, order="C", out=None, blocking=True):
        """Only a copy to pinned memory can end after the call."""
        host = self._host
        out = np.empty_like(host, order=order) if out is None else out
        assert (out.shape, out.dtype) == (host.shape, host.dtype) and out.flags.forc
        usage["downloaded"] += host.nbytes
        _streams.enqueue(lambda: np.copyto(out, host), stream)
        if blocking or not _is_pinned(out):
            (stream or _streams.get_current_stream()).synchronize()
        return out

    def set(self, arr, stream=None):
        """Pinned memory is read when the copy runs. Other memory is read at once."""
        host = self._host
        assert (arr.shape, arr.dtype) == (host.shape, host.dtype) and host.flags.forc
        usage["uploaded"] += host.nbytes
        source = arr if _is_pinned(arr) else arr.copy()
        _streams.enqueue(lambda: np.copyto(host, source), stream)

    @property
    def data(self):
        root = self._host
        while isinstance(root.base, np.ndarray):
            root = root.base
        return SimpleNamespace(ptr=self._host.ctypes.data, mem=SimpleNamespace(ptr=root.ctypes.data, size=root.nbytes))


def _operator(ufunc, is_reflected=False, is_in_place=False):
    def method(self, *other):
        import cupy

        arguments = (*other, self) if is_reflected else (self, *other)
        return getattr(cupy, ufunc)(*arguments, out=self if is_in_place else None)

    return method


for _name, _ufunc in {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide", "pow": "power",
    "mod": "remainder", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or", "lt": "less", "gt": "greater",
    "le": "less_equal", "ge": "greater_equal", "eq": "equal", "ne": "not_equal", "neg": "negative", "abs": "absolute",
}.items():  # fmt: skip
    for _prefix, _options in (("", ()), ("r", (True,)), ("i", (False, True))):
        if hasattr(np.ndarray, f"__{_prefix}{_name}__"):
            setattr(ndarray, f"__{_prefix}{_name}__", _operator(_ufunc, *_options))
for _name in ("__bool__", "__int__", "__float__"):
    setattr(ndarray, _name, deferred(getattr(np.ndarray, _name), _name))


def _received(host):
    return ndarray(np.array(host))


_pinned_blocks = []
_pinned_by_asarray = set()


def alloc_pinned_memory(size):
    """CuPy's pool rounds a size up to a power of two, and gives nothing back."""
    _pinned_blocks.append(block := np.empty(1 << (size - 1).bit_length(), np.uint8))
    usage["pinned"] += block.nbytes
    return memoryview(block)


def _is_pinned(array):
    return any(np.may_share_memory(array, block) for block in _pinned_blocks)


def empty(shape, dtype=float, order="C"):
    return ndarray(_spoil(np.empty(shape, dtype, order)))


def asarray(value, dtype=None):
    """It pins a block for the whole array, and returns before the copy has ended."""
    if isinstance(value, ndarray):
        return value if dtype is None else value.astype(dtype, copy=False)
    host = np.asarray(value, dtype)
    if (size := 1 << (host.nbytes - 1).bit_length()) not in _pinned_by_asarray:
        _pinned_by_asarray.add(size)
        usage["pinned"] += size
    made = empty(host.shape, host.dtype.type, "F" if np.isfortran(host) else "C")
    made.set(host.astype(made.dtype, copy=False))
    return made
