"""Compares the workers' clocks with the client's, so that a run's timeline can show all devices on one axis.

Dask has such an estimate too, but makes it at every heartbeat, however busy the worker is. It can be wrong by more than
a short run takes, even on one host.
"""

import asyncio
from collections.abc import Mapping

from distributed import Client

from daskmap.runtime.cluster.rpc import run_at
from daskmap.runtime.trace import read_clock
from daskmap.topology import Device

_PATIENCE_SECONDS = 1.0
"""A later answer would say too little about a clock."""
_MOST_QUESTIONS_AT_ONCE = 16
"""More would queue at the scheduler, which would lengthen each round trip."""


async def clock_offsets(client: Client, addresses: Mapping[Device, str]) -> dict[Device, float]:
    """Return the seconds to add to each device's clock to get the client's."""
    turns = asyncio.Semaphore(_MOST_QUESTIONS_AT_ONCE)

    async def ask_in_turn(address: str) -> float:
        async with turns:
            return await _clock_offset(client, address)

    offsets = await asyncio.gather(*map(ask_in_turn, addresses.values()))
    return dict(zip(addresses, offsets, strict=True))


async def _clock_offset(client: Client, address: str) -> float:
    """Return one worker's offset, or 0 if it does not answer. The run is over, and must not fail for its timeline.

    A reading that falls between the question and the answer agrees with the client's clock as far as can be told. So
    clocks that are shared or synchronised lose no precision. Any other reading is taken to be from the middle of the
    round trip, as in Cristian's algorithm.
    """
    asked = read_clock()
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            reading = await run_at(client, address, read_clock)
    except OSError:  # A TimeoutError is one too.
        return 0.0
    answered = read_clock()
    return 0.0 if asked <= reading <= answered else (asked + answered) / 2 - reading
