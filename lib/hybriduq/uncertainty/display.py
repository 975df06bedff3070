"""A result as a table, as text and as a figure."""

from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hybriduq.uncertainty.findings import Findings

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

#: The most rows that a notebook shows, and the most inputs that a plot does.
ROWS, BARS, CURVES = 24, 20, 8


def frame(result: Findings, table: str) -> "pd.DataFrame":
    """Build one of the tidy tables of `Result.to_frame`."""
    import pandas as pd

    if table not in ("inputs", "outputs", "intervals"):
        raise ValueError(f"table must be 'inputs', 'outputs' or 'intervals'; got {table!r}.")
    frames = []
    for name, one in _outputs(result).items():
        labels, fields = _fields(one, table)
        shape = np.shape(one.mean)
        size, rows = int(np.prod(shape)), max(map(len, labels.values()), default=1)
        columns: dict[str, Any] = {} if name is None else {"output": [name] * (size * rows)}
        for axis, index in enumerate(np.indices(shape)):
            columns["index" if len(shape) == 1 else f"index_{axis}"] = index.repeat(rows)
        columns |= {key: values * size for key, values in labels.items()}
        for key, values in fields.items():
            columns[key] = np.broadcast_to(values, (rows, *shape)).reshape(rows, size).T.ravel()
        frames.append(pd.DataFrame(columns))
    joined = pd.concat(frames, ignore_index=True)
    indices = [c for c in joined if c.startswith("index")]
    joined = joined.astype({c: "Int64" for c in indices if joined[c].isna().any()})
    return joined[sorted(joined, key=lambda c: (c != "output", c not in indices))]


def _outputs(result: Findings) -> dict[Any, Findings]:
    return {name: result[name] for name in result.outputs} or {None: result}


def _fields(result: Findings, table: str) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Return one output's label columns and its arrays."""
    bounded = []
    if table == "intervals":
        names = ["epistemic_first_order", "narrowing"]
        labels = {
            key: [pair[j] for pair in result.intervals]
            for j, key in enumerate(["input", "parameter"])
        }
    elif table == "inputs":
        names = ["first_order", "total_order", "mean", "variance"]
        labels, bounded = {"input": result.inputs}, names[:2]
        if tied := result.correlated:
            kinds = {True: "correlated: full first order, independent total", False: "Sobol"}
            labels["measure"] = [kinds[name in tied] for name in result.inputs]
    else:
        names, labels, bounded = ["mean", "sd", "variance"], {}, ["mean", "variance"]
        has_network = np.any(result.network_variance)
        if result.intervals or has_network:
            names.append("aleatoric_variance")
        if result.intervals:
            names.append("epistemic_variance")
        if has_network:
            names.append("network_variance")
        if np.any(result.noise_variance):
            names.append("noise_variance")
    fields = {name: getattr(result, name) for name in names}
    for name in bounded if result.intervals and result.method != "pem" else []:
        fields[f"{name}_lower"], fields[f"{name}_upper"] = getattr(result, f"{name}_bounds")
    return labels, fields


def _notes(result: Findings) -> list[str]:
    if result.method == "pem":
        status = "error unknown"
    elif result.tol == 0 or result.converged or result.method == "table":
        status = f"error {result.error:.2g} (95% confidence)"
    else:
        status = f"not converged: the runs ended at error {result.error:.2g}, tol {result.tol:g}"
    notes = [f"Method {result.method}, {result.n_runs:,} runs, {status}.", *result.notes]
    if result.draws_error:
        notes.append(
            f"The ensemble is a sample of draws, which adds an error of {result.draws_error:.2g} "
            "(draws_error). Four times as many draws would halve it."
        )
    if result.failures:
        notes.append(repr(result.failures))
    if result.method == "pem":
        notes.append("Its points are fixed, so a trip of any size may be unseen (unseen=1).")
    elif result.unseen:
        notes.append(f"A regime with a probability below {result.unseen:.2g} may be unseen.")
    for name, one in _outputs(result).items():
        if regimes := one.regimes:
            ranges = "; ".join(
                "{:.4g} to {:.4g} with probability {:.2g} to {:.2g}".format(low, high, *probability)
                for low, high, probability in regimes
            )
            subject = "The output" if name is None else f"Output {name!r}"
            notes.append(f"{subject} has separate regimes: {ranges}.")
    if result.correlated:
        notes.append(
            f"Correlated inputs ({', '.join(result.correlated)}): first_order includes the effect "
            "shared with other inputs, and total_order leaves it out."
        )
    if best := result.most_worth_narrowing:
        notes.append(f"Most worth narrowing: the {best[1]} of {best[0]}.")
    return notes


def _tables(result: Findings) -> list["pd.DataFrame"]:
    tables = [frame(result, "outputs"), frame(result, "inputs").drop(columns=["mean", "variance"])]
    if result.intervals:
        tables.append(frame(result, "intervals"))
    return [tables[0], *(table.round(4) for table in tables[1:])]


def text(result: Findings) -> str:
    """Return the summary for a terminal."""
    tables = [
        table.to_string(index=False, max_rows=ROWS, float_format="{:.5g}".format)
        for table in _tables(result)
    ]
    return "\n\n".join(["\n".join(_notes(result)), *tables])


def html(result: Findings) -> str:
    """Return the summary for a notebook."""
    tables = [
        table.to_html(index=False, max_rows=ROWS, border=0, float_format="{:.5g}".format)
        for table in _tables(result)
    ]
    notes = "<br>".join(map(escape, _notes(result)))
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{notes}</p>{"".join(tables)}</div>'


def plot(result: Findings, x: ArrayLike | None, ax: Any) -> Any:
    """Draw `Result.plot`: one row of panels for each output."""
    import matplotlib.pyplot as plt

    from hybriduq import plots

    outputs = _outputs(result)
    widths = [1 if np.size(one.mean) == 1 else 2 for one in outputs.values()]
    if ax is None:
        size = (plots.COLUMN if max(widths) == 1 else plots.PAGE, 2.4 * len(widths))
        mosaic: Any = [[f"{row}a", f"{row}{'ab'[w - 1]}"] for row, w in enumerate(widths)]
        ax = list(plt.subplot_mosaic(mosaic, figsize=size, layout="constrained")[1].values())
    axes = np.ravel(ax)
    if len(axes) != sum(widths):
        raise ValueError(f"ax must hold {sum(widths)} axes for this result; got {len(axes)}.")
    ends = result.interval(0.95) if max(widths) == 2 else ()
    panels = iter(axes)
    for (name, one), width in zip(outputs.items(), widths, strict=True):
        label = "Output" if name is None else plots.plain(name)
        if width == 1:
            _bars(next(panels), one).set_title("" if name is None else label)
        else:
            band = [np.ravel(end if name is None else end[name]) for end in ends]
            _curves(next(panels), next(panels), one, band, x).set_ylabel(label)
    return axes[0] if len(axes) == 1 else axes


def _index_names(result: Findings) -> list[str]:
    if result.correlated:
        return ["First order (full)", "Total (independent)"]
    return ["First order", "Total"]


def _ranked(result: Findings) -> list[int]:
    """Return the positions of the uncertain inputs, the most influential first."""
    total = np.nansum(np.asarray(result.total_order).reshape(len(result.inputs), -1), axis=1)
    order = np.argsort(-total, kind="stable")
    return [i for i in order if result.inputs[i] not in result.fixed]


def _bars(ax: "Axes", result: Findings) -> "Axes":
    from hybriduq import plots

    shown = _ranked(result)[:BARS]
    for j, (field, label) in enumerate(
        zip(["first_order", "total_order"], _index_names(result), strict=True)
    ):
        at = np.arange(len(shown)) + 0.4 * j - 0.2
        values = np.asarray(getattr(result, field)).ravel()[shown]
        ax.barh(at, values, 0.38, color=[plots.BLUE, plots.ORANGE][j], label=label)
        if result.intervals and result.method != "pem":
            low, high = (np.asarray(b).ravel()[shown] for b in getattr(result, f"{field}_bounds"))
            ax.hlines(at, low, high, plots.BLACK, label="Range over the box" if j else "")
    ax.set_yticks(range(len(shown)), [plots.plain(result.inputs[i]) for i in shown])
    ax.set(xlabel="Share of the variance", ylim=(len(shown) - 0.4, -0.6))
    ax.legend()
    return ax


def _curves(left: "Axes", right: "Axes", result: Findings, band: list[Any], x: Any) -> "Axes":
    from hybriduq import plots

    mean = np.ravel(result.mean)
    at = np.arange(mean.size) if x is None else np.ravel(x)
    if at.size != mean.size:
        raise ValueError(f"x must have one value per output element, {mean.size}; got {at.size}.")
    kind = "band (Eq. 5)" if result.method == "pem" else "interval"
    outer = ", outermost" if result.intervals and result.method != "pem" else ""
    left.fill_between(at, *band, color=plots.SKY, alpha=0.4, lw=0, label=f"95% {kind}{outer}")
    left.plot(at, mean, color=plots.BLUE, label="Mean")
    left.legend()
    first, total = (
        np.asarray(a).reshape(-1, mean.size) for a in (result.first_order, result.total_order)
    )
    shown = sorted(_ranked(result)[:CURVES])
    for i, color in zip(shown, plots.PALETTE, strict=False):
        right.plot(at, first[i], color=color, label=plots.plain(result.inputs[i]))
        right.plot(at, total[i], color=color, linestyle=":")
    for style, label in zip(["-", ":"], _index_names(result), strict=True):
        right.plot([], [], style, color=plots.GREY, label=label)
    right.set_ylabel("Share of the variance")
    right.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    for ax in (left, right):
        ax.set_xlabel("Output element" if x is None else plots.plain(getattr(x, "name", "") or "x"))
    return left
