"""`jit`, and the callable that it returns."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Unpack, overload

from daskmap.api.jit.cache import LruCache
from daskmap.api.jit.runner import Runner
from daskmap.api.jit.signature import Call, Signature
from daskmap.api.jit.tracing import TracedFunction, flatten_results
from daskmap.api.options import Options, read_options
from daskmap.api.plan import Plan
from daskmap.api.tensor import Tensor
from daskmap.io.placeholders import is_tracing
from daskmap.program.values import View

_MAX_TRACES = 64
"""How many traces a function keeps. A method keeps that many for each instance."""


class JitFunction:
    """A function that `jit` has wrapped. Call it to run its program, or call `plan` to see that."""

    def __init__(self, function: Callable[..., Any], static_argnames: str | Iterable[str], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name: str = getattr(function, "__name__", type(function).__name__)
        self._signature = Signature(function, self._name, static_argnames)
        self._options = options
        self._runners: LruCache[Runner] = LruCache(_MAX_TRACES)
        self._instance: tuple[Any, ...] = ()
        """The instance, if this is a bound method."""
        self._runners_by_instance: dict[int, LruCache[Runner]] = {}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        call = self._split(arguments, keywords)
        if is_tracing():
            return self._inline(call)
        return self._runner_for(call).call(call.leaves)

    def plan(self, /, *arguments: Any, **keywords: Any) -> Plan:
        """Return the `Plan` of a call with these `arguments` and `keywords`, which may be symbols. Nothing runs."""
        call = self._split(arguments, keywords)
        return self._runner_for(call).plan(call.leaves)

    def __get__(self, instance: Any, owner: type | None = None) -> "JitFunction":
        """Bind it as a method. Each instance has traces of its own, which go when it does."""
        if instance is None or self._instance:
            return self
        method = object.__new__(JitFunction)
        vars(method).update(vars(self))
        method._instance = (instance,)
        method._runners = self._runners_of(instance)
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy it without its traces."""
        if self._instance:
            return getattr, (*self._instance, self._name)
        return JitFunction, (self._function, self._signature.static_names, self._options)

    def __repr__(self) -> str:
        return f"<daskmap.jit of {self._name}>"

    def _split(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
        return self._signature.split(self._instance + arguments, keywords, is_method=bool(self._instance))

    def _runner_for(self, call: Call) -> Runner:
        def trace() -> Runner:
            return Runner(TracedFunction(self._function, self._name, self._signature, call), self._options)

        return self._runners.get_or_make(call.key, trace)

    def _inline(self, call: Call) -> Any:
        """Add the function's steps to the trace that is under way."""
        leaves = [Tensor(leaf) if isinstance(leaf, View) else leaf for leaf in call.leaves]
        returned = self._signature.call_with(self._function, call, leaves)
        computables, structure = flatten_results(returned, self._name)
        return structure.rebuild(computables)

    def _runners_of(self, instance: Any) -> LruCache[Runner]:
        # Instances go by identity, since they need not be hashable.
        key = id(instance)
        if key not in self._runners_by_instance:
            try:
                weakref.finalize(instance, self._runners_by_instance.pop, key, None)
            except TypeError:
                raise TypeError(
                    f"jit cannot keep the traces of {self._name} for a {type(instance).__name__}, which takes no weak "
                    "references. Add '__weakref__' to its __slots__, or make the method a function of its fields."
                ) from None
            self._runners_by_instance.setdefault(key, LruCache(_MAX_TRACES))
        return self._runners_by_instance[key]


@overload
def jit(
    f: Callable[..., Any], *, static_argnames: str | Iterable[str] = (), **options: Unpack[Options]
) -> JitFunction: ...
@overload
def jit(
    *, static_argnames: str | Iterable[str] = (), **options: Unpack[Options]
) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(
    f: Callable[..., Any] | None = None, *, static_argnames: str | Iterable[str] = (), **options: Unpack[Options]
) -> Any:
    """Compile a function of tensors once, for a loop that calls it many times. It is also a decorator.

    The function is traced, on Tensors without values, once for each set of shapes, dtypes and static arguments. A later
    call only sends its arrays and numbers, and returns at once with persisted Tensors. A persisted argument that comes
    a second time is placed where the program reads it, as `persist(used_in=...)` would. That copy goes
    when you drop the Tensor, or if the program does not fit beside it.

    Another nesting of the arguments, another type of Python number or another order of axes, as in `f(a.T)`, is another
    trace. Python numbers promote weakly, as in NumPy. None may stand anywhere, and an argument left at its default is a
    constant. A sparse or `Ragged` result stays one. A traced Tensor that is left in an outer variable cannot be used.

    A closed-over array of up to 1 MiB is copied when it is traced. A larger one is read at the first call, and again
    only if the cluster changes. One of over 16 KiB stays on the workers.

    The function keeps its 64 latest traces, and several threads may call it. Within another traced function it becomes
    part of that program, and its own options have no effect.

    Parameters
    ----------
    f : callable
        A function or a method. It takes and returns Tensors, arrays and numbers, in any nest of tuples, lists and
        dicts. It cannot ask for the value of an argument. What it closes over must not change after it is traced.
    static_argnames : str or iterable of str, optional
        The parameters that are not traced. Their arguments must be hashable, and each new value is traced anew.
    **options
        As for `compute`. They hold for every call.

    Returns
    -------
    callable
        It takes the arguments of `f`. So does its method `plan`, which returns the `Plan` of that call, and also takes
        symbols.

    Examples
    --------
    >>> @dm.jit
    ... def descend(x, a, b, rate):
    ...     return x - rate * (a @ x - b)
    >>> a, b = dm.persist(np.array([[2.0, 0.0], [0.0, 4.0]]), np.array([2.0, 8.0]))
    >>> x = np.zeros(2)
    >>> for _ in range(30):
    ...     x = descend(x, a, b, rate=0.3)
    >>> x.compute().round(6)
    array([1., 2.])
    >>> descend.plan(x, a, b, rate=0.3).inter_node_bytes
    0
    """
    read_options(options)
    if f is None:
        return functools.partial(jit, static_argnames=static_argnames, **options)
    if not callable(f):
        raise TypeError(f"jit takes a function, not a {type(f).__name__}. Its other arguments go by keyword.")
    return JitFunction(f, static_argnames, options)
