"""A fit in words and tables."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import compress

import numpy as np
import pandas as pd

from hybriduq.hybrid.noise import ColumnNoise
from hybriduq.hybrid.ode.data.measurements import collect_measurements
from hybriduq.hybrid.ode.estimation.validation import helped
from hybriduq.hybrid.ode.simulation.prediction import FittedModel
from hybriduq.tables.columns import plain_label

#: A summary is a list of sentences and tables.
Summary = list[str | pd.DataFrame]
NUMBER_FORMAT = "{:.4g}".format
#: A start is well determined up to this many times the noise of its samples.
SAMPLE_ERRORS = 2
#: Noise and a needless network do not make a fit's RMSE this many times less than a held-out one.
FAR_BETTER = 3
OUTLIER_COLUMNS = ["experiment", "row", "time", "column", "value"]
#: The summary names at most this many outliers.
MOST_NAMED = 10


def parameter_table(fitted: FittedModel, noise: Mapping[str, ColumnNoise]) -> pd.DataFrame:
    """Return each estimated quantity with its standard error and a remark."""
    posterior, values = fitted.uncertainty, fitted.estimates
    # A start near zero is no worry if it is known about as well as a sample could tell it.
    tolerable = [
        SAMPLE_ERRORS * noise[name].sd(value) if name in noise else 0.0
        for name, value in zip(fitted.unknowns.names, values, strict=True)
    ]
    remarks = {
        "not identifiable": posterior.undetermined,
        "confounded with the network": posterior.confounded,
        "at a bound": (values == fitted.unknowns.limits).any(axis=0),
        "poorly determined": posterior.standard_errors > np.maximum(np.abs(values) / 2, tolerable),
    }
    fields = {
        "estimate": values,
        "standard error": posterior.standard_errors,
        "remark": np.select(list(remarks.values()), list(remarks), ""),  # the first that applies
    }
    table = pd.DataFrame(fields, index=pd.Index(fitted.unknowns.labels, name="parameter"))
    if fitted.run_to_run:
        spread = pd.Series(fitted.run_to_run.spread, fitted.unknowns.spec.varies)
        table.insert(2, "SD between runs", spread.reindex(table.index, fill_value=0.0))
    return table


def run_values(fitted: FittedModel) -> pd.DataFrame:
    """Return the value of each parameter in ``varies``, with a row for each experiment."""
    unknowns = fitted.unknowns
    runs = pd.Index(unknowns.experiment_names or range(len(unknowns.initial)), name="experiment")
    deviations = fitted.run_to_run.deviations if fitted.run_to_run else np.empty((len(runs), 0))
    values = fitted.vector[unknowns.varying_entries] + deviations
    return pd.DataFrame(values, runs, list(unknowns.spec.varies))


def outlier_table(fitted: FittedModel) -> pd.DataFrame:
    """Return a row for each value that the fit set aside. ``row`` is its label in its table."""
    if not len(fitted.outliers):
        return pd.DataFrame(columns=OUTLIER_COLUMNS)
    experiments, names = fitted.experiments, fitted.unknowns.experiment_names
    measured = collect_measurements(fitted.unknowns.spec, experiments)
    labels = [label for experiment in experiments for label in experiment.table.index]
    times = np.concatenate([experiment.times for experiment in experiments])
    rows = []
    for i in fitted.outliers:
        run, row = measured.experiment[i], measured.row[i]
        place = plain_label(names[run] if names else run), plain_label(labels[row]), times[row]
        rows.append([*place, measured.names[measured.output[i]], measured.values[i]])
    return pd.DataFrame(rows, columns=OUTLIER_COLUMNS)


def identifiability(fitted: FittedModel, noise: Mapping[str, ColumnNoise]) -> str:
    """Say plainly what the data do not determine."""
    remarks = parameter_table(fitted, noise)["remark"]
    if remarks.empty:
        return "No mechanistic quantity was estimated."
    n_null = fitted.uncertainty.null_directions.shape[1]
    wording = {
        "not identifiable": (
            f"The data determine only {_counted(len(remarks) - n_null, 'combination')} of the "
            f"{len(remarks)} estimated quantities: {{}} cannot be identified, and other values fit "
            f"as well. Fix {n_null} of them, or measure more."
        ),
        "confounded with the network": (
            "{} cannot be identified apart from the network, which can imitate the effect: the "
            "estimate rests on the preference for a small network, not on the data."
        ),
        "at a bound": "At a bound, where the standard error is only a guide: {}.",
        "poorly determined": "Poorly determined, with a standard error over half the estimate: {}.",
    }
    sentences = []
    for remark, sentence in wording.items():
        if names := list(remarks.index[remarks == remark]):
            sentences.append(sentence.format(_listed(names)))
    if np.isnan(fitted.uncertainty.noise).any():
        sentences.append(
            "No measurement is left over to judge the noise: give sigma for standard errors."
        )
    return " ".join(sentences) or "The data determine every estimated quantity."


def heading(fitted: FittedModel) -> str:
    """Say what the model is, and what it was fitted to."""
    spec = fitted.unknowns.spec
    text = f"HybridODE of {_listed(spec.states)}"
    if spec.correct:
        text += f"; the network corrects {_listed(spec.correct)}"
    if spec.learn:
        text += f"; the network supplies {_listed(spec.learn)}"
    for law in spec.laws:
        text += f"; {'the correction ' if law.direction else ''}{law.term} = {law.text({})}"
    if fitted.posterior is None:
        return f"{text}. Not fitted."
    return f"{text}. Fitted to {_counted(len(fitted.unknowns.initial), 'experiment')}."


def findings(
    fitted: FittedModel,
    noise: Mapping[str, ColumnNoise],
    rmse: dict[str, float],
    effective_weights: float,
    converged: bool,
    validation: pd.DataFrame | None,
) -> Summary:
    """Return a fit's tables and remarks. The last five arguments are the model's attributes."""
    spec, network, posterior = fitted.unknowns.spec, fitted.unknowns.network, fitted.uncertainty
    columns = pd.DataFrame({"RMSE": rmse}).rename_axis("column")
    columns["noise SD"] = posterior.noise
    parts: Summary = [columns]
    if spec.estimate:
        parts = [parameter_table(fitted, noise), columns, identifiability(fitted, noise)]
    if network:
        parts.append(
            f"The data determine about {effective_weights:.0f} of the network's "
            f"{network.n_weights} weights."
        )
    if validation is not None:
        parts += _held_out(validation, columns["RMSE"], n_experiments=len(fitted.unknowns.initial))
    if correlated := list(compress(rmse, posterior.autocorrelation)):
        parts.append(
            f"The residuals of {_listed(correlated)} are autocorrelated: neighbouring errors have "
            "the same sign, so the model misses something. Standard errors and bands are widened "
            "for it."
        )
    if not converged:
        parts.append("The fit has not converged: raise max_iter, or start from other values.")
    return parts


def treatment_of_data(fitted: FittedModel, weighted: bool, outliers: pd.DataFrame) -> Summary:
    """Say what the fit made of unequal columns, unequal runs and gross errors."""
    unknowns = fitted.unknowns
    parts: Summary = []
    if weighted and not unknowns.network:
        parts.append("Each column is weighted by its noise.")
    # Autocorrelated residuals are the model's error, which weights would only move elsewhere.
    may_gain = not (weighted or unknowns.network or fitted.uncertainty.autocorrelation.any())
    if may_gain and any(noise.relative for noise in fitted.uncertainty.noise_parts):
        parts.append(
            'The noise grows with the values. Fit with sigma="estimate" for closer estimates.'
        )
    spread = fitted.new_run.spread if fitted.new_run else {}
    if varying := [name for name in unknowns.scales if name in spread]:
        parts.append(
            f"The runs differ by more than their noise, as if {_listed(varying)} varied between "
            f"them. The bands of a new run allow for that. Give varies={varying} to fit each run's "
            "own value."
        )
    if len(outliers):
        places = []
        for experiment, row, _, column, value in outliers[:MOST_NAMED].itertuples(index=False):
            run = f" of experiment {experiment!r}" if len(unknowns.initial) > 1 else ""
            places.append(f"{column} = {value:g} in row {row}{run}")
        if len(outliers) > MOST_NAMED:
            places.append(f"{len(outliers) - MOST_NAMED} more in outliers_")
        parts.append(
            f"Set aside as outliers, far from what all other values suggest: {_listed(places)}. "
            "Check the table for typing errors, or fit with keep_outliers=True."
        )
    return parts


def _held_out(validation: pd.DataFrame, fitted_rmse: pd.Series, n_experiments: int) -> Summary:
    """Set the hybrid beside its white box, and say whether the network helps."""
    checked = validation.dropna()
    if checked.empty:
        return ["There are too few measurements to hold any out, so the network is unchecked."]
    is_helped = helped(checked)
    better, others = list(checked.index[is_helped]), list(checked.index[~is_helped])
    fits_far_better = (checked["white box RMSE"] / fitted_rmse).max() > FAR_BETTER
    if not better and fits_far_better and n_experiments > 1:
        verdict = (
            "The network does not help on held-out runs, though it follows the fitted ones far "
            "better. They may be too few or too unlike to check it: add a run between them."
        )
    elif not better:
        verdict = "The network does not help: the white box predicts held-out data about as well."
    else:
        verdict = f"The network improves the prediction of {_listed(better)}."
        if others:
            verdict += f" It makes no clear gain for {_listed(others)}."
    if n_experiments > 1:
        return ["On experiments that were held out of training:", validation, verdict]
    caveat = "One record cannot show how runs differ, so a new run may stray from the bands."
    return ["On blocks that were held out of training:", validation, f"{verdict} {caveat}"]


def as_text(summary: Summary) -> str:
    """Return a summary for a terminal."""
    return "\n".join(
        part if isinstance(part, str) else part.to_string(float_format=NUMBER_FORMAT)
        for part in summary
    )


def as_html(summary: Summary) -> str:
    """Return a summary for Jupyter, with users' names escaped."""
    return "".join(
        f"<p>{escape(part)}</p>"
        if isinstance(part, str)
        else part.to_html(float_format=NUMBER_FORMAT, border=0)
        for part in summary
    )


def _listed(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
