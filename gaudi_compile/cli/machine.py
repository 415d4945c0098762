"""The device that a command uses, and its memory."""

from __future__ import annotations

import importlib
import importlib.util
import os
import resource
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from gaudi_compile.errors import ConfigError
from gaudi_compile.targets.hpu import chip

GB = 2**30
_CARD_MEMORY = {"gaudi2": 96 * GB, "gaudi3": 128 * GB}


@dataclass(frozen=True)
class Machine:
    target: str = "cpu"  # or a chip's name
    is_emulated: bool = False
    is_lazy: bool = False

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.target == "cpu" else "hpu:0")

    def __str__(self) -> str:
        return f"the emulator of {self.target}'s API" if self.is_emulated else self.target

    def synchronize(self) -> None:
        if self.target != "cpu":
            torch.get_device_module("hpu").synchronize()

    def total_memory(self) -> int | None:
        if self.target == "cpu":
            return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return _CARD_MEMORY.get(self.target)

    def used_memory(self) -> tuple[int, int]:
        """Now, and at the peak. On the CPU it is the process's resident memory."""
        if self.target != "cpu":
            hpu = torch.get_device_module("hpu")
            return hpu.memory_allocated(), hpu.max_memory_allocated()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if sys.platform != "linux":
            return peak, peak
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE"), peak * 1024


def has_intel_software() -> bool:
    return "habana_frameworks" in sys.modules or bool(importlib.util.find_spec("habana_frameworks"))


def detect() -> Machine:
    """The card if there is one, or else the CPU."""
    if not has_intel_software():
        return Machine()
    hpu = importlib.import_module("habana_frameworks.torch.hpu")
    if not hpu.is_available():
        return Machine()
    return Machine(chip.name(), getattr(hpu, "emulated", False), chip.is_lazy())


def select(target: str | None) -> Machine:
    """Installs the emulator if ``target`` is a chip and there is no card."""
    if target == "cpu":
        return Machine()
    found = detect()
    if target in (None, found.target):
        return found
    if found.target != "cpu":
        raise ConfigError(f"--target {target} cannot be used beside {found}")
    from gaudi_compile import emulator

    emulator.install(str(target), lazy=os.environ.get("PT_HPU_LAZY_MODE") == "1")
    return detect()
