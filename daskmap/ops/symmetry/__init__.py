"""Operations on symmetric tensors. They infer each result's structure, and build Ops on the stored tensors.

`identities` finds the permutations of a sum or a product, and `nodes` puts off its Ops until those are known. `steps`
then builds one Op for several terms. Terms that lie as the result does, and all other elementwise work, take the dense
Ops. A small tensor has no phases, so only a step's result is cut, along its last axis.

`program/symmetry` describes the stored tensors, and `kernels/symmetry` has their kernels.
"""
