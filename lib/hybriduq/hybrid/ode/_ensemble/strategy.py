"""From a fitted white box to a checked hybrid.

1. Five networks with different seeds are trained, each without another fold of the data.
2. All are stopped at the iteration where they predict their folds best.
3. They are joined into one `Committee`, which starts as their mean and is adjusted to all the data.
4. The held-out errors set how far from the data it is trusted, and how wide its bands are.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hybriduq.hybrid.ode import _solve
from hybriduq.hybrid.ode._ensemble.extent import Extent
from hybriduq.hybrid.ode._ensemble.folds import make_folds
from hybriduq.hybrid.ode._ensemble.held_out import predict_held_out
from hybriduq.hybrid.ode._ensemble.members import Member, train_members
from hybriduq.hybrid.ode._ensemble.regularisation_path import RegularisationPath
from hybriduq.hybrid.ode._ensemble.white_box import fit_white_box
from hybriduq.hybrid.ode._ensemble.white_box_prior import WhiteBoxPrior
from hybriduq.hybrid.ode._ensemble.widening import widen
from hybriduq.hybrid.ode.estimation.misfit import Misfit
from hybriduq.hybrid.ode.estimation.reformulation import in_coordinates
from hybriduq.hybrid.ode.estimation.training_run import Trained, TrainingRun
from hybriduq.hybrid.ode.estimation.validation import validation_table
from hybriduq.hybrid.ode.inference.laplace import LaplacePosterior, laplace_posterior
from hybriduq.hybrid.ode.learned.committee import Committee, count_members
from hybriduq.hybrid.ode.learned.scaling import with_network
from hybriduq.hybrid.training import posterior_at

MEMBER_ITERATIONS = 40
JOINT_ITERATIONS = 6
#: The joint fit's noise stays above this share of the members'. Less would loosen the penalty.
NOISE_SHARE = 0.8


def fit_ensemble(
    mechanistic: Misfit,
    start: np.ndarray,
    noise: np.ndarray,
    *,
    max_iter: int | None,
    rng: np.random.Generator,
    n_jobs: int,
    progress: bool,
) -> tuple[Trained, LaplacePosterior, pd.DataFrame]:
    """Return the hybrid's fit, its posterior, and the table of its held-out errors.

    ``mechanistic`` is the model without its network, and ``start`` a rough fit of its vector.
    ``noise`` has each output's SD, or NaN where it is to be estimated. The other arguments are
    those of `HybridODE.fit`.
    """
    white_box = fit_white_box(mechanistic, start, noise)
    hybrid = with_network(mechanistic, white_box.end, rng)
    network = hybrid.unknowns.network
    assert network is not None
    # One penalty serves all outputs. In equal units, a balance that is right would be overfitted
    # long before one that is far off had begun to learn.
    network = replace(network, directions=network.directions * white_box.need(network.directions))
    hybrid = hybrid.changed(network=network)
    n_members = count_members(network.branches)
    misfits = [hybrid.changed(network=network.redrawn(rng)) for _ in range(n_members)]
    folds = make_folds(hybrid, n_members)
    max_iter = max_iter or MEMBER_ITERATIONS
    members, history, converged = train_members(
        white_box, misfits, folds, noise, max_iter=max_iter, n_jobs=n_jobs, progress=progress
    )

    prior = WhiteBoxPrior.of_hybrid(white_box, len(hybrid.unknowns.names))
    misfit, vectors = _join(hybrid, members)
    alpha, log_error_share = _penalty(members, history.iloc[-1]), history["held_out"].iloc[-1]
    trained = _fit_jointly(misfit, vectors.mean(axis=0), members, noise, prior, alpha)
    history = pd.concat([history, trained.fit.history], ignore_index=True).rename_axis("iteration")
    trained = replace(trained, fit=replace(trained.fit, history=history, converged=converged))
    return _check(trained, noise, prior, vectors, members, np.exp(log_error_share))


def _join(hybrid: Misfit, members: Sequence[Member]) -> tuple[Misfit, np.ndarray]:
    """Return the committee's misfit, and the vector at which it equals each member."""
    unknowns = hybrid.unknowns
    assert unknowns.network is not None
    weights = [member.misfit.unknowns.unpack(member.end.vector)[0].weights for member in members]
    committee = Committee.of(unknowns.network, np.array(weights))
    mechanistic = np.array([member.end.vector[: len(unknowns.names)] for member in members])
    vectors = np.hstack([mechanistic, committee.single_members()])
    return hybrid.changed(network=committee), vectors


def _penalty(members: Sequence[Member], row: pd.Series) -> float:
    """Return the α that suits the size of the members' weights: MacKay's γ / (2 w'w).

    The α in their last ``row`` of history can be a thousand times lower, since it was stopping
    early that kept their weights small. Nothing would stop the joint fit, which has no held-out
    values, from using all that freedom.
    """
    n_entries = len(members[0].misfit.unknowns.names)
    squares = np.mean([np.sum(member.end.vector[n_entries:] ** 2) for member in members])
    if not squares:  # they have stayed silent
        return row["alpha"]
    return max(row["alpha"], row["gamma"] / (2 * squares))


@np.errstate(all="ignore")
def _fit_jointly(
    misfit: Misfit,
    mean: np.ndarray,
    members: Sequence[Member],
    noise: np.ndarray,
    prior: WhiteBoxPrior,
    alpha: float,
) -> Trained:
    """Adjust the members' ``mean`` vector to all the data.

    Each member's terms suit its own trajectory, so their mean may fit worse than any of them.
    """
    try:
        run = TrainingRun(misfit, misfit.evaluate(mean))
    except _solve.SimulationError:  # each member has a solution, but their mean need not
        run = TrainingRun(misfit, misfit.evaluate(misfit.unknowns.silent(prior.centre)))
    problem = prior.applied(run.problem(noise), np.ones(len(misfit.measurements.values), bool))
    least_noise = NOISE_SHARE * np.median([member.noise for member in members], axis=0)
    problem = replace(problem, noise_floor=np.maximum(problem.noise_floor, least_noise))

    origin = np.where(np.arange(len(mean)) < problem.n_mechanistic, 0.0, mean)
    # The penalty acts on the weights' distance from that mean.
    from_origin = in_coordinates(
        problem, problem.start - origin, lambda x: origin + x, np.ones_like
    )
    training = RegularisationPath(from_origin, alpha)
    rows = training.settle(JOINT_ITERATIONS)

    # The mean came from the same data, so the posterior's prior is centred on silence again.
    objective = replace(training.objective, problem=problem)
    point = replace(training.point, parameters=origin + training.point.parameters)
    fit = posterior_at(objective, point, training.sizes, rows, converged=True)
    return run.outcome(prior.removed_from(fit))


def _check(
    trained: Trained,
    noise: np.ndarray,
    prior: WhiteBoxPrior,
    vectors: np.ndarray,
    members: Sequence[Member],
    error_share: float,
) -> tuple[Trained, LaplacePosterior, pd.DataFrame]:
    """Put the held-out errors to use. Whole experiments say more of a new run than blocks do."""
    misfit, measured = trained.misfit, trained.misfit.measurements
    n_judges = sum(member.fold.is_whole for member in members) or len(members)
    members = members[:n_judges]  # the folds of whole experiments come first
    extent = Extent.of(misfit, trained.end)
    reaches = extent.reaches([member.fold for member in members], error_share)
    held_out = predict_held_out(trained, members, vectors[:n_judges], reaches)

    posterior = laplace_posterior(trained, np.isfinite(noise))
    posterior, committee, sd = widen(posterior, trained, prior, vectors, held_out, extent)
    committee = replace(committee, vicinities=extent.vicinities(reaches))

    output, errors = measured.output[held_out.positions], held_out.errors
    table = validation_table(measured.names, output, errors, held_out.white_box_errors, sd)
    return replace(trained, misfit=misfit.changed(network=committee)), posterior, table
