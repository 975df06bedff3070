"""The search for the best fit of a model without a network.

`multistart` is the strategy, `logarithms` makes one descent, and `false_minima` has the signs that
another is needed.
"""

from hybriduq.hybrid.ode._search.logarithms import choose_coordinates, descend_from, minimise
from hybriduq.hybrid.ode._search.multistart import best_fit, rough_fit

__all__ = ["best_fit", "choose_coordinates", "descend_from", "minimise", "rough_fit"]
