"""Random programs with loops, which run alike on NumPy's arrays and on Tensors."""

import random

import dask.array
import numpy as np

import daskmap as dm

SIDE = 6
MOST_TRIPS = 3


class InPython:
    """The loops as their docstrings define them."""

    asarray = staticmethod(np.asarray)

    @staticmethod
    def fori_loop(lower, upper, body, state):
        for i in range(lower, upper):
            state = body(np.int64(i), state)
        return state

    @staticmethod
    def while_loop(cond, body, state):
        while cond(state):
            state = body(state)
        return state


OPERATIONS = [
    lambda a, b, i: np.tanh(a @ b / SIDE),
    lambda a, b, i: a.T,
    lambda a, b, i: a - 0.5 * b.T,
    lambda a, b, i: np.sin(a) * b + i,
    lambda a, b, i: a + b[i],
    lambda a, b, i: a * np.cos(b[:, -1 - i])[:, None],
    lambda a, b, i: a - b.mean(axis=0),
    lambda a, b, i: a / (1 + (b * b).sum()),
    lambda a, b, i: np.roll(a, 2, axis=1),
    lambda a, b, i: np.concatenate([a[2:], b[:2]]),
    lambda a, b, i: a.reshape(4, -1)[::-1].reshape(SIDE, SIDE),
    lambda a, b, i: np.sin(np.einsum("ij,jk,kl->il", a, b, a) / SIDE**2),
]


def random_program(seed, xp, counted_only=False):
    """Return the results of the program with this seed. `xp` is `dm` or `InPython`."""
    data = np.random.default_rng(seed).uniform(-1, 1, (3, SIDE, SIDE))
    pool = [xp.asarray(each) for each in data]
    if xp is dm:  # The workers make this one, and the client sends the others.
        pool[1] = dm.asarray(dask.array.from_array(data[1], chunks=SIDE // 2 + 1))
    pool = _block(seed, xp, pool, xp.asarray(1), 0, counted_only)
    return random.Random(seed).sample(pool[-3:], 2)


def _block(seed, xp, pool, i, depth, counted_only):
    """Return the pool with more matrices. A block's choices depend only on its seed, so each trip makes the same."""
    rng = random.Random(seed)
    pool = list(pool)
    count = rng.randint(1, 3)
    loop_at = rng.randrange(count) if depth == 0 else None
    for position in range(count):
        if position == loop_at or (depth < 2 and rng.random() < 0.25):
            pool += _loop(rng.getrandbits(32), xp, pool, i, depth, counted_only)
        else:
            pool.append(rng.choice(OPERATIONS)(rng.choice(pool[-3:]), rng.choice(pool), i))
    return pool


def _loop(seed, xp, pool, outer_i, depth, counted_only):
    rng = random.Random(seed)
    first = [rng.choice(pool) for _ in range(rng.randint(1, 3))]
    trips = rng.choice([0, 1, 2, 2, MOST_TRIPS, MOST_TRIPS])
    kind = "counted" if counted_only else rng.choice(["counted", "traced bound", "while"])

    def body(i, state):
        made = _block(seed + 1, xp, [*pool, *state], i, depth + 1, counted_only)
        picks = random.Random(seed + 2)
        return [picks.choice(made[-len(state) - 2 :]) for _ in state[1:]] + made[-1:]

    if kind == "counted":
        return xp.fori_loop(0, trips, body, first)
    if kind == "traced bound":
        return xp.fori_loop(outer_i, trips, body, first)
    _, last = xp.while_loop(lambda s: s[0] < trips, lambda s: (s[0] + 1, body(*s)), (np.int64(0), first))
    return last
