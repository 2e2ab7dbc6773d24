"""Compares the workers' clocks with the client's, so that a run's timeline can show all devices on one axis."""

from collections.abc import Mapping

from distributed import Client

from daskmap.runtime.trace import read_clock
from daskmap.topology import Device


async def clock_offsets(client: Client, addresses: Mapping[Device, str]) -> dict[Device, float]:
    """Return the seconds to add to each device's clock to get the client's. A worker that has left is not listed.

    A reading that falls between the question and the answer agrees with the client's clock as far as can be told, and
    its offset is 0. So clocks that are shared or synchronised lose no precision. Any other reading is taken to be from
    the middle of the round trip, as in Cristian's algorithm.

    Dask has such an estimate too, but makes it at every heartbeat, however busy the worker is. It can be wrong by more
    than a short run takes, even on one host.
    """
    asked = read_clock()
    readings = await client.run(read_clock, workers=list(addresses.values()), on_error="ignore")
    answered = read_clock()

    def offset_of(reading: float) -> float:
        return 0.0 if asked <= reading <= answered else (asked + answered) / 2 - reading

    return {device: offset_of(readings[address]) for device, address in addresses.items() if address in readings}
