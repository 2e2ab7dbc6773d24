"""Whether kernels may round the operands of float32 products to TF32."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from daskmap.program.op import DType, Kernel

PRECISIONS = ("full", "tf32")

_allowed = ContextVar("tf32", default=False)


def takes_tf32(dtype: DType) -> bool:
    return _allowed.get() and dtype.char in "fF"


@dataclass(frozen=True, slots=True)
class InTf32:
    kernel: Kernel

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        token = _allowed.set(True)
        try:
            return self.kernel(*arguments, **keywords)
        finally:
            _allowed.reset(token)
