"""Autocast and grad mode, which a pre-dispatch graph holds as state rather than as ops."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

SWITCHES = (torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast)
SET_GRAD_ENABLED = torch._C._set_grad_enabled


def is_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def off() -> AbstractContextManager[None]:
    return torch._C._DisableAutocast()


def acts_on(op: Any) -> bool:
    keys = ("AutocastCPU", "AutocastHPU", "AutocastPrivateUse1")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
