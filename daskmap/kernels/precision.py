"""Tells kernels whether they may round the operands of float32 products to TF32."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from daskmap.program.op import DType, OpKernel

PRECISIONS = ("full", "tf32")

_is_tf32_allowed = ContextVar("tf32", default=False)


def can_use_tf32(dtype: DType) -> bool:
    """Return whether the running kernel may multiply this dtype in TF32. Only float32 and complex64 ever may."""
    return _is_tf32_allowed.get() and dtype.char in "fF"


@dataclass(frozen=True, slots=True)
class InTf32:
    """Wraps a kernel, so that its products may use TF32."""

    kernel: OpKernel

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        token = _is_tf32_allowed.set(True)
        try:
            return self.kernel(*arguments, **keywords)
        finally:
            _is_tf32_allowed.reset(token)
