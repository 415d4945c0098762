"""Reads how an expert combines its gate and up projections.

The elementwise subgraph is turned into a formula and compared with the formulas that kernels know,
so the spelling does not matter and every constant is checked. Any other is kept as a formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from gaudi_compile.caches import CACHES
from gaudi_compile.ir import aten, is_op, shape
from gaudi_compile.ir.nodes import (
    arguments,
    op_name,
)
from gaudi_compile.ops.activations import CLAMPED_SWIGLU, activated
from gaudi_compile.patterns.base import Refused, is_cast, is_plain, last_axis_slice, require, scalar

GATE, UP, X = sympy.symbols("gate up x", real=True)
SIGMOID, CLAMP = sympy.Function("sigmoid"), sympy.Function("clamp")


def _gelu(x: sympy.Expr) -> sympy.Expr:
    return 0.5 * x * (1 + sympy.erf(x * math.sqrt(0.5)))


def _gelu_tanh(x: sympy.Expr) -> sympy.Expr:
    return 0.5 * x * (1 + sympy.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _relu(x: fx.Node) -> Any:
    return CLAMP(x, 0, sympy.oo)


_ACTIVATIONS = {
    "silu": lambda x: x * SIGMOID(x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": _relu,
    "relu2": lambda x: _relu(x) ** 2,
    "sigmoid": SIGMOID,
    "tanh": sympy.tanh,
}
_UNARY = {**_ACTIVATIONS, "erf": sympy.erf, "neg": lambda x: -x, "square": lambda x: x**2}
_BINARY = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "rsub": lambda a, b: b - a,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "pow": lambda a, b: a**b,
}


@dataclass(frozen=True)
class Gating:
    projected: Any  # the node that holds both projections
    activation: str
    interleaved: bool
    alpha: float = 0.0
    limit: float = 0.0

    @property
    def keeps_zero(self) -> bool:
        return not self.of(torch.zeros(2, device="cpu")).any()

    def of(self, z: torch.Tensor) -> torch.Tensor:
        return activated(z, self.activation, self.interleaved, self.alpha, self.limit)


def read_gating(hidden: fx.Node, is_projection: Callable[[fx.Node], object]) -> Gating:
    sources = _Sources(is_projection)
    formula = _formula(hidden, sources)
    reads = sympy.sympify(formula).free_symbols
    is_whole = len(sources.found) == 1 and reads in ({GATE, UP}, {X})
    require(is_whole, "gate and up are not the two parts of one projection")
    ((projected, interleaved),) = sources.found
    activation, alpha, limit = _identify(formula)
    return Gating(projected, activation, interleaved, alpha, limit)


@dataclass(frozen=True)
class _Sources:
    is_projection: Callable[[fx.Node], object]
    found: set[tuple[fx.Node, bool]] = field(default_factory=set)  # and whether it is interleaved


def _formula(node: Any, sources: _Sources) -> Any:
    if (value := scalar(node)) is not None:
        return int(value) if math.isfinite(value) and value == int(value) else value
    require(isinstance(node, fx.Node), "the experts' activation depends on a size")
    if cut := last_axis_slice(node):
        projected, start, length, step = cut
        part = {(0, 1): GATE, (length, 1): UP, (0, 2): GATE, (1, 2): UP}.get((start, step))
        require(part and shape(projected)[-1] == 2 * length, "gate and up are not equal parts")
        sources.found.add((projected, step == 2))
        return part
    if not is_cast(node) and sources.is_projection(node):
        sources.found.add((node, False))
        return X
    name = op_name(node)
    if is_cast(node):
        return _formula(node.args[0], sources)
    if is_op(node, aten.gelu) and arguments(node)["approximate"] == "tanh":
        name = "gelu_tanh"
    if name in _UNARY:
        return _UNARY[name](_formula(node.args[0], sources))
    if name in _BINARY and is_plain(node, node.target):
        return _BINARY[name](*(_formula(arg, sources) for arg in node.args))
    if is_op(node, aten.clamp, aten.clamp_min, aten.clamp_max):
        a = arguments(node)
        low = -sympy.oo if a.get("min") is None else _formula(a["min"], sources)
        high = sympy.oo if a.get("max") is None else _formula(a["max"], sources)
        return CLAMP(_formula(a["self"], sources), low, high)
    raise Refused(
        f"the experts' activation uses {name}, which is not elementwise or not one that we know"
    )


def _same(a: Any, b: Any) -> bool:
    def rounded(formula: Any) -> Any:
        formula = sympy.expand(formula)
        return formula.xreplace({n: sympy.Rational(f"{n:.7g}") for n in formula.atoms(sympy.Float)})

    return rounded(a) == rounded(b)


@CACHES.memo(64)
def _identify(formula: Any) -> tuple[str, float, float]:
    for name, activation in _ACTIVATIONS.items():
        if _same(formula, activation(GATE) * UP):
            return name, 0.0, 0.0
        if _same(formula, activation(X)):
            return f"{name}(x)", 0.0, 0.0
    for sigmoid in formula.atoms(SIGMOID):
        alpha, gate = sigmoid.args[0].as_coeff_Mul()
        if gate.func == CLAMP and (limit := gate.args[2]).is_finite:
            gate, up = CLAMP(GATE, -sympy.oo, limit), CLAMP(UP, -limit, limit)
            if _same(formula, (up + 1) * gate * SIGMOID(alpha * gate)):
                return CLAMPED_SWIGLU, float(alpha), float(limit)
    text = sympy.sstr(formula, full_prec=False)
    try:
        activated(torch.ones(2, device="cpu"), text, False, 0.0, 0.0)
    except (ValueError, TypeError):
        raise Refused(f"the experts compute {text}, which is no activation that we know") from None
    return text, 0.0, 0.0
