"""Chooses which steps run as chains, and in what blocks.

`grouping` forms chains from the estimates of `estimate` and `halving`. `choose` lists sets of them, at first without
those that `streamed` finds would keep a tensor from streaming. `weigh` maps the program with each set, and with none.
"""
