"""The layout of the vector that a fit adjusts."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.definition.priors import informative, normal_score
from hybriduq.hybrid.ode.definition.user_functions import Values, array_library
from hybriduq.hybrid.ode.equations import HybridEquations
from hybriduq.hybrid.ode.learned.embedding import EmbeddedNetwork


@dataclass(frozen=True)
class Unknowns:
    """What each of the K entries of the fitted vector stands for.

    The estimated initial values come first, experiment by experiment, and then the estimated
    parameters. Those are the m *mechanistic* entries. The rest are the network's weights, measured
    from its anchor.

    Attributes
    ----------
    spec
        The model.
    initial
        Shape ``(n_experiments, n_states)``. The known initial values, and guesses of the others.
    scales
        The estimated parameters, each with a magnitude for when its value is zero.
    network
        None for a purely mechanistic model, and before the network has been scaled.
    experiment_names
        The user's names for the experiments. Without them, they are numbered from zero.
    """

    spec: Specification
    initial: np.ndarray
    scales: dict[str, float]
    network: EmbeddedNetwork | None = None
    experiment_names: tuple[Hashable, ...] = ()

    @property
    def free_states(self) -> np.ndarray:
        """The positions of the states whose initial values are estimated."""
        return np.flatnonzero(self.spec.mask(self.spec.estimate))

    @property
    def initial_entries(self) -> np.ndarray:
        """Where the vector holds each initial value, of shape ``(n_experiments, n_free)``."""
        shape = len(self.initial), len(self.free_states)
        return np.arange(np.prod(shape)).reshape(shape)

    @property
    def n_initial(self) -> int:
        """The number of initial values in the vector."""
        return self.initial_entries.size

    @property
    def varying_entries(self) -> np.ndarray:
        """Where the vector holds the mean of each parameter that differs from run to run."""
        return np.array([self.names.index(name) for name in self.spec.varies], int)

    @property
    def names(self) -> list[str]:
        """The name of each mechanistic entry. A state's comes once for each experiment."""
        states = [self.spec.states[i] for i in self.free_states]
        return states * len(self.initial) + list(self.scales)

    @property
    def labels(self) -> list[str]:
        """`names`, with the experiment's after a state's if there are several experiments."""
        labels = self.names
        if len(self.initial) > 1:
            experiments = self.experiment_names or range(len(self.initial))
            for (index, _), entry in np.ndenumerate(self.initial_entries):
                labels[entry] += f"[{experiments[index]}]"
        return labels

    @property
    def limits(self) -> np.ndarray:
        """The lower and the upper bounds of the mechanistic entries, of shape ``(2, m)``."""
        return np.reshape([self.spec.limits(name) for name in self.names], (-1, 2)).T

    def usual_sizes(self, state_sizes: np.ndarray) -> np.ndarray:
        """Return a magnitude for each mechanistic entry. ``state_sizes`` is a solution's size."""
        usual = self.spec.by_state(state_sizes[:, 0]) | self.scales
        return np.array([usual[name] for name in self.names])

    def within_limits(self, vector: np.ndarray) -> np.ndarray:
        """Return the vector with each mechanistic entry held within its bounds."""
        entries, weights = np.split(vector, [len(self.names)])
        return np.append(entries.clip(*self.limits), weights)

    @property
    def priors(self) -> dict[int, Any]:
        """The prior of each entry that has one, by its position."""
        priors = informative(self.spec.priors)
        return {i: priors[name] for i, name in enumerate(self.names) if name in priors}

    def prior_residuals(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each prior's residual, and their derivatives, of shape ``(n_priors, K)``."""
        priors = self.priors
        residuals, slopes = np.zeros(len(priors)), np.zeros((len(priors), len(vector)))
        for row, (entry, prior) in enumerate(priors.items()):
            residuals[row], slopes[row, entry] = normal_score(prior, vector[entry])
        return residuals, slopes

    def silent(self, mechanistic: np.ndarray) -> np.ndarray:
        """Return the vector that begins with these entries, and whose network is silent."""
        n_weights = len(self.network.anchor) if self.network else 0
        return np.append(mechanistic[: len(self.names)], np.zeros(n_weights))

    def unpack(self, vector: Any) -> tuple[HybridEquations, Values, Any]:
        """Return the equations, the parameters and the initial values that a vector stands for."""
        xp = array_library(vector)
        entries = self.initial_entries
        initial = xp.asarray(self.initial.copy())
        initial[:, self.free_states] = vector[entries]

        rest = vector[entries.size :]
        parameters = self.spec.parameters | dict(zip(self.scales, rest, strict=False))
        weights = None
        if self.network:
            weights = rest[len(self.scales) :] + xp.asarray(self.network.anchor)
        return HybridEquations(self.spec, self.network, weights), parameters, initial

    def sensitivities(
        self,
        equations: HybridEquations,
        timeline: _solve.Timeline,
        p: Values,
        solution: _solve.Solution,
        names: Sequence[str],
        **options: Any,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `_solve.sensitivities` by these unknowns. ``options`` are its other arguments."""
        own: dict[str, Any] = {"free_states": self.free_states, "scales": self.scales}
        return _solve.sensitivities(equations, timeline, p, solution, names=names, **own | options)
