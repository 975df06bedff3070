"""Least-squares calibration of a few machine and material values to measured products."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from scipy.optimize import least_squares

from hybriduq import tables
from hybriduq.covariance import principal_axes
from hybriduq.processes.decanter import operation
from hybriduq.processes.decanter.centrifuge import Decanter
from hybriduq.processes.decanter.description import RANGES
from hybriduq.processes.decanter.limits import Array, Range, common_shape, require
from hybriduq.processes.decanter.operation import OUTPUTS

#: Step in the logarithm of a value, for central differences and as a margin inside its bounds.
STEP = 1e-5
#: A combination of values is undetermined if the data respond this much less to it than to the
#: best one. The central differences are not much more accurate than that.
UNDETERMINED = 1e-6
#: A value is named as part of an undetermined combination if it has at least this weight in it.
INVOLVED = 0.01
#: A value is at its limit if it is within this share of it.
NEAR_LIMIT = 1e-3
#: A value may fall to this share of its start, since a logarithm cannot reach zero.
FLOOR = 1e-12
#: Noise in an output is mistaken for a pattern with this probability.
FALSE_ALARMS = 0.005


@dataclass(frozen=True)
class Calibration:
    """A calibrated decanter.

    Attributes
    ----------
    decanter
        The model with the new values.
    estimates
        A row per value: ``start``, ``value``, ``standard_error``, and ``at_limit`` if the fit
        stopped at the end of the value's range. The errors allow for noise, and for a misfit that
        follows the operating point.
    rmse
        The misfit of each measured output, in wt%.
    """

    decanter: Decanter
    estimates: pd.DataFrame
    rmse: dict[str, float]


def calibrate(
    decanter: Decanter,
    table: pd.DataFrame,
    names: Sequence[str] = ("settling_factor", "gel_point"),
    *,
    sigma: tuple[float, float] = (1.0, 2.0),
) -> Calibration:
    """Fit the named `Decanter.values` to a table of steady states, starting from the present ones.

    Parameters
    ----------
    decanter
        The model, with one machine and one material.
    table
        The five process variables, and ``centrate``, ``cake`` or both in wt%. Blank measurements
        are left out.
    names
        The values to fit. Such data can tell only a few apart, and a set that they cannot separate
        is refused.
    sigma
        Uncertainty of a centrate and of a cake measurement. Only their ratio matters.
    """
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    operation.check_names(names, RANGES)
    if common_shape(decanter.values):
        raise ValueError("Calibration needs one machine and one material, not values per run.")
    weights = 1 / np.broadcast_to(Range(0, 100, "wt%").check("sigma", sigma), 2)
    point = operation.gather(table, {})
    measured = _measurements(table)
    known = ~np.isnan(measured)
    if not 0 < len(names) < known.sum():
        raise ValueError(
            f"Calibration needs a value to fit and more measurements of {' or '.join(OUTPUTS)} "
            f"than values; got {known.sum()} measurements for {names}."
        )
    decanter(point)  # an impossible point is reported as such, before it narrows the bounds

    def residuals(logs: Array) -> Array:
        """Return the weighted misfits, (..., measurements), for logarithms (..., values)."""
        values = {name: np.exp(logs[..., i, None]) for i, name in enumerate(names)}
        predicted = decanter.replace(**values)(point)
        return ((predicted - measured) * weights)[..., known]

    def jacobian(logs: Array) -> Array:
        """Return central differences, which one batch of decanters gives together."""
        shifts = STEP * np.eye(len(names))
        up, down = residuals(np.array([logs + shifts, logs - shifts]))
        return (up - down).T / (2 * STEP)

    start = np.array([decanter.values[name] for name in names])
    limits = np.log([_bounds(decanter, name, point) for name in names])
    low = limits[:, 0] + 2 * STEP
    high = limits[:, 1] - 2 * STEP
    fit = least_squares(residuals, np.log(start).clip(low, high), jacobian, bounds=(low, high))

    axes = principal_axes(fit.jac)
    strongest_response = max(np.sqrt(axes.precisions[0]), 1)
    _, undetermined = axes.split(UNDETERMINED * strongest_response)
    if undetermined.size:
        tied = np.array(names)[np.abs(undetermined[:, -1]) > INVOLVED]
        raise ValueError(f"These data do not determine {' and '.join(tied)}. Leave one out.")
    if not fit.success:
        raise RuntimeError(f"The calibration of {names} did not converge: {fit.message}")

    # The misfit estimates the noise. An error in a logarithm is a relative error in the value.
    degrees_of_freedom = known.sum() - len(names)
    noise = np.sqrt(fit.fun @ fit.fun / degrees_of_freedom)
    variances = (noise * axes.standard_errors()) ** 2

    # Missing physics leaves a pattern in the misfit, which does not average out. The fit has
    # absorbed a part of it, and that part is taken to be as large as the one that is left.
    influences = np.linalg.pinv(fit.jac)  # of each measurement on each value
    operating_points = np.column_stack(np.broadcast_arrays(*point.values()))
    rows, outputs = np.nonzero(known)
    for output in np.unique(outputs):
        own = outputs == output
        pattern = _squares_in_pattern(fit.fun[own], operating_points[rows[own]])
        variances += pattern * np.sum(influences[:, own] ** 2, axis=1)

    values = np.exp(fit.x)
    estimates = {
        "start": start,
        "value": values,
        "standard_error": values * np.sqrt(variances),
        "at_limit": np.minimum(fit.x - low, high - fit.x) < NEAR_LIMIT,
    }

    fitted = decanter.replace(**dict(zip(names, values, strict=True)))
    squared_misfit = pd.DataFrame((fitted(point) - measured) ** 2, columns=OUTPUTS)
    rmse = np.sqrt(squared_misfit.mean().dropna())
    return Calibration(fitted, pd.DataFrame(estimates, index=names), rmse.to_dict())


def _squares_in_pattern(misfit: Array, points: Array) -> float:
    """Return the part of the misfit's sum of squares that follows the operating ``points (n, 5)``.

    The misfit is regressed on the variables and their squares, with at most one term for two rows.
    The result is zero unless an F test finds more than noise would give.
    """
    ranges = np.ptp(points, axis=0)
    scaled = (points - points.mean(axis=0))[:, ranges > 0] / ranges[ranges > 0]
    terms = np.column_stack([np.ones(len(misfit)), scaled, scaled**2])[:, : len(misfit) // 2]
    if not terms.size:
        return 0.0
    slopes, _, n_terms, _ = np.linalg.lstsq(terms, misfit)
    fitted = terms @ slopes
    freedom = len(misfit) - n_terms
    noise_variance = np.sum((misfit - fitted) ** 2) / freedom
    by_noise = n_terms * noise_variance
    is_significant = fitted @ fitted > stats.f.isf(FALSE_ALARMS, n_terms, freedom) * by_noise
    return float(fitted @ fitted - by_noise) if is_significant else 0.0


def _measurements(table: pd.DataFrame) -> Array:
    measured = np.full((len(table), len(OUTPUTS)), np.nan)
    for i, name in enumerate(OUTPUTS):
        if tables.find_column(table, name) is not None:
            column = tables.numeric_column(table, name)
            is_impossible = (column < 0) | (column > 100)
            require(~is_impossible, name, column, "from 0 to 100 wt%")
            measured[:, i] = column
    return measured


def _bounds(decanter: Decanter, name: str, point: dict[str, Array]) -> tuple[float, float]:
    """Return the range in which a value keeps the description valid and every point possible."""
    now, depth = decanter.values, point["pool_depth"].max()
    above = {
        "gel_point": decanter.material.volume_fraction(point["feed_solids"].max()),
        "max_packing": now["gel_point"],
        "solid_density": now["liquid_density"],
        "bowl_radius": now["discharge_radius"] + depth,
    }
    below = {
        "gel_point": now["max_packing"],
        "liquid_density": now["solid_density"],
        "discharge_radius": now["bowl_radius"] - depth,
    }
    low = max(RANGES[name].low, float(above.get(name, 0)), FLOOR * float(now[name]))
    high = min(RANGES[name].high, float(below.get(name, np.inf)))
    return low, high
