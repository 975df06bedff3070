"""The forms in which several experiments arrive: a list, a mapping, a groupby or one long table."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy

from hybriduq.tables import find_column


@dataclass(frozen=True)
class SplitData:
    """The user's data as one table for each experiment.

    Attributes
    ----------
    tables
        Each is a table or an array of times.
    names
        The experiments' names. There are none for a list, or for a single table.
    is_list
        Whether the tables came as a list.
    row_names
        For a long table, the experiment of each row, under the label of the column that names it.
    """

    tables: list[Any]
    names: Sequence[Hashable] = ()
    is_list: bool = False
    row_names: pd.Series | None = None

    def join(self, results: list[pd.DataFrame] | list[pd.Series]) -> Any:
        """Return one result for each table, in the form in which the tables came."""
        if self.row_names is not None:
            codes, _ = pd.factorize(self.row_names)
            rows_by_experiment = np.argsort(codes, kind="stable")
            joined = pd.concat(results).iloc[np.argsort(rows_by_experiment)]
            if isinstance(joined, pd.DataFrame):
                joined.insert(0, self.row_names.name, self.row_names.to_numpy())
            return joined
        if self.names:
            return dict(zip(self.names, results, strict=True))
        return results if self.is_list else results[0]

    def one_for_each(self, argument: str, given: Any) -> Sequence[Any]:
        """Return each table's entry of an argument: from a list, by name, or the same for all."""
        if isinstance(given, DataFrameGroupBy):
            given = _groups(given)
        elif isinstance(given, pd.DataFrame) and (label := self._naming_column(given)) is not None:
            parts = split_data(given, label)
            tables = [table.drop(columns=label) for table in parts.tables]
            given = dict(zip(parts.names, tables, strict=True))

        if _holds_tables(given, Mapping):
            unknown = [name for name in given if name not in self.names]
            # Entries for other experiments are harmless, unless one may be a misspelling.
            if unknown and not (self.names and all(name in given for name in self.names)):
                raise ValueError(
                    f"{argument} names {unknown}, but the experiments are called "
                    f"{list(self.names) or 'by their position: give a list'}."
                )
            return [given.get(name) for name in self.names]
        if not isinstance(given, list | tuple):
            return [given] * len(self.tables)
        if len(given) != len(self.tables):
            raise ValueError(
                f"{argument} has {len(given)} entries for {len(self.tables)} tables. Give one each."
            )
        return given

    def _naming_column(self, table: pd.DataFrame) -> Hashable | None:
        """Return the column of another table, such as the events, that names the experiments."""
        if self.row_names is not None and self.row_names.name in table:
            return self.row_names.name
        texts = table.select_dtypes(exclude="number")
        return next((label for label in texts if texts[label].isin(self.names).any()), None)


def split_data(data: Any, experiment: Hashable | None) -> SplitData:
    """Split the data. ``experiment`` is the column of a long table that names its experiments."""
    if isinstance(data, DataFrameGroupBy):
        data = _groups(data)
    if _holds_tables(data, Mapping):
        split = SplitData(list(data.values()), names=list(data))
    elif _holds_tables(data, list | tuple):
        split = SplitData(list(data), is_list=True)
    else:
        split = SplitData([data])
    if experiment is None or experiment is False:
        return split

    if split.names or split.is_list or not isinstance(data, pd.DataFrame | Mapping):
        raise TypeError(f"experiment={experiment!r} splits one long table. Give one, or drop it.")
    table = (data if isinstance(data, pd.DataFrame) else pd.DataFrame(data)).dropna(how="all")
    if table.empty:
        raise ValueError("The table has no rows.")
    row_names = _row_names(table, experiment)
    codes, names = pd.factorize(row_names)
    tables = [table[codes == code] for code in range(len(names))]
    return SplitData(tables, names=names.tolist(), row_names=row_names)


def as_in_fit(data: Any, experiment: Hashable | None) -> Hashable | None:
    """Return the fit's argument ``experiment`` if it applies to these data too, or else None."""
    if experiment is None or experiment is False:
        return experiment
    return find_column(data, experiment) if isinstance(data, pd.DataFrame) else None


def _holds_tables(data: Any, container: Any) -> bool:
    """Tell a container of tables from a mapping of columns, or from a list of times."""
    if not isinstance(data, container):
        return False
    entries = data.values() if isinstance(data, Mapping) else data
    return any(isinstance(entry, pd.DataFrame | Mapping) for entry in entries)


def _groups(grouped: DataFrameGroupBy) -> dict[Hashable, pd.DataFrame]:
    if n_lost := grouped.ngroup().isna().sum():
        raise ValueError(
            f"The groupby leaves out {n_lost} rows that name no experiment. Name or drop them, or "
            "give the table itself with experiment=."
        )
    return {
        key[0] if isinstance(key, tuple) and len(key) == 1 else key: rows
        for key, rows in grouped
        if len(rows)
    }


def _row_names(table: pd.DataFrame, experiment: Hashable) -> pd.Series:
    """Return each row's experiment. A spreadsheet often names it only in its first row."""
    label = find_column(table, experiment)
    if label is None:
        raise ValueError(f"experiment={experiment!r} is not one of the columns {list(table)}.")

    def tidy(name: Any) -> Any:
        if isinstance(name, str):
            return name.strip() or None
        return int(name) if isinstance(name, float) and name.is_integer() else name

    codes, names = pd.factorize(np.array([tidy(name) for name in table[label]], object))
    is_blank = codes < 0
    # Blanks continue the name above only if each experiment's rows stand together.
    is_in_blocks = (np.diff(codes[~is_blank]) >= 0).all()
    if is_blank[0] or (is_blank.any() and not is_in_blocks):
        raise ValueError(f"Row {table.index[is_blank][0]} names no experiment in {label!r}.")
    if is_blank.any():
        codes = np.maximum.accumulate(codes)
    return pd.Series(names[codes], name=label).infer_objects()
