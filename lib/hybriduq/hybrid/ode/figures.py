"""Figures of a fit, and of what its network learned."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from math import ceil
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hybriduq import plots
from hybriduq.hybrid.ode.definition.arguments import CORRECTIONS, checked_names
from hybriduq.hybrid.ode.equations import HybridEquations
from hybriduq.hybrid.ode.simulation.prediction import FittedModel, predict_experiment

CURVE_POINTS = 200
JUST_AFTER = 1e-9  # of an experiment's duration: where the curve is read after an event
BAND_STYLE: dict[str, Any] = {"alpha": 0.25, "linewidth": 0}
MARKER_SIZE = 3
SMALL_MARKER_SIZE = 0.8  # for more points than the curve has
SINGLE_WIDTH = 1.4 * plots.COLUMN  # of a figure with one panel
PANEL_HEIGHT = 2.2  # inches
LEGEND_HEIGHT = 0.3


def draw_fit(fitted: FittedModel, level: float, axes: Any) -> Figure:
    """Draw each state and observed quantity against time, with the data."""
    curves = _curves(fitted, HybridEquations.observed, level)
    time, *columns = curves[0]
    outputs = columns[: len(columns) // 3]  # the others are the two edges of their bands
    points = [
        pd.DataFrame(experiment.measured(outputs), experiment.times, outputs)
        for experiment in fitted.used_experiments
    ]
    return _draw(curves, [(time, name) for name in outputs], points, level, axes)


def draw_terms(fitted: FittedModel, against: str | None, level: float, axes: Any) -> Figure:
    """Draw each learned term and correction along the experiments."""
    spec, time = fitted.unknowns.spec, fitted.experiments[0].time
    choices = [time, *spec.states, *spec.inputs]
    checked_names("against", against, choices)
    views = {name: spec.views[name] for name in spec.learn}
    views |= {f"d{name}/dt": spec.views[CORRECTIONS] for name in spec.correct}
    panels = []
    for term, (feature, *others) in views.items():
        default = feature if feature in choices and not others else time
        panels.append((against or default, term))
    curves = _curves(fitted, HybridEquations.explained, level)
    return _draw(curves, panels, [], level, axes)


def _curves(fitted: FittedModel, method: Callable[..., Any], level: float) -> list[pd.DataFrame]:
    """Simulate the fitted experiments on a fine grid, and on both sides of each event."""
    estimated = fitted.unknowns.spec.estimate
    curves = []
    for i, experiment in enumerate(fitted.experiments):
        t0, end, events = experiment.t0, experiment.times.max(), experiment.event_times
        after_events = events + JUST_AFTER * (end - t0)
        grid = [np.linspace(t0, end, CURVE_POINTS), experiment.times, events, after_events]
        times = np.unique(np.concatenate(grid).clip(max=end))
        known = {name: value for name, value in experiment.initial.items() if name not in estimated}
        fine = replace(experiment, times=times, table=pd.DataFrame(index=times), initial=known)
        curves.append(predict_experiment(fitted, fine, i, method, level, noise={}))
    return curves


def _draw(
    curves: Sequence[pd.DataFrame],
    panels: Sequence[tuple[str, str]],
    points: Sequence[pd.DataFrame],
    level: float,
    axes: Any,
) -> Figure:
    """Draw each panel's (x, y) columns for each experiment, with the band and any points."""
    is_own_figure = axes is None
    axes = np.ravel(_new_axes(len(panels)) if is_own_figure else axes)
    if len(axes) != len(panels):
        raise ValueError(f"Give one axes for each of {[y for _, y in panels]}, not {len(axes)}.")
    is_single = len(curves) == 1
    for ax, (x, y) in zip(axes, panels, strict=True):
        for i, curve in enumerate(curves):
            color = plots.PALETTE[i % len(plots.PALETTE)]
            _draw_band(ax, *curve[[x, y, f"{y}_lower", f"{y}_upper"]].to_numpy().T, color=color)
            ax.plot(curve[x], curve[y], color=color)
            if points:
                size = MARKER_SIZE if len(points[i]) < CURVE_POINTS else SMALL_MARKER_SIZE
                dots = plots.COLORS["data"] if is_single else color
                ax.plot(points[i][y], "o", color=dots, ms=size)
        ax.set(xlabel=plots.plain(x), ylabel=plots.plain(y))

    # Empty artists make a legend that speaks for all the experiments.
    ax = axes[0]
    color = plots.PALETTE[0] if is_single else plots.GREY
    if points:
        ax.plot([], [], "o", color=plots.COLORS["data"], ms=MARKER_SIZE, label="data")
    ax.plot([], [], color=color, label="model" if is_single else "model, one colour per experiment")
    label = f"{100 * level:g}% band, without noise"
    ax.fill_between([], [], color=color, label=label, **BAND_STYLE)
    if is_own_figure:
        ax.figure.legend(loc="outside upper center", ncols=3)
    else:
        ax.legend()
    return ax.figure


def _draw_band(
    ax: Any, x: np.ndarray, y: np.ndarray, lower: np.ndarray, upper: np.ndarray, *, color: Any
) -> None:
    """Shade a band. Where it is infinite, it fills the panel's height."""
    is_open = np.isinf(upper)
    band = _envelope(x, np.where(is_open, y, lower), np.where(is_open, y, upper))
    ax.fill_between(*band, color=color, **BAND_STYLE)
    if is_open.any():
        ax.axvspan(x[is_open].min(), x[is_open].max(), color=color, **BAND_STYLE)


def _envelope(
    x: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return x in rising order, and the widest band there. A curve may pass one x several times."""
    grid = np.unique(x)
    least, most = np.full(len(grid), np.inf), np.full(len(grid), -np.inf)
    turns = np.flatnonzero(np.diff(np.diff(x) > 0)) + 1
    for first, last in pairwise([0, *turns, len(x) - 1]):
        leg = first + np.argsort(x[first : last + 1])
        least = np.minimum(least, np.interp(grid, x[leg], lower[leg], np.inf, np.inf))
        most = np.maximum(most, np.interp(grid, x[leg], upper[leg], -np.inf, -np.inf))
    return grid, least, most


def _new_axes(count: int) -> list[Any]:
    """Return the axes of a new figure, up to three in a row."""
    across = 2 if count == 4 else min(count, 3)
    down = ceil(count / across)
    width = plots.PAGE if across > 1 else SINGLE_WIDTH
    figure = plt.figure(figsize=(width, PANEL_HEIGHT * down + LEGEND_HEIGHT), layout="constrained")
    return [figure.add_subplot(down, across, i + 1) for i in range(count)]
