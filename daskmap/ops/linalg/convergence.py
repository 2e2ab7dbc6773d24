"""The check with which an iteration ends."""

from daskmap.kernels.linalg.convergence import CheckConverged
from daskmap.ops.linalg.steps import StepBuilder
from daskmap.program.op import Role
from daskmap.program.values import View


def check_converged(view: View, error: View, tolerance: float, message: str) -> View:
    """Return the view's elements. The run raises `LinAlgError` unless the 0-d `error` is within the tolerance."""
    step = StepBuilder("check convergence", view.dtype)
    axes = [step.index(extent, Role.PARALLEL) for extent in view.shape]
    step.read(view, *axes)
    step.read(error)
    step.write(*axes)
    (checked,) = step.finish(CheckConverged(tolerance, message))
    return checked
