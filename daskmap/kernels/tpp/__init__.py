"""Tensor Processing Primitives (Georganas et al., SC 2021). `daskmap.tpp` is their public face."""
