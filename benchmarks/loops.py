"""Conjugate gradients in a `while_loop`, on a resident matrix that is spread over two workers, beside NumPy."""

import argparse
from functools import partial

import numpy as np
from printing import print_host, print_row
from timing import best_seconds

import daskmap as dm

FEW_STEPS = 20
MANY_STEPS = 220
"""The time of a step is taken from the difference between two solves, which leaves out what a call costs."""
IDLE_SECONDS = 0.3
"""BLAS's threads spin for a while after a call, and would take the workers' cores."""


def while_in_python(cond, body, state):
    while cond(state):
        state = body(state)
    return state


def conjugate_gradients(while_loop, a, b, most_steps):
    """Return the solution of `a @ x = b`, and the number of steps taken."""

    def goes_on(state):
        *_, squares, steps = state
        return (squares > 1e-24) & (steps < most_steps)

    def step(state):
        x, r, p, squares, steps = state
        product = a @ p
        alpha = squares / (p @ product)
        x = x + alpha * p
        r = r - alpha * product
        new_squares = r @ r
        p = r + (new_squares / squares) * p
        return x, r, p, new_squares, steps + 1

    x, *_, steps = while_loop(goes_on, step, (0 * b, b, b, b @ b, 0))
    return x, steps


def positive_definite(size):
    """Return a matrix that is conditioned badly enough for every solve to take all its steps."""
    rng = np.random.default_rng(0)
    noise = rng.uniform(-1, 1, (size, size))
    return (noise + noise.T) / size + np.diag(np.geomspace(1, 1e4, size))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    a = positive_definite(arguments.size)
    b = np.ones(arguments.size)

    print_host()
    with dm.local_cluster(nodes=1, devices_per_node=2):
        resident = dm.asarray(a).persist(spread=True)

        def on_workers(steps):
            return dm.compute(*conjugate_gradients(dm.while_loop, resident, dm.asarray(b), steps), spread=True)

        def in_numpy(steps):
            return conjugate_gradients(while_in_python, a, b, steps)

        np.testing.assert_allclose(on_workers(FEW_STEPS)[0], in_numpy(FEW_STEPS)[0], rtol=1e-6)
        assert on_workers(MANY_STEPS)[1] == in_numpy(MANY_STEPS)[1] == MANY_STEPS
        calls = [partial(solve, steps) for solve in (in_numpy, on_workers) for steps in (FEW_STEPS, MANY_STEPS)]
        seconds = np.reshape(best_seconds(*calls, rounds=arguments.rounds, pause=IDLE_SECONDS), (2, 2))

    step_seconds = (seconds[:, 1] - seconds[:, 0]) / (MANY_STEPS - FEW_STEPS)
    print_row("", "NumPy, ms", "daskmap, ms", "ratio", heading=True)
    for name, (numpy, daskmap) in {"one step": step_seconds, f"a solve of {MANY_STEPS} steps": seconds[:, 1]}.items():
        print_row(name, 1e3 * numpy, 1e3 * daskmap, daskmap / numpy)


if __name__ == "__main__":
    main()
