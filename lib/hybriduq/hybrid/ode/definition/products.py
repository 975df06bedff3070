"""Matrix products in the user's functions, whatever the type of their constants.

``torch.tensor([[-1, 1]])`` holds integers, and ``torch.tensor([[-1.0, 1.0]])`` single precision.
The states are in double precision, and torch multiplies no matrices of different types.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

#: The torch functions and methods that need one type throughout. None changes an argument.
PRODUCTS = {
    *("matmul", "__matmul__", "__rmatmul__", "mm", "mv", "bmm", "dot", "inner", "einsum"),
    *("tensordot", "linear", "linalg_matmul", "linalg_multi_dot", "linalg_solve"),
}


class DoubleProducts(TorchFunctionMode):
    """Within this context, the factors of a matrix product are first raised to double precision."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in PRODUCTS:
            args = _as_double(args)
        return function(*args, **(kwargs or {}))


def _as_double(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_double(entry) for entry in value]
    if isinstance(value, np.ndarray):
        return torch.tensor(value, dtype=torch.float64)
    return value.double() if isinstance(value, torch.Tensor) else value
