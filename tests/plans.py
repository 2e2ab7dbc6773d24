"""Looking inside plans, and planning within a budget that may be too tight."""

import daskmap as dm
from benchmarks.programs import advised_budget


def schedule_of(plan):
    return plan._summary.schedule


def labels_of(plan):
    return [step.label for step in plan._summary.steps]


def tasks_of(plan):
    return plan._compiled.graph.tasks


def plan_within(budget, *tensors, **options):
    """A plan and its budget: the one given, or else the one that its refusal advises."""
    try:
        return dm.plan(*tensors, memory=budget, **options), budget
    except dm.DoesNotFit as refusal:
        budget = advised_budget(refusal)
    return dm.plan(*tensors, memory=budget, **options), budget
