"""How much memory a call takes in this process."""

import tracemalloc


def with_peak(function):
    """Its result, and the most bytes that it held at once."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
