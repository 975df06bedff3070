"""A fit in words, tables and figures."""

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .prediction import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def parameter_table(estimate: Estimate) -> pd.DataFrame:
    """Return each estimated quantity with its standard error and a remark."""
    posterior, unknowns = estimate.posterior, estimate.unknowns
    assert posterior is not None
    values, errors = estimate.vector[: len(unknowns.names)], posterior.standard_errors
    remarks = {
        "not identifiable": posterior.undetermined,
        "confounded with the network": posterior.imitated,
        "at a bound": (values == unknowns.limits).any(axis=0),
        "poorly determined": errors > np.abs(values) / 2,
    }
    remark = np.select(list(remarks.values()), list(remarks), "")
    columns = {"estimate": values, "standard error": errors, "remark": remark}
    return pd.DataFrame(columns, index=pd.Index(unknowns.labels, name="parameter"))


def identifiability(estimate: Estimate) -> str:
    """Say plainly what the data do not determine."""
    table, posterior = parameter_table(estimate), estimate.posterior
    assert posterior is not None
    loose = posterior.loose.shape[1]
    sentences = {
        "not identifiable": (
            f"The data determine only {len(table) - loose} "
            f"combination{'s' * (len(table) - loose != 1)} of the {len(table)} estimated "
            f"quantities: {{}} cannot be identified, and other values fit as well. Fix {loose} of "
            "them, or measure more."
        ),
        "confounded with the network": (
            "{} cannot be identified apart from the network, which can imitate the effect: the "
            "estimate rests on the preference for a small network, not on the data."
        ),
        "at a bound": "At a bound, where the standard error is only a guide: {}.",
        "poorly determined": "Poorly determined, with a standard error over half the estimate: {}.",
    }
    found = [
        sentence.format(_listed(names))
        for remark, sentence in sentences.items()
        if (names := list(table.index[table["remark"] == remark]))
    ]
    if np.isnan(posterior.noise).any():
        found.append(
            "No measurement is left over to judge the noise: give sigma for standard errors."
        )
    if table.empty:
        return "No mechanistic quantity was estimated."
    return " ".join(found) or "The data determine every estimated quantity."


def as_html(lines: Sequence[str], tables: Sequence[pd.DataFrame]) -> str:
    """Return paragraphs and tables for Jupyter, with users' names escaped."""
    paragraphs = [f"<p>{escape(line)}</p>" for line in lines]
    shown = [
        table.to_html(float_format="{:.4g}".format, border=0) for table in tables if len(table)
    ]
    return "".join([paragraphs[0], *shown, *paragraphs[1:]])


def draw_panels(
    curves: Sequence[pd.DataFrame],
    panels: Sequence[tuple[str, str]],
    points: Sequence[pd.DataFrame],
    level: float,
    axes: Any,
) -> "Figure":
    """Draw each panel's (x, y) columns of each experiment's curve, with its band and any points."""
    import matplotlib.pyplot as plt

    from ... import plots

    if axes is None:
        across = min(len(panels), 3 if len(panels) != 4 else 2)
        down = -(-len(panels) // across)
        size = (plots.PAGE if across > 1 else plots.COLUMN * 1.4, 2.2 * down + 0.3)
        figure = plt.figure(figsize=size, layout="constrained")
        axes = [figure.add_subplot(down, across, i + 1) for i in range(len(panels))]
    axes = np.ravel(axes)
    if len(axes) != len(panels):
        raise ValueError(f"Give one axes for each of {[y for _, y in panels]}, not {len(axes)}.")
    for ax, (x, y) in zip(axes, panels, strict=True):
        for i, curve in enumerate(curves):
            color = plots.PALETTE[i % len(plots.PALETTE)]
            band = curve[f"{y}_lower"], curve[f"{y}_upper"]
            ax.fill_between(curve[x], *band, color=color, alpha=0.25, linewidth=0)
            ax.plot(curve[x], curve[y], color=color)
            if points and y in points[i]:
                dots = color if len(curves) > 1 else plots.COLORS["data"]
                ax.plot(
                    points[i][x],
                    points[i][y],
                    "o",
                    color=dots,
                    ms=3 if len(points[i]) < 200 else 0.8,
                )
        ax.set(xlabel=plots.plain(x), ylabel=plots.plain(y))

    key = plots.GREY if len(curves) > 1 else plots.PALETTE[0]
    ax = axes[0]
    if points:
        ax.plot([], [], "o", color=plots.COLORS["data"], ms=3, label="data")
    ax.plot([], [], color=key, label="model" + ", one colour per experiment" * (len(curves) > 1))
    ax.fill_between(
        [], [], color=key, alpha=0.25, linewidth=0, label=f"{100 * level:g}% band, without noise"
    )
    ax.figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return ax.figure
