"""The kernels that compute one tile. They take and return NumPy or CuPy arrays, and know nothing of a cluster.

- `contraction` multiplies tiles, `linalg` factorises them, and `chain` runs several steps block by block.
- `formula` evaluates elementwise formulas and reductions, through the generated kernels of `loops` or through NumPy.
- `codegen` writes and compiles LLVM IR and CUDA C. A generated kernel does not check its arguments.
- `brgemm` and `transpose` are blocked for registers on a CPU, and for shared memory on a GPU.
- `fft`, `gemm_batch`, `indexing`, `scan`, `sparse`, `stencil`, `symmetry` and `tpp` each serve one family of
  operations.

On a GPU, no kernel does arithmetic through CuPy's ufuncs, which flush float32 denormals and differ from NumPy's in
places. They use `arithmetic` and `transpose.copy`. Arrays cross between the host and a GPU only in
`transfer.to_device`.
"""
