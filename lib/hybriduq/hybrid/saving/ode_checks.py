"""Where the functions of a `HybridODE` are probed, and how those of a pickle are checked."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hybriduq.hybrid.ode._solve import SimulationError
from hybriduq.hybrid.ode.equations import HybridEquations
from hybriduq.hybrid.ode.model import HybridODE
from hybriduq.hybrid.ode.simulation.prediction import RunToPredict
from hybriduq.hybrid.saving.archive import LoadError
from hybriduq.hybrid.saving.ode_records import experiment_record
from hybriduq.hybrid.saving.probes import Probe, evenly_chosen

#: The functions are probed at each experiment's rows and at this many even times between them.
EVEN_TIMES = 200
#: The most points in a probe, and the most points times states. They keep the file small.
MOST_POINTS, MOST_VALUES = 1000, 50_000
#: A second probe moves every value by up to this share, as an uncertainty analysis would. That
#: shows a term which happens to vanish along the data, or a parameter replaced by its value.
NUDGE = 0.1
#: A pickle keeps only the RMSE to check the functions by. A fit solves less accurately than
#: `predict`, so the two may differ by a share of the RMSE plus a share of the measured values.
RMSE_SHARE, VALUE_SHARE = 0.1, 1e-3


def calls_along_data(model: HybridODE) -> dict[str, list[Probe]]:
    """Return, for each function, calls along the fitted trajectories and beside them."""
    structure, rng = model.structure, np.random.default_rng(0)
    times, points = _points_along_data(model)
    fitted = getattr(model, "parameters_", {})
    y = {name: points.pop(name) for name in structure.states}
    p = {name: fitted.get(name, value) for name, value in structure.parameters.items()} | points

    def nudged(values: dict[str, Any]) -> dict[str, Any]:
        moved = {}
        for name, value in values.items():
            share = rng.uniform(0, NUDGE, np.shape(value))
            moved[name] = value * (1 + share) if np.any(value) else share
        return moved

    def calls(t: np.ndarray, p: dict[str, Any]) -> list[Probe]:
        return [
            {"arguments": [t, y, p], "tensors": True},
            {"arguments": [t, nudged(y), nudged(p)], "tensors": True},
        ]

    found = dict.fromkeys(("rhs", "observe", "on_event"), calls(times, p))
    tables = [pd.DataFrame(each.events, each.event_times) for each in model._experiments]
    if tables := [table for table in tables if len(table)]:
        events = pd.concat(tables).fillna(0)
        events = events.iloc[np.arange(len(times)) % len(events)]  # one event for each point
        columns = {name: column.to_numpy() for name, column in events.items()}
        found["on_event"] = calls(events.index.to_numpy(), p | columns)
    return found


def _points_along_data(model: HybridODE) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return times, and the states, inputs and learned terms at them."""
    structure = model.structure
    names = [*structure.states, *structure.inputs, *structure.learn]
    names += [law.term for law in structure.laws if not law.direction]
    try:
        paths = _trajectories(model, EVEN_TIMES)
    except SimulationError:  # no reason to lose the model
        paths = []
    if paths:
        points = pd.concat(paths).set_index(model._experiments[0].time)[names]
    else:
        start = dict.fromkeys(names, 1.0) | structure.initial
        points = pd.DataFrame(start, index=np.linspace(0, 1, EVEN_TIMES))
    most = min(MOST_POINTS, MOST_VALUES // len(structure.states))
    points = points.iloc[evenly_chosen(len(points), most)]
    return points.index.to_numpy(), {name: points[name].to_numpy() for name in names}


def _trajectories(model: HybridODE, n_even: int) -> list[pd.DataFrame]:
    """Simulate each fitted experiment at its own rows, and then at ``n_even`` even times."""
    runs = []
    for index, experiment in enumerate(model._experiments):
        even = np.linspace(experiment.t0, experiment.times.max(), n_even)
        times = np.append(experiment.times, even)
        rows = pd.DataFrame(index=range(len(times)))
        finer = replace(experiment, table=rows, times=times, initial=model.initial_[index])
        runs.append(RunToPredict(model._fitted, finer, index))
    return model._tabulate(HybridEquations.explained, runs, level=None)


def check_misfit(model: HybridODE) -> None:
    """Raise a `LoadError` unless the model misses its data by as much as it did when fitted."""
    if not model._experiments:
        return
    advice = "Pass the functions that the model was fitted with."
    tables = [pd.DataFrame(experiment_record(model, each)["table"]) for each in model._experiments]
    measured = pd.concat(tables, ignore_index=True)
    try:
        simulated = pd.concat(_trajectories(model, n_even=0), ignore_index=True)
    except SimulationError as error:
        raise LoadError(f"its experiments cannot be simulated. {error} {advice}") from error
    simulated = simulated.reindex(columns=measured.columns)
    for name, fitted_rmse in model.rmse_.items():
        rmse = np.sqrt(((simulated[name] - measured[name]) ** 2).mean())
        size = np.sqrt((measured[name] ** 2).mean())
        if not abs(rmse - fitted_rmse) <= RMSE_SHARE * fitted_rmse + VALUE_SHARE * size:
            raise LoadError(
                f"rhs, observe or on_event gives other results than in the fit: the RMSE of "
                f"{name!r} is {rmse:.4g} where it was {fitted_rmse:.4g}. {advice}"
            )
