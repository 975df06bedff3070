"""The five steady-state regressors as records, and back."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hybriduq.hybrid.network import Network
from hybriduq.hybrid.problem import Fit
from hybriduq.hybrid.saving.keys import Keys
from hybriduq.hybrid.saving.probes import Probe, evenly_chosen
from hybriduq.hybrid.saving.sensor_records import build_stack, stack_record
from hybriduq.hybrid.steady.bayesian_mlp import BayesianMLP
from hybriduq.hybrid.steady.latent import Link
from hybriduq.hybrid.steady.noise_growth import NoiseGrowth
from hybriduq.hybrid.steady.parallel import ParallelHybrid
from hybriduq.hybrid.steady.poly_mlp import PolyMLP
from hybriduq.hybrid.steady.region import Region
from hybriduq.hybrid.steady.regressor import Scaling, TableRegressor
from hybriduq.hybrid.steady.serial import SerialHybrid
from hybriduq.hybrid.steady.soft_sensor import SoftSensor
from hybriduq.tables.columns import plain_label

REGRESSORS: dict[str, Any] = {
    kind.__name__: kind for kind in (BayesianMLP, ParallelHybrid, PolyMLP, SerialHybrid, SoftSensor)
}
#: The most training rows at which a white box is probed. It may be a slow simulator.
MOST_ROWS = 500
#: Fitted attributes that are parts of the model, and not reports of the fit.
_PARTS = ("network_", "fit_", "region_")


def to_record(model: TableRegressor) -> dict[str, Any]:
    """Return the model's settings, with its functions, what it learned, and what it reports."""
    reported = [name for name in vars(model) if name.endswith("_") and name not in _PARTS]
    results = {name: getattr(model, name) for name in reported}
    if "outliers_" in results:
        results["outliers_"] = [plain_label(label) for label in model.outliers_]
    return {
        "kind": type(model).__name__,
        "settings": model.get_params(deep=False),
        "fit": _fit_record(model) if reported else None,
        "results": results,
    }


def from_record(record: dict[str, Any]) -> Any:
    """Return the model that a record describes."""
    model = REGRESSORS[record["kind"]](**record["settings"])
    vars(model).update(record["results"])
    if record["fit"] is not None:
        _restore_fit(model, record["fit"])
    return model


def calls_along_data(model: TableRegressor) -> dict[str, list[Probe]]:
    """Return, for each function, a call at rows of the training table."""
    if not hasattr(model, "_training_inputs"):
        return {}
    x = model._training_inputs[evenly_chosen(len(model._training_inputs), MOST_ROWS)]
    X = x if model._columns is None else pd.DataFrame(x, columns=model._columns)
    if isinstance(model, ParallelHybrid):
        calls = [{"arguments": [X], "tensors": False}]
        return {"white_box": calls, "output_bounds": calls}
    return {
        "white_box": [{"arguments": [x, model.latent(X)], "tensors": True}],
        "initial_latent": [{"arguments": [x], "tensors": True}],
    }


class _Form(NamedTuple):
    """How one attribute of a model becomes an entry of its record, and back."""

    attribute: str
    write: Callable[[Any], Any] = lambda value: value
    read: Callable[[Any], Any] = lambda entry: entry


def _by_fields(attribute: str, kind: type, *same: str, **renamed: str) -> _Form:
    """Return the form of a dataclass: ``same`` fields by their names, and ``key="field"``."""
    keys: Keys[Any] = Keys(kind, *same, **renamed)
    return _Form(attribute, keys.write, keys.read)


# The keys from here on are part of the format.
_NETWORK = _by_fields(
    "network_", Network, "hidden", "activation", inputs="n_inputs", outputs="n_outputs"
)
_TRAINING = _by_fields(
    "fit_",
    Fit,
    *("residuals", "leverages", "log_evidence", "history", "converged"),
    weights="parameters",
    covariance_root="root",
    noise_sd="noise",
    weight_penalty="alpha",
    effective_weights="gamma",
)
_REGION = _by_fields(
    "region_",
    Region,
    *("centre", "span", "whitening"),
    scaled_rows="rows",
    half_range="half",
    range_margin="margin",
    neighbour_radius="radius",
    scaled_mean="mean",
    mahalanobis_limit="reach",
)
_NAMED = {"input_names": _Form("_columns"), "output_is_flat": _Form("_single")}
_SCALED = {
    **_NAMED,
    "input_scaling": _by_fields("_x_scaling", Scaling, "mean", "sd"),
    "output_scaling": _by_fields("_y_scaling", Scaling, "mean", "sd"),
}
_FORMS = {
    PolyMLP: _SCALED | {"network": _NETWORK},
    BayesianMLP: _SCALED | {"network": _NETWORK, "training": _TRAINING},
    SoftSensor: {
        **_SCALED,
        "region": _REGION,
        "outputs": _Form(
            "_stacks",
            write=lambda stacks: [stack_record(stack) for stack in stacks],
            read=lambda entries: [build_stack(entry) for entry in entries],
        ),
    },
    SerialHybrid: {
        **_NAMED,
        "network": _NETWORK,
        "training": _TRAINING,
        "training_inputs": _Form("_training_inputs"),
        "input_scaling": _by_fields("_scaling", Scaling, "mean", "sd"),
        "inputs_of_network": _Form("_seen"),
    },
    ParallelHybrid: {
        **_NAMED,
        "region": _REGION,
        "training_inputs": _Form("_training_inputs"),
        "output_names": _Form("_output_names"),
        "output_bounds": _Form("_bounds"),
        "correction": _Form("network_", to_record, from_record),
    },
}


def _fit_record(model: Any) -> dict[str, Any]:
    forms = _FORMS[type(model)]
    fit = {key: form.write(getattr(model, form.attribute)) for key, form in forms.items()}
    if isinstance(model, SerialHybrid):
        link = model._link
        fit["latent_bounds"] = (link.lower, link.upper)
        fit["latent_offset"], fit["latent_scale"] = link.offset, link.scale
    if hasattr(model, "_growths"):
        fit["noise_growth"] = [asdict(growth) for growth in model._growths]
    if isinstance(model, ParallelHybrid):
        fit["sd_includes_faded_correction"] = model._counts_faded
    return fit


def _restore_fit(model: Any, fit: dict[str, Any]) -> None:
    for key, form in _FORMS[type(model)].items():
        setattr(model, form.attribute, form.read(fit[key]))
    if isinstance(model, SerialHybrid):
        lower, upper = fit["latent_bounds"]
        model._link = Link(lower, upper, fit["latent_offset"], fit["latent_scale"])

    # A file that lacks these entries still gives the answers that it was saved with.
    if not isinstance(model, PolyMLP):
        model.outliers_ = getattr(model, "outliers_", [])
    if isinstance(model, SoftSensor):
        model.later_rmse_ = getattr(model, "later_rmse_", np.full(model.n_outputs_, np.nan))
    if isinstance(model, ParallelHybrid):
        model._counts_faded = fit.get("sd_includes_faded_correction", False)
    if isinstance(model, BayesianMLP | ParallelHybrid | SerialHybrid):
        entries = fit.get("noise_growth", [{}] * model.n_outputs_)
        model._growths = [NoiseGrowth(**entry) for entry in entries]
