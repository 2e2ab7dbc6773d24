"""The candidate mappings of each step.

`candidates` lists a step's grids. Each has variants that keep an earlier step's copies (`reuse`), scatter shared tiles
more finely, or work in `rounds`. A stencil's rounds take 1, 2, 3, 4, 6, 8, 12, ... time steps, so the depth of its halo
is chosen like any other cut.

If a step has too many grids, indices that appear in the same tensors are cut as if they were one, starting with the
index that most later steps keep. If there are still too many, only round numbers of nodes and devices are listed. What
is left out keeps a lower bound.
"""
