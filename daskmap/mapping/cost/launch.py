"""What it costs to start a run on Dask, and which share of that each step pays.

A run starts once, with a task for each device that takes part in any step. The search needs a cost for each step, so
each pays for its own devices, in proportion to its work. The sum is exact if all steps use the same number of devices,
and otherwise counts their weighted mean.

Dask's scheduler starts one device at a time, so this cost limits short runs on hundreds of devices.
"""

from typing import Any

from daskmap.mapping.cost.local import flop_rate_of, loading_bandwidth, serial_seconds
from daskmap.program.program import Program, Step, Use
from daskmap.topology import Rates, Topology


def launch_seconds(rates: Rates, devices: Any) -> Any:
    """Return the seconds of starting a run on so many devices, and of hearing that it has ended."""
    return rates.start_seconds + devices * rates.dispatch_seconds


def launch_shares(program: Program, rates: Rates) -> list[float]:
    """Return the fraction of the launch that each step pays."""
    work_seconds = [_work_seconds(program, step, rates) for step in program.steps]
    total_seconds = sum(work_seconds)
    return [seconds / total_seconds if total_seconds else 1 / len(work_seconds) for seconds in work_seconds]


def is_small(program: Program, topology: Topology) -> bool:
    """Return whether a second device would save less time than it takes to give it its task."""
    rates = topology.rates
    work_seconds = sum(_work_seconds(program, step, rates) for step in program.steps)
    return work_seconds / 2 <= rates.dispatch_seconds


def least_run_seconds(program: Program, topology: Topology) -> float:
    """Return the time of a run in which all devices had an even share of the work, and nothing had to move."""
    rates = topology.rates
    work_seconds = 0.0
    for number, step in enumerate(program.steps):
        plain_reads = (tensor for read, tensor in enumerate(step.inputs) if program.plain_axes(Use(number, read)))
        touched_bytes = sum(program.tensors[tensor].nbytes for tensor in (*plain_reads, *step.outputs))
        seconds = step.op.total_flops / flop_rate_of(step.op, rates) + touched_bytes / rates.memory_bandwidth
        work_seconds += seconds * program.repeats(number) * bool(step.outputs)
    return launch_seconds(rates, 1) + work_seconds / topology.devices


def _work_seconds(program: Program, step: Step, rates: Rates) -> float:
    """Return about how long one device would take for the step, with the loading of its tensors."""
    variables = [program.tensors[tensor] for tensor in step.tensors]
    arithmetic_seconds = serial_seconds(step.op, rates)
    memory_seconds = sum(variable.nbytes for variable in variables) / rates.memory_bandwidth
    loading_seconds = sum(
        variable.nbytes / loading_bandwidth(variable.storage, variable.dtype.itemsize, rates)
        for variable in variables
        if variable.storage
    )
    return arithmetic_seconds + memory_seconds + loading_seconds
