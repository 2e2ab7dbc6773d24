"""Lets xarray write a Tensor that is wrapped by hand.

xarray hands an array without `chunks` to Zarr, which would compute it several times for each chunk, on its own event
loop. The metadata is written by then, so any failure leaves a store of NaN. xarray has no hook before that, except that
its writer asks for `chunks`. So such a Tensor has them for that one caller, which is recognised on the stack.
"""

from types import FrameType
from typing import Any

_WRITER_DEPTH = 4
"""The writer asks through at most so many frames."""


def goes_to_chunk_manager(tensor: Any, asker: FrameType | None) -> bool:
    """Return whether it is xarray's writer that asks for `chunks`, and the chunk manager is to write the Tensor."""
    for _ in range(_WRITER_DEPTH):
        if asker is None:
            break
        if asker.f_globals.get("__name__") == "xarray.backends.common":
            match asker.f_code.co_qualname:
                case "ArrayWriter.add":
                    return True
                case "ArrayWriter.sync":
                    return _stays_with(asker.f_locals["self"], tensor)
        asker = asker.f_back
    return False


def _stays_with(writer: Any, tensor: Any) -> bool:
    """Return whether the writer still has the Tensor. It refuses a mixture, so beside dask.arrays Tensors go first."""
    from xarray.namedarray.parallelcompat import guess_chunkmanager

    manager: Any = guess_chunkmanager("daskmap")
    positions = [position for position, source in enumerate(writer.sources) if manager.is_chunked_array(source)]
    if 0 < len(positions) < len(writer.sources):
        sources, targets, regions = (
            [each.pop(position) for position in reversed(positions)]
            for each in (writer.sources, writer.targets, writer.regions)
        )
        manager.store(sources, targets, regions=regions)
    return any(source is tensor for source in writer.sources)
