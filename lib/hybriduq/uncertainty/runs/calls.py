"""One call of a user's model: its signature, its arguments and the arrays that come back."""

import difflib
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

#: A model's outputs by name. A bare array has the name None.
Outputs = dict[Any, np.ndarray]

SCALAR_REMEDY = "If the model is written for one run at a time, pass vectorized=False."

#: Below this share of an output's largest value, a solver's error is absolute and not relative.
ABSOLUTE_BELOW = 0.01

_solver_errors: ContextVar[dict[float, float]] = ContextVar("those of the current call")


def note_solution(values: np.ndarray, tolerance: float) -> None:
    """Tell the analysis that is calling a model, if any, that a solver gave these values.

    Where the model returns one of them as it is, the solver's error is not taken for the effect
    of an input. What the model computes from them has an error that nobody here can know.
    """
    if (errors := _solver_errors.get(None)) is not None:
        sizes = np.maximum(np.abs(values), ABSOLUTE_BELOW * np.abs(values).max(initial=0))
        errors.update(zip(values.flat, tolerance * sizes.ravel(), strict=True))


def check_signature(model: Callable[..., Any], names: Sequence[str]) -> None:
    """Raise unless ``model`` can be called with exactly these keywords."""
    if not callable(model):
        raise TypeError(f"model must be a function of the inputs, not a {type(model).__name__}.")
    try:
        parameters = list(inspect.signature(model).parameters.values())
    except ValueError:  # compiled functions have no signature
        return
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    taken = [p.name for p in named]
    unknown = [name for name in names if name not in taken]
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        close = difflib.get_close_matches(str(unknown[0]), set(taken) - set(names), n=1)
        raise ValueError(
            f"The model takes no input named {', '.join(map(repr, unknown))}. It is called with one"
            f" keyword per input, and takes: {', '.join(taken) or 'none'}."
            + (f" Did you mean {close[0]!r}?" if close else "")
        )
    missing = [p.name for p in named if p.default is p.empty and p.name not in names]
    if missing:
        raise ValueError(
            f"The model needs {', '.join(map(repr, missing))}, which inputs lacks. Give it a"
            " distribution, an interval or a fixed number."
        )


def label(name: Any) -> str:
    """Return how messages refer to an output."""
    return "output" if name is None else f"output {name!r}"


@dataclass(frozen=True)
class CallOutcome:
    """What one call of the model gave."""

    rows: np.ndarray  #: the places of its runs in the request
    outputs: Outputs = field(default_factory=dict)
    reason: str = ""  #: why there are no outputs, such as "returned None"
    error: Exception | None = None  #: what the model raised
    solver_errors: dict[float, float] = field(default_factory=dict)  #: see `note_solution`


@dataclass(frozen=True)
class Call:
    """One call of the model. It can be sent to a worker."""

    model: Callable[..., Any]
    arguments: dict[str, Any]  #: copies, which the model may change
    rows: np.ndarray

    def __call__(self) -> CallOutcome:
        solver_errors: dict[float, float] = {}
        outer_call = _solver_errors.set(solver_errors)
        try:
            returned = self.model(**self.arguments)
        except Exception as error:
            return CallOutcome(
                self.rows, reason=f"raised {type(error).__name__}: {error}", error=error
            )
        finally:
            _solver_errors.reset(outer_call)
        if returned is None:
            return CallOutcome(self.rows, reason="returned None")
        outputs = {name: _as_array(name, value) for name, value in _by_name(returned).items()}
        return CallOutcome(self.rows, outputs, solver_errors=solver_errors)


def _by_name(returned: Any) -> dict[Any, Any]:
    """Split a dict, a named tuple, or a pandas table with named columns into its outputs."""
    if isinstance(returned, float | np.ndarray):
        return {None: returned}
    if hasattr(returned, "_asdict"):
        return dict(returned._asdict())
    pandas = sys.modules.get("pandas")
    is_table = pandas and isinstance(returned, pandas.DataFrame | pandas.Series)
    if is_table and all(isinstance(name, str) for name in returned.axes[-1]):
        if returned.axes[-1].has_duplicates:
            raise ValueError(f"The model's outputs repeat a name: {list(returned.axes[-1])}.")
    elif not isinstance(returned, Mapping):
        return {None: returned}
    return {k if isinstance(k, str | int | float) else str(k): v for k, v in returned.items()}


def _as_array(name: Any, value: Any) -> np.ndarray:
    """Return real numbers, with NaN for what is masked, None or complex."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = [_as_array(name, item) for item in value]
    if hasattr(value, "detach"):  # a torch tensor, which may carry a gradient
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    try:
        array = np.asarray(value)
        if array.dtype.kind == "c":
            return np.where(array.imag == 0, array.real, np.nan)
        return array.astype(array.dtype if array.dtype.kind == "f" else float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The model's {label(name)} is ragged or is not numbers ({error}). Every run must give"
            " numbers of one shape: report trajectories at fixed times, and return outputs of"
            " different shapes as a dict."
        ) from error


@dataclass
class Layout:
    """The shape of one run's outputs, in the order in which they are flattened into a row."""

    shapes: dict[Any, tuple[int, ...]]
    resolution: float = float(np.finfo(float).eps)  #: the outputs' relative round-off

    @classmethod
    def of(cls, outputs: Outputs, n: int, vectorized: bool) -> "Layout":
        """Return the layout of a first call on ``n`` runs."""
        if not outputs or any(array.size == 0 for array in outputs.values()):
            raise ValueError("The model returned an empty output. Each must hold a number or more.")
        shapes = {}
        for name, array in outputs.items():
            has_run_axis = vectorized and array.shape[:1] == (n,)
            shapes[name] = array.shape[1:] if has_run_axis else array.shape
        coarsest = max(float(np.finfo(array.dtype).eps) for array in outputs.values())
        return cls(shapes, max(coarsest, cls.resolution))

    @property
    def sizes(self) -> list[int]:
        """The number of columns of each output."""
        return [math.prod(shape) for shape in self.shapes.values()]

    def unflatten(self, y: np.ndarray) -> Outputs:
        """Return rows (n, m) as an array (n, ...) for each output."""
        blocks = np.split(y, np.cumsum(self.sizes)[:-1], axis=1)
        return {
            name: block.reshape(len(y), *shape)
            for (name, shape), block in zip(self.shapes.items(), blocks, strict=True)
        }

    def flatten(self, outputs: Outputs, n: int, vectorized: bool) -> np.ndarray:
        """Return the outputs of ``n`` runs as ``(n, m)``, or raise if they do not fit."""
        if outputs.keys() != self.shapes.keys():
            now, before = (", ".join(map(label, names)) for names in (outputs, self.shapes))
            raise ValueError(f"The model returned {now}, but earlier runs gave {before}.")
        columns = []
        for name, shape in self.shapes.items():
            array = outputs[name]
            expected = (n, *shape) if vectorized else shape
            # A model that ends in squeeze() drops the run axis of a lone run.
            if array.shape != expected and (n > 1 or array.size != math.prod(shape)):
                raise ValueError(_wrong_shape(name, array.shape, n, shape, vectorized))
            columns.append(array.reshape(n, -1))
        return np.concatenate(columns, axis=1, dtype=float)


def _wrong_shape(
    name: Any, found: tuple[int, ...], n: int, shape: tuple[int, ...], vectorized: bool
) -> str:
    start = f"The model's {label(name)} has shape {found}"
    if not vectorized or found[:1] == (n,):
        return (
            f"{start}, but earlier runs gave shape {shape} each. Outputs cannot be ragged: report"
            " trajectories at fixed times, and return NaN for a run that stops early."
            + (f" Nor can a shape depend on the number of runs ({n}). {SCALAR_REMEDY}" * vectorized)
        )
    start += f" for {n} runs, but its first axis must be the runs: shape ({n}, ...)."
    if n in found:
        return f"{start} Transpose it, use np.stack(..., axis=1), or return a dict of outputs."
    return f"{start} {SCALAR_REMEDY}"
