"""Facts about the machine, and the speed at which it reads memory."""

import datetime
import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from measure import Settings


def has_card() -> bool:
    hpu = getattr(torch, "hpu", None)
    return bool(hpu and hpu.is_available() and not getattr(hpu, "emulated", False))


def facts(settings: Settings) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    packages = ("torch", "transformers", "gaudi-compile")
    return {
        "device": settings.device,
        "tiny": settings.tiny,
        "processor": name[1] if name else platform.machine(),
        "capability": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{package: importlib.metadata.version(package) for package in packages},
        "date": datetime.date.today().isoformat(),
    }


def read_bandwidth(settings: Settings) -> float:
    """Bytes per second: the best of several ways to read a GiB, far more than any cache holds."""
    data = torch.ones(2**20 if settings.tiny else 2**28, device=settings.device)
    matrix = data.view(-1, 4096)
    reads: list[Callable[[], torch.Tensor]] = [
        data.sum,
        lambda: torch.dot(*data.chunk(2)),
        lambda: (matrix @ matrix[0]).sum(),
    ]
    times = []
    for read in reads * 4:
        start = time.perf_counter()
        read().item()
        times.append(time.perf_counter() - start)
    return data.nbytes / min(times)
