"""A `HybridODE` as a record, and back."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hybriduq.hybrid.network import Network
from hybriduq.hybrid.noise import ColumnNoise
from hybriduq.hybrid.ode.data.experiments import Experiment, names_of
from hybriduq.hybrid.ode.data.reader import read_experiments
from hybriduq.hybrid.ode.data.stacked import SplitData
from hybriduq.hybrid.ode.data.starts import estimating_starts
from hybriduq.hybrid.ode.definition.arguments import Supply
from hybriduq.hybrid.ode.definition.formula import Law
from hybriduq.hybrid.ode.estimation.new_run import NewRun
from hybriduq.hybrid.ode.estimation.run_to_run import RunToRun
from hybriduq.hybrid.ode.estimation.unknowns import Unknowns
from hybriduq.hybrid.ode.inference.laplace import LaplacePosterior
from hybriduq.hybrid.ode.learned.committee import Committee
from hybriduq.hybrid.ode.learned.embedding import Branch, EmbeddedNetwork, LearnedTerm
from hybriduq.hybrid.ode.learned.vicinity import Vicinity
from hybriduq.hybrid.ode.model import HybridODE
from hybriduq.hybrid.ode.simulation.prediction import FittedModel
from hybriduq.hybrid.saving.archive import LoadError
from hybriduq.hybrid.saving.keys import Keys
from hybriduq.tables.columns import plain_label

# The keys here and below are part of the format.
_LAW = Keys(Law, "term", "template", "names", "direction", "positive")
_SUPPLY = Keys(Supply, "term", "sign", "state", "level")
_RUN_TO_RUN = Keys(RunToRun, "spread", "deviations", "root")
_VICINITY = Keys(Vicinity, "centres", "span", "reach", "limits")


def to_record(model: HybridODE) -> dict[str, Any]:
    """Return the model's settings, with its functions, what it learned, and what it reports."""
    return {
        "kind": "HybridODE",
        "settings": _settings(model),
        "fit": _fit_record(model) if model._experiments else None,
        "results": {name: value for name, value in vars(model).items() if name.endswith("_")},
        "rivals": [_rival_record(*rival) for rival in model._rivals],
    }


def _rival_record(rival: HybridODE, probability: float) -> dict[str, Any]:
    """Return the record of a model with another rate law, without the functions that it shares."""
    record = to_record(rival)
    settings = {name: value for name, value in record["settings"].items() if not callable(value)}
    return record | {"settings": settings, "probability": probability}


def from_record(record: dict[str, Any]) -> HybridODE:
    """Return the model that a record describes."""
    settings, fit = dict(record["settings"]), record["fit"]
    seed = settings.pop("seed")
    for name, prior in settings.pop("priors", {}).items():
        argument = "initial" if name in settings["initial"] else "parameters"
        settings[argument] = settings[argument] | {name: _build_prior(prior)}
    laws = tuple(map(_LAW.read, settings.pop("laws", ())))
    model = HybridODE(**settings)
    model.structure = replace(model.structure, laws=laws)
    model._seed = seed
    if fit is None:
        return model
    experiments = [_build_experiment(model, fit, each) for each in fit["experiments"]]
    model._experiment_column = fit.get("experiment_column")
    model._given_noise = fit.get("given_noise")
    model._fitted = _build_member(model, fit["members"][0], experiments)
    vars(model).update(record["results"])
    functions = {name: value for name, value in settings.items() if callable(value)}
    model._rivals = [
        (from_record(rival | {"settings": rival["settings"] | functions}), rival["probability"])
        for rival in record.get("rivals", ())
    ]
    return model


def _settings(model: HybridODE) -> dict[str, Any]:
    """Return arguments with which the constructor makes the same model, and the model's seed."""
    structure = model.structure

    def by_state(rows: np.ndarray) -> list[dict[str, float]]:
        return [structure.by_state(row) for row in rows]

    as_given = (
        *("rhs", "observe", "on_event", "initial", "parameters", "estimate", "inputs"),
        *("interpolate", "correct", "learn", "hidden", "positive", "bounds", "closed", "t0"),
        "varies",
    )
    return {name: getattr(structure, name) for name in as_given} | {
        "features": structure.views,
        "conserve": by_state(structure.totals),
        "stoichiometry": by_state(structure.reactions),
        "priors": {name: _prior_record(name, prior) for name, prior in structure.priors.items()},
        "laws": [_LAW.write(law) for law in structure.laws],
        "seed": model._seed,
    }


def _prior_record(name: str, prior: Any) -> dict[str, Any]:
    from scipy import stats  # slow to import, and only needed with priors

    family = prior.dist.name
    if type(getattr(stats, family, None)) is not type(prior.dist):
        raise TypeError(f"Cannot save the prior of {name!r}, which is not one of scipy's families.")
    return {"family": family, "arguments": list(prior.args), "keywords": prior.kwds}


def _build_prior(record: dict[str, Any]) -> Any:
    from scipy import stats

    family = getattr(stats, record["family"], None)
    if not isinstance(family, stats.rv_continuous):
        raise LoadError(f"it has a prior of the family {record['family']!r}, which scipy lacks.")
    return family(*record["arguments"], **record["keywords"])


def _fit_record(model: HybridODE) -> dict[str, Any]:
    return {
        "time": model._experiments[0].time,
        "experiment_column": model._experiment_column,
        "given_noise": model._given_noise,
        "experiments": [experiment_record(model, each) for each in model._experiments],
        "members": [_member_record(model._fitted)],
    }


def experiment_record(model: HybridODE, experiment: Experiment) -> dict[str, Any]:
    """Return the experiment as `fit` takes it, with only the columns that the model reads."""
    names = [*model.structure.inputs, *model.noise_]
    columns = dict(zip(names, experiment.measured(names).T, strict=True))
    columns |= {label: experiment.stated_sd(name) for name, label in experiment.sd_columns.items()}
    events = {experiment.time: experiment.event_times, **experiment.events}
    return {
        "table": {experiment.time: experiment.times, **columns},
        "initial": experiment.initial,
        "events": events if len(experiment.event_times) else None,
        "t0": experiment.t0,
        "origin": None if experiment.origin is None else experiment.origin.isoformat(),
        "name": plain_label(experiment.name),
        "sampled_states": experiment.sampled,
        "sd_columns": experiment.sd_columns,
    }


def _build_experiment(model: HybridODE, fit: dict[str, Any], record: dict[str, Any]) -> Experiment:
    name = record.get("name")
    [experiment] = read_experiments(
        model.structure,
        SplitData([record["table"]], names=() if name is None else [name]),
        fit["time"],
        [record["initial"]],
        [record["events"]],
        t0=record.get("t0"),
        sd_columns=record.get("sd_columns"),
    )
    if origin := record.get("origin"):  # in ISO 8601, where a duration begins with P
        origin = pd.Timedelta(origin) if origin.startswith("P") else pd.Timestamp(origin)
    return replace(experiment, sampled=record.get("sampled_states", ()), origin=origin)


def _member_record(fitted: FittedModel) -> dict[str, Any]:
    unknowns, posterior = fitted.unknowns, fitted.uncertainty
    return {
        "estimates": fitted.vector,
        "initial_values": unknowns.initial,
        "parameter_sizes": unknowns.scales,
        "learned_part": None if unknowns.network is None else _learned_record(unknowns.network),
        "covariance_root": posterior.root,
        "undetermined_directions": posterior.null_directions,
        "is_undetermined": posterior.undetermined,
        "is_confounded": posterior.confounded,
        "noise_sd": posterior.noise,
        "noise_parts": [(part.absolute, part.relative) for part in posterior.noise_parts],
        "noise_autocorrelation": posterior.autocorrelation,
        "degrees_of_freedom": posterior.freedom,
        "residual_sd": posterior.residual_sd,
        "student_factor": posterior.student_factor,
        "seed_of_draws": fitted.seed,
        "never_negative": fitted.never_negative,
        "supplies": [_SUPPLY.write(supply) for supply in unknowns.spec.supplies],
        "run_to_run": _RUN_TO_RUN.write(fitted.run_to_run) if fitted.run_to_run else None,
        "outliers": fitted.outliers,
        "new_run": _new_run_record(fitted.new_run) if fitted.new_run else None,
    }


def _build_member(
    model: HybridODE, member: dict[str, Any], experiments: list[Experiment]
) -> FittedModel:
    learned = member["learned_part"]
    supplies = tuple(map(_SUPPLY.read, member.get("supplies", ())))
    unknowns = Unknowns(
        replace(estimating_starts(model.structure, experiments), supplies=supplies),
        member["initial_values"],
        member["parameter_sizes"],
        None if learned is None else _build_learned(learned),
        names_of(experiments),
    )
    parts = member.get("noise_parts") or [(sd, 0.0) for sd in member["noise_sd"].tolist()]
    posterior = LaplacePosterior(
        root=member["covariance_root"],
        null_directions=member["undetermined_directions"],
        undetermined=member["is_undetermined"],
        confounded=member["is_confounded"],
        noise=member["noise_sd"],
        noise_parts=[ColumnNoise(*part) for part in parts],
        autocorrelation=member["noise_autocorrelation"],
        freedom=member["degrees_of_freedom"],
        residual_sd=member.get("residual_sd"),
        student_factor=member.get("student_factor", 1.0),
    )
    never_negative = member.get("never_negative", ())
    run_to_run = _RUN_TO_RUN.read(member["run_to_run"]) if member.get("run_to_run") else None
    return FittedModel(
        unknowns,
        member["estimates"],
        posterior,
        member["seed_of_draws"],
        never_negative,
        run_to_run,
        experiments,
        member.get("outliers", np.empty(0, int)),
        _build_new_run(member["new_run"]) if member.get("new_run") else None,
    )


def _new_run_record(new_run: NewRun) -> dict[str, Any]:
    return {
        "spread": new_run.spread,
        "noise_parts": [(part.absolute, part.relative) for part in new_run.noise_parts],
        "noise_autocorrelation": new_run.autocorrelation,
    }


def _build_new_run(record: dict[str, Any]) -> NewRun:
    parts = [ColumnNoise(*part) for part in record["noise_parts"]]
    return NewRun(record["spread"], parts, record["noise_autocorrelation"])


def _learned_record(network: EmbeddedNetwork) -> dict[str, Any]:
    branches = [
        {
            "features": [network.features[i] for i in branch.seen],
            "hidden": branch.perceptron.hidden,
            "outputs": branch.perceptron.n_outputs,
            "activation": branch.perceptron.activation,
        }
        for branch in network.branches
    ]
    return {
        "features": list(network.features),
        "feature_centres": network.centre,
        "feature_widths": network.width,
        "networks": branches,
        "prior_mean": network.anchor,
        "terms": {
            term.name: {"at_zero": term.start, "unit": term.unit, "positive": term.positive}
            for term in network.learned
        },
        "correction_directions": network.directions,
        "closure": network.closure,
        "depletion_levels": network.gates[:, 0],
        "committee": _committee_record(network) if isinstance(network, Committee) else None,
    }


def _committee_record(committee: Committee) -> dict[str, Any]:
    vicinities = [_VICINITY.write(vicinity) for vicinity in committee.vicinities]
    return {"member_weights": committee.members, "drift": committee.drift, "vicinities": vicinities}


def _build_learned(learned: dict[str, Any]) -> EmbeddedNetwork:
    branches = []
    for each in learned["networks"]:
        seen = [learned["features"].index(name) for name in each["features"]]
        perceptron = Network(len(seen), each["hidden"], each["outputs"], each["activation"])
        branches.append(Branch(perceptron, seen))
    network = EmbeddedNetwork(
        branches=tuple(branches),
        features=tuple(learned["features"]),
        centre=learned["feature_centres"],
        width=learned["feature_widths"],
        learned=tuple(
            LearnedTerm(name, term["at_zero"], term["unit"], term["positive"])
            for name, term in learned["terms"].items()
        ),
        directions=learned["correction_directions"],
        closure=learned["closure"],
        gates=learned["depletion_levels"][:, None],
        anchor=learned["prior_mean"],
    )
    if not (committee := learned.get("committee")):
        return network
    vicinities = tuple(map(_VICINITY.read, committee["vicinities"]))
    joined = Committee.of(network, committee["member_weights"])
    return replace(joined, anchor=network.anchor, drift=committee["drift"], vicinities=vicinities)
