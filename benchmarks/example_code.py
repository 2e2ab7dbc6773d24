"""The examples' own code, so that what is measured and tested is what a newcomer reads."""

import runpy
from pathlib import Path


def example(name, run_name=None):
    """Its names. No module holds them, so its functions reach workers by value."""
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"), run_name=run_name)
