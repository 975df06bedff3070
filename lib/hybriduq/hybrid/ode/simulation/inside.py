"""Which points of a prediction lie where the network has seen data."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hybriduq.hybrid.ode import _ensemble
from hybriduq.hybrid.ode.definition.user_functions import Values
from hybriduq.hybrid.ode.equations import HybridEquations
from hybriduq.hybrid.ode.learned.committee import Committee
from hybriduq.hybrid.ode.simulation.prediction import FittedModel


def where_inside(fitted: FittedModel) -> Callable[..., Values]:
    """Return a function like `HybridEquations.observed`, whose only quantity is ``"inside"``."""
    network = fitted.unknowns.network
    assert network is not None
    if isinstance(network, Committee):
        vicinities = network.vicinities
    else:  # a single network does not fade out, so it has kept no record of where its data were
        misfit = fitted.misfit()
        extent = _ensemble.Extent.of(misfit, misfit.evaluate(fitted.vector))
        vicinities = extent.vicinities(extent.reaches())

    def inside(equations: HybridEquations, t: Any, y: Any, p: Values) -> Values:
        x = equations.features(t, equations.physical(y), p)
        by_branch = [
            vicinity.contains(x[:, branch.seen])
            for vicinity, branch in zip(vicinities, network.branches, strict=True)
        ]
        return {"inside": np.all(by_branch, axis=0)}

    return inside
