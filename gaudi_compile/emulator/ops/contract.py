"""The shape of an emulated op, and the three ways in which it turns a call down."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

Call = SimpleNamespace  # an op's arguments, under the names that its schema gives them


class Kernel(NamedTuple):
    check: Callable[[Call], None]
    fake: Callable[[Call], Any]
    run: Callable[[Call], Any]


class ContractError(RuntimeError):
    """The call is not one that is known to work on a card."""


def require(condition: object, rule: str) -> None:
    """Intel's sources rule the alternative out."""
    if not condition:
        raise ContractError(f"forbidden: {rule}")


def confirmed(condition: object, otherwise: str) -> None:
    """Intel's sources give no evidence, or conflicting evidence, that the alternative works."""
    if not condition:
        raise ContractError(f"unconfirmed on a card: {otherwise}")


def emulated(condition: object, otherwise: str) -> None:
    """A card does the alternative, but the emulator does not."""
    if not condition:
        raise ContractError(f"not emulated: {otherwise}")


def check_float(dtype: torch.dtype, what: str) -> None:
    confirmed(dtype != torch.float16, f"fp16 {what}")
    require(dtype in (torch.float32, torch.bfloat16), f"{what} must be fp32 or bf16, not {dtype}")
