"""Reads torch's symbolic numbers as plain sympy."""

from __future__ import annotations

from collections.abc import Callable

import sympy
import torch

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.symbols import SYMBOLIC, expression_of
from gaudi_compile.errors import Unsupported
from gaudi_compile.ir.arithmetic import Remainder, Scaled
from gaudi_compile.ir.spec import Size, tidy

# torch has function classes of its own, which sympy can neither simplify nor evaluate.
_FUNCTIONS: dict[str, Callable[..., sympy.Basic]] = {
    "Add": sympy.Add,
    "Mul": sympy.Mul,
    "Pow": sympy.Pow,
    "PowByNatural": sympy.Pow,
    "Max": sympy.Max,
    "Min": sympy.Min,
    "Abs": sympy.Abs,
    "Mod": Remainder,
    "PythonMod": Remainder,
    "FloorDiv": lambda a, b: sympy.floor(a / b),
    "CleanDiv": lambda a, b: sympy.floor(a / b),
    "CeilDiv": lambda a, b: sympy.ceiling(a / b),
    "Identity": lambda a: a,
}
_ROUNDINGS = {"CeilToInt": sympy.ceiling, "FloorToInt": sympy.floor}


@CACHES.memo(4096)
def _plain(expression: sympy.Basic) -> sympy.Basic:
    if expression.is_Symbol or expression.is_Integer:
        return expression
    if type(expression).__name__ == "TruncToInt":  # such as an image's size times a scale factor
        factor, size = expression.args[0].as_coeff_Mul()
        if type(size).__name__ == "ToFloat":
            return Scaled(_plain(size.args[0]), factor)
    rounding = _ROUNDINGS.get(type(expression).__name__)
    if rounding and type(expression.args[0]).__name__ == "IntTrueDiv":  # exact below 2**53
        dividend, divisor = map(_plain, expression.args[0].args)
        return rounding(dividend / divisor)
    function = _FUNCTIONS.get(type(expression).__name__)
    if function is None:
        raise Unsupported(f"it computes {expression} from a size, which is not a whole number")
    return function(*map(_plain, expression.args))


def to_size(value: object) -> Size:
    if not isinstance(value, SYMBOLIC):
        return value
    expression = expression_of(value)
    if not expression.free_symbols and not isinstance(value, torch.SymInt):
        return bool(expression) if isinstance(value, torch.SymBool) else float(expression)
    return plain_size(expression)


def plain_size(size: int | sympy.Expr) -> Size:
    return size if isinstance(size, int) else tidy(_plain(size))


def is_whole_size(value: object) -> bool:
    """Whether ``to_size`` can read the number."""
    try:
        to_size(value)
    except Unsupported:
        return False
    return True
