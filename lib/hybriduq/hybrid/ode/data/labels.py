"""Which of a table's columns stands for which of the model's names."""

import re
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hybriduq.hybrid.ode.data.experiments import Experiment
from hybriduq.hybrid.ode.data.schedules import schedule_of
from hybriduq.hybrid.ode.definition.arguments import Specification
from hybriduq.tables import find_column

#: A letter with an optional index. Its case carries meaning: p is a pressure, and P a product.
SYMBOL = re.compile(r"[^\W\d_][\d_]*")
#: Noise may put a first sample this share of its column's range from the true start.
NEAR = 0.1
#: Where the start is unknown or not sampled, a column must lie this many of its ranges from it.
FAR = 5.0


def with_model_names(table: pd.DataFrame, time: str, names: Sequence[str]) -> pd.DataFrame:
    """Return the table with the model's names on the columns that stand for them.

    Case and spaces do not matter, with two exceptions. A column that is spelled exactly like one
    of the model's names belongs to that name, so the time "t" never stands in for a state "T". And
    in a table that writes other quantities as the model does, a symbol in another case is left to
    `with_lookalikes`.
    """
    spare = [label for label in table if label not in (time, *names)]
    found: dict[str, Hashable] = {}
    for name in (time, *names):
        if name not in table and (label := find_column(table[spare], name)) is not None:
            found[name] = label
            spare.remove(label)

    def has_same_case(name: str) -> bool:
        return name in table or (name in found and str(found[name]).strip()[0] == name[0])

    if any(map(has_same_case, names)):
        found = {n: found[n] for n in found if has_same_case(n) or not SYMBOL.fullmatch(n)}
    return table.rename(columns={label: name for name, label in found.items()})


def with_lookalikes(
    spec: Specification, experiment: Experiment, read: Sequence[str], outputs: Sequence[str]
) -> Experiment:
    """Decide by its values whether a column such as p is the output P, for the outputs ``read``.

    It is not if it stays away from P's initial value, and it is if it moves away from just that
    value. But much begins at zero, a gauge pressure as well as a product, so that is refused.
    """
    table = experiment.table
    own = [experiment.time, *outputs, *spec.inputs, *experiment.sd_columns.values()]
    spare = table.drop(columns=own, errors="ignore")
    for name in read:
        if name in table or (label := find_column(spare, name)) is None:
            continue
        numbers = pd.to_numeric(table[label], errors="coerce").to_numpy(float, na_value=np.nan)
        times, values = schedule_of(experiment.times, numbers)
        if not len(values):
            continue
        start, span = (spec.initial | experiment.initial).get(name, 0.0), np.ptp(values)
        is_stated = name in spec.states and name not in spec.estimate + experiment.sampled
        shows_start = is_stated and times[0] == experiment.t0
        gap = abs(start - np.clip(start, values.min(), values.max()))
        is_moving = span > NEAR * abs(start) > 0
        if gap > (NEAR if shows_start else FAR) * span:
            warnings.warn(
                f"The column {label!r} is not taken for {name!r}, since it stays far from "
                f"{start:g}, where that starts. Rename it if it is meant, or drop it.",
                stacklevel=2,
            )
        elif shows_start and is_moving and abs(values[0] - start) < NEAR * min(span, abs(start)):
            table = table.rename(columns={label: name})
        else:
            raise ValueError(
                f"The column {label!r} may be {name!r} or another quantity, since the table writes "
                f"other names in the model's case. Rename it if it is meant, or drop it."
            )
    return replace(experiment, table=table)
