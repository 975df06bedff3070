"""The steps that `HybridODE`'s predictions share: reading the tables, and tabulating the runs."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import pandas as pd

from hybriduq.hybrid.ode._solve import SimulationError
from hybriduq.hybrid.ode.data.reader import checked_tables, read_experiments
from hybriduq.hybrid.ode.data.stacked import SplitData, as_in_fit, split_data
from hybriduq.hybrid.ode.data.starts import start_for_prediction
from hybriduq.hybrid.ode.fit_results import FitResults
from hybriduq.hybrid.ode.simulation.prediction import RunToPredict, predict_experiment
from hybriduq.hybrid.ode.simulation.rivals import averaged_bands
from hybriduq.hybrid.ode.simulation.running import beside_samples, updated


class PredictionSteps(FitResults):
    """The part of `HybridODE` that turns a call's tables into runs, and those into predictions."""

    #: The column that named the experiments of the fit, if they came as one long table.
    _experiment_column: Hashable | None = None

    def _predict(
        self,
        method: Callable[..., Any],
        data: Any,
        time: str | None,
        run: dict[str, Any],
        level: float | None,
        noise: bool = False,
    ) -> Any:
        """Tabulate the quantities of ``method``. A rate law's bands allow for its rivals."""
        split, runs = self._read(data, time, **run)
        tables = self._tabulate(method, runs, level, noise)
        if level is None or not self._rivals:
            return split.join(tables)

        by_model, weights = [tables], [1 - sum(weight for _, weight in self._rivals)]
        for rival, weight in self._rivals:
            with suppress(SimulationError):  # a law that has no solution here is not the true one
                _, runs = rival._read(data, time, **run)
                by_model.append(rival._tabulate(method, runs, level, noise))
                weights.append(weight)
        by_run = zip(*by_model, strict=True)
        return split.join([averaged_bands(tables, weights, level) for tables in by_run])

    def _tabulate(
        self,
        method: Callable[..., Any],
        runs: list[RunToPredict],
        level: float | None,
        noise: bool = False,
    ) -> list[pd.DataFrame]:
        if level is not None:
            self._require_fit(level=level)
        tables = []
        for fitted, experiment, index in runs:
            included = self._noise_of(fitted.of_run(index)) if noise else {}
            tables.append(predict_experiment(fitted, experiment, index, method, level, included))
        return tables

    def _read(
        self,
        data: Any,
        time: str | None,
        *,
        experiment: Any = None,
        initial: Any = None,
        events: Any = None,
        t0: Any = None,
        given: Any = None,
    ) -> tuple[SplitData, list[RunToPredict]]:
        """Read the experiments of a prediction, and find the model that applies to each."""
        if self.structure.has_network or given is not None:
            self._require_fit()
        spec, known = self._fitted.unknowns.spec, self._fitted.used_experiments
        time = time or (known[0].time if known else "t")
        columns = known[0].sd_columns if known else {}
        noise = self._noise_of(self._fitted.of_run(None)) if known else {}
        if experiment is None:
            experiment = as_in_fit(data, self._experiment_column)

        split = split_data(data, experiment)
        whole = split if given is None else beside_samples(spec, split, given, time)
        runs = read_experiments(
            spec, whole, time, initial, events, t0=t0, sd_columns=columns, fitted=known
        )
        if given is not None:
            return split, [updated(self._fitted, run, noise) for run in runs]
        runs = checked_tables(spec, runs, is_fit=False, is_split=experiment is False)
        runs = [start_for_prediction(spec, run, noise) for run in runs]
        return split, [RunToPredict(self._fitted, run, run.index_in_fit) for run in runs]
