"""Indexing, scans, windows, sorts and transforms in one program, against NumPy and the three invariants."""

import random
from functools import partial

import numpy as np
import pytest
from arrays import assert_same
from chain_programs import forced_chains, random_chain
from mixed_programs import STEPS, MixedProgram
from places import Place, slow_unless

import daskmap as dm

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(seed):
    program = MixedProgram(seed)
    place = Place(machine=dm.Machine(1 + seed % 2, 2 + seed % 3))
    # A random program may end with nothing to cut.
    place.check(program(dm.asarray(program.input), dm.asarray)[-1], program(program.input)[-1], spreads=False)


@pytest.mark.parametrize("seed", slow_unless(range(40), quick=range(6)))
def test_mixed_programs_match_numpy(seed):
    check(seed)


@pytest.mark.parametrize("seed", slow_unless(range(500, 580), quick=[512, 546, 579]))
def test_mixed_programs_run_in_any_blocks_of_a_chain(seed):
    with forced_chains(partial(random_chain, random=random.Random(seed))):
        check(seed)


@pytest.mark.parametrize("seed", slow_unless(range(10, 25), quick=[17]))
def test_mixed_programs_run_in_loops(seed):
    program = MixedProgram(seed, STEPS)
    expected = program(program.input)[-1]
    _, actual = dm.fori_loop(0, 2, lambda _, s: (s[0], program(s[0])[-1]), (program.input, np.zeros_like(expected)))
    assert_same(actual.compute(machine=dm.Machine(1, 2), spread=True), expected)
