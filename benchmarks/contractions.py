"""A contraction as a case to race: its operands, each side's way to run it, and the search for dask.array's best."""

import math
import string
from dataclasses import dataclass
from functools import partial

import dask
import dask.array as da
import distributed
import numpy as np
import opt_einsum
from cluster_timing import on_gpus, timed

import daskmap as dm
from daskmap.kernels.arrays import namespace
from daskmap.kernels.transfer import to_device


@dataclass(frozen=True)
class Case:
    name: str
    outputs: tuple[str, ...]
    """The subscripts of each result. Operands with the same letters are one array."""
    extents: dict[str, int]

    @property
    def terms(self):
        return list(dict.fromkeys(term for each in self.outputs for term in each.partition("->")[0].split(",")))

    @property
    def has_only_matrices(self):
        return all(len(term) == 2 for term in self.terms)

    def shape(self, term):
        return tuple(self.extents[index] for index in term)

    def results(self, einsum, operands):
        by_term = dict(zip(self.terms, operands, strict=True))
        return [einsum(each, *map(by_term.get, each.partition("->")[0].split(","))) for each in self.outputs]


def case(name, *outputs, size=None, **extents):
    indices = sorted(set("".join(outputs)) & set(string.ascii_letters))
    return Case(name, outputs, {index: extents.get(index, size) for index in indices})


def named(cases, names):
    """All of them if no name is given."""
    return [each for each in cases if each.name in names or not names]


def _by_matmul(subscripts, *operands):
    terms = subscripts.partition("->")[0].split(",")
    product = operands[0].T if terms[0][0] == terms[1][0] else operands[0]
    for operand in operands[1:]:
        product = da.matmul(product, operand)
    return product


def dask_methods(case):
    methods = {
        "opt_einsum": lambda *arguments: opt_einsum.contract(*arguments, backend="dask"),
        "da.einsum": lambda *arguments: da.einsum(*arguments, optimize=True),
    }
    return methods | ({"da.matmul": _by_matmul} if case.has_only_matrices else {})


def _random_on_gpu(seed, block_info):
    chunk = block_info[None]
    place = np.ravel_multi_index(chunk["chunk-location"], chunk["num-chunks"])
    return namespace(gpu=True).random.default_rng(int(seed << 20 | place)).random(chunk["chunk-shape"])


def resident_arrays(case, cuts=None):
    """Random operands, made on the workers. `cuts` gives chunks for each index; None leaves them to Dask.

    On GPU workers their chunks are CuPy's.
    """
    arrays = []
    for seed, term in enumerate(case.terms):
        chunks = "auto" if cuts is None else [math.ceil(case.extents[i] / cuts.get(i, 1)) for i in term]
        if on_gpus():
            outline = da.empty(case.shape(term), chunks=chunks)
            arrays.append(
                da.map_blocks(_random_on_gpu, seed, chunks=outline.chunks, meta=to_device(outline._meta, gpu=True))
            )
        else:
            arrays.append(da.random.default_rng(seed).random(case.shape(term), chunks=chunks))
    arrays = dask.persist(*arrays)
    distributed.wait(arrays)
    return arrays


def time_dask(client, case, method, arrays, timeout=None):
    einsum, wait = dask_methods(case)[method], partial(distributed.wait, timeout=timeout)
    return timed(client, lambda: dask.persist(*case.results(einsum, arrays)), wait)


def time_daskmap(client, case, operands, **options):
    return timed(client, lambda: dm.persist(*case.results(dm.einsum, operands), **options), lambda r: dm.wait(*r))


def screen(client, case, cuts):
    """One time for each of dask.array's methods. Some blow up on some chunks; those count as never finishing."""
    times, arrays = {}, None
    for method in dask_methods(case):
        arrays = arrays or resident_arrays(case, cuts)
        try:
            times[method] = time_dask(client, case, method, arrays, timeout=max(5, 3 * min([20, *times.values()])))
        except (TimeoutError, MemoryError, distributed.KilledWorker):
            times[method], arrays = math.inf, None
            client.restart()
    return times


def single_cuts(case):
    return [{index: parts} for index in case.extents for parts in (2, 4)]


def two_fastest(client, case, chunkings):
    """dask.array's finalists, each as its cuts and its method."""
    times = [(seconds, cuts, method) for cuts in chunkings for method, seconds in screen(client, case, cuts).items()]
    return [entry[1:] for entry in sorted(times, key=lambda entry: entry[0])[:2]]


def check_against_dask(case, arrays, operands, **options):
    """Both sides compute the same thing: their results agree along a random direction."""
    theirs = case.results(dask_methods(case)["opt_einsum"], arrays)
    for ours, expected in zip(dm.persist(*case.results(dm.einsum, operands), **options), theirs, strict=True):
        probe = np.random.default_rng(0).random(ours.shape[-1])
        expected = to_device((expected * to_device(probe, on_gpus())).sum(-1).compute(), gpu=False)
        np.testing.assert_allclose((ours @ probe).compute(), expected, rtol=1e-10)


def spell(cuts):
    return " ".join(f"{index}/{parts}" for index, parts in cuts.items())
