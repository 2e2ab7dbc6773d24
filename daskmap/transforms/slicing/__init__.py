"""Slicing across steps: rewrites a Program so that some of its steps run as chains, a block at a time.

In a tensor network any index may be sliced, even one that is summed halfway. In a sum of products, each product adds
into the result as it is made; a scalar of the whole sum takes a pass, since on each term it could overflow.

A tensor that is read under every permutation of its axes is made once for each read. So a dense (T) as one formula
takes six times the flops of a loop over i >= j >= k. With symmetry, a sixth of the tensor is held instead.
"""
