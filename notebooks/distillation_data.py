"""The table of operating points that notebooks 3_1 to 3_3 share: reading and labelling it."""

import pandas as pd
from matplotlib.figure import Figure

import hybriduq as hq
from hybriduq import plots, tables
from hybriduq.compendium.chapter import Chapter

FILE = "distillation_simulated.csv"

#: Paper 3's variables, in its order: a column's name in our file, its description and its unit.
VARIABLES = {
    "feed_ratio": ("Feed ratio", "mol/mol"),
    "reactive_stages": ("Reactive stages", ""),
    "total_stages": ("Total stages", ""),
    "holdup": ("Hold-up", "kg/tray"),
    "pressure": ("Pressure", "bar"),
    "bottom_temperature": ("Bottom temperature", "K"),
    "reflux_ratio": ("Reflux ratio", ""),
    "purity": ("Purity", "wt%"),
}


class Points:
    """Our simulated operating points or, given ``own``, the reader's.

    ``inputs`` are column names. If there are none, every column is an input but the target, dates
    and ``origin``. Rows with a blank in a column that is used are left out, and counted.

    Attributes
    ----------
    X, y
        The inputs and the target.
    unit
        The target's.
    simulated
        Whether these are our points, for which we know units and a simulator.
    """

    def __init__(self, chapter: Chapter, own: str, target: str, inputs: list[str]) -> None:
        self.simulated = not own
        table = hq.read_table(chapter.data(FILE, own=own))
        y = pd.Series(tables.numeric_column(table, target), name=target)
        if not inputs:
            others = [tables.find_column(table, name) for name in (target, "origin")]
            inputs = [
                name for name in table.select_dtypes(exclude="datetime") if name not in others
            ]
        X = pd.DataFrame({name: tables.numeric_column(table, name) for name in inputs})
        complete = X.notna().all(axis=1) & y.notna()
        if not complete.all():
            chapter.say(f"*{(~complete).sum()} of {len(X)} rows have a blank and are left out.*")
        self.X, self.y = X[complete].reset_index(drop=True), y[complete].reset_index(drop=True)
        self.unit = VARIABLES[target][1] if self.simulated else "target's unit"

    def name(self, column: str) -> str:
        """What a figure calls a column."""
        return VARIABLES[column][0] if self.simulated else plots.plain(column)

    def label(self, column: str) -> str:
        """An axis label: the name with its unit, if that is known."""
        unit = VARIABLES[column][1] if self.simulated else ""
        return f"{self.name(column)} ({unit})" if unit else self.name(column)

    def mark(self, figure: Figure) -> Figure:
        """Mark a figure of these points as simulated, unless they are the reader's."""
        if self.simulated:
            plots.mark_simulated(figure)
        return figure
