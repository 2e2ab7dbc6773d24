"""Prints what the installed CuPy has, as the stand-in's `names.json` holds it. It needs no GPU.

Run it from outside this folder, so that `cupy` is the real one: `python - < list_cupy.py > cupy/names.json`.
"""

import json

import cupy


def public(owner):
    return sorted(name for name in dir(owner) if not name.startswith("_"))


def constants(module):
    return {name: getattr(module, name) for name in public(module) if type(getattr(module, name)) is int}


owners = {
    "cupy": cupy, "ndarray": cupy.ndarray, "linalg": cupy.linalg, "cuda": cupy.cuda, "runtime": cupy.cuda.runtime,
    "cublas": cupy.cuda.cublas, "Stream": cupy.cuda.Stream, "Event": cupy.cuda.Event, "Device": cupy.cuda.Device,
}  # fmt: skip
ufuncs = {name: getattr(cupy, name) for name in public(cupy)}
tables = {
    "names": {name: " ".join(public(owner)) for name, owner in owners.items()},
    "loops": {name: " ".join(each.types) for name, each in ufuncs.items() if isinstance(each, cupy.ufunc)},
    "runtime": {name: value for name, value in constants(cupy.cuda.runtime).items() if name.startswith("CUDA_")},
    "cublas": constants(cupy.cuda.cublas),
}
print(json.dumps({"version": cupy.__version__} | tables, indent=1))
