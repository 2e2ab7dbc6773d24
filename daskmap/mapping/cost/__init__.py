"""The cost model: the predicted time, bytes and memory of a mapping."""
