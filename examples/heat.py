"""Heat spreads through a unit square whose edges are kept at 0. It needs matplotlib, and writes heat.png."""

import numpy as np
from matplotlib.figure import Figure

import daskmap as dm

MODES = {(1, 1): 1.0, (3, 2): 0.8, (7, 5): 0.6}
"""The start is a sum of sine waves, by their numbers along each axis. Each decays at its own rate."""
DURATION = 0.002
COURANT = 0.2
"""The step of time over the square of the spacing. The scheme is stable up to 1/4."""


def analytic(x, y, time):
    return sum(
        height * np.exp(-(np.pi**2) * (m * m + n * n) * time) * np.sin(m * np.pi * x) * np.sin(n * np.pi * y)
        for (m, n), height in MODES.items()
    )


def diffuse(u):
    return u[0, 0] + COURANT * (u[-1, 0] + u[1, 0] + u[0, -1] + u[0, 1] - 4 * u[0, 0])


def solve(side, picture):
    points, step = np.linspace(0, 1, side), COURANT / (side - 1) ** 2
    steps = round(DURATION / step)

    def at(time):
        def box(slices):
            return analytic(*np.ix_(points[slices[0]], points[slices[1]]), time)

        return dm.from_function(box, (side, side), float)

    start = at(0)
    end = dm.stencil(diffuse, start, steps)
    error = end - at(steps * step)
    plan = dm.plan(start, end, error, into="client", spread=True)
    print(plan)
    run = plan.run()
    largest = np.abs(run.results[-1]).max()
    print(f"{steps} steps on {run.devices_used} devices; differs from the analytic solution by {largest:.1e}")

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    titles = "start", f"after {steps} steps", "minus the analytic solution"
    for axes, title, field, limit in zip(figure.subplots(1, 3), titles, run.results, (2, 2, largest), strict=True):
        figure.colorbar(axes.imshow(field.T, "RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=(0, 1, 0, 1)))
        axes.set_title(title)
    figure.savefig(picture)


if __name__ == "__main__":
    with dm.local_cluster(nodes=2, devices_per_node=2):
        solve(1025, "heat.png")
