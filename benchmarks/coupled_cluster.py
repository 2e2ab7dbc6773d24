"""CCSD and (T), as `examples/coupled_cluster.py` writes them, on two workers beside PySCF on the same cores.

The time of an iteration is the median of a whole solve, with DIIS on both sides, from integrals over molecular orbitals
that are already in memory. The first iteration, which plans and makes the tables, is shown apart. (T) is run once on
each side, planning included. Memory is how far the high-water marks of the two workers rise, added up.

See `fitted_mp2.py` for how to keep PySCF's OpenBLAS off its slow kernels. PySCF would take pytblis wherever that is
installed, which can halve its speed and at best leaves it the same. So it is told to use its own contractions.
"""

import argparse
import time

import numpy as np
import psutil
from example_code import example
from printing import print_host, print_row
from pyscf import cc, lib
from threadpoolctl import ThreadpoolController
from timing import seconds_of

import daskmap as dm

CHEMISTRY = example("coupled_cluster")
ALANINE = """
N -1.243  1.205 -0.170; C -0.665 -0.016  0.398; C -1.375 -1.238 -0.186; C  0.827 -0.118  0.101
O  1.447 -1.153  0.012; O  1.415  1.090 -0.021; H -0.769 -0.052  1.495; H -2.441 -1.197  0.056
H -0.948 -2.161  0.213; H -1.268 -1.247 -1.275; H -1.124  1.219 -1.181; H -0.759  2.026  0.186
H  2.354  0.903 -0.196
"""
MOLECULES = {"benzene": (CHEMISTRY["benzene"](), "D2h"), "alanine": (ALANINE, False)}
TOLERANCE = 1e-8
DENSE_ITERATIONS = 4
C60_OCCUPIED = [18, 14, 14, 14, 12, 16, 16, 16]
C60_VIRTUAL = [222, 201, 201, 201, 183, 204, 204, 204]
"""About how C60's orbitals in cc-pVTZ fall into the irreps of D2h, with a frozen core. They add up to 120 and 1,620."""


def high_water_bytes():
    lines = open("/proc/self/status").read().splitlines()  # noqa: SIM115
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def run_ours(field, with_symmetry, iterations, with_triples):
    with dm.local_cluster(devices_per_node=2, threads_per_worker=1) as client:
        idle = sum(client.run(lambda: psutil.Process().memory_info().rss).values())
        solver = CHEMISTRY["Ccsd"](CHEMISTRY["integrals_of"](field, with_symmetry))
        dm.wait(*solver.integrals, *solver.amplitudes)
        times = []
        change = np.inf
        while len(times) < iterations and change > TOLERANCE:
            start = time.perf_counter()
            change = solver.iterate()
            dm.wait(*solver.amplitudes)
            times.append(time.perf_counter() - start)
        memory = sum(client.run(high_water_bytes).values()) - idle
        plan = solver.update.plan(*solver.amplitudes, solver.integrals)
        start = time.perf_counter()
        triples = float(CHEMISTRY["triples_energy"](*solver.amplitudes, solver.integrals)) if with_triples else None
        return times, solver.energy, triples, time.perf_counter() - start, memory, 2 * plan.peak_bytes


def run_theirs(field, with_triples):
    lib.numpy_helper.EINSUM_BACKEND = "pyscf"
    stamps = []
    solver = cc.CCSD(field).set(conv_tol=1e-11, conv_tol_normt=TOLERANCE, incore_complete=True)
    solver.callback = lambda _: stamps.append(time.perf_counter())
    integrals = solver.ao2mo()
    stamps.append(time.perf_counter())
    solver.kernel(eris=integrals)
    start = time.perf_counter()
    triples = solver.ccsd_t(eris=integrals) if with_triples else None
    return np.diff(stamps), solver.e_corr, triples, time.perf_counter() - start


def compare(name, basis, with_dense):
    atoms, group = MOLECULES[name]
    field = CHEMISTRY["hartree_fock"](atoms, basis, group)
    with_triples = bool(group)
    occupied = field.mol.nelectron // 2
    print(f"\n{name}: o={occupied}, v={field.mol.nao - occupied}; Hartree-Fock {field.e_tot:.10f}\n")
    columns = "iteration, s", "first, s", "iterations", "all, s", "CCSD", "(T)", "(T), s", "memory, MiB", "planned, MiB"
    print_row("", *columns, heading=True)

    def report(side, times, energy, triples, triples_seconds, *memory):
        solve = f"{np.median(times):.3f}", float(times[0]), len(times), float(sum(times)), f"{energy:.10f}"
        correction = (f"{triples:.10f}", triples_seconds) if triples else ("", "")
        print_row(side, *solve, *correction, *([each >> 20 for each in memory] or ["", ""]))

    report("daskmap", *run_ours(field, True, 100, with_triples))
    report("PySCF", *run_theirs(field, with_triples))
    if with_dense:
        report("daskmap, dense", *run_ours(field, False, DENSE_ITERATIONS, False))


def plan_c60():
    irreps = {"o": np.repeat(range(8), C60_OCCUPIED), "v": np.repeat(range(8), C60_VIRTUAL)}

    def block(name):
        shape = [len(irreps[kind]) for kind in name]
        return dm.symbol(shape, name=name, symmetry=CHEMISTRY["symmetry_of"](name, irreps) if name[1:] else None)

    def plan():
        integrals = CHEMISTRY["Integrals"](*map(block, ["o", "v", *CHEMISTRY["Integrals"]._fields[2:]]))
        doubles = dm.symbol(
            (120, 120, 1620, 1620), name="t2", symmetry=CHEMISTRY["first_amplitudes"](integrals)[1].symmetry
        )
        plans.append(dm.plan(*CHEMISTRY["update"](block("ov"), doubles, integrals), machine=dm.Machine(16, 8)))

    plans = []
    seconds = seconds_of(plan)
    print(plans[0])
    print(f"C60 planned in {seconds:.1f} s, with {plans[0].flops:.3g} flops")


def count_ladder_flops():
    print_row("spin orbitals", "declared", "share of the dense flops", heading=True)
    antisymmetric = [((1, 0, 2, 3), -1), ((0, 1, 3, 2), -1)]
    for o, v in [(10, 38), (42, 186), (100, 1000)]:
        for declared, has_spin in [("antisymmetry", False), ("antisymmetry and spin", True)]:

            def tensor(*shape, has_spin=has_spin):
                spins = ([np.arange(extent) % 2 for extent in shape], [1, 1, -1, -1]) if has_spin else ()
                return dm.symbol(shape, symmetry=dm.Symmetry(*spins, permutations=antisymmetric))

            ladder = dm.einsum("abcd,ijcd->ijab", tensor(v, v, v, v), tensor(o, o, v, v)) / 2
            flops = dm.plan(ladder, machine=dm.Machine(16, 8)).flops
            print_row(f"o={o}, v={v}", declared, f"{flops / (2 * o**2 * v**4):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*MOLECULES, "ladder", "c60"]
    parser.add_argument("parts", nargs="*", default=parts, help=f"some of {', '.join(parts)}")
    parser.add_argument("--basis", default="cc-pvdz")
    arguments = parser.parse_args()
    print_host()
    for library in ThreadpoolController().select(user_api="blas").info():
        print(
            f"{library['prefix']} {library['version']}: {library.get('architecture')}, {library['num_threads']} threads"
        )
    for part in arguments.parts:
        if part in MOLECULES:
            compare(part, arguments.basis, with_dense=part == "benzene")
        else:
            {"ladder": count_ladder_flops, "c60": plan_c60}[part]()


if __name__ == "__main__":
    main()
