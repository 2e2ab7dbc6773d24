"""One update of the closed-shell CCSD amplitudes through `dm.jit`, beside NumPy and pytblis on the same cores.

All sides run the same function, on random integrals with the symmetries of real ones. A time is that of one iteration
of a solver's loop: the amplitudes are fed back, and the energy comes to the caller as a float. It is the best of the
repeats, in which the sides take turns. NumPy runs opt_einsum's expressions, which are built beforehand. The time of
pytblis is the better of `pytblis.einsum` and of `pytblis.contract` along the same paths. Both have every core.

The equations are those of Hirata, Podeszwa, Tobita and Bartlett, J. Chem. Phys. 120, 2581 (2004), for canonical
orbitals.
"""

import argparse
import functools
from typing import Any, NamedTuple

import numpy as np
import opt_einsum
from printing import print_host, print_row
from tccg import load_pytblis
from timing import best_seconds, seconds_of

import daskmap as dm

ON_WORKERS = [(14, 84), (5, 53)]
IN_PROCESS = [(14, 84), (5, 19)]
"""The numbers of occupied and virtual orbitals."""
WARM_UP_CALLS = 4
"""After these, `jit` has placed the integrals and settled on its plan."""
PAUSE_SECONDS = 0.2
"""BLAS's idle threads spin for a moment, and would take cores from the other side."""


class Integrals(NamedTuple):
    """The orbital energies, and blocks of (pq|rs) over occupied and virtual orbitals."""

    occupied: Any
    virtual: Any
    oooo: Any
    ovoo: Any
    ovov: Any
    oovv: Any
    ovvv: Any
    vvvv: Any
    """It holds (ac|bd) at [a, b, c, d], so that neither side has to transpose the largest block."""


def random_integrals(o, v):
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((16, o + v, o + v)) / (8 * (o + v) ** 0.5)
    factors = factors + factors.transpose(0, 2, 1)
    orbitals = {"o": slice(o), "v": slice(o, None)}

    def block(name):
        p, q, r, s = (orbitals[letter] for letter in name)
        return np.tensordot(factors[:, p, q], factors[:, r, s], (0, 0))

    blocks = {name: block(name) for name in Integrals._fields[2:]}
    blocks["vvvv"] = np.ascontiguousarray(blocks["vvvv"].transpose(0, 2, 1, 3))
    return Integrals(occupied=np.linspace(-4, -2, o), virtual=np.linspace(2, 6, v), **blocks)


def update(einsum, t1, t2, g):
    """Return the next amplitudes, and the correlation energy of the present ones."""
    singles_squared = einsum("ia,jb->ijab", t1, t1)
    tau = t2 + singles_squared
    l_ovov = 2 * g.ovov - g.ovov.transpose(0, 3, 2, 1)
    l_ovoo = 2 * g.ovoo - g.ovoo.transpose(2, 1, 0, 3)
    l_ovvv = 2 * g.ovvv - g.ovvv.transpose(0, 3, 2, 1)
    energy = einsum("iajb,ijab->", l_ovov, tau)

    f_oo = einsum("kcld,ilcd->ki", l_ovov, tau)
    f_vv = -einsum("kcld,klad->ac", l_ovov, tau)
    f_ov = einsum("kcld,ld->kc", l_ovov, t1)
    r1 = (
        einsum("ac,ic->ia", f_vv, t1)
        - einsum("ki,ka->ia", f_oo, t1)
        + 2 * einsum("kc,kica->ia", f_ov, t2)
        - einsum("kc,ikca->ia", f_ov, t2)
        + einsum("kc,ic,ka->ia", f_ov, t1, t1)
        + 2 * einsum("kcia,kc->ia", g.ovov, t1)
        - einsum("kiac,kc->ia", g.oovv, t1)
        + einsum("kdac,ikcd->ia", l_ovvv, tau)
        - einsum("lcki,klac->ia", l_ovoo, tau)
    )

    l_oo = f_oo + einsum("lcki,lc->ki", l_ovoo, t1)
    l_vv = f_vv + einsum("kdac,kd->ac", l_ovvv, t1)
    w_oooo = (
        g.oooo.transpose(0, 2, 1, 3)
        + einsum("lcki,jc->klij", g.ovoo, t1)
        + einsum("kclj,ic->klij", g.ovoo, t1)
        + einsum("kcld,ijcd->klij", g.ovov, tau)
    )
    half_tau = 0.5 * t2 + singles_squared
    w_voov = (
        g.ovov.transpose(3, 0, 2, 1)
        + einsum("kcad,id->akic", g.ovvv, t1)
        - einsum("kcli,la->akic", g.ovoo, t1)
        - einsum("ldkc,ilda->akic", g.ovov, half_tau)
        + 0.5 * einsum("ldkc,ilad->akic", l_ovov, t2)
    )
    w_vovo = (
        g.oovv.transpose(2, 0, 3, 1)
        + einsum("kdac,id->akci", g.ovvv, t1)
        - einsum("lcki,la->akci", g.ovoo, t1)
        - einsum("lckd,ilda->akci", g.ovov, half_tau)
    )
    w_vvov = g.ovvv.transpose(1, 3, 0, 2) - einsum("kibc,ka->abic", g.oovv, t1)
    w_vooo = g.ovoo.transpose(1, 3, 0, 2) + einsum("kcia,jc->akij", g.ovov, t1)
    half = (
        einsum("ac,ijcb->ijab", l_vv, t2)
        - einsum("ki,kjab->ijab", l_oo, t2)
        + einsum("abic,jc->ijab", w_vvov, t1)
        - einsum("akij,kb->ijab", w_vooo, t1)
        + einsum("akic,kjcb->ijab", 2 * w_voov - w_vovo.transpose(0, 1, 3, 2), t2)
        - einsum("akic,kjbc->ijab", w_voov, t2)
        - einsum("bkci,kjac->ijab", w_vovo, t2)
        - einsum("kdac,ijcd,kb->ijab", g.ovvv, tau, t1)
    )
    r2 = (
        g.ovov.transpose(0, 2, 1, 3)
        + einsum("klij,klab->ijab", w_oooo, tau)
        + einsum("abcd,ijcd->ijab", g.vvvv, tau)
        + half
        + half.transpose(1, 0, 3, 2)
    )

    gaps = g.occupied[:, None] - g.virtual
    return r1 / gaps, r2 / (gaps[:, None, :, None] + gaps[:, None, :]), energy


def symbolic_update(o, v):
    """Return one update of the amplitudes over symbols, for planning."""

    def symbol(axes, name):
        return dm.symbol(tuple({"o": o, "v": v}[axis] for axis in axes), name=name)

    blocks = {name: symbol(name, name) for name in Integrals._fields[2:]}
    integrals = Integrals(symbol("o", "occupied"), symbol("v", "virtual"), **blocks)
    return list(update(dm.einsum, symbol("ov", "singles"), symbol("oovv", "doubles"), integrals))


@functools.cache
def expression(subscripts, *shapes):
    return opt_einsum.contract_expression(subscripts, *shapes)


def cached_einsum(subscripts, *arrays):
    return expression(subscripts, *[array.shape for array in arrays])(*arrays, backend="numpy")


def pairwise_pytblis(subscripts, *arrays):
    """Contract along opt_einsum's path, one call of TBLIS for each pair."""
    pending = list(arrays)
    for positions, _, step, *_ in expression(subscripts, *[array.shape for array in arrays]).contraction_list:
        pair = [pending.pop(position) for position in positions]
        pending.append(load_pytblis().contract(step, *pair))
    return pending[0]


class Solver:
    """The loop that a user would write around the update."""

    def __init__(self, step, integrals):
        o, v = integrals.ovov.shape[:2]
        self.step = step
        self.integrals = integrals
        self.amplitudes = np.zeros((o, v)), np.zeros((o, o, v, v))
        self.energy = 0.0

    def iterate(self):
        *self.amplitudes, energy = self.step(*self.amplitudes, self.integrals)
        self.energy = float(energy)


def measure(o, v, where, repeats):
    integrals = random_integrals(o, v)
    ours = Solver(dm.jit(functools.partial(update, dm.einsum)), Integrals(*dm.persist(*integrals)))
    einsums = (cached_einsum, load_pytblis().einsum, pairwise_pytblis)
    peers = [Solver(functools.partial(update, einsum), integrals) for einsum in einsums]
    warm_up = 0.0
    for _ in range(WARM_UP_CALLS):
        warm_up += seconds_of(ours.iterate)
        for peer in peers:
            peer.iterate()
    for peer in peers:
        np.testing.assert_allclose(ours.energy, peer.energy, rtol=1e-10)
        for tensor, array in zip(ours.amplitudes, peer.amplitudes, strict=True):
            np.testing.assert_allclose(tensor.compute(), array, rtol=1e-8, atol=1e-13, equal_nan=False)
    iterations = [solver.iterate for solver in (ours, *peers)]
    our_time, numpy_time, *pytblis_times = best_seconds(*iterations, rounds=repeats, least=0.2, pause=PAUSE_SECONDS)
    pytblis_time = min(pytblis_times)
    milliseconds = [1e3 * seconds for seconds in (our_time, numpy_time, pytblis_time)]
    print_row(f"o={o}, v={v}", where, *milliseconds, our_time / numpy_time, our_time / pytblis_time, warm_up)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    arguments = parser.parse_args()
    print_host()
    load_pytblis()
    warm_up = f"daskmap's first {WARM_UP_CALLS} calls, s"
    times = ["daskmap, ms", "NumPy, ms", "pytblis, ms"]
    print_row("orbitals", "daskmap runs", *times, "daskmap / NumPy", "daskmap / pytblis", warm_up, heading=True)
    for o, v in [(2, 4)] if arguments.small else IN_PROCESS:
        measure(o, v, "in this process", arguments.repeats)
    with dm.local_cluster(devices_per_node=2, threads_per_worker=1):
        for o, v in [(3, 6)] if arguments.small else ON_WORKERS:
            measure(o, v, "on two workers", arguments.repeats)


if __name__ == "__main__":
    main()
