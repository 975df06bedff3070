"""Test models for the sensitivity benchmarks, and their reference values.

The references come from plain pick-freeze sampling that shares no code with the library.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import uqtestfuns
from scipy import special, stats

import hybriduq as hq

Array = np.ndarray


@dataclass(frozen=True, eq=False)
class Model:
    """A function of columns, (d, n) to (n, ...), with independent inputs."""

    function: Callable[[Array], Array]
    marginals: Sequence[Any]

    @property
    def inputs(self) -> dict[str, Any]:
        return {f"x{i}": marginal for i, marginal in enumerate(self.marginals)}

    def __call__(self, **x: Array) -> Array:
        return self.function(np.array([x[name] for name in self.inputs]))

    def reference(self, log2_rows: int = 17) -> dict[str, Array]:
        """Return the mean, SD and indices from 2 (d + 1) 2**log2_rows runs."""
        d = len(self.marginals)
        u = stats.qmc.Sobol(2 * d, rng=2024).random_base2(log2_rows).T + 2.0**-31
        a, b = (
            np.array([m.ppf(row) for m, row in zip(self.marginals, half, strict=True)])
            for half in (u[::2], u[1::2])
        )
        f_a, f_b = self.function(a), self.function(b)
        first, total, means, squares = [], [], [], []
        for swap in np.eye(d, dtype=bool)[..., None]:
            f_ab, f_ba = self.function(np.where(swap, b, a)), self.function(np.where(swap, a, b))
            first.append(np.mean((f_b - f_ba) * (f_ab - f_a), axis=0) / 2)
            total.append(np.mean((f_a - f_ab) ** 2 + (f_b - f_ba) ** 2, axis=0) / 4)
            means += [f_ab.mean(axis=0), f_ba.mean(axis=0)]
            squares += [f_ab.var(axis=0), f_ba.var(axis=0)]
        variance = np.mean(squares, axis=0)
        return {
            "mean": np.mean(means, axis=0),
            "sd": np.sqrt(variance),
            "first_order": np.array(first) / variance,
            "total_order": np.array(total) / variance,
        }


class BoxModel(Model):
    """A model of two inputs, some of them p-boxes or bare intervals."""

    def reference(self, log2_rows: int = 0) -> dict[str, Array]:
        """Return the variance split and the bounds, by quadrature on a grid of the box."""
        z = np.linspace(-5.5, 5.5, 700)
        w = stats.norm.pdf(z) / stats.norm.pdf(z).sum()
        grids = [_laws(marginal, special.ndtr(z)) for marginal in self.marginals]
        weights, rows = [], []
        for (share_a, a), (share_b, b) in itertools.product(*grids):
            w_a, w_b = (w if len(values) > 1 else np.ones(1) for values in (a, b))
            y = self.function(np.array(np.broadcast_arrays(a[:, None], b)))
            mean = w_a @ y @ w_b
            y = y - mean
            variance = w_a @ y**2 @ w_b
            first = np.array([w_a @ (y @ w_b) ** 2, w_b @ (w_a @ y) ** 2])
            first /= variance if variance > 1e-12 else np.nan
            weights.append(share_a * share_b)
            rows.append([mean, np.sqrt(variance), *first, *(1 - first[::-1])])
        table = np.array(rows)
        mean = weights @ table[:, 0]
        split = np.array([weights @ table[:, 1] ** 2, weights @ (table[:, 0] - mean) ** 2])
        bounds = np.array([np.fmin.reduce(table), np.fmax.reduce(table)])
        return {"mean": mean, "sd": np.sqrt(split.sum()), "split": split, "bounds": bounds}


def _laws(marginal: Any, u: Array) -> list[tuple[float, Array]]:
    """Return Simpson's weight and the quantiles at ``u`` for each point of an input's box."""
    if hasattr(marginal, "ppf"):
        return [(1.0, marginal.ppf(u))]
    boxed = isinstance(marginal, hq.PBox)
    parameters = marginal.parameters if boxed else {"value": marginal}
    n = 41 if boxed else 401
    n = 13 if sum(isinstance(value, tuple) for value in parameters.values()) > 1 else n
    simpson = np.r_[1, np.resize([4, 2], n - 2), 1] / (3 * (n - 1))
    axes = [
        zip(simpson, np.linspace(*value, n), strict=True)
        if isinstance(value, tuple)
        else [(1, value)]
        for value in parameters.values()
    ]
    laws = []
    for point in itertools.product(*axes):
        shares, values = np.array(point).T
        named = dict(zip(parameters, values, strict=True))
        laws.append((shares.prod(), marginal.family(**named).ppf(u) if boxed else values))
    return laws


def index_error(first: Any, total: Any, reference: dict[str, Array]) -> float:
    """Return the largest absolute error of a first-order or total index."""
    errors = [first - reference["first_order"], total - reference["total_order"]]
    return float(np.abs(errors).max())


def true_error(result: hq.Result, reference: dict[str, Array]) -> float:
    """Return the quantity that ``result.error`` claims to bound."""
    moments = np.abs([result.mean - reference["mean"], result.sd - reference["sd"]])
    if "bounds" in reference:
        sd, unit = reference["sd"], np.r_[[reference["sd"]] * 2, np.ones(4)]
        levels = np.c_[result.mean_bounds, np.sqrt(result.variance_bounds)]
        bounds = np.c_[levels, result.first_order_bounds, result.total_order_bounds]
        split = [result.aleatoric_variance, result.epistemic_variance] - reference["split"]
        errors = [moments / sd, split / sd**2, (bounds - reference["bounds"]) / unit]
        return float(max(np.nanmax(np.abs(error)) for error in errors))
    indices = index_error(result.first_order, result.total_order, reference)
    return max(indices, float(np.max(moments / reference["sd"])))


def published(name: str, *dimension: int) -> Model:
    """Return a model of the uqtestfuns package, with its inputs as scipy distributions."""
    function = getattr(uqtestfuns, name)(*dimension)
    marginals = function.prob_input.marginals
    ends = np.array([[m.lower, m.upper] for m in marginals])
    return Model(
        lambda x: function(np.clip(x.T, *ends.T)),
        [_scipy(m.distribution, *m.parameters) for m in marginals],
    )


def _scipy(kind: str, a: float, b: float, *more: float) -> Any:
    match kind:
        case "uniform":
            return uniform(a, b)
        case "normal":
            return stats.norm(a, b)
        case "lognormal":
            return stats.lognorm(b, scale=np.exp(a))
        case "gumbel":
            return stats.gumbel_r(a, b)
        case "triangular":
            return stats.triang((more[0] - a) / (b - a), a, b - a)
        case "trunc-normal":
            return stats.truncnorm((more[0] - a) / b, (more[1] - a) / b, a, b)
        case "trunc-gumbel":
            return TruncatedGumbel((a, b, *more))
    raise ValueError(f"No scipy form for {kind}.")


@dataclass(frozen=True)
class TruncatedGumbel:
    """A Gumbel distribution by its mode, scale and two ends."""

    parameters: tuple[float, ...]

    def ppf(self, u: Array) -> Array:
        law = stats.gumbel_r(*self.parameters[:2])
        low, high = law.cdf(self.parameters[2:])
        return law.ppf(low + (high - low) * u)


def uniform(low: float, high: float) -> Any:
    return stats.uniform(low, high - low)


def _reactor(x: Array) -> Array:
    """Yield of the intermediate of A → B → C in a stirred tank."""
    k1, k2, e1, e2, temperature, tau, feed = x
    r1, r2 = (k * np.exp(-e * (1 / temperature - 1 / 350)) for k, e in [(k1, e1), (k2, e2)])
    return feed * r1 * tau / ((1 + r1 * tau) * (1 + r2 * tau))


def _exchanger(x: Array) -> Array:
    """Duty of a counter-current heat exchanger."""
    inside, outside, fouling, area, hot_flow, cold_flow, hot, cold = x
    ua = area / (1 / inside + 1 / outside + fouling)
    ntu = ua / hot_flow
    gain = ntu * special.exprel(-ntu * (1 - hot_flow / cold_flow))
    return hot_flow * (hot - cold) * gain / (1 + gain * hot_flow / cold_flow)


def _beam(x: Array) -> Array:
    """Tip deflection of a cantilever under two loads."""
    modulus, length, width, height, across, down = x
    load = np.hypot(down / height**2, across / width**2)
    return 4 * length**3 * load / (modulus * width * height)


def _packed_bed(x: Array) -> Array:
    """Ergun's pressure drop."""
    voids, diameter, speed, viscosity, density, length = x
    viscous = 150 * viscosity * (1 - voids) / diameter
    return length * speed * (1 - voids) / (voids**3 * diameter) * (viscous + 1.75 * density * speed)


def _pellet(x: Array) -> Array:
    """Conversion over catalyst pellets with pore diffusion."""
    k, diffusivity, radius, film, tau = x
    thiele = radius * np.sqrt(k / diffusivity)
    rate = k * 3 * (thiele / np.tanh(thiele) - 1) / thiele**2
    return -np.expm1(-tau / (1 / rate + radius / (3 * film)))


def _adsorption(x: Array) -> Array:
    """A Langmuir-Hinshelwood rate."""
    k, ka, kb, kc, pa, pb, pc = x
    return k * ka * pa * kb * pb / (1 + ka * pa + kb * pb + kc * pc) ** 2


def _wall(x: Array) -> Array:
    """Heat loss from an insulated pipe."""
    radius, thickness, conductivity, inner, outer, hot, cold, emissivity, length = x
    surface = outer + 4 * 5.67e-8 * emissivity * cold**3
    films = 1 / (inner * radius) + 1 / (surface * (radius + thickness))
    return 2 * np.pi * length * (hot - cold) / (films + np.log1p(thickness / radius) / conductivity)


def _profit(x: Array) -> Array:
    """Net present value of a plant."""
    price, cost, output, capital, rate, life, fixed = x
    return ((price - cost) * output - fixed) * (1 - (1 + rate) ** -life) / rate - capital


def _vibration(x: Array) -> Array:
    """Position of a damped mass one second after its release."""
    mass, stiffness, damping, position, speed = x
    omega = np.sqrt(stiffness / mass)
    return np.exp(-damping / mass) * (position * np.cos(omega) + speed / omega * np.sin(omega))


def _screening(x: Array) -> Array:
    """A few effects among many weak inputs, as a factorial experiment might find."""
    weak = 0.05 * np.arange(-3, 4) @ x[7:] / 3
    return np.exp(x[0]) + 2 * x[1] * x[2] + np.cos(2 * x[3]) + x[4] * np.tanh(1 + x[5]) + weak


def trajectory(times: Array) -> Model:
    """Return the intermediate of A → B → C in a batch reactor, at the given times."""

    def intermediate(x: Array) -> Array:
        k1, k2, e1, e2, temperature, initial = x[..., None]
        r1, r2 = (k * np.exp(-e * (1 / temperature - 1 / 350)) for k, e in [(k1, e1), (k2, e2)])
        return initial * r1 * times * np.exp(-r1 * times) * special.exprel((r1 - r2) * times)

    rates = [LOG(1, 0.2), LOG(0.3, 0.06), N(7000, 500), N(9000, 700)]
    return Model(intermediate, [*rates, N(355, 2), uniform(0.8, 1.2)])


N, LOG, UNIT = stats.norm, hq.lognormal, stats.uniform()


def smooth() -> dict[str, Model]:
    """Return smooth engineering models. The method was tuned on these."""
    u = uniform
    reactor = [LOG(0.5, 0.15), LOG(0.1, 0.03), N(7000, 600), N(9000, 800), N(355, 5), u(2, 6)]
    exchanger = [LOG(2000, 500), LOG(900, 200), u(1e-4, 8e-4), N(12, 0.6), N(5e3, 600)]
    beam = [LOG(2e5, 2e4), N(1000, 30), N(40, 3), N(60, 5), N(500, 100), stats.gumbel_r(900, 150)]
    bed = [u(0.35, 0.48), LOG(3e-3, 6e-4), u(0.2, 0.8), N(2e-5, 2e-6), N(1.2, 0.1), u(1.8, 2.2)]
    pellet = [LOG(2, 0.8), LOG(1e-6, 4e-7), u(1e-3, 3e-3), LOG(5e-3, 1.5e-3), N(1.5, 0.2)]
    adsorption = [LOG(1, 0.15), LOG(2, 0.7), LOG(1, 0.4), LOG(3, 1), u(0.5, 2), u(0.5, 2), u(0, 1)]
    wall = [u(0.04, 0.08), u(0.02, 0.08), N(0.05, 0.007), LOG(500, 200), u(3, 25), N(450, 20)]
    profit = [N(10, 1), stats.triang(0.3, 4, 4), u(80, 120), LOG(2000, 400), u(0.04, 0.14)]
    return {
        "reactor": Model(_reactor, [*reactor, N(1, 0.08)]),
        "exchanger": Model(_exchanger, [*exchanger, u(4e3, 9e3), N(400, 8), N(300, 6)]),
        "beam": Model(_beam, beam),
        "packed bed": Model(_packed_bed, bed),
        "pellet": Model(_pellet, pellet),
        "adsorption": Model(_adsorption, adsorption),
        "wall": Model(_wall, [*wall, u(260, 305), u(0.1, 0.9), N(10, 0.5)]),
        "profit": Model(_profit, [*profit, u(8, 20), stats.gamma(9, scale=10)]),
        "trajectory": trajectory(np.linspace(0.25, 6, 24)),
        **{
            name: published(name)
            for name in ["Piston", "UndampedOscillator", "RSSpeedReducerShaft", "Dette8D"]
        },
        **{name: published(name) for name in ["Ishigami", "DetteCurved", "LinkletterSine"]},
        "BratleyD": published("BratleyD", 6),
        "GenzOscillatory": published("GenzOscillatory", 2),
        "vibration": Model(_vibration, [u(0.8, 1.2), u(30, 60), u(0.1, 0.6), N(1, 0.2), N(0, 1)]),
        "screening": Model(_screening, [u(-1, 1)] * 14),
    }


def hard() -> dict[str, Model]:
    """Return models with kinks, jumps, heavy tails, oscillation or high-order interactions."""
    slopes = np.array([[0], [1], [4.5], [9], [99], [99], [99], [99]])
    return {
        "Sobol g": Model(
            lambda x: np.prod((abs(4 * x - 2) + slopes) / (1 + slopes), 0), [UNIT] * 8
        ),
        "maximum": Model(lambda x: x.max(axis=0), [N(0, 1), N(0.3, 0.5), N(-0.5, 2), N(0, 1)]),
        "saturation": Model(lambda x: np.minimum(1, x[0] * x[1] / x[2]), [N(1, 0.1)] * 3),
        "step": Model(lambda x: x[0] + 0.5 * x[1] + 2 * (x[2] > 0.7), [UNIT] * 3),
        "indicator": Model(lambda x: 1.0 * (x[0] + 0.7 * x[1] + 0.3 * x[2] > 1), [N()] * 3),
        "rare trip": Model(lambda x: x[0] + x[1] - 4 * (x[1] + x[2] > 2.6), [N()] * 3),
        "heavy tail": Model(lambda x: x[0] * x[1] + x[2], [LOG(1, 0.8), LOG(1, 0.6), LOG(1, 1)]),
        "Student": Model(lambda x: x[0] + x[1] * x[2], [stats.t(6), stats.t(8), UNIT]),
        "three-way": Model(lambda x: x[0] * x[1] * x[2] + 0.3 * x[3], [N()] * 4),
        "oscillation": Model(lambda x: np.sin(30 * x[0] * x[1]) + x[2], [UNIT] * 3),
        "zero on a grid": Model(lambda x: np.sin(16 * np.pi * x[0]) * x[1] + x[2], [UNIT] * 3),
        "bell": Model(lambda x: np.exp(-(x**2).sum(axis=0) / 2), [N()] * 5),
        **{name: published(name) for name in ["RobotArm", "DampedOscillator", "FourBranch"]},
        **{name: published(name, 4) for name in ["GenzDiscontinuous", "GenzContinuous"]},
    }


def boxed() -> dict[str, Model]:
    """Return models under deep uncertainty, smooth and hard."""
    rate = hq.PBox(N, loc=(0.5, 0.7), scale=(0.05, 0.07))
    wide = hq.PBox(N, loc=(-1, 2), scale=0.5)
    skewed = hq.PBox(LOG, mean=(1, 2), sd=(0.2, 0.6))
    moving = hq.PBox(stats.uniform, loc=(1, 3), scale=(0.5, 1))
    return {
        "conversion": BoxModel(lambda x: x[0] * x[1] / (1 + x[0] * x[1]), [rate, uniform(2, 3)]),
        "log-normal box": BoxModel(lambda x: np.exp(-x[0] * x[1]), [skewed, uniform(0.5, 1.5)]),
        "moving support": BoxModel(lambda x: np.sin(x[0]) * x[1], [moving, N(1, 0.2)]),
        "bare interval": BoxModel(lambda x: x[1] * np.exp(-x[0] * x[1]), [(0.2, 2), LOG(1, 0.2)]),
        "inner extreme": BoxModel(lambda x: np.cos(x[0]) + x[0] * x[1], [wide, N(0.3, 0.3)]),
        "kink in a box": BoxModel(lambda x: np.minimum(1, x[0] * x[1]), [rate, uniform(1, 2.2)]),
        "jump in a box": BoxModel(lambda x: (x[0] + x[1] > 0.5) + 0.3 * x[0], [wide, N(0, 0.5)]),
        "kink in an interval": BoxModel(
            lambda x: abs(x[0] - 0.37) + x[0] * x[1], [(0.1, 1), N(0, 0.2)]
        ),
    }
