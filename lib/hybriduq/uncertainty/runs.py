"""Running a user's model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np


class FailedRunsError(RuntimeError):
    """Some runs raised, or returned NaN or infinity."""


class Runner:
    """Runs a model on rows of physical input values."""

    def __init__(
        self,
        model: Callable[..., Any],
        names: Sequence[str],
        *,
        design: str = "",
        vectorized: bool = True,
        n_jobs: int = 1,
        store: Any = None,
        model_id: str | None = None,
        progress: bool = True,
        spare_runs: bool = True,
    ) -> None:
        self.model, self.names, self.vectorized = model, list(names), vectorized
        self.n_runs, self.overhead = 0, 0
        self.shapes: dict[Any, tuple[int, ...]] = {}
        self.resolution = float(np.finfo(float).eps)

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def _call(self, values: Any) -> dict[Any, np.ndarray]:
        out = self.model(**dict(zip(self.names, values, strict=True)))
        parts = out if isinstance(out, Mapping) else {None: out}
        return {k: np.asarray(v, dtype=float) for k, v in parts.items()}

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self.vectorized:
            parts = self._call(x.T.copy())
        else:
            rows = [self._call(row.tolist()) for row in x]
            parts = {k: np.stack([r[k] for r in rows]) for k in rows[0]}
        self.shapes = {k: v.shape[1:] for k, v in parts.items()}
        self.n_runs += len(x)
        y = np.hstack([v.reshape(len(x), -1) for v in parts.values()])
        if not np.isfinite(y).all():
            raise FailedRunsError("Some runs returned NaN or infinity.")
        return y
