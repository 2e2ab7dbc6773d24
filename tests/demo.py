"""What the demo, examples/mp2.py, must print wherever it runs."""

import re

import pytest


def assert_mp2_crossed_nodes(printed, devices):
    assert f"Plan for 2 nodes × {devices // 2} device" in printed, printed
    energy = re.search(rf"energy +(\S+) hartree, on {devices} devices", printed)
    assert float(energy[1]) == pytest.approx(-0.2040199672, abs=1e-9)
    assert re.search(r"between nodes +([1-9][\d,]*) +\1\n", printed)
