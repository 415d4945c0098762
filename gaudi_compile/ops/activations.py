"""What lies between an expert's two projections.

It is the name of a function that gates, such as ``silu`` for ``silu(gate) * up``, or else a
formula of ``gate`` and ``up``. For experts with no gate it is one of ``x``, such as ``relu2(x)``.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
CLAMPED_SWIGLU = "clamped_swiglu"

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **ACTIVATIONS, "clamp": torch.clamp, "erf": torch.erf, "sqrt": torch.sqrt,
}  # fmt: skip
_OPERATORS: dict[type, Callable[..., Tensor | float]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.Pow: operator.pow, ast.USub: operator.neg,
}  # fmt: skip


def has_gate(activation: str) -> bool:
    names = (node.id for node in ast.walk(ast.parse(activation)) if isinstance(node, ast.Name))
    return "x" not in names


def activated(z: Tensor, activation: str, interleaved: bool, alpha: float, limit: float) -> Tensor:
    """The gate and up projections are z's halves, or its even and odd entries."""
    if not has_gate(activation):
        return formula(activation, x=z)
    gate, up = (z[..., 0::2], z[..., 1::2]) if interleaved else z.chunk(2, -1)
    if activation == CLAMPED_SWIGLU:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return (up + 1) * (gate * torch.sigmoid(gate * alpha))
    if activation in ACTIVATIONS:
        return ACTIVATIONS[activation](gate) * up
    return formula(activation, gate=gate, up=up)


def formula(text: str, **tensors: Tensor) -> Tensor:
    """Raises ``ValueError`` if the text holds anything but arithmetic and the functions above."""
    result = _value(ast.parse(text, mode="eval").body, {**tensors, "oo": math.inf})
    if not isinstance(result, Tensor):
        raise ValueError(f"{text} is a constant")
    return result


def _value(node: ast.expr, names: Mapping[str, Tensor | float]) -> Tensor | float:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name) if name in names:
            return names[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand, names))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, names), _value(right, names))
        case ast.Call(ast.Name(name), given, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*(_value(each, names) for each in given))
    raise ValueError(f"{ast.unparse(node)} is no part of an activation that we know")
