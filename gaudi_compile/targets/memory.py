"""Refuses sizes that cannot fit in memory, before anything is allocated.

Linux grants an allocation that it cannot back, and kills the process once the pages are touched.
"""

from __future__ import annotations

from pathlib import Path

import psutil
import torch

from gaudi_compile.compat import fakes
from gaudi_compile.errors import ConfigError
from gaudi_compile.targets.hpu import chip

ALWAYS_FITS = 64 << 20  # below this the system is not asked, which would slow every small call
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _is_card(device: torch.device) -> bool:
    """The emulator keeps its tensors in the host's memory."""
    return device.type == "hpu" and not chip.is_emulated()


def room(device: torch.device) -> int:
    """The most bytes that new tensors on ``device`` could take."""
    if _is_card(device):  # all of it: a card frees lazily, and its allocator raises when it is full
        return chip.total_memory()
    free = psutil.virtual_memory().available
    for path in filter(Path.exists, map(Path, _CONTAINER_LIMITS)):
        if (limit := path.read_text().strip()).isdigit():
            held = psutil.Process().memory_info()
            free = min(free, int(limit) - (held.rss - held.shared))
    return int(max(free, 0) + psutil.swap_memory().free)


def free(device: torch.device, card_share: float, host_share: float) -> float:
    """That share of the bytes that are not in use. The emulator is held to both."""
    on_host = host_share * room(torch.device("cpu"))
    if device.type != "hpu":
        return on_host
    total = chip.total_memory() if _is_card(device) else chip.FIGURES[chip.name()].memory
    on_card = card_share * (total - chip.used_memory()[0])
    return on_card if _is_card(device) or fakes.are_in_use() else min(on_card, on_host)


def check(count: int, device: torch.device, what: str, advice: str) -> None:
    """Raise unless ``count`` more bytes fit on ``device``."""
    if count > ALWAYS_FITS and not fakes.are_in_use() and count > (free := room(device)):
        owner = "the card" if _is_card(device) else "this machine"
        raise ConfigError(
            f"{what} needs at least {count / 2**30:,.1f} GB of memory, and {owner} has room for "
            f"{free / 2**30:,.1f} GB; {advice}"
        )
