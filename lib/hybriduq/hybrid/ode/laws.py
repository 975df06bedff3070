"""From a learned term to a rate law: formulas are screened, refitted to the data, and ranked.

1. The fit is linearised in the term's values, and a family of formulas is screened in it.
2. The best few take the network's place, and are refitted through the balances.
3. The leader is closer to the truth than the network was, in its trajectories and in its estimate
   of the noise. So both steps are repeated about the leader, until it stays the same.

A refit's score is its deviance, -2 ln(likelihood), plus a charge for its constants and for unusual
factors. `_laws.shortlist` explains the charge.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd
from scipy.special import softmax

from hybriduq.covariance import variance_inflation
from hybriduq.hybrid.ode import _laws
from hybriduq.hybrid.ode._laws.forms import SYMBOLS
from hybriduq.hybrid.ode._solve import SimulationError
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.hybrid.ode.estimation import mixed_effects
from hybriduq.hybrid.ode.estimation.fitting import Outcome
from hybriduq.hybrid.ode.estimation.misfit import Evaluation, Misfit
from hybriduq.hybrid.ode.inference.laplace import LaplacePosterior, laplace_posterior
from hybriduq.hybrid.ode.learned.committee import Committee
from hybriduq.hybrid.ode.learned.scaling import ROUND_OFF
from hybriduq.hybrid.ode.simulation.prediction import FittedModel

#: The most rounds, the candidates that each refits, and those of the last, which fill the table.
EFFORT = 4, 3, 5
#: The same if the network has other terms, which makes each refit many times slower.
EFFORT_BESIDE_NETWORK = 2, 1, 3
N_SCREENED = 10  # the candidates that are kept, in case some cannot be solved
#: Residuals below this share of a column's values no longer count, as they may be the solver's.
EXACT = 1e-4
#: Under relative noise, no value is trusted to better than this share of its column's noise.
LEAST_WEIGHTING = 0.05
#: A rival is behind if its information criterion is worse by this much: odds of 20 to 1.
#: One with more constants has been charged for them, and needs only the second margin.
CLEAR_GAP, CLEAR_GAP_IF_LARGER = 6.0, 2.0
#: A law is worse than the network if Akaike's criterion prefers the network by this much.
NETWORK_GAP = 10.0
#: A rival that is less probable than this would hardly move a 95% band, and is left out of it.
LEAST_PROBABILITY = 0.005

BEST = "fits best"
TIED = "the data cannot tell these apart"
LARGER = "fits too, with more constants"
WORSE = "worse than the network"


@dataclass(frozen=True)
class _Fitted:
    """The hybrid, or a model with a law, at the ``point`` that fits best."""

    misfit: Misfit
    point: Evaluation
    posterior: LaplacePosterior


@dataclass(frozen=True)
class _Refit:
    """A candidate, the ``outcome`` of its refit, and that fit's ``deviance``."""

    candidate: _laws.Candidate
    outcome: Outcome
    deviance: float
    penalty: float

    @property
    def n_constants(self) -> int:
        return len(self.candidate.constants)

    @property
    def score(self) -> float:
        return self.deviance + self.penalty + self.candidate.complexity


class _Contest:
    """One round, in which all candidates are judged with the noise of a ``reference`` model.

    ``noise`` is each column's SD if that was given, and otherwise NaN.
    """

    def __init__(
        self,
        target: _laws.Target,
        hybrid: _Fitted,
        reference: _Fitted,
        noise: np.ndarray,
        alpha: float,
    ) -> None:
        self.target, self.reference, self.noise, self.alpha = target, reference, noise, alpha
        measured = hybrid.misfit.measurements
        self.least_noise = EXACT * measured.rms(measured.values)

        sd = measured.noise_sd(reference.posterior.noise_parts, reference.point.residuals)
        sd = np.hypot(sd, self.least_noise[measured.output])
        is_estimated = np.isnan(noise)[measured.output]
        sd = np.maximum(sd, is_estimated * LEAST_WEIGHTING * measured.rms(sd)[measured.output])
        self.measured = measured.weighted_by(sd)
        self.misfit = replace(hybrid.misfit, measurements=self.measured)

        # What even the network leaves autocorrelated is no fresh evidence in each row.
        rho = np.minimum(hybrid.posterior.autocorrelation, reference.posterior.autocorrelation)
        self.redundancy = variance_inflation(rho)
        sd *= np.sqrt(self.redundancy)[measured.output]
        self.linear = _laws.linearised_fit(target, reference.misfit, reference.point, sd, alpha)

    def screen(self, starts: Sequence[_laws.Candidate]) -> list[_laws.Candidate]:
        """Return the most promising laws. A feature that never varied takes no part."""
        anchors = [self.linear.anchors[name] for name in self.target.features]
        values = dict(zip(SYMBOLS, anchors, strict=False))
        varied = {s: x for s, x in values.items() if np.ptp(x) > ROUND_OFF * np.abs(x).max()}
        return _laws.screen(_laws.Family(varied), self.linear, starts, count=N_SCREENED)

    def rms(self, residuals: np.ndarray) -> np.ndarray:
        """Return each column's weighted root mean squared residual."""
        return np.hypot(self.measured.rms(residuals / self.measured.weighting), self.least_noise)

    def deviance(self, residuals: np.ndarray) -> float:
        """Return -2 ln(likelihood) up to a constant, with unknown noise at its likeliest."""
        rms = self.rms(residuals)
        of_one_value = np.where(np.isnan(self.noise), np.log(rms**2), (rms / self.noise) ** 2)
        return float(of_one_value @ (self.measured.counts / self.redundancy))

    def refit(self, candidate: _laws.Candidate) -> _Refit | None:
        """Refit the model with a law, or return None if its equations cannot be solved."""
        unknowns, constants = self.misfit.unknowns, candidate.constants
        spec = self.target.in_model(unknowns.spec, candidate.form.template, constants)
        sizes = {
            name: abs(spec.parameters[name]) or 1.0 for name in spec.estimate[-len(constants) :]
        }
        network = self.target.rest if spec.has_network else None
        misfit = self.misfit.changed(spec=spec, scales=unknowns.scales | sizes, network=network)

        n_entries, n_weights = len(unknowns.names), len(network.anchor) if network else 0
        moved = self.linear.origin + self.linear.response @ candidate.values
        for others in (moved, self.reference.point.vector):  # the linearisation may overshoot
            mechanistic = others[:n_entries].clip(*unknowns.limits)
            weights = others[len(others) - n_weights :]
            vector = np.concatenate([mechanistic, [*constants.values()], weights])
            near = replace(self.reference.point, vector=vector)
            if not (start := misfit.try_evaluate(vector, near)):
                continue
            with suppress(SimulationError):
                trained = _laws.refit(misfit, start, self.noise, self.alpha)
                outcome = Outcome(trained, laplace_posterior(trained, np.isfinite(self.noise)))
                weights = trained.fit.parameters[len(misfit.unknowns.names) :]
                penalty = 2 * self.alpha * weights @ weights
                return _Refit(candidate, outcome, self.deviance(trained.fit.residuals), penalty)
        return None


def rank_laws(
    fitted: FittedModel,
    term: str,
    features: Sequence[str] | None,
    *,
    structure: Specification,
    noise: np.ndarray,
    effective_weights: float,
    as_model: Callable[[Specification, Outcome], Any],
) -> pd.DataFrame:
    """Return the table of `HybridODE.formulas`.

    Parameters
    ----------
    fitted
        The hybrid.
    term
        The term to find a law for.
    features
        What the law may depend on, or None for what the term's network sees.
    structure
        The model as the user described it.
    noise
        Each column's SD if that was given, and otherwise NaN.
    effective_weights
        How many of the network's weights the data determine.
    as_model
        Makes a `HybridODE` of a description and its fit.
    """
    network, alpha = _laws.anchored(fitted, effective_weights)
    target = _laws.Target.named(term, features, fitted.unknowns.spec, network)
    hybrid = _solved(fitted, network)
    contest, refits = _hold_rounds(target, hybrid, noise, alpha)

    network_criterion = contest.deviance(hybrid.point.residuals) + 2 * effective_weights
    remarks = _remarks(refits, network_criterion, len(hybrid.point.residuals))
    if set(remarks) == {WORSE}:
        warn(
            f"No formula for {target.term!r} fits as well as the network. The law may be of "
            "another kind or need other features, or the network may make up for a fault in the "
            "balances.",
            stacklevel=4,
        )

    formulas, models, misfits = [], [], []
    for refit in refits:
        outcome, unknowns = refit.outcome, refit.outcome.trained.misfit.unknowns
        law = unknowns.spec.laws[-1]
        _, p, _ = unknowns.unpack(outcome.trained.fit.parameters)
        constants = {symbol: float(p[law.names[symbol]]) for symbol in refit.candidate.constants}
        if fitted.run_to_run:
            spec = target.in_model(fitted.unknowns.spec, law.template, constants)
            outcome = _with_spread(outcome, spec, fitted, noise)
        formulas.append(law.text({law.names[symbol]: constants[symbol] for symbol in constants}))
        models.append(as_model(target.in_model(structure, law.template, constants), outcome))
        ratios = contest.rms(outcome.trained.fit.residuals) / contest.rms(hybrid.point.residuals)
        misfits.append(np.exp(np.mean(np.log(ratios))))
    return pd.DataFrame(
        {
            "formula": pd.Series(formulas, dtype=object),
            "constants": [refit.n_constants for refit in refits],
            "misfit": misfits,
            "score": [refit.score - refits[0].score for refit in refits],
            "remark": remarks,
            "model": models,
        }
    )


def rivals_by_row(scores: pd.Series) -> list[dict[int, float]]:
    """Return for each law the others' probabilities by row, which go with exp(-score / 2)."""
    probabilities = dict(enumerate(softmax(-scores.to_numpy() / 2).tolist()))
    rivals = {row: share for row, share in probabilities.items() if share >= LEAST_PROBABILITY}
    return [{row: rivals[row] for row in rivals if row != own} for own in probabilities]


def _with_spread(
    outcome: Outcome, spec: Specification, hybrid: FittedModel, noise: np.ndarray
) -> Outcome:
    """Add the variation between runs to a law's fit. What the hybrid left open is held."""
    assert hybrid.run_to_run is not None
    entries = mixed_effects.poorly_determined(hybrid.unknowns, hybrid.vector, hybrid.uncertainty)
    open_names = {hybrid.unknowns.names[entry] for entry in entries}
    names = outcome.trained.misfit.unknowns.names
    held = [entry for entry, name in enumerate(names) if name in open_names]
    return mixed_effects.with_spread(outcome, spec, hybrid.run_to_run.deviations, noise, held)


def _solved(fitted: FittedModel, network: Committee) -> _Fitted:
    """Solve the hybrid. A parameter that differs from run to run keeps each run's deviation."""
    spec, experiments = fitted.unknowns.spec, fitted.used_experiments
    if fitted.run_to_run:
        experiments = mixed_effects.carrying(experiments, spec, fitted.run_to_run.deviations)
        spec = mixed_effects.with_deviations_as_inputs(spec)
    unknowns = replace(fitted.unknowns, spec=spec, network=network)
    misfit = Misfit.of(unknowns, experiments)
    vector = unknowns.silent(fitted.estimates)
    rough = misfit.evaluate(vector)  # this tells how accurate a solution is worth having
    return _Fitted(misfit, misfit.evaluate(vector, near=rough), fitted.uncertainty)


def _hold_rounds(
    target: _laws.Target, hybrid: _Fitted, noise: np.ndarray, alpha: float
) -> tuple[_Contest, list[_Refit]]:
    """Return the last round, and its refits with the best first."""
    has_other_terms = target.in_model(hybrid.misfit.unknowns.spec, "0", {}).has_network
    most_rounds, n_refits, n_rows = EFFORT_BESIDE_NETWORK if has_other_terms else EFFORT
    reference, leader = hybrid, None
    candidates: list[_laws.Candidate] = []
    for rounds_left in reversed(range(most_rounds)):
        contest = _Contest(target, hybrid, reference, noise, alpha)
        candidates = contest.screen(starts=[leader, *candidates] if leader else [])
        refits: list[_Refit] = []
        for candidate in candidates:
            if refit := contest.refit(candidate):
                refits = sorted([*refits, refit], key=lambda each: each.score)
            has_stayed = bool(refits and leader and refits[0].candidate.form == leader.form)
            if len(refits) >= (n_rows if has_stayed or not rounds_left else n_refits):
                break
        if not refits:
            raise SimulationError(
                f"The balances cannot be solved with any of the formulas for {target.term!r}."
            )
        if has_stayed:
            break
        leader, outcome = refits[0].candidate, refits[0].outcome
        reference = _Fitted(outcome.trained.misfit, outcome.trained.end, outcome.posterior)
    return contest, refits


def _remarks(refits: Sequence[_Refit], network_criterion: float, n_values: int) -> list[str]:
    """Say which laws are worse than the network, and which of the others are as good as the first.

    A rival is not ruled out just because its form is unusual. Nor is a larger law that fits as
    well: its further constants may matter beyond the data.
    """
    remarks = []
    leader = refits[0]
    for refit in refits:
        n_more = refit.n_constants - leader.n_constants
        gap_in_fit = refit.deviance + refit.penalty - leader.deviance - leader.penalty
        gap = min(gap_in_fit + n_more * np.log(n_values), refit.score - leader.score)
        n_fitted = refit.n_constants + refit.outcome.trained.fit.gamma
        if refit.deviance + 2 * n_fitted > network_criterion + NETWORK_GAP:
            remarks.append(WORSE)
        elif gap < (CLEAR_GAP_IF_LARGER if n_more > 0 else CLEAR_GAP):
            remarks.append(TIED)
        else:
            remarks.append(LARGER if n_more > 0 and gap_in_fit < CLEAR_GAP else "")
    if remarks[0] == TIED and remarks.count(TIED) == 1:
        remarks[0] = BEST
    return remarks
