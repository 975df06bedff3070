"""The attributes of a model of release 0.1.0, as a record of format 1.

The attribute names here are those of that release, and the keys are those of the format. Neither
follows the library's own names when they change.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

from hybriduq.hybrid.saving import steady_records
from hybriduq.hybrid.saving.sensor_records import NO_CHILD, fold_record
from hybriduq.hybrid.steady.trees import TreeSum
from hybriduq.tables import find_column

Record = dict[str, Any]

#: Attributes whose names end in an underscore, but which are parts of a model and not results.
PARTS = ("network_", "fit_", "region_")
#: A serial hybrid kept only its inputs' means and SDs. This many rows, within one SD of the means,
#: stand in for its training table when the white box is probed.
STAND_IN_ROWS = 200
#: Inputs that are recovered from scaled rows are rounded to this many digits, which makes whole
#: numbers whole again.
DIGITS = 13


def migrate(kind: str, state: dict[str, Any]) -> Record:
    """Return the record of the pickled attributes ``state``, with the functions in its settings."""
    old = SimpleNamespace(**state)
    results = {n: v for n, v in state.items() if n.endswith("_") and n not in PARTS}
    if kind == "HybridODE":
        settings = _ode_settings(old.structure) | {"seed": old._seed}
        fit = _ode_fit(old) if results else None
    else:
        settings = {n: v for n, v in state.items() if not (n.startswith("_") or n.endswith("_"))}
        fit = _steady_fit(kind, old) if results else None
    return {"kind": kind, "settings": settings, "fit": fit, "results": results}


def _take(old: Any, *same: str, **renamed: str) -> Record:
    """Return attributes of ``old``: ``same`` under their own names, and ``key="attribute"``."""
    names = {name: name for name in same} | renamed
    return {key: getattr(old, attribute) for key, attribute in names.items()}


def _ode_settings(old: Any) -> Record:
    settings = _take(old, "rhs", "observe", "on_event", "initial", "parameters", "estimate", "t0")
    settings |= _take(old, "inputs", "interpolate", "correct", "learn", "hidden")
    settings |= _take(old, "positive", "bounds", "closed")
    settings["features"] = None if old.selects else old.views
    for name, rows in (("conserve", old.totals), ("stoichiometry", old.reactions)):
        settings[name] = [dict(zip(old.initial, row, strict=True)) for row in rows]
    return settings


def _ode_fit(old: Any) -> Record:
    experiments = []
    for each in old._experiments:
        events = {each.time: each.event_times, **each.events} if len(each.event_times) else None
        table = _as_matched(
            each.table, [each.time, *each.inputs, *old.noise_], old.structure.initial
        )
        experiments.append({"table": table, "initial": each.initial, "events": events})

    estimate, unknowns = old._estimate, old._estimate.unknowns
    member = _take(estimate, estimates="vector", seed_of_draws="seed")
    member |= _take(unknowns, initial_values="initial", parameter_sizes="scales")
    member |= _take(
        estimate.posterior,
        covariance_root="root",
        undetermined_directions="loose",
        is_undetermined="undetermined",
        is_confounded="imitated",
        noise_sd="noise",
        noise_autocorrelation="persistence",
        degrees_of_freedom="freedom",
    )
    member["learned_part"] = None if unknowns.terms is None else _learned_part(unknowns.terms)
    return {"time": old._experiments[0].time, "experiments": experiments, "members": [member]}


def _as_matched(table: Any, names: list[str], states: Any) -> Any:
    """Return the table with the names that the release found in it, whatever their case."""
    spare = table[[label for label in table if label not in (*names, *states)]]
    found = {find_column(spare, name): name for name in names if name not in table}
    return table.rename(columns=found)


def _learned_part(old: Any) -> Record:
    part = _take(old, "features", "closure", prior_mean="anchor")
    part |= _take(old, feature_centres="centre", feature_widths="width")
    part["correction_directions"], part["depletion_levels"] = old.directions, old.gates[:, 0]
    part["networks"] = [
        _network(network) | {"features": [old.features[i] for i in seen]}
        for network, seen in old.network.parts
    ]
    part["terms"] = {
        name: dict(zip(("at_zero", "unit", "positive"), values, strict=True))
        for name, values in old.learned.items()
    }
    return part


def _network(old: Any) -> Record:
    return _take(old, "hidden", "activation", inputs="n_inputs", outputs="n_outputs")


def _steady_fit(kind: str, old: Any) -> Record:
    fit = _take(old, input_names="_columns", output_is_flat="_single")
    if hasattr(old, "_x_scaling"):
        fit["input_scaling"] = _take(old._x_scaling, "mean", "sd")
        fit["output_scaling"] = _take(old._y_scaling, "mean", "sd")
    if kind in ("BayesianMLP", "PolyMLP", "SerialHybrid"):
        fit["network"] = _network(old.network_)
    if hasattr(old, "fit_"):
        fit["training"] = _training(old.fit_)
    if hasattr(old, "region_"):
        fit["region"] = _region(old.region_)

    if kind == "SerialHybrid":
        shape = (STAND_IN_ROWS, old.n_features_in_)
        deviations = old._scaling.sd * np.random.default_rng(0).uniform(-1, 1, shape)
        fit["training_inputs"] = old._scaling.mean + deviations
        fit["input_scaling"] = _take(old._scaling, "mean", "sd")
        fit["inputs_of_network"] = old._seen
        fit["latent_bounds"] = (old._link.lower, old._link.upper)
        fit |= _take(old._link, latent_offset="offset", latent_scale="scale")
    elif kind == "ParallelHybrid":
        fit["training_inputs"] = _unscaled_rows(fit["region"])
        fit |= _take(old, output_names="_output_names", output_bounds="_bounds")
        fit["correction"] = steady_records.to_record(old.network_)  # migrated before its owner
    elif kind == "SoftSensor":
        fit["outputs"] = [_stack(stack) for stack in old._stacks]
    return fit


def _training(old: Any) -> Record:
    return _take(
        old,
        *("residuals", "leverages", "log_evidence", "history", "converged"),
        weights="parameters",
        covariance_root="root",
        noise_sd="noise",
        weight_penalty="alpha",
        effective_weights="gamma",
    )


def _region(old: Any) -> Record:
    region = _take(old, "centre", "span", "whitening", half_range="half", scaled_mean="mean")
    region |= _take(old, range_margin="margin", neighbour_radius="radius")
    return region | {"mahalanobis_limit": old.reach, "scaled_rows": old.neighbours._fit_X}


def _unscaled_rows(region: Record) -> np.ndarray:
    rows = region["centre"] + region["span"] * region["scaled_rows"]
    leading_digits = np.ceil(np.log10(np.abs(region["centre"]) + region["span"])).astype(int)
    columns = zip(rows.T, DIGITS - leading_digits, strict=True)
    return np.column_stack([column.round(decimals) for column, decimals in columns])


def _stack(old: Any) -> Record:
    members: Record = {}
    kept = [name for name, weight in old.weights.items() if weight]
    for name, (_, member) in zip(kept, old.members, strict=True):
        if name == "boosted trees":
            members[name] = {"folds": [_histogram_trees(model) for model in member.models]}
        elif name == "extra trees":
            forests = [[each.tree_ for each in model.estimators_] for model in member.models]
            members[name] = {"folds": [fold_record(TreeSum(t, divisor=len(t))) for t in forests]}
        elif hasattr(member, "models"):
            members[name] = {"folds": [fold_record(model) for model in member.models]}
        elif hasattr(member, "powers"):
            members[name] = {
                "powers": np.array(member.powers, float),
                "scaling": _take(member.scaling, "mean", "sd"),
                "processes": _processes(member.processes),
            }
        else:
            members[name] = {"processes": _processes(member)}
    error_shape = _processes(old.matern)[: len(old.matern._spreads)]
    record = _take(old, "weights", held_out_rmse="rmse", error_scale="calibration")
    record |= {"replicate_sd": 0.0, "setting_offsets": {}}
    return record | {"members": members, "error_shape": error_shape}


def _processes(old: Any) -> list[Record]:
    records = []
    for kernel, rows, row_weights in old._means:
        *lengths, curved_sd, trend_sd, noise_sd = np.exp(kernel.logs)
        sds = {"curved_sd": curved_sd, "trend_sd": trend_sd, "noise_sd": noise_sd}
        shape = {"lengths": np.array(lengths), "smoothness": kernel.nu}
        records.append(sds | shape | {"rows": rows, "row_weights": row_weights})
    return records


def _histogram_trees(old: Any) -> Record:
    """Read the trees of a pickled ``HistGradientBoostingRegressor`` from its stored attributes."""
    trees = [stage[0].nodes for stage in old._predictors]
    nodes = np.concatenate(trees)
    return {
        "sizes": np.array([len(tree) for tree in trees]),
        "feature": nodes["feature_idx"],
        "threshold": nodes["num_threshold"],
        "left": np.where(nodes["is_leaf"], NO_CHILD, nodes["left"].astype(int)),
        "right": np.where(nodes["is_leaf"], NO_CHILD, nodes["right"].astype(int)),
        "value": nodes["value"],
        "start": old._baseline_prediction.item(),
        "divisor": 1,
        "single_precision": False,
    }
