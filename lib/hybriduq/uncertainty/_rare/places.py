"""Two searches on the surrogate: for the θ of the bounds, and for the likeliest failure."""

from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from hybriduq.uncertainty._rare.logbook import Logbook
from hybriduq.uncertainty.box import Climb, both_sides, scan_points
from hybriduq.uncertainty.importance import Mixture
from hybriduq.uncertainty.space import Array

#: At another θ the failures lie in much the same directions, but nearer or further. So one sample
#: serves the whole box, if the importance density's means are stretched by these factors.
STRETCHES = (0.5, 0.75, 1.0, 1.3)
#: That sample's size times the number of intervals, and its least and greatest size.
SAMPLE_WORK, SAMPLE_SIZES = 8192, (512, 2048)
#: A point counts as failed by degrees, over this width of the surrogate's margin, whose usual size
#: is one. Otherwise a small step in θ would often change nothing.
BLUR = 0.03
#: The corners and the inner points from which the search of the box starts, and its steps.
SCANNED, STEPS = 8, 0.5 ** np.arange(1, 7)
#: A relative change of the probability that is not worth pursuing.
SLACK = 1e-3
#: The step in z for the surrogate's gradient. A shorter one would see its round-off.
GRADIENT_STEP = 1e-3


def extreme_thetas(logbook: Logbook, mixtures: list[Mixture], starts: list[Array]) -> list[Array]:
    """Return the θ at which the surrogate fails most often, and the θ at which it fails least.

    The ``mixtures`` cover the failures at the ``starts``, which are the best guesses so far.
    """
    k = logbook.space.k
    mixture = Mixture.join((1, each) for each in mixtures)
    scales = np.maximum(mixture.scales, 1)
    stretched = [(1.0, Mixture(mixture.shares, by * mixture.means, scales)) for by in STRETCHES]
    size = int(np.clip(SAMPLE_WORK // k, *SAMPLE_SIZES))
    z, weights = Mixture.join(stretched).draw(size, logbook.rng)

    def log_probability(theta: Array) -> float:
        log_chances = special.log_ndtr(-logbook.margin_at(theta)(z) / BLUR)
        return special.logsumexp(log_chances, b=weights)

    climb = Climb(np.vstack([*starts, scan_points(k, SCANNED)]), STEPS, SLACK)
    while len(climb.wanted):
        climb.tell(both_sides(np.array([log_probability(theta) for theta in climb.wanted])))
    return list(climb.theta[climb.values.argmax(axis=0)])


def design_point(margin: Callable[[Array], Array], starts: list[Array]) -> Array:
    """Return the z nearest to the origin at which the surrogate fails, or else the first start."""

    def depth(z: Array) -> Array:
        return -margin(z[None])

    def depth_gradient(z: Array) -> Array:
        steps = GRADIENT_STEP * np.eye(len(z))
        return (margin(z - steps) - margin(z + steps)) / (2 * GRADIENT_STEP)

    found = [
        optimize.minimize(
            lambda z: (0.5 * z @ z, z),
            start,
            jac=True,
            method="SLSQP",
            constraints={"type": "ineq", "fun": depth, "jac": depth_gradient},
            tol=GRADIENT_STEP,
        )
        for start in starts
    ]
    return min([each.x for each in found if each.success] or starts[:1], key=np.linalg.norm)
