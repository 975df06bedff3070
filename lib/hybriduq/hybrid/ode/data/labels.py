"""Which of a table's columns stands for which of the model's names."""

import re
import warnings
from collections.abc import Hashable, Sequence

import pandas as pd

from hybriduq.tables import find_column

#: A letter with an optional index. Its case carries meaning: p is a pressure, and P a product.
SYMBOL = re.compile(r"[^\W\d_][\d_]*")


def with_model_names(table: pd.DataFrame, time: str, names: Sequence[str]) -> pd.DataFrame:
    """Return the table with the model's names on the columns that stand for them.

    Case and spaces do not matter, with two exceptions. A column that is spelled exactly like one
    of the model's names belongs to that name, so the time "t" never stands in for a state "T". And
    in a table that writes other quantities as the model does, a symbol's case counts too.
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
        for name in [name for name in found if SYMBOL.fullmatch(name) and not has_same_case(name)]:
            warnings.warn(
                f"The column {found.pop(name)!r} is not taken for {name!r}, since the table writes "
                "other names in the model's case. Rename it if it is meant, or drop it.",
                stacklevel=2,
            )
    return table.rename(columns={label: name for name, label in found.items()})
