"""Operators and their schemas, which torch documents but keeps under private names."""

from __future__ import annotations

import torch
from torch._C import Argument as Formal
from torch._C import FunctionSchema, parse_schema
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

__all__ = [
    "Formal",
    "FunctionSchema",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "check_size",
    "destroy",
    "has_shape_function",
    "parse_schema",
    "schema_of",
]

OPS = (OpOverload, OpOverloadPacket)


def schema_of(op: object) -> FunctionSchema:
    assert isinstance(op, OpOverload), f"{op} has no schema"
    return op._schema


def check_size(holds: bool) -> None:
    """Raises unless a fact about sizes holds. A trace with symbolic sizes takes it as known."""
    torch._check(holds)


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def has_shape_function(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta)


def script_as(function: object, op_name: str) -> None:
    """Make ``torch.jit.script`` take a wrapper of a builtin for the builtin itself."""
    torch.jit._builtins._register_builtin(function, op_name)
