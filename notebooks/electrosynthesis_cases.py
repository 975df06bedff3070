"""What paper 1's notebooks share: the 4-aminophenol case's data, inputs and labels."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from numpy.typing import ArrayLike, NDArray
from scipy import stats

import hybriduq as hq
from hybriduq import plots
from hybriduq.processes import aminophenol

#: The paper's name for each state, and each uncertain input's symbol and line.
STATES = {"NB": "NB", "PHA": "PHA", "AP": "4AP", "AN": "AN"}
INPUTS: dict[str, dict[str, Any]] = {
    "k1": {"label": "$k_1$", "color": plots.SKY, "ls": ":"},
    "k2": {"label": "$k_2$", "color": plots.GREEN, "ls": "-."},
    "k3": {"label": "$k_3$", "color": plots.PURPLE, "ls": (0, (4, 1, 1, 1, 1, 1))},
    "k_mNB": {"label": r"$k_\mathrm{mNB}$", "color": plots.VERMILION, "ls": "--"},
    "k_mPHA": {"label": r"$k_\mathrm{mPHA}$", "color": plots.ORANGE, "ls": (0, (7, 2))},
    "NB": {"label": "NB(0)", "color": plots.BLUE, "ls": "-"},
}

#: The end of the training data, in hours.
TRAINING_END = 5.0


def truth(times: ArrayLike) -> pd.DataFrame:
    """Return the reference model's states at ``times`` (h), a column each."""
    return pd.DataFrame(aminophenol.response(times)())


def measure(noise: float, seed: int) -> pd.DataFrame:
    """Simulate a batch sampled every six minutes up to 5 h, with additive noise of this SD."""
    times = np.linspace(0, TRAINING_END, 51)
    errors = np.random.default_rng(seed).normal(0, noise, (len(times), len(STATES)))
    return (truth(times) + errors).assign(t=times)


def aleatoric_inputs(relative_sd: float) -> dict[str, Any]:
    """Return the six uncertain inputs as normal distributions around Table 3's values."""
    nominal = {**aminophenol.PARAMETERS, **aminophenol.INITIAL}
    return {name: stats.norm(nominal[name], relative_sd * nominal[name]) for name in INPUTS}


def deep_inputs() -> dict[str, Any]:
    """Return the six uncertain inputs as Table 4's p-boxes."""
    return {name: hq.PBox(stats.norm, **box) for name, box in aminophenol.INTERVALS.items()}


def stacked(by_state: dict[str, Any]) -> NDArray[np.float64]:
    """Return a result's field for all four states as one array, with the states first."""
    return np.array([by_state[state] for state in STATES])


def index_gap(result: hq.Result, reference: hq.Result) -> NDArray[np.float64]:
    """Return each state's largest error in a first-order index, averaged over the times after 0.

    A state that no input moves has no indices, and counts as if they were all zero.
    """
    ours, true = (np.nan_to_num(stacked(r.first_order))[..., 1:] for r in (result, reference))
    return np.abs(ours - true).max(axis=1).mean(axis=1)


def shade_prediction(ax: Axes) -> Axes:
    """Shade the hours from the end of the training data to 10 h."""
    ax.axvspan(TRAINING_END, 10, color="0.94", linewidth=0, zorder=0, label="Prediction")
    ax.set_xlim(0, 10)
    return ax


def tint(color: str) -> NDArray[np.float64]:
    """Return an opaque pale shade, so that nested bands keep the colours of their legend."""
    return 0.55 + 0.45 * np.array(to_rgb(color))
