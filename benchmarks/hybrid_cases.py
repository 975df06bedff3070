"""The processes on which a hybrid is compared with its own white box.

Each simulated process has true equations, and rougher ones that a modeller would write. In every
run the true parameters differ from their nominal values by a share, the *variation*, that the
model is not told. The measured processes come with the balances that a newcomer would write.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter

import hybriduq as hq
from hybriduq.compendium.datasets import locate

N_TEST_RUNS = 4
#: A stepped input takes this many values in a run.
N_STEPS = 12
#: The correlation of successive errors of a sensor that drifts.
DRIFT = 0.9


@dataclass
class Case:
    """A white box, the arguments that make it a hybrid, and runs as (table, initial values)."""

    white_box: dict[str, Any]
    network: dict[str, Any]
    columns: list[str]
    training: list[tuple[pd.DataFrame, dict[str, float]]]
    test: list[tuple[pd.DataFrame, dict[str, float]]]

    def beyond(self, share: float) -> "Case":
        """Return the case in which this first share of each training run predicts its rest."""
        training, test = [], []
        for table, initial in self.training:
            is_early = table["t"] <= share * table["t"].max()
            rest = {name: table[name].mask(is_early) for name in self.columns}
            training.append((table[is_early], initial))
            test.append((table.assign(**rest), initial))
        return replace(self, training=training, test=test)


@dataclass
class Process:
    """A simulated process. Each pair of numbers is a range from which a run draws its value."""

    true_rhs: Callable[..., Any]
    known_rhs: Callable[..., Any]
    true: dict[str, float]
    estimate: list[str]
    initial: dict[str, Any]
    noise: dict[str, float]
    times: np.ndarray
    network: dict[str, Any]
    n_runs: int
    variation: float = 0.03
    conditions: dict[str, tuple[float, float]] = field(default_factory=dict)
    stepped: dict[str, tuple[float, float]] = field(default_factory=dict)
    positive: tuple[str, ...] = ()
    drifts: bool = False

    def case(self, name: str) -> Case:
        """Simulate the training and test runs, with a seed that follows from the name."""
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        runs = [self._run(rng) for _ in range(self.n_runs + N_TEST_RUNS)]
        white_box = {
            "rhs": self.known_rhs,
            "initial": runs[0][1],
            "parameters": {key: 1.5 * self.true[key] for key in self.estimate},
            "estimate": self.estimate,
            "inputs": [*self.conditions, *self.stepped],
            "positive": list(self.positive),
        }
        network = dict(self.network)
        if learn := network.get("learn"):
            network["estimate"] = [key for key in self.estimate if key not in learn]
            network["positive"] = [*self.positive, *learn]
        return Case(white_box, network, list(self.noise), runs[: self.n_runs], runs[self.n_runs :])

    def _run(self, rng: np.random.Generator) -> tuple[pd.DataFrame, dict[str, float]]:
        n_rows = len(self.times)
        table = pd.DataFrame({"t": self.times})
        for name, limits in self.conditions.items():
            table[name] = rng.uniform(*limits)
        for name, limits in self.stepped.items():
            table[name] = rng.uniform(*limits, N_STEPS)[np.arange(n_rows) * N_STEPS // n_rows]
        initial = {
            name: rng.uniform(*value) if isinstance(value, tuple) else value
            for name, value in self.initial.items()
        }
        true = {name: value * rng.lognormal(0, self.variation) for name, value in self.true.items()}
        plant = hq.HybridODE(self.true_rhs, initial, true, inputs=list(table)[1:])
        states = plant.predict(table)
        for name, sd in self.noise.items():
            errors = rng.normal(0, sd, n_rows)
            if self.drifts:
                errors = lfilter([np.sqrt(1 - DRIFT**2)], [1, -DRIFT], errors)
            table[name] = states[name] + errors
        return table, initial


# Reactors


def first_order(t, y, p):
    rate = p["k"] * y["A"]
    return {"A": -rate, "B": rate}


def inhibited(t, y, p):
    return first_order(t, y, p | {"k": p["k"] / (1 + p["K"] * y["B"])})


def autocatalytic(t, y, p):
    return first_order(t, y, p | {"k": p["k"] * (1 + p["K"] * y["B"])})


def first_step(t, y, p):
    return first_order(t, y, p) | {"C": 0}


def two_steps(t, y, p):
    first, second = p["k"] * y["A"], p["k2"] * y["B"] ** 2
    return {"A": -first, "B": first - second, "C": second}


def arrhenius(t, y, p):
    return first_order(t, y, p | {"k": p["k"] * torch.exp(p["E"] * (1 / 330 - 1 / p["T"]))})


def with_side_reaction(t, y, p):
    rates = arrhenius(t, y, p)
    loss = p["k2"] * torch.exp(1.5 * p["E"] * (1 / 330 - 1 / p["T"])) * y["B"]
    return rates | {"B": rates["B"] - loss}


def esterification(t, y, p):
    rate = p["k"] * y["acid"] * y["alcohol"]
    return {"acid": -rate, "alcohol": -rate, "ester": rate}


def reversible(t, y, p):
    rate = p["k"] * (y["acid"] * y["alcohol"] - y["ester"] ** 2 / p["K"])
    return {"acid": -rate, "alcohol": -rate, "ester": rate}


def enzyme(t, y, p):
    return first_order(t, y, p | {"k": p["k"] / (p["K"] + y["A"])})


def stirred_tank(t, y, p):
    return {"A": p["D"] * (1 - y["A"]) - p["k"] * y["A"]}


def second_order_tank(t, y, p):
    return stirred_tank(t, y, p | {"k": 2 * p["k"] * y["A"]})


# Cultures


def monod(t, y, p):
    growth = p["mu"] * y["S"] / (1 + y["S"]) * y["X"]
    return {"X": growth, "S": -growth / p["Y"]}


def haldane(t, y, p):
    return monod(t, y, p | {"mu": p["mu"] / (1 + y["S"] / p["Ki"])})


def dying(t, y, p):
    rates = monod(t, y, p)
    return rates | {"X": rates["X"] - p["kd"] * y["X"] / (1 + y["S"])}


def fed_batch(t, y, p):
    growth = p["mu"] * y["S"] / (1 + y["S"]) * y["X"]
    dilution = p["F"] / y["V"]
    return {
        "X": growth - dilution * y["X"],
        "S": dilution * (100 - y["S"]) - growth / p["Y"],
        "V": p["F"],
    }


def crowded_fed_batch(t, y, p):
    return fed_batch(t, y, p | {"mu": p["mu"] / (1 + (y["X"] / p["Kx"]) ** 2)})


def fermentation(t, y, p):
    rates = monod(t, y, p)
    return rates | {"P": p["Yp"] * rates["X"]}


def poisoned_fermentation(t, y, p):
    return fermentation(t, y, p | {"mu": p["mu"] * torch.exp(-y["P"] / p["Kp"])})


def unlinked_species(t, y, p):
    return {"prey": p["a"] * y["prey"], "predator": -p["d"] * y["predator"]}


def predation(t, y, p):
    meetings = y["prey"] * y["predator"]
    rates = unlinked_species(t, y, p)
    return {
        "prey": rates["prey"] - p["b"] * meetings,
        "predator": rates["predator"] + p["c"] * meetings,
    }


# Thermal systems and tanks. Temperatures are measured from that of the room.


def block(t, y, p):
    return {
        "core": p["gain"] * p["Q"] - p["loss"] * y["core"],
        "probe": p["lag"] * (y["core"] - y["probe"]),
    }


def radiating_block(t, y, p):
    return block(t, y, p | {"loss": p["loss"] * (0.5 + (y["core"] / 80) ** 2)})


def convecting_block(t, y, p):
    return block(t, y, p | {"loss": p["loss"] * (0.1 + y["core"] / 40).sqrt()})


def exchanger(t, y, p):
    return {"T": -p["F"] * y["T"] + p["UA"] * (p["steam"] - y["T"])}


def turbulent_exchanger(t, y, p):
    return exchanger(t, y, p | {"UA": p["UA"] * p["F"] ** 0.8})


def cylinder(t, y, p):
    return {"h": (p["F"] - p["c"] * y["h"].clamp(min=0).sqrt()) / p["area"]}


def cone(t, y, p):
    return cylinder(t, y, p | {"area": p["area"] * (0.3 + y["h"]) ** 2})


def _batch(true_rhs, known_rhs, true, estimate, network, n_runs, **changes) -> Process:
    """A batch reactor in which A and B are sampled 16 times."""
    usual = {
        "initial": {"A": (0.8, 1.2), "B": 0.0},
        "noise": {"A": 0.01, "B": 0.01},
        "times": np.linspace(0, 6, 16),
    }
    return Process(
        true_rhs, known_rhs, true, estimate, network=network, n_runs=n_runs, **usual | changes
    )


def _culture(true_rhs, known_rhs, true, network, n_runs, **changes) -> Process:
    """A culture whose growth rate and yield are estimated from 13 samples."""
    usual = {
        "estimate": ["mu", "Y"],
        "initial": {"X": (0.2, 0.4), "S": (10.0, 20.0)},
        "noise": {"X": 0.15, "S": 0.25},
        "times": np.linspace(0, 18, 13),
        "positive": ("X", "S"),
    }
    true = {"mu": 0.4, "Y": 0.5} | true
    return Process(true_rhs, known_rhs, true, network=network, n_runs=n_runs, **usual | changes)


def _block(true_rhs, network, n_runs, **changes) -> Process:
    """A heated block, of which only a probe's temperature is logged."""
    true = {"gain": 0.01, "loss": 0.01, "lag": 0.05}
    return Process(
        true_rhs,
        block,
        true,
        estimate=list(true),
        initial={"core": 0.0, "probe": 0.0},
        noise={"probe": 0.3},
        times=np.linspace(0, 1500, 200),
        network=network,
        n_runs=n_runs,
        stepped={"Q": (0, 100)},
        **{"variation": 0.01} | changes,
    )


BOTH = {"correct": ["A", "B"]}
CELLS = {"correct": ["X", "S"]}
HEAT = {"correct": ["core", "probe"]}
HOT = {"conditions": {"T": (315, 345)}}

SIMULATED = {
    "Missing second reaction": _batch(
        two_steps,
        first_step,
        {"k": 0.7, "k2": 0.8},
        ["k"],
        {"correct": ["B", "C"]},
        n_runs=1,
        initial={"A": (0.8, 1.2), "B": 0.0, "C": 0.0},
        noise=dict.fromkeys("ABC", 0.01),
        variation=0.0,
    ),
    "Product inhibition": _batch(
        inhibited, first_order, {"k": 1.0, "K": 4.0}, ["k"], {"learn": ["k"]}, n_runs=3
    ),
    "Side reaction when hot": _batch(
        with_side_reaction, arrhenius, {"k": 0.6, "E": 5000, "k2": 0.1}, ["k", "E"], BOTH, 5, **HOT
    ),
    "Arrhenius kinetics, white box right": _batch(
        arrhenius, arrhenius, {"k": 0.6, "E": 5000}, ["k", "E"], BOTH, 4, variation=0.08, **HOT
    ),
    "Stirred tank of the wrong order": Process(
        second_order_tank,
        stirred_tank,
        {"k": 1.0},
        ["k"],
        initial={"A": 0.5},
        noise={"A": 0.005},
        times=np.linspace(0, 30, 120),
        network={"correct": ["A"]},
        n_runs=2,
        stepped={"D": (0.1, 2)},
    ),
    "Substrate inhibition": _culture(haldane, monod, {"mu": 0.8, "Ki": 8.0}, CELLS, n_runs=4),
    "Crowded fed-batch": _culture(
        crowded_fed_batch,
        fed_batch,
        {"Kx": 8.0},
        {"learn": ["mu"]},
        n_runs=3,
        initial={"X": (0.3, 0.6), "S": (5.0, 10.0), "V": 1.0},
        conditions={"F": (0.015, 0.03)},
    ),
    "Predator and prey": Process(
        predation,
        unlinked_species,
        {"a": 1.3, "b": 0.9, "c": 0.8, "d": 1.8},
        ["a", "d"],
        initial={"prey": (1.0, 1.2), "predator": (2.0, 2.3)},
        noise={"prey": 0.05, "predator": 0.05},
        times=np.linspace(0, 10, 51),
        network={"correct": ["prey", "predator"]},
        n_runs=1,
        variation=0.0,
    ),
    "Radiating block": _block(radiating_block, HEAT, n_runs=1),
    "Block with a drifting probe, white box right": _block(block, HEAT, n_runs=1, drifts=True),
    "Reversible esterification": Process(
        reversible,
        esterification,
        {"k": 0.8, "K": 3.0},
        ["k"],
        initial={"acid": (0.8, 1.2), "alcohol": (1.0, 2.0), "ester": 0.0},
        noise={"acid": 0.015, "ester": 0.015},
        times=np.linspace(0, 6, 13),
        network={"stoichiometry": [{"acid": -1, "alcohol": -1, "ester": 1}]},
        n_runs=3,
    ),
    "Autocatalysis": _batch(
        autocatalytic, first_order, {"k": 0.15, "K": 8.0}, ["k"], BOTH, n_runs=2
    ),
    "Enzyme, white box right": _batch(
        enzyme, enzyme, {"k": 0.4, "K": 0.4}, ["k", "K"], BOTH, n_runs=1, variation=0.0
    ),
    "Fermentation poisoned by its product": _culture(
        poisoned_fermentation,
        fermentation,
        {"mu": 0.5, "Yp": 0.9, "Kp": 3.0},
        {"learn": ["mu"]},
        n_runs=6,
        estimate=["mu", "Y", "Yp"],
        initial={"X": (0.2, 0.4), "S": (10.0, 20.0), "P": 0.0},
        noise={"X": 0.15, "S": 0.25, "P": 0.1},
    ),
    "Cells that die when starved": _culture(dying, monod, {"kd": 0.08}, CELLS, n_runs=2),
    "Monod growth, white box right": _culture(monod, monod, {}, CELLS, n_runs=4, variation=0.05),
    "Free convection": _block(convecting_block, {"learn": ["loss"]}, n_runs=3, drifts=True),
    "Exchanger whose UA follows the flow": Process(
        turbulent_exchanger,
        exchanger,
        {"UA": 0.8},
        ["UA"],
        initial={"T": 20.0},
        noise={"T": 0.3},
        times=np.linspace(0, 40, 150),
        network={"correct": ["T"]},
        n_runs=2,
        stepped={"F": (0.3, 1.5), "steam": (60, 100)},
    ),
    "Conical tank": Process(
        cone,
        cylinder,
        {"c": 1.0, "area": 1.0},
        ["c", "area"],
        initial={"h": 1.0},
        noise={"h": 0.02},
        times=np.linspace(0, 80, 200),
        network={"correct": ["h"]},
        n_runs=1,
        variation=0.005,
        stepped={"F": (0.4, 1.5)},
    ),
}


# Processes whose records are cut short, so that the rest lies beyond the data


def approach(t, y, p):
    return {"x": p["k"] * (p["end"] - y["x"])}


def second_order_approach(t, y, p):
    return approach(t, y, p | {"k": p["k"] * (p["end"] - y["x"]).abs()})


def linear_drain(t, y, p):
    return {"x": -p["k"] * y["x"]}


def torricelli(t, y, p):
    return {"x": -p["k"] * y["x"].clamp(min=0).sqrt()}


def deactivating(t, y, p):
    return first_order(t, y, p | {"k": p["k"] * torch.exp(-p["kd"] * t)})


def _curve(true_rhs, known_rhs, true, start, network, n_runs) -> Process:
    """One state x, which is sampled 40 times. All the parameters are estimated."""
    times, noise = np.linspace(0, 12, 40), {"x": 0.01}
    return Process(
        true_rhs, known_rhs, true, list(true), {"x": start}, noise, times, network, n_runs, 0.01
    )


#: The share of each record of these processes that is fitted.
FITTED_SHARE = 0.4
CUT_SHORT = {
    "Adsorption towards an unknown capacity": _curve(
        second_order_approach, approach, {"k": 0.5, "end": 2.0}, 0.0, {"learn": ["k"]}, n_runs=3
    ),
    "Drying towards an unknown moisture": _curve(
        second_order_approach, approach, {"k": 0.4, "end": 0.2}, 2.0, {"correct": ["x"]}, n_runs=1
    ),
    "Draining tank": _curve(
        torricelli, linear_drain, {"k": 0.2}, (1.8, 2.2), {"learn": ["k"]}, n_runs=1
    ),
    "Catalyst that deactivates": _batch(
        deactivating, first_order, {"k": 0.5, "kd": 0.3}, ["k"], BOTH, n_runs=2
    ),
}


# Measured processes


def two_tanks(t, y, p):
    passed = p["k1"] * y["upper"].clamp(min=1e-6).sqrt()
    drained = p["k3"] * y["lower"].clamp(min=1e-6).sqrt()
    return {"upper": p["k4"] * p["u"] - passed, "lower": passed - drained}


def heater(t, y, p):
    to_sensor = p["Ub"] * (y["TH"] - y["TS"])
    to_room = p["Ua"] * y["TH"]
    return {"TH": (0.032 * p["Q"] - to_room - to_sensor) / p["CH"], "TS": to_sensor}


def yeast_balances(t, y, p):
    dilution = p["F"] / y["V"]
    return {
        "X": p["mu"] * y["X"] - dilution * y["X"],
        "S": -p["qs"] * y["X"] + dilution * (200 - y["S"]),
        "E": p["qe"] * y["X"] - dilution * y["E"],
        "V": p["F"],
    }


def monod_yeast(t, y, p):
    saturation = y["S"] / (0.1 + y["S"])
    return yeast_balances(t, y, p | {name: p[name] * saturation for name in ("mu", "qs", "qe")})


def tanks(fitted: str = "Est", predicted: str = "Val") -> Case:
    """The cascaded tanks, whose two records start from the same unknown upper level."""
    raw = hq.read_table(locate("cascaded_tanks.csv"))
    training, test = (
        pd.DataFrame({"t": 4.0 * raw.index, "u": raw[f"u{record}"], "lower": raw[f"y{record}"]})
        for record in (fitted, predicted)
    )
    white_box = {
        "rhs": two_tanks,
        "initial": {"upper": 5.0, "lower": 5.2},
        "parameters": {"k1": 0.05, "k3": 0.05, "k4": 0.04},
        "estimate": ["k1", "k3", "k4", "upper"],
        "inputs": ["u"],
    }
    return Case(
        white_box, {"correct": ["upper", "lower"]}, ["lower"], [(training, {})], [(test, {})]
    )


def control_lab(fitted: str, predicted: str, network: dict[str, Any] | None = None) -> Case:
    """The temperature control lab, fitted to one of its two tests."""
    files = {"sine": "tclab_sine_test_5min_period.csv", "step": "tclab_step_test.csv"}
    runs = {}
    for test, file in files.items():
        raw = hq.read_table(locate(file))
        rise = raw["T1"] - raw["T1"][0]
        runs[test] = pd.DataFrame({"t": raw["Time"], "Q": raw["Q1"], "TS": rise}), {}
    white_box = {
        "rhs": heater,
        "initial": {"TH": 0.0, "TS": 0.0},
        "parameters": {"Ua": 0.05, "Ub": 0.02, "CH": 5.0},
        "estimate": ["Ua", "Ub", "CH"],
        "inputs": ["Q"],
    }
    network = network or {"correct": ["TH", "TS"]}
    return Case(white_box, network, ["TS"], [runs[fitted]], [runs[predicted]])


def yeast_run(name: str) -> tuple[pd.DataFrame, dict[str, float]]:
    """Join a run's assays with the changes of its feed."""
    notes = pd.read_excel(locate("yeast/metadata.xlsx"), index_col="Experiment").loc[name]
    hour = pd.Timedelta(hours=1)
    assays = hq.read_table(locate(f"yeast/{name}/offline.csv"), dayfirst=True)
    assays = assays[["t", "cX", "cS", "cE"]].set_axis(["t", "X", "S", "E"], axis=1)
    log = hq.read_table(locate(f"yeast/{name}/online.CSV"), dayfirst=True).dropna(subset="SUBS_A")
    changes = log[log["SUBS_A"].diff() != 0]
    hours = ((changes["PDatTime"] - notes["start"]) / hour).clip(lower=0).to_numpy(copy=True)
    hours[0] = 0
    feed = pd.DataFrame({"t": hours, "F": changes["SUBS_A"] * notes["feed_factor"]})

    table = pd.concat([assays, feed]).sort_values("t", kind="stable", ignore_index=True)
    duration = (notes["end2"] - notes["start"]) / hour
    initial = {"X": notes["cX0"], "S": notes["cS0"], "E": 0.0, "V": notes["V0"]}
    return table[table["t"] <= duration + 1e-6], initial


def yeast(predicted: str, network: dict[str, Any]) -> Case:
    """Five fed-batches of baker's yeast, of which one is predicted from the others."""
    runs = {name: yeast_run(name) for name in ("F4", "F5", "F6", "F7", "F8")}
    test = runs.pop(predicted)
    white_box = {
        "rhs": monod_yeast,
        "initial": {"X": 1.5, "S": 2.0, "E": 0.0, "V": 0.5},
        "parameters": {"mu": 0.45, "qs": 1.5, "qe": 0.3},
        "estimate": ["mu", "qs", "qe"],
        "inputs": ["F"],
        "positive": ["X", "S", "E"],
    }
    return Case(white_box, network, ["X", "S", "E"], list(runs.values()), [test])


#: Here the network replaces Monod's law, so the white box knows more than the hybrid is told.
LEARNED_RATES = {
    "rhs": yeast_balances,
    "parameters": {},
    "estimate": [],
    "learn": ["mu", "qs", "qe"],
    "positive": ["mu", "qs", "X", "S", "E"],
}
LEARNED_LOSS = {"learn": ["Ua"], "estimate": ["Ub", "CH"]}
MEASURED: dict[str, Callable[[], Case]] = {
    "Cascaded tanks": tanks,
    "Heater, the sine predicts the step": lambda: control_lab("sine", "step"),
    "Heater, the step predicts the sine": lambda: control_lab("step", "sine"),
    "Yeast, Monod with corrections": lambda: yeast("F7", {"correct": ["X", "S", "E"]}),
    "Yeast, three learned rates, a run twice as long": lambda: yeast("F8", LEARNED_RATES),
    "Cascaded tanks, the records swapped": lambda: tanks("Val", "Est"),
    "Heater, a learned heat loss, the sine predicts the step": lambda: control_lab(
        "sine", "step", LEARNED_LOSS
    ),
    "Heater, a learned heat loss, the step predicts the sine": lambda: control_lab(
        "step", "sine", LEARNED_LOSS
    ),
    "Yeast, corrections, thrice the glucose": lambda: yeast("F4", {"correct": ["X", "S", "E"]}),
}
