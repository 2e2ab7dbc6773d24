"""A `GemmBatch` that release 0.2.0 pickled looks for its class here."""

from daskmap.api.batches.prepared import GemmBatch

__all__ = ["GemmBatch"]
