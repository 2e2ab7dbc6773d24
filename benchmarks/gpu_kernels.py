"""One tile's contraction on a GPU through cuBLAS and through cuTENSOR, and which of them daskmap takes."""

import timeit
from unittest import mock

import cupy
from gpu_start import is_small_run
from printing import print_row

from daskmap.kernels.arrays import synchronize
from daskmap.kernels.contraction import Contract, cutensor

EXTENTS = {
    "ik,kj->ij": 4096,
    "pqrs,pi->iqrs": 96,
    "pqrs,qj->pjrs": 96,
    "abcd,ijcd->ijab": 72,
    "aebf,dfce->abcd": 72,
    "acbd,dicj->ijab": 72,
    "ijk,jr->ikr": 384,
    "ikj,jlk->il": 384,
}


def contraction(subscripts, extent):
    inputs, output = subscripts.split("->")
    names = sorted(set(inputs) - {","})
    labels = [tuple(map(names.index, term)) for term in (*inputs.split(","), output)]
    tiles = [cupy.ones((extent,) * len(each)) for each in labels[:2]]
    kernel = Contract(tuple(labels[:2]), labels[2], tiles[0].dtype)

    def run():
        kernel((range(extent),) * len(names), *tiles)
        synchronize(gpu=True)

    return run


def milliseconds(run, by_cutensor):
    with mock.patch.object(cutensor, "is_preferred", lambda gemm: by_cutensor):
        return 1e3 * min(timeit.repeat(run, number=1, repeat=6))


def main():
    is_small = is_small_run(__doc__)
    if not cutensor.is_installed():
        return print("cuTENSOR is not installed.")
    print_row("float64", "extent", "cuBLAS ms", "cuTENSOR ms", "daskmap takes", heading=True)
    for subscripts, extent in EXTENTS.items():
        run = contraction(subscripts, 4 if is_small else extent)
        with mock.patch.object(cutensor, "contract", wraps=cutensor.contract) as product:
            run()
        times = (milliseconds(run, by_cutensor) for by_cutensor in (False, True))
        print_row(subscripts, extent, *times, "cuTENSOR" if product.called else "cuBLAS")


if __name__ == "__main__":
    main()
