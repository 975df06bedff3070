"""Gross errors among measurements, such as a slipped decimal point or a 999 for a missing value.

Real scatter has heavier tails than a normal distribution, and a model's own misfit can be many
times the noise. So a large residual is not enough. A value is gross only if both of these hold:

1. Its residual stands out: a wide gap separates it, with any like it, from all the others.
2. It is another kind of number than the prediction: of another magnitude or sign, or far outside
   the range of the other values.

A gross value spoils the fit by which it is judged. So a model looks for suspects with the gap
`SUSPICIOUS`, fits again without them, and sets aside only those that this fit finds gross.
"""

import numpy as np
from numpy.typing import ArrayLike

#: A residual stands out if it is this many times the largest of the ordinary ones. Among 20 values
#: with normal noise, that is about 8 SDs.
CLEAR, SUSPICIOUS = 4.0, 2.0
#: Fewer values do not show what is ordinary.
LEAST_VALUES = 5
#: If more than this share of the values stand out, they are a part of the process.
MOST_SHARE = 0.2
#: Two numbers differ in magnitude if their difference is this share of the larger one. That is a
#: factor of 3, halfway to a slipped decimal point.
OTHER_MAGNITUDE = 2 / 3
#: Near zero any noise does that, so the error must also be this share of the others' range.
NOTICEABLE = 0.05
#: An error of this many ranges, as that of 999 among temperatures in kelvin, needs no such factor.
FAR_OUTSIDE = 3.0
#: But it must be this share of the value, or one flicker of a steady reading would count.
MORE_THAN_FLICKER = 0.2


def gross_errors(
    measured: np.ndarray, predicted: ArrayLike, sd: ArrayLike = 1.0, *, gap: float = CLEAR
) -> np.ndarray:
    """Return which values of one measured column are gross errors, of shape ``(n,)``.

    Parameters
    ----------
    measured
        Shape ``(n,)``. The values.
    predicted
        What a model expects of each. A value in question should have had no part in its own
        prediction, as in a leave-one-out prediction or a fit without the suspects.
    sd
        The SD of each difference between the two, up to a common factor. With it, a value is not
        blamed where the model has to extrapolate.
    gap
        How many times the largest ordinary residual a gross one must be.
    """
    errors = np.abs(measured - predicted)
    stands_out = _above_gap(errors / sd, gap, n_telling=int(np.count_nonzero(measured)))
    if not stands_out.any():
        return stands_out

    usual_range = np.ptp(measured[~stands_out])
    size = np.maximum(np.abs(measured), np.abs(predicted))
    is_other_magnitude = (errors > OTHER_MAGNITUDE * size) & (errors > NOTICEABLE * usual_range)
    is_far_outside = (errors > MORE_THAN_FLICKER * size) & (errors > FAR_OUTSIDE * usual_range)
    return stands_out & (is_other_magnitude | is_far_outside)


def _above_gap(scores: np.ndarray, gap: float, n_telling: int) -> np.ndarray:
    """Return which scores lie above the lowest gap among the few largest.

    Readings of exactly zero often have no noise, so only the ``n_telling`` others count as values.
    """
    if n_telling < LEAST_VALUES:
        return np.zeros(len(scores), bool)
    largest = np.sort(scores)[::-1][: int(MOST_SHARE * n_telling) + 1]
    before_gaps = largest[:-1][largest[:-1] > gap * largest[1:]]
    return scores >= before_gaps.min(initial=np.inf)
