"""The default fit of a hybrid: networks that are checked on held-out data, and then joined.

`strategy` is the whole course. `members` trains each network without one of the `folds`, along a
`regularisation_path` and under the `white_box_prior`, until `stopping` ends it. `extent` says how
far from its data the result is trusted, `held_out` predicts the values that the members did not
see, and `widening` adds to the posterior what those errors and the lack of data call for.
"""

from hybriduq.hybrid.ode._ensemble.extent import Extent
from hybriduq.hybrid.ode._ensemble.strategy import fit_ensemble

__all__ = ["Extent", "fit_ensemble"]
