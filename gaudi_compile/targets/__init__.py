"""Targets compile a region for a device. They know the ops, and nothing of patterns."""

from __future__ import annotations

from collections.abc import Collection

import torch

from gaudi_compile.compat import compiler_probe, frames
from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.options import Options
from gaudi_compile.quant.tensor import CHIP_OF
from gaudi_compile.targets import cpu
from gaudi_compile.targets.base import (
    Capabilities,
    Check,
    ChipFigures,
    FirstCallChecked,
    Kernel,
    KernelChoice,
    Target,
    attempt,
)
from gaudi_compile.targets.hpu import chip, naming_hooks, recipes
from gaudi_compile.targets.hpu.target import hpu_target

__all__ = [
    "Capabilities",
    "Check",
    "ChipFigures",
    "FirstCallChecked",
    "Kernel",
    "KernelChoice",
    "Target",
    "attempt",
    "install_hooks",
    "keep_recipes",
    "target_for",
]

CHIP_OF["hpu"] = chip.name


def target_for(devices: Collection[torch.device], options: Options) -> Target:
    """The target follows the tensors. A graph for a card may also hold CPU scalars."""
    cards = sorted({device for device in devices if device.type != "cpu"}, key=str)
    if not cards:
        return cpu.cpu_target()
    if others := [device for device in cards if device.type != "hpu"]:
        raise GaudiCompileError(
            f'the "gaudi" backend runs on "hpu" and "cpu" tensors, and this call has some on '
            f'"{others[0]}"; move them, or use another backend'
        )
    return hpu_target(cards[0], options)


def keep_recipes(options: Options) -> None:
    recipes.keep_in(options)


def install_hooks() -> None:
    frames.BEFORE_TRACE.append(_expect_the_cpu)
    naming_hooks.install()


def _expect_the_cpu() -> None:
    if not chip.is_installed():
        compiler_probe.start()
