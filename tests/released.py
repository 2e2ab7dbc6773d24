"""What the golden files of a release hold, and the script that writes them.

After a release, run this with that release installed: `python tests/released.py tests/golden/VERSION`. It uses only
public names, so that it also runs on earlier ones. The files are never written again.
"""

import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np
from arrays import sample
from sparse_cases import scattered
from stencil_answers import by_numpy

import daskmap as dm
from daskmap.cli import main
from daskmap.prepared import GemmBatch

PUBLIC_MODULES = ["daskmap", "daskmap.linalg", "daskmap.prepared", "daskmap.tpp", "daskmap.tensorly"]

A = sample((60, 40))
B = sample((40, 60))
BATCH_SIZES = [(3, 4, 5), (17, 9, 2), (1, 1, 1), (8, 0, 3), (20, 33, 16)]
BATCHES = {"real": ("float64", False), "complex-transposed": ("complex64", True)}
"""The dtype of each pickled batch, and whether its As and Bs are transposed."""


def batch_operands(dtype="float64", transposed=False):
    """Return the As and the Bs as they are stored, and their products."""
    a = [sample((m, k), dtype) for m, _, k in BATCH_SIZES]
    b = [sample((k, n), dtype, seed=1) for _, n, k in BATCH_SIZES]
    products = [x @ y for x, y in zip(a, b, strict=True)]
    if transposed:
        return [x.T.copy() for x in a], [y.T.copy() for y in b], products
    return a, b, products


def network():
    subscripts = "ij,jk,kl,lm->im"
    return dm.einsum(subscripts, A, B, A, B), np.einsum(subscripts, A, B, A, B)


def fused_chain():
    return dm.square(dm.matmul(A, B) / 4 + 1).sum(0), np.square(A @ B / 4 + 1).sum(0)


def moves():
    def program(xp, a, b):
        return xp.concatenate([xp.roll(a, 7, 0)[::2], b.T]).reshape(40, 90)

    return program(dm, dm.asarray(A), dm.asarray(B)), program(np, A, B)


def stencil():
    def update(u):
        return (u[-1, 0] + u[0, 1]) / 2

    return dm.stencil(update, A, 6, "periodic"), by_numpy(update, A, 6, "periodic")


def sparse_product():
    tensor, dense = scattered((30, 20, 10), 500)
    factors = sample((20, 4)), sample((10, 4))
    return dm.einsum("ijk,jr,kr->ir", tensor, *factors), np.einsum("ijk,jr,kr->ir", dense, *factors)


def batch():
    a, b, products = batch_operands()
    return dm.gemm_batch(a, b).data, dm.Ragged.pack(products).data


def factorisation():
    matrix = A.T @ A + np.eye(40)
    return dm.linalg.inv(matrix) @ B, np.linalg.inv(matrix) @ B


def product_in_rounds():
    made = dm.from_function(A.__getitem__, A.shape, A.dtype)
    return (made @ made.T).sum(1), (A @ A.T).sum(1)


PLANS = {
    network: {},
    fused_chain: {},
    moves: {"strategy": "greedy"},
    stencil: {},
    sparse_product: {},
    batch: {},
    factorisation: {"strategy": "flat"},
    product_in_rounds: {"memory": 16_000},
}
"""Functions that give a Tensor and NumPy's answer, each with the options of its plan."""


def interface_of(module_name):
    """Return the parameters of each public function and method, and None for any other public name."""
    module = importlib.import_module(module_name)
    members = {name: getattr(module, name) for name in module.__all__}
    for name, member in list(members.items()):
        if inspect.isclass(member) and not issubclass(member, Exception):
            attributes = [each for each in dir(member) if not each.startswith("_")]
            members |= {f"{name}.{each}": getattr(member, each) for each in attributes}
    return {name: _parameters_of(member) for name, member in members.items()}


def _parameters_of(member):
    if not callable(member) or (inspect.isclass(member) and issubclass(member, Exception)):
        return None
    parameters = inspect.signature(member).parameters.values()
    return [[each.name, each.kind.name, each.default is not each.empty] for each in parameters]


def write_golden_files(folder):
    folder.mkdir()
    interface = {name: interface_of(name) for name in PUBLIC_MODULES}
    (folder / "interface.json").write_text(json.dumps(interface) + "\n")

    for program, options in PLANS.items():
        tensor, _ = program()
        plan = dm.plan(tensor, into="client", machine=dm.Machine(2, 2), spread=True, **options)
        (folder / f"plan-{program.__name__}.json").write_text(plan.to_json())

    for name, (dtype, transposed) in BATCHES.items():
        a, b, _ = batch_operands(dtype, transposed)
        prepared = GemmBatch(a, b, transpose_a=transposed, transpose_b=transposed)
        prepared(a, b)
        (folder / f"batch-{name}.pickle").write_bytes(pickle.dumps(prepared))

    on_two_devices = {"machine": dm.Machine(1, 2), "spread": True}
    dm.asarray(A).T.persist(checkpoint=folder / "checkpoint.zarr", **on_two_devices)
    dm.persist(A, dm.sum(B), checkpoint=folder / "checkpoints.zarr", **on_two_devices)
    dm.matmul(B, A).to_zarr(folder / "result.zarr", **on_two_devices)

    with dm.local_cluster(2, 1) as client:
        main(["calibrate", client.scheduler.address, "-o", str(folder / "calibration.json")])


if __name__ == "__main__":
    write_golden_files(Path(sys.argv[1]))
