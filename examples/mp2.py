"""The MP2 correlation energy of water, on the cluster that Dask's settings name, or on 2 local nodes × 2 devices."""

import argparse
from pathlib import Path

import dask
import numpy as np
from distributed import Client

import daskmap as dm


def pair(p, q):
    """The position of (p, q) in a packed symmetric matrix."""
    high = np.maximum(p, q)
    return high * (high + 1) // 2 + np.minimum(p, q)


def integrals(packed, orbitals):
    """(pq|rs) as a tensor. Each worker unpacks only its own box, so the whole never exists anywhere."""

    def box(slices):
        p, q, r, s = np.ogrid[slices]
        return packed[pair(pair(p, q), pair(r, s))]

    return dm.from_function(box, (orbitals,) * 4, float)


def mp2_energy(eri, coefficients, energies, occupied):
    o, v = coefficients[:, :occupied], coefficients[:, occupied:]
    g = dm.einsum("pqrs,pi,qa,rj,sb->iajb", eri, o, v, o, v)
    gaps = dm.asarray(energies[:occupied, None] - energies[occupied:], name="gaps")
    return dm.sum(g * (2 * g - g.transpose(0, 3, 2, 1)) / (gaps[:, :, None, None] + gaps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--protocol", choices=["tcp", "ucx"], default="tcp", help="of the local cluster")
    parser.add_argument("--devices-per-node", type=int, default=2, help="of the local cluster")
    options, address = vars(parser.parse_args()), dask.config.get("scheduler-address", None)
    water = np.load(Path(__file__).with_name("water.npz"))
    eri = integrals(water["eri"], len(water["mo_energy"]))
    energy = mp2_energy(eri, water["mo_coeff"], water["mo_energy"], int(water["nocc"]))

    with Client(address) if address else dm.local_cluster(nodes=2, **options) as client:
        print(f"Running over {client.scheduler.address}\n")
        # A molecule this small would otherwise stay on one device.
        plan = dm.plan(energy, into="client", spread=True)
        print(plan)
        run = plan.run()

    (value,) = run.results
    print(f"\nMP2 correlation energy  {value:.10f} hartree, on {run.devices_used} devices")
    print(f"PySCF                   {water['e_mp2']:.10f}")
    print(f"\n{'bytes':<14}{'planned':>10}{'moved':>10}")
    print(f"{'between nodes':<14}{plan.inter_node_bytes:>10,}{run.inter_node_bytes:>10,}")
    print(f"{'within nodes':<14}{plan.intra_node_bytes:>10,}{run.intra_node_bytes:>10,}")
    if abs(value - water["e_mp2"]) > 1e-9:
        raise SystemExit("The energies differ.")


if __name__ == "__main__":
    main()
