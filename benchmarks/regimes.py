"""The machines and options under which programs are planned."""

import daskmap as dm

FREE = {"task_seconds": 0, "latency": 0, "start_seconds": 0, "dispatch_seconds": 0}
"""With free tasks only bytes and flops count, as under MPI, and small work is cut as finely as large work."""
NO_OVERLAP = {"copy_bandwidth": 1}
"""With this figure nothing overlaps, so a plan is just what the search found."""
REGIMES = {"default": ({}, False), "spread": ({}, True), "spread, free tasks": (FREE, True)}
"""Figures for the machine, and `spread`."""


def options(regime, nodes):
    figures, spread = REGIMES[regime]
    return {"machine": dm.Machine(nodes, 8, **figures), "spread": spread}
