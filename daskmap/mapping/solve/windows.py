"""Has Z3 solve a few steps at a time again, exactly, while the others keep their mappings.

Where memory binds, a step can get faster only if others give way: one drops a kept copy, another scatters its result
more finely, a third takes more rounds. Prices for memory miss such trades, and a whole program is too much for Z3.
So a *window* has a run of steps that would gain, and the steps that hold memory meanwhile and could hold less.
"""

from collections.abc import Sequence

import numpy as np

from daskmap.mapping.progress import track
from daskmap.mapping.solve import smt
from daskmap.mapping.solve.problem import TOLERANCE, Assignment, Problem, Term, merge_terms
from daskmap.program.lifetimes import overlap_in_time

WINDOW_WIDTH = 8
"""How many candidates of each step Z3 can weigh in a window."""
_RUN_STEPS = 5
_HOLDING_STEPS = 5
_RLIMIT = 100_000
"""The limit on Z3's work in one window."""


def improve_in_windows(problem: Problem, start: Assignment, most_windows: int) -> Assignment:
    """Return an assignment that fits, as `start` does, and costs no more."""
    best = start
    for run in track("Z3 is solving windows of steps", _promising_runs(problem, start)[:most_windows]):
        window = sorted({*run, *_holders(problem, best, run)})
        part = fix_others(problem, best, window)
        present_cost = part.cost(tuple(best[variable] for variable in window))
        verdict = smt.minimise(part, part.costs, present_cost * (1 - TOLERANCE), _RLIMIT)
        if verdict.best is not None:
            changed = dict(zip(window, verdict.best, strict=True))
            trial = tuple(changed.get(variable, value) for variable, value in enumerate(best))
            if problem.fits(trial):
                best = trial
    return best


def _promising_runs(problem: Problem, assignment: Assignment) -> list[range]:
    """Return runs of variables that would gain if they had the memory, those with most to gain first."""
    gains = np.zeros(len(assignment))
    for variable in range(len(assignment)):
        costs = problem.cost_by_value(variable, assignment)
        gains[variable] = costs[assignment[variable]] - costs.min()
    runs = [range(start, min(start + _RUN_STEPS, len(gains))) for start in range(0, len(gains), _RUN_STEPS)]
    promising = [run for run in runs if gains[run].sum() > TOLERANCE * problem.cost(assignment)]
    return sorted(promising, key=lambda run: -gains[run].sum())


def _holders(problem: Problem, assignment: Assignment, run: range) -> list[int]:
    """Return the variables outside a run that could free most memory during it."""
    savings = np.zeros(len(assignment))
    for load in problem.loads:
        if overlap_in_time(load.during, run):
            for variable in load.scope:
                savings[variable] += load.at(assignment) - load.along(variable, assignment).min()
    savings[run] = 0
    largest = np.argsort(-savings, kind="stable")[:_HOLDING_STEPS]
    return largest[savings[largest] > 0].tolist()


def fix_others(problem: Problem, assignment: Assignment, window: Sequence[int]) -> Problem:
    """Return the problem of the window's variables, in which all others keep their assigned values."""
    numbers = {variable: number for number, variable in enumerate(window)}

    def project(terms: Sequence[Term]) -> list[Term]:
        projected = []
        for term in terms:
            if scope := tuple(numbers[variable] for variable in term.scope if variable in numbers):
                key = tuple(slice(None) if variable in numbers else assignment[variable] for variable in term.scope)
                projected.append(Term(scope, term.table[key], term.during))
        return projected

    sizes = tuple(problem.sizes[variable] for variable in window)
    loads = project(problem.loads)
    fixed_loads = [load for load in problem.loads if numbers.keys().isdisjoint(load.scope)]
    fixed_usage = problem.usage(assignment, fixed_loads)
    # Among moments at which the same loads of the window are on, only the fullest can overflow first.
    fullest: dict[tuple[bool, ...], int] = {}
    for moment in np.argsort(fixed_usage, kind="stable").tolist():
        fullest[tuple(moment in load.during for load in loads)] = moment
    for moment in fullest.values():
        loads.append(Term((0,), np.full(sizes[0], fixed_usage[moment]), range(moment, moment + 1)))
    return Problem(sizes, merge_terms(project(problem.costs)), loads, problem.capacity)
