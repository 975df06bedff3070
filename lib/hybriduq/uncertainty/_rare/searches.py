"""Two searches on the surrogate: for the θ of the bounds, and for the likeliest failure."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from hybriduq.uncertainty._rare.estimate import NEGLIGIBLE
from hybriduq.uncertainty._rare.training_set import TrainingSet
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
SCANNED, STEPS = 8, 0.5 ** np.arange(1, 9)
#: It also starts from the θ of up to this many runs whose margin lies below what the surrogate
#: expects at all those points, and as many above.
RIVALS = 3
#: A relative change of the probability that is not worth pursuing.
SLACK = 1e-3
#: The step in z for the surrogate's gradient. A shorter one would see its round-off.
GRADIENT_STEP = 1e-3


class Extremes(NamedTuple):
    """What a search of the box found."""

    thetas: list[Array]  #: where the surrogate fails most often, and where least
    gain: float  #: the most by which the logarithm of a bound has changed from its start
    rivals: Array  #: (n, k), the θ of runs that the known extremes cannot explain


def extreme_thetas(training: TrainingSet, mixtures: list[Mixture], starts: list[Array]) -> Extremes:
    """Search the surrogate for the θ of the bounds.

    The ``mixtures`` cover the failures at the ``starts``, which are the best guesses so far.
    """
    k = training.space.k
    mixture = Mixture.join((1, each) for each in mixtures)
    scales = np.maximum(mixture.scales, 1)
    stretched = [(1.0, Mixture(mixture.shares, by * mixture.means, scales)) for by in STRETCHES]
    size = int(np.clip(SAMPLE_WORK // k, *SAMPLE_SIZES))
    z, weights = Mixture.join(stretched).draw(size, training.rng)

    def log_probability(theta: Array) -> float:
        log_chances = special.log_ndtr(-training.margin_at(theta)(z) / BLUR)
        return special.logsumexp(log_chances, b=weights)

    scanned = np.vstack([*starts, scan_points(k, SCANNED)])
    rivals = _rival_thetas(training, scanned)
    climb = Climb(np.vstack([scanned, rivals]), STEPS, SLACK)
    while len(climb.wanted):
        climb.tell(both_sides(np.array([log_probability(theta) for theta in climb.wanted])))

    # The first two points are the starts, of the first and of the second goal.
    values = np.minimum(climb.values, -np.log(NEGLIGIBLE))
    gains = values.max(axis=0) - values.diagonal()
    return Extremes(list(climb.theta[climb.values.argmax(axis=0)]), gains.max(), rivals)


def _rival_thetas(training: TrainingSet, scanned: Array) -> Array:
    """Return the θ of the runs whose margins lie furthest outside what the ``scanned`` θ give.

    A narrow peak in the box falls between the scanned points, but not between the many runs. A run
    on it shows the peak even where it does not fail, and even if the surrogate smooths it away.
    """
    z, theta, margins = training.learnt_runs()
    expected = np.array([training.margin_at(each)(z) for each in scanned])
    is_new = ~(theta[:, None] == scanned).all(axis=2).any(axis=1)
    rivals = []
    for excess in expected.min(axis=0) - margins, margins - expected.max(axis=0):
        furthest = np.argsort(-excess * is_new, kind="stable")[:RIVALS]
        rivals += [row for row in furthest if is_new[row] and excess[row] > BLUR]
    return np.unique(theta[rivals], axis=0)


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
