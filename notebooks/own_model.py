"""The bookkeeping and the figures of the template, notebook 4_4, and its simulated example."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats
from scipy.integrate import solve_ivp

import hybriduq as hq
from hybriduq import plots
from hybriduq.compendium.chapter import Chapter
from hybriduq.hybrid.ode.data.labels import with_model_names
from hybriduq.hybrid.ode.data.stacked import split_data
from hybriduq.hybrid.ode.definition.arguments import checked_numbers
from hybriduq.hybrid.ode.definition.user_functions import output_names
from hybriduq.tables import find_column, numeric_column

EXAMPLE = "batch_reactor_simulated.csv"
EXAMPLE_UNITS = {"t": "h", "A": "mol/L", "B": "mol/L", "k": "1/h", "loss": "mol/(L h)"}
#: The share of a single experiment that is fitted. The rest of it is held out.
FITTED_SHARE = 0.75
#: The unit at the end of a heading, as in "Time [h]" or "Acid (mol/L)".
UNIT = re.compile(r"[\[(](.+)[\])]\s*$")


def simulate_example(seed: int) -> pd.DataFrame:
    """Return four batches of A → B, in which B is lost at the rate v B / (K + B)."""
    k, v, K = 0.8, 0.45, 0.3  # 1/h, mol/(L h), mol/L

    def plant(t: float, y: np.ndarray) -> list[float]:
        return [-k * y[0], k * y[0] - v * y[1] / (K + y[1])]

    times, rng, batches = np.linspace(0, 6, 19), np.random.default_rng(seed), []
    for number, charge in enumerate([0.8, 1.6, 2.4, 2.0], start=1):
        y = solve_ivp(plant, (0, 6), [charge, 0], t_eval=times, rtol=1e-9, atol=1e-12).y
        y[:, 1:] += rng.normal(0, 0.015, y[:, 1:].shape)  # the first row is the weighed charge
        batches.append(pd.DataFrame({"experiment": number, "t": times, "A": y[0], "B": y[1]}))
    return pd.concat(batches).round(3).assign(origin="simulated")


def renamed(
    table: pd.DataFrame, columns: Mapping[str, str], model: hq.HybridODE, time: str
) -> pd.DataFrame:
    """Return the table with the model's names on its columns, and on their units."""
    names = {find_column(table, theirs): ours for theirs, ours in columns.items()}
    if None in names:
        raise ValueError(f"`columns` names one that the file lacks. It has {[*table]}.")
    known = output_names(model.structure) + model.structure.inputs
    result = with_model_names(table.rename(columns=names), time, known)
    advice = (
        f"Its columns are {[*table]}, and the model's names {[time, *known]}. Pair them in the "
        "first cell, as in columns = {'your name': 'name in the model'}."
    )
    if time not in result:
        raise ValueError(f"The file has no column of times called {time!r}. {advice}")
    if not any(name in result for name in output_names(model.structure)):
        raise ValueError(f"The file has no column for any of the model's states. {advice}")
    in_headings = {old: found[1] for old in table if (found := UNIT.search(str(old)))}
    units = in_headings | table.attrs["units"]
    pairs = zip(table, result, strict=True)
    units = {new: units[old] for old, new in pairs if old in units}
    result.attrs["units"] = units | ({time: "h"} if result[time].dtype.kind in "mM" else {})
    return result


@dataclass(frozen=True)
class HoldOut:
    """A table, divided for a test of the model.

    Attributes
    ----------
    training
        The rows to fit.
    experiment
        The column that names their experiments, or None if there is only one.
    test
        The experiment to predict, in the order of time.
    initial
        ``"measured"`` for each state that has a sample at its start.
    given
        Its first rows, up to each measured column's first sample.
    is_new
        Which of its rows are neither fitted nor given.
    """

    training: pd.DataFrame
    experiment: Hashable | None
    test: pd.DataFrame
    initial: dict[str, str]
    given: pd.DataFrame
    is_new: np.ndarray


def hold_out(
    table: pd.DataFrame, model: hq.HybridODE, time: str, experiment: str, held_out: Any
) -> HoldOut:
    """Set one experiment aside, or the end of the only one, and say which."""
    is_absent = experiment == "experiment" and find_column(table, experiment) is None
    label = None if is_absent else experiment
    split = split_data(table, label)
    runs = dict(zip(map(str, split.names or ["1"]), split.tables, strict=True))
    name = str(held_out) or [*runs][-1]
    if name not in runs:
        raise ValueError(f"held_out must be one of {[*runs]}, not {held_out!r}.")
    test = runs[name]
    if label is not None:
        test = test.drop(columns=find_column(test, label))
    times = test[time] if test[time].dtype.kind in "mM" else numeric_column(test, time)
    test = test.assign(**{time: times}).sort_values(time, kind="stable")
    if len(runs) > 1:
        training = table.drop(test.index)
    else:
        training, label = test[: int(FITTED_SHARE * len(test))].sort_index(), None

    outputs = [column for column in output_names(model.structure) if column in test]
    first = {c: test[time][test[c].notna()].min() for c in outputs if test[c].notna().any()}
    states = [state for state in model.structure.states if state in outputs]
    initial = {state: "measured" for state in states if first.get(state) == test[time].min()}
    is_given = test[time] <= max(first.values(), default=test[time].min())
    is_new = ~is_given.to_numpy() & ~test.index.isin(training.index)

    print(f"Measured: {outputs}. Held out: {is_new.sum()} rows of experiment {name}.")
    if blank := [state for state in states if state not in initial]:
        print(f"It has no first sample of {blank}, so that start is estimated.")
    return HoldOut(training, label, test, initial, test[is_given], is_new)


def errors(model: hq.HybridODE, predicted: pd.DataFrame, data: HoldOut) -> pd.DataFrame:
    """Return each column's RMSE in the fit and on the held-out rows, and the band's coverage."""
    rows = []
    for name, of_fit in model.rmse_.items():
        new = predicted.assign(sample=numeric_column(data.test, name))[data.is_new]
        new = new.dropna(subset="sample")
        rmse = ((new["sample"] - new[name]) ** 2).mean() ** 0.5
        coverage = new["sample"].between(new[f"{name}_lower"], new[f"{name}_upper"]).mean()
        rows.append([name, of_fit, rmse, coverage])
    return pd.DataFrame(rows, columns=["column", "fit RMSE", "held-out RMSE", "coverage"])


def uncertain_starts(start: Mapping[str, float], error: Mapping[str, float]) -> dict[str, Any]:
    """Return a uniform distribution for each initial value that has an error."""
    error = checked_numbers("start_error", error, start)
    return {name: stats.uniform(start[name] - abs(e), 2 * abs(e)) for name, e in error.items() if e}


def uncertain_fit(model: hq.HybridODE, n_draws: int) -> Any:
    """Return the parameters' distribution, if the data determine them, and the network's draws."""
    shared = [name for name in model.standard_errors_ if name not in model.structure.states]
    inputs: Any = {}
    if shared and np.isfinite(model.summary()["standard error"]).all():
        posterior = model.posterior()
        # The template has errors of its own for the starts.
        names = [name for name in posterior if name in [*shared, "network_follows"]]
        correlation = pd.DataFrame(posterior.correlation, [*posterior], [*posterior])
        inputs = hq.Correlated({name: posterior[name] for name in names}, correlation)
    elif shared:
        print(f"The parameters are left out. {model.identifiability_}")
    if model.structure.has_network:
        inputs = inputs | {"network": model.network_posterior(n_draws)}
    return inputs


def describe(inputs: Mapping[str, Any], start: Mapping[str, float], units: Mapping) -> pd.DataFrame:
    """Return each parameter's and initial value's uncertainty, in its own units."""
    rows = {}
    for name, law in ({**start} | {**inputs}).items():
        if hasattr(law, "support") and name in start:
            rows[name] = law.mean(), f"within ± {np.ptp(law.support()) / 2:.3g}"
        elif hasattr(law, "support"):
            rows[name] = law.mean(), f"SD {law.std():.3g}"
        elif name in start and np.isscalar(law):
            rows[name] = law, "exact"
        elif name == "network":
            rows[name] = np.nan, "draws from the fit"
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["value", "uncertainty"])
    table["value"] = table["value"].map("{:.4g}".format, na_action="ignore").fillna("")
    return table.assign(unit=[units.get(name, "") for name in rows])


def at_few_times(
    response: Callable[..., Any], times: pd.Series, count: int, names: Any
) -> tuple[Callable[..., Any], pd.Series]:
    """Return the response of these outputs at up to ``count`` of its times, and those times."""
    rows = np.unique(np.linspace(0, len(times) - 1, count).round().astype(int))

    def thinned(**values: Any) -> dict[str, np.ndarray]:
        return {name: y[:, rows] for name, y in response(**values).items() if name in names}

    return thinned, times.iloc[rows]


@dataclass(frozen=True)
class Figures:
    """Draws and saves the template's figures, with ``units`` on their axes."""

    chapter: Chapter
    units: Mapping[str, str]
    is_simulated: bool

    def validation(self, model: hq.HybridODE, predicted: pd.DataFrame, data: HoldOut) -> None:
        """Draw the prediction of the held-out experiment beside its samples."""
        samples = {name: numeric_column(data.test, name) for name in model.rmse_}
        fig, axes = plt.subplots(1, len(samples), figsize=(plots.PAGE, 2.6), squeeze=False)
        t, new, color = predicted.iloc[:, 0], data.is_new, plots.COLORS["hybrid"]
        for ax, (name, y) in zip(axes.flat, samples.items(), strict=True):
            band = predicted[f"{name}_lower"], predicted[f"{name}_upper"]
            ax.fill_between(t, *band, color=color, alpha=0.25, lw=0, label="95% band, with noise")
            ax.plot(t, predicted[name], color=color, label="Prediction")
            ax.plot(t[~new], y[~new], "ko", markerfacecolor="none", label="Given")
            ax.plot(t[new], y[new], "ko", label="Held out")
            ax.set(xlabel=plots.plain(t.name), ylabel=plots.plain(name))
        fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
        numbers = predicted.assign(**{f"{name}_sample": y for name, y in samples.items()})
        self._save(fig, "own_model_validation", numbers)

    def network(self, model: hq.HybridODE, data: HoldOut) -> None:
        """Draw what the network learned, if there is one."""
        if model.structure.has_network:
            learned = model.learned(data.training, initial="measured", level=0.95)
            self._save(model.plot_network(), "own_model_network", learned)

    def sensitivity(self, result: hq.Result, times: pd.Series) -> None:
        """Draw each output's band and Sobol indices over time."""
        numbers = result.to_frame()
        numbers.insert(1, times.name, times.to_numpy()[numbers.pop("index")])
        numbers = numbers[~numbers["input"].isin(result.fixed)]
        self._save(result.plot(times)[0].figure, "own_model_sensitivity", numbers)

    def _save(self, figure: Figure, name: str, numbers: pd.DataFrame) -> None:
        labels = {plots.plain(key): plots.plain(f"{key} ({u})") for key, u in self.units.items()}
        for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis)):
            axis.set_label_text(labels.get(axis.get_label_text(), axis.get_label_text()))
        if len(figure.axes) > 1:
            plots.label_panels(figure.axes)
        if self.is_simulated:
            plots.mark_simulated(figure)
            numbers = numbers.assign(origin="simulated")
        self.chapter.figure(figure, name, numbers)
