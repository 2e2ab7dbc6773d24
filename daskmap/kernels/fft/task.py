"""The kernel of a step that transforms whole axes."""

from dataclasses import dataclass

from daskmap.kernels.arithmetic import convert
from daskmap.kernels.arrays import aligned_empty, namespace, on_gpu, permute
from daskmap.kernels.assembly import OverwritingKernel
from daskmap.kernels.fft import cpu
from daskmap.kernels.fft.factors import Twiddles
from daskmap.kernels.fft.transform import Kind, Transform
from daskmap.program.access import Axes
from daskmap.program.box import Box
from daskmap.program.op import Array


@dataclass(frozen=True, slots=True)
class TransformTile(OverwritingKernel):
    """Transposes a tile and transforms it. The transform's axes, and the box's, are those after the transpose."""

    axes: Axes
    transform: Transform
    twiddles: Twiddles | None = None
    """If there are any, the result is multiplied by them."""

    def __call__(self, box: Box, tile: Array) -> Array:
        return self._run(box, tile, may_overwrite=False)

    def overwrite(self, box: Box, tile: Array, *others: Array) -> Array:
        return self._run(box, tile, may_overwrite=True)

    def _run(self, box: Box, tile: Array, may_overwrite: bool) -> Array:
        tile = permute(tile, self.axes)
        gpu = on_gpu(tile)
        if not tile.size:
            return aligned_empty(self.transform.result_shape(tile.shape), self.transform.result_dtype(tile.dtype), gpu)
        result = _on_gpu(self.transform, tile) if gpu else cpu.transform_tile(self.transform, tile, may_overwrite)
        return self.twiddles.multiply(box, result) if self.twiddles else result


def _on_gpu(transform: Transform, tile: Array) -> Array:
    if transform.kind is Kind.TO_REAL and len(transform.axes) > 1:
        # Over several axes, cuFFT takes the spectrum to be Hermitian. NumPy defines the result for any.
        tile = _on_gpu(transform.along(transform.axes[:-1]), tile)
        transform = transform.along(transform.axes[-1:])
    function = getattr(namespace(gpu=True).fft, transform.kind.value)
    operand = convert(tile, transform.operand_dtype(tile.dtype))
    return function(operand, transform.lengths, transform.axes, transform.norm)
