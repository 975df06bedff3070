"""What the decanter notebooks share: the table, its split, its sweeps and the paper's grey box."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import hybriduq as hq
from hybriduq import plots, tables
from hybriduq.compendium.chapter import Chapter
from hybriduq.processes.decanter import INPUTS, OUTPUTS

LABELS = {
    "speed": "Rotational speed (rpm)",
    "differential_speed": "Differential speed (rpm)",
    "flow": "Feed flow (L/h)",
    "feed_solids": "Feed solids (wt%)",
    "pool_depth": "Pool depth (m)",
    "centrate": "Centrate solids (wt%)",
    "cake": "Cake solids (wt%)",
}


@dataclass(frozen=True)
class Sweep:
    """Measured ``rows`` that differ in one variable, and a dense ``line`` through them."""

    rows: pd.DataFrame
    line: pd.DataFrame

    @property
    def label(self) -> str:
        """The pool depth, which tells the paper's sweeps apart."""
        return f"{1000 * self.line['pool_depth'].iloc[0]:.0f} mm"


class Measurements:
    """The simulated table or the reader's own, with each row's ``role`` in the paper's split."""

    def __init__(self, chapter: Chapter, data_file: str, seed: int) -> None:
        self.chapter, self.simulated = chapter, not data_file
        raw = hq.read_table(chapter.data("decanter_simulated.csv", own=data_file))
        table = pd.DataFrame({name: tables.numeric_column(raw, name) for name in INPUTS + OUTPUTS})
        self.table = table.dropna().reset_index(drop=True)
        n = len(self.table)
        if n < len(table):
            chapter.say(f"Left out {len(table) - n} of {len(table)} rows, which have blank cells.")
        if n < 10:
            raise ValueError(f"data_file has {n} complete rows; the 80/10/10 split needs 10.")
        rank, tenth = np.random.default_rng(seed).permutation(n), round(n / 10)
        roles = np.select([rank < tenth, rank < 2 * tenth], ["test", "validation"], "training")
        self.table["role"] = roles
        self.training = self.table[roles == "training"]
        self.held_out = self.table[roles != "training"]

    def sweeps(self, variable: str) -> list[Sweep]:
        """Return the two longest sweeps of ``variable`` by pool depth, or a line without rows."""
        others = [name for name in INPUTS if name != variable]
        groups = [rows for _, rows in self.table.groupby(others) if rows[variable].nunique() >= 3]
        longest = sorted(groups, key=len, reverse=True)[:2]
        found = []
        for rows in sorted(longest, key=lambda rows: rows["pool_depth"].iloc[0]) or [
            self.table[:0]
        ]:
            source = rows if len(rows) else self.table
            values = np.linspace(source[variable].min(), source[variable].max(), 41)
            line = pd.DataFrame({**source[others].median(), variable: values})
            found.append(Sweep(rows, line[INPUTS]))
        return found

    def publish(self, figure: Figure, name: str, numbers: pd.DataFrame) -> None:
        """Save and show a figure, and mark it and its numbers if the data are simulated."""
        self.chapter.figure(self.mark(figure), name, self.tag(numbers))

    def mark(self, figure: Figure) -> Figure:
        """Say on the figure if the data are simulated."""
        if self.simulated:
            plots.mark_simulated(figure)
        return figure

    def tag(self, numbers: pd.DataFrame) -> pd.DataFrame:
        """Say in a column if the data are simulated."""
        return numbers.assign(origin="simulated") if self.simulated else numbers

    def claim(self, claim: str, published: str, ours: str) -> None:
        """Record a claim that rests on the paper's unpublished data, unless the table is yours."""
        if self.simulated:
            self.chapter.claim(claim, published, ours)


def grey_box(
    white_box: Callable[[Any], Any], trust: Any, width: int, seed: int
) -> hq.ParallelHybrid:
    """Return the paper's model, untrained, with outputs kept from 0 to 100 wt%."""
    return hq.ParallelHybrid(
        white_box, trust, hidden=(width,), output_bounds=(0, 100), random_state=seed
    )


def rmse(predicted: Any, rows: pd.DataFrame) -> np.ndarray:
    """Return the root-mean-square error of centrate and cake on ``rows``, in wt%."""
    return np.sqrt(np.mean((np.asarray(predicted) - rows[OUTPUTS].to_numpy()) ** 2, axis=0))
