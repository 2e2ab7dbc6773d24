"""Finishes an instruction list: frees each result after its last use, and lays the bodies of loops out flat."""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace

from daskmap.lowering.graph import TaskId
from daskmap.lowering.instructions import Drop, Instruction, Loop, Repeat, Run, Send, Start, Transfer, Wait
from daskmap.program.lifetimes import last_uses


@dataclass(frozen=True, slots=True)
class _Nest:
    """A loop with its body, which the instructions around it see as one."""

    loop: Loop
    body: Sequence["Instruction | _Nest"]
    repeat: Repeat

    @property
    def states(self) -> list[TaskId]:
        return [carry.state for carry in self.repeat.carries]

    @property
    def handed_on(self) -> list[TaskId]:
        """The results that the end of a trip reads."""
        test = [] if self.repeat.test is None else [self.repeat.test]
        return [carry.following for carry in self.repeat.carries] + test

    @property
    def invariants(self) -> list[TaskId]:
        """The results from before the loop that every trip reads."""
        own = set(self.states).union(*map(_results_made, self.body))
        used = [number for each in self.body for number in _results_used(each)]
        return [number for number in dict.fromkeys(used + self.handed_on) if number not in own]


def with_drops(written: Sequence[Instruction], results: Container[TaskId]) -> list[Instruction]:
    """Return the instructions with each loop's length, and a `Drop` after the last use of all but the `results`."""
    bodies: list[list[Instruction | _Nest]] = [[]]
    loops = []
    for instruction in written:
        if isinstance(instruction, Loop):
            loops.append(instruction)
            bodies.append([])
        elif isinstance(instruction, Repeat):
            body = bodies.pop()
            bodies[-1].append(_Nest(loops.pop(), body, instruction))
        else:
            bodies[-1].append(instruction)
    return _flatten(bodies[0], results)


def _flatten(
    block: Sequence[Instruction | _Nest], kept: Container[TaskId], at_hand: Collection[TaskId] = ()
) -> list[Instruction]:
    """Return a block's instructions and drops. Those of the results `at_hand` that it never reads are dropped first."""
    unused, *dropped_after = last_uses([at_hand, *map(_results_used, block)], kept)
    instructions: list[Instruction] = [Drop(tuple(unused))] if unused else []
    for each, dropped in zip(block, dropped_after, strict=True):
        instructions += _flatten_loop(each) if isinstance(each, _Nest) else [each]
        if dropped:
            instructions.append(Drop(tuple(dropped)))
    return instructions


def _flatten_loop(nest: _Nest) -> list[Instruction]:
    """Return a loop's instructions. A trip drops the old state once it has read it, and keeps the invariants."""
    invariants = set(nest.invariants)
    body = _flatten(nest.body, kept=invariants.union(nest.handed_on), at_hand=nest.states)
    dropped = tuple(number for number in dict.fromkeys(nest.handed_on) if number not in invariants)
    return [replace(nest.loop, length=len(body) + 1), *body, replace(nest.repeat, dropped=dropped)]


def _results_made(each: Instruction | _Nest) -> tuple[TaskId, ...]:
    match each:
        case Run(number) | Start(number) | Send(Transfer(number)):
            return (number,)
        case Wait(numbers):
            return numbers
    return ()


def _results_used(each: Instruction | _Nest) -> tuple[TaskId, ...]:
    """Return the results that an instruction reads or makes."""
    match each:
        case Run(_, task) | Start(_, task) | Send(_, task):
            return *task.inputs, *_results_made(each)
        case _Nest(loop):
            test = () if loop.test is None else (loop.test,)
            return *each.states, *each.invariants, *test
    return _results_made(each)
