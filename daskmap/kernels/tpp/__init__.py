"""Implements Tensor Processing Primitives (Georganas et al., SC 2021). `daskmap.tpp` exports the public names."""
