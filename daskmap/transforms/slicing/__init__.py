"""Slicing across steps: rewrites a Program so that some of its steps run as chains, a block at a time."""
