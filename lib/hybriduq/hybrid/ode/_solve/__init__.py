"""The solvers. Each is a function of its arguments, and remembers nothing between calls.

All take the equations, a `Timeline` of the experiments, and the parameters by name.

- `solve` returns one `Solution`, for a fit or a prediction, and `sensitivities` its derivatives.
- `Course` solves one experiment for many parameter values.
- `solve_with_gradients` works on tensors, for Adam.

Each raises `SimulationError`, with the reason, if there is no solution.
"""

from hybriduq.hybrid.ode._solve.backpropagation import solve_with_gradients
from hybriduq.hybrid.ode._solve.capacity import check_fit, check_weights
from hybriduq.hybrid.ode._solve.collocation import TOLERANCE, solve
from hybriduq.hybrid.ode._solve.course import Course, with_steps
from hybriduq.hybrid.ode._solve.derivatives import ChainRule, sensitivities
from hybriduq.hybrid.ode._solve.differences import linearize
from hybriduq.hybrid.ode._solve.radau import Solution
from hybriduq.hybrid.ode._solve.safeguards import SimulationError, state_sizes
from hybriduq.hybrid.ode._solve.timeline import Timeline, lay_out

__all__ = [
    "TOLERANCE",
    "ChainRule",
    "Course",
    "SimulationError",
    "Solution",
    "Timeline",
    "check_fit",
    "check_weights",
    "lay_out",
    "linearize",
    "sensitivities",
    "solve",
    "solve_with_gradients",
    "state_sizes",
    "with_steps",
]
