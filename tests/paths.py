"""Where the tests find their files."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
GOLDEN = ROOT / "tests" / "golden"
STAND_INS = ROOT / "tests" / "standins"
DATA = ROOT.parent / "shared" / "data"


def data_lines(name):
    """The lines of a public data file as test parameters, or one skipped parameter if it is absent."""
    if not (DATA / name).exists():
        return [pytest.param("", marks=pytest.mark.skip(reason=f"{DATA} is absent"))]
    return [line for line in (DATA / name).read_text().splitlines() if line and not line.startswith("#")]
