"""Which Gaudi this is, and in which mode Intel's software runs."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from types import ModuleType

import torch

from gaudi_compile.quant.scales import FP8_MAX
from gaudi_compile.report.events import warn_once
from gaudi_compile.targets.base import ChipFigures

# From Intel's Gaudi 3 architecture talk (R. Kaplan, August 2024), and for Gaudi 2's fp8 peak from
# arXiv 2503.09975.
FIGURES = {
    "gaudi2": ChipFigures(96 * 2**30, 2.46e12, 432e12, 865e12, 300e9),
    "gaudi3": ChipFigures(128 * 2**30, 3.67e12, 1835e12, 1835e12, 600e9),
}


def name() -> str:
    """Such as "gaudi2". The import also registers Intel's ops and backend."""
    return _module().get_device_name().lower()


def is_lazy() -> bool:
    return importlib.import_module("habana_frameworks.torch.utils.internal").is_lazy()


def fp8_range() -> float:
    return FP8_MAX[name()]


def is_present() -> bool:
    """Whether Intel's software is installed and finds a card. The emulator counts as one."""
    return is_installed() and _module().is_available()


def is_installed() -> bool:
    return bool("habana_frameworks" in sys.modules or importlib.util.find_spec("habana_frameworks"))


@contextmanager
def compiling_only() -> Iterator[None]:
    """Recipes are built and not launched. Other threads launch, hence a wait on both sides."""
    try:
        config = importlib.import_module("habana_frameworks.torch.internal.bridge_config")
        config.get_pt_compile_only_mode()
    except (AttributeError, ImportError, KeyError) as error:
        warn_once(
            f"Intel's software has no compile-only mode ({error}), so warm-up runs each program"
        )
        yield
        return
    synchronize()
    with config.env_setting("PT_COMPILE_ONLY_MODE", True):
        try:
            yield
        finally:
            synchronize()


def is_emulated() -> bool:
    return getattr(_module(), "emulated", False)


@functools.cache
def versions() -> list[str]:
    """Of Intel's packages."""
    found = (each for each in metadata.distributions() if "habana" in str(each.name).lower())
    return sorted(f"{each.name} {each.version}" for each in found)


def flush() -> None:
    """In lazy mode, start the ops that have been queued."""
    importlib.import_module("habana_frameworks.torch.core").mark_step()


@functools.cache
def prepare_for_fp8() -> None:
    """What Intel's own libraries call before fp8 inference. It holds for the whole process.

    Our scales are numbers in the graph, so the module to look for them in is an empty one.
    """
    core = importlib.import_module("habana_frameworks.torch.core")
    core.hpu_inference_set_env()
    core.hpu_initialize(torch.nn.Module(), mark_only_scales_as_const=True)


def synchronize() -> None:
    _module().synchronize()


def total_memory() -> int:
    return int(_module().mem_get_info()[1])


def used_memory() -> tuple[int, int]:
    """Now, and at the peak."""
    return _module().memory_allocated(), _module().max_memory_allocated()


def _module() -> ModuleType:
    return importlib.import_module("habana_frameworks.torch.hpu")
