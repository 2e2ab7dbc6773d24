"""The inputs on which a user's function is traced. They have a shape and a dtype, but no elements."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Self

from daskmap.program.box import Box, Shape, shape_of
from daskmap.program.op import DType
from daskmap.program.values import Origin, Source, Storage

_innermost: ContextVar["Trace | None"] = ContextVar("innermost trace", default=None)


class Trace:
    """One call of a user's function on placeholders. It is open for as long as its `with` block runs."""

    def __init__(self, subject: str, remedy: str) -> None:
        """`subject` is what is traced, such as "jit of f". `remedy` tells a user who asks for a value what to do."""
        self.subject = subject
        self.remedy = remedy
        self.is_open = False

    def __enter__(self) -> Self:
        self._token = _innermost.set(self)
        self.is_open = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.is_open = False
        _innermost.reset(self._token)

    def placeholder(
        self,
        shape: Shape,
        dtype: DType,
        name: str | None,
        origin: Origin = Origin.CLIENT,
        storage: Storage | None = None,
        can_crop: bool = False,
    ) -> "Placeholder":
        """Return a new input of this trace. A plan takes it to come from this origin, unless it is given a layout."""
        return Placeholder(shape, dtype, name, self, origin, storage, can_crop)


def current_trace() -> Trace | None:
    """Return the innermost trace that this thread is within."""
    return _innermost.get()


def is_tracing() -> bool:
    """Return whether this thread is within a trace."""
    return _innermost.get() is not None


@dataclass(frozen=True, eq=False, repr=False)
class Placeholder(Source):
    """Stands for an argument of a traced function."""

    trace: Trace
    expected_origin: Origin
    expected_storage: Storage | None
    expects_to_crop: bool
    cropped_from: tuple["Placeholder", Box] | None = None
    """The placeholder and the box of which it is a crop."""

    @property
    def origin(self) -> Origin:  # type: ignore[override]
        return self.expected_origin

    @property
    def storage(self) -> Storage | None:
        return self.expected_storage

    @property
    def can_crop(self) -> bool:  # type: ignore[override]
        return self.expects_to_crop

    def crop(self, box: Box) -> Source:
        storage = self.storage.crop(box) if self.storage else None
        return replace(self, shape=shape_of(box), expected_storage=storage, cropped_from=(self, box))

    def check(self) -> None:
        """Raise, since nothing that depends on a placeholder can run."""
        subject = self.trace.subject
        if self.trace.is_open:
            raise TypeError(
                f"this Tensor depends on {self.name}, which has no value while {subject} is traced. {self.trace.remedy}"
            )
        raise TypeError(
            f"this Tensor depends on {self.name}, which stood for an argument while {subject} was traced, and has no "
            "value. Return the Tensor from that function, and do not keep it in an outer variable, list or attribute."
        )


def bind(source: Source, bindings: Mapping[Source, Source]) -> Source:
    """Return the data that a placeholder, or a crop of one, stands for. Any other source stands for itself."""
    if not isinstance(source, Placeholder):
        return source
    if source.cropped_from:
        uncropped, box = source.cropped_from
        return bindings[uncropped].crop(box)
    return bindings[source]
