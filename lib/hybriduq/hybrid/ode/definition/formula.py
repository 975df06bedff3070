"""A formula that stands in a model's equations, where a term of its network stood before.

A law is kept as text, so that a saved model can hold it. That text is never run as Python: it is
read as a tree, and only the arithmetic in `OPERATORS` and `FUNCTIONS` is carried out.
"""

import ast
import keyword
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from string import Formatter
from typing import Any

import numpy as np

#: The significant digits of a printed constant. An error in E grows in exp(-E / T).
DIGITS = 6


def _power(base: Any, exponent: Any) -> Any:
    """Return base ** exponent. A root of an amount that has slipped below zero is zero."""
    return base**exponent if isinstance(exponent, int) else base.clip(min=0) ** exponent


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: _power,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": lambda x: np.exp(x) if isinstance(x, np.ndarray | np.generic) else x.exp(),
    "sqrt": lambda x: _power(x, 0.5),
    "Abs": abs,
}


class Formula(str):
    """Text that sympy parses, and in which `sympy.sympify` takes every name for a symbol.

    In other text, it takes S, N, O and Q for tools of its own, E for Euler's number and I for √-1.
    """

    def _sympy_(self) -> Any:
        import sympy  # slow to import

        known = ["Symbol", "Integer", "Float", *FUNCTIONS]
        return sympy.parse_expr(str(self), {}, global_dict={n: getattr(sympy, n) for n in known})


@dataclass(frozen=True)
class Law:
    """A term as a function of some features and constants.

    Attributes
    ----------
    term
        The name of an entry of ``p``, or that of a correction, such as ``"dB/dt"``.
    template
        The formula with its symbols in braces, as in ``"{k}*{x}/({K} + {x})"``.
    names
        For each symbol, the name of the state, input or parameter that it stands for, or ``"t"``.
    direction
        What a correction adds to each state's derivative, for each unit of its value.
    positive
        Whether the term stops at zero.
    """

    term: str
    template: str
    names: dict[str, str]
    direction: dict[str, float]
    positive: bool = False

    def __post_init__(self) -> None:
        as_function(self.template)  # refuses anything but arithmetic

    def value(self, known: Mapping[str, Any], like: Any, xp: Any) -> Any:
        """Return the term at each point, as an array or a tensor ``like`` a state's values."""
        zero = xp.zeros_like(like)
        symbols = {symbol: zero + known[name] for symbol, name in self.names.items()}
        with np.errstate(all="ignore"):  # the solvers deal with values that are not finite
            value = zero + as_function(self.template)(symbols)
        return value.clip(min=0) if self.positive else value

    def text(self, numbers: Mapping[str, float]) -> Formula:
        """Return the formula in the model's names, with ``numbers`` in place of some of them."""
        words = {
            symbol: f"{numbers[name]:.{DIGITS}g}" if name in numbers else _spelled(name)
            for symbol, name in self.names.items()
        }
        text = self.template.format(**words)
        return Formula(text.replace("+ -", "- ").replace("- -", "+ ").replace("--", ""))


def _spelled(name: str) -> str:
    """Return a name as sympy can read it, even ``lambda`` or ``4-AP``."""
    is_reserved = keyword.iskeyword(name) or name in FUNCTIONS
    return name if name.isidentifier() and not is_reserved else f"Symbol({name!r})"


@lru_cache(maxsize=1024)
def as_function(template: str) -> Callable[[Mapping[str, Any]], Any]:
    """Return a template as a function of its symbols' values, which are arrays or tensors."""
    text = "".join(before + (symbol or "") for before, symbol, _, _ in Formatter().parse(template))
    try:
        return _interpreted(ast.parse(text, mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"{template!r} is not a formula.") from error


def _interpreted(node: ast.expr) -> Callable[[Mapping[str, Any]], Any]:
    match node:
        case ast.Name(id=symbol):
            return operator.itemgetter(symbol)
        case ast.Constant(value=int() | float() as number):
            return lambda values: number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            negated = _interpreted(operand)
            return lambda values: -negated(values)
        case ast.BinOp(op=sign) if type(sign) in OPERATORS:
            combine = OPERATORS[type(sign)]
            left, right = _interpreted(node.left), _interpreted(node.right)
            return lambda values: combine(left(values), right(values))
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in FUNCTIONS:
            function, inner = FUNCTIONS[name], _interpreted(argument)
            return lambda values: function(inner(values))
    raise SyntaxError(ast.unparse(node))
