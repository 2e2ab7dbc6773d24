"""Times the three sparse kernels on a GPU, then trains the GPU's tree and writes it into the package."""

import cupy
import numpy as np
from gpu_start import gpu_name, is_small_run
from printing import print_row
from sparse_tensors import as_array, random_entries
from train_ttm import timed, train, write

from daskmap.kernels.sparse.choice import Method
from daskmap.prepared import Ttm

CASES = [(1.1, "Poisson"), (10, "Poisson"), (100, "Poisson"), (10, "power law")]


def race(nonzeros, ranks, cases):
    rng = np.random.default_rng(0)
    print_row(f"{nonzeros:,} nonzeros in float32, µs", "rank", *Method, heading=True)
    for mean, spread in cases:
        tensor = as_array(*random_entries(rng, nonzeros, mean, spread, 3, length := nonzeros // 100, "float32"))
        products = [Ttm(tensor, 2, method=method) for method in Method]
        for rank in ranks:
            u = rng.random((length, rank), np.float32)
            for product in products:
                np.testing.assert_allclose(product(cupy.asarray(u)).data.get(), products[1](u).data, rtol=2e-3)
            times = timed(products, cupy.asarray(u), gpu=True)
            print_row(f"{mean} a fibre, {spread}", rank, *(f"{each * 1e6:.0f}" for each in times))


def main():
    is_small = is_small_run(__doc__)
    print(name := gpu_name(), end="\n\n")
    race(*((2000, [16], CASES[-1:]) if is_small else (10_000_000, [16, 64], CASES)))
    print()
    tree = train(name, *((2, 1000) if is_small else (180, 4_000_000)), gpu=True)
    if is_small:
        print("\nNot written:", tree.root)
    else:
        write(tree, gpu=True)


if __name__ == "__main__":
    main()
