"""Formats sizes, times, shapes and counts for messages and tables."""

from collections.abc import Sequence


def format_bytes(count: float) -> str:
    """Return a size in binary units, such as "1.50 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 1024 or unit == "PiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{_format_three_digits(count)} {unit}"


def format_seconds(seconds: float) -> str:
    """Return a time in s, ms or µs, such as "12.5 ms"."""
    if seconds >= 1:
        return f"{_format_three_digits(seconds)} s"
    if seconds >= 1e-3:
        return f"{_format_three_digits(seconds * 1e3)} ms"
    return f"{_format_three_digits(seconds * 1e6)} µs"


def _format_three_digits(value: float) -> str:
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def format_shape(shape: Sequence[int]) -> str:
    """Return a shape as "3 × 4", or "scalar" if it has no axes."""
    return " × ".join(map(str, shape)) or "scalar"


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun, such as "1 axis" or "1,024 tiles". The plural adds an s by default."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"
