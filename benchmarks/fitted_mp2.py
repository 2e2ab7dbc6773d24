"""The density-fitted MP2 energy of an alkane, as one formula on two small workers, beside PySCF on the same cores.

Both sides start from PySCF's fitted integrals (ia|L) in this process, so daskmap's time includes planning and uploading
them. The workers' memory limits add up to a quarter of the bytes of (ia|jb). The sides take turns.

The OpenBLAS in PySCF's wheel is old, and takes slow kernels on a processor that it does not know. If the script names
such kernels, as Barcelona or Prescott, set OPENBLAS_CORETYPE to Haswell, or to SkylakeX where there is AVX-512.
"""

import argparse
import math

import numpy as np
from printing import print_host, print_row
from pyscf import df, gto, mp, scf
from threadpoolctl import ThreadpoolController
from timing import seconds_of

import daskmap as dm
from daskmap.compiler.compile import plan_cache

CARBON_BOND, HYDROGEN_BOND = 1.53, 1.09
"""In ångström."""
HALF_ANGLE = math.acos(-1 / 3) / 2
"""Half the angle between two bonds of a tetrahedral carbon."""
LEAST_MEMORY_LIMIT = 500e6


def alkane(carbons):
    """Returns the atoms of a straight chain, which zigzags in one plane."""
    along, across = math.sin(HALF_ANGLE), math.cos(HALF_ANGLE)
    atoms = []
    for number in range(carbons):
        side = (-1) ** number
        carbon = np.array([number * CARBON_BOND * along, side * CARBON_BOND * across / 2, 0])
        bonds = [(0, side * across, along), (0, side * across, -along)]
        bonds += [(-along, -side * across, 0)] * (number == 0) + [(along, -side * across, 0)] * (number == carbons - 1)
        atoms += [("C", carbon), *(("H", carbon + HYDROGEN_BOND * np.array(bond)) for bond in bonds)]
    return atoms


def mp2_energy(factors, gaps):
    g = dm.einsum("iaL,jbL->iajb", factors, factors)
    return dm.sum(g * (2 * g - g.transpose(0, 3, 2, 1)) / (gaps[:, :, None, None] + gaps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--carbons", type=int, default=12)
    parser.add_argument("--basis", default="cc-pvtz")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_host()
    molecule = gto.M(atom=alkane(arguments.carbons), basis=arguments.basis, verbose=0, max_memory=12_000)
    field = scf.RHF(molecule).density_fit().run()
    theirs = mp.dfmp2.DFMP2(field)
    theirs.with_df = df.DF(molecule, auxbasis=f"{arguments.basis}-ri")
    integrals = theirs.ao2mo()
    field.with_df.reset()
    for library in ThreadpoolController().select(user_api="blas").info():
        print(
            f"{library['prefix']} {library['version']}: {library.get('architecture')}, {library['num_threads']} threads"
        )

    o, v = integrals.nocc, integrals.nvir
    factors = integrals.ovL.reshape(o, v, -1)
    gaps = field.mo_energy[:o, None] - field.mo_energy[o:]
    memory_limit = int(max(8 * (o * v) ** 2 / 4 / 2, LEAST_MEMORY_LIMIT))
    print(f"\no={o}, v={v}, {integrals.naux} auxiliary functions. (ia|jb) takes {8 * (o * v) ** 2 / 1e9:.2f} GB,")
    print(f"and each worker may take {memory_limit / 1e9:.2f} GB.\n")
    energies = {}

    def run_ours():
        plan_cache.clear()
        energies["daskmap"] = mp2_energy(dm.asarray(factors), dm.asarray(gaps)).compute()

    def run_theirs():
        energies["PySCF"], _ = theirs.kernel(eris=integrals, with_t2=False)

    with dm.local_cluster(devices_per_node=2, threads_per_worker=1, memory_limit=memory_limit):
        print(dm.plan(mp2_energy(dm.asarray(factors), dm.asarray(gaps)), into="client"), end="\n\n")
        print_row("daskmap, s", "PySCF, s", "ratio", "difference, hartree", heading=True)
        for _ in range(arguments.repeats):
            ours, peer = seconds_of(run_ours), seconds_of(run_theirs)
            print_row(ours, peer, peer / ours, f"{abs(energies['daskmap'] - energies['PySCF']):.1e}")


if __name__ == "__main__":
    main()
