"""A hybrid's errors on data that it was not trained on, beside those of its white box."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtri

HYBRID, WHITE_BOX, COVERAGE = "hybrid RMSE", "white box RMSE", "coverage"
#: The level of the band whose coverage is reported.
LEVEL = 0.95
#: The network helps an output if it leaves at most this share of the white box's error. A smaller
#: gain can come from choosing when to stop training on the same held-out values.
HELPFUL = 0.9


def validation_table(
    names: Sequence[str],
    output: np.ndarray,
    errors: np.ndarray,
    white_box_errors: np.ndarray,
    sd: np.ndarray,
) -> pd.DataFrame:
    """Return each output's held-out RMSEs, and the share of its held-out values in the band.

    Parameters
    ----------
    names
        The outputs.
    output
        For each held-out value, the position of its output in ``names``.
    errors
        The hybrid's residuals at those values.
    white_box_errors
        The white box's.
    sd
        The SD of the band for a new measurement there.
    """
    is_covered = np.abs(errors) <= ndtri((1 + LEVEL) / 2) * sd
    values = pd.DataFrame({HYBRID: errors**2, WHITE_BOX: white_box_errors**2, COVERAGE: is_covered})
    table = values.groupby(output).mean().reindex(range(len(names)))
    table[[HYBRID, WHITE_BOX]] **= 0.5
    return table.set_axis(pd.Index(names, name="column"))


def helped(table: pd.DataFrame) -> pd.Series:
    """Return, for each output, whether the network clearly lowers its held-out error."""
    return table[HYBRID] < HELPFUL * table[WHITE_BOX]
