"""One tile: arrays in and arrays out, NumPy or CuPy alike. Nothing here knows of a cluster."""
