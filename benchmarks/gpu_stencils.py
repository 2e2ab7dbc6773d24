"""AN5D's kernel by degree, beside its model's prediction; then some of the paper's stencils, tuned. Needs a GPU."""

import cupy
import numpy as np
from gpu_start import gpu_name, is_small_run
from gpu_timing import seconds
from printing import print_row
from stencils_in_c import BENCHMARKS

import daskmap as dm
from daskmap.kernels.stencil.model import predict_seconds
from daskmap.prepared import StencilSweep

TUNED = ["j2d5pt", "star3d1r", "box2d1r", "j3d27pt"]


class Race:
    def __init__(self, name, shape, steps):
        self._stencil, self._steps = dm.Stencil.from_c(BENCHMARKS[name].source), steps
        self._x = cupy.random.default_rng(0).random(shape, np.float32) * 1000
        self._expected = None

    def rates(self, **options):
        """The configuration, and its Gcell/s as measured and as predicted. All must give the first one's bits."""
        x, sweep = self._x, StencilSweep(self._stencil, self._x, self._steps, **options)
        out, kernel = sweep(x), sweep._sweep.kernel
        self._expected = out.copy() if self._expected is None else self._expected
        assert (out == self._expected).all()
        measured = seconds(lambda: sweep(x, out=out), repeats=1)
        predicted = predict_seconds(kernel.domain, x.shape, self._steps, kernel.configuration, kernel.gpu)
        return kernel.configuration, *(float(x.size * self._steps / 1e9 / each) for each in (measured, predicted))


def spelt(configuration):
    return configuration.degree, " × ".join(map(str, configuration.block)), configuration.span


def main():
    is_small = is_small_run(__doc__)
    shapes, steps = ({2: (9, 40)}, 2) if is_small else ({2: (16384,) * 2, 3: (512,) * 3}, 48)
    by_degree = {"j2d5pt": (1, 2)} if is_small else {"j2d5pt": (1, 2, 4, 6, 8, 12)}
    print(gpu_name())
    columns = "degree", "block", "span", "Gcell/s", "predicted"
    for name, degrees in by_degree.items():
        print()
        print_row(f"float32, {steps} steps", *columns, "over degree 1", heading=True)
        race, plainest = Race(name, shapes[BENCHMARKS[name].rank], steps), None
        for degree in degrees:
            configuration, measured, predicted = race.rates(degree=degree, tune=not is_small)
            plainest = plainest or measured
            print_row(name, *spelt(configuration), measured, predicted, measured / plainest)

    print()
    print_row("tuned", *columns, "over degree 1", heading=True)
    for name in ["j2d5pt"] if is_small else TUNED:
        race = Race(name, shapes[BENCHMARKS[name].rank], steps)
        (_, plainest, _), (configuration, measured, predicted) = (
            race.rates(degree=1, tune=not is_small),
            race.rates(tune=True),
        )
        print_row(name, *spelt(configuration), measured, predicted, measured / plainest)


if __name__ == "__main__":
    main()
