"""Which Gaudi this is, and in which mode Intel's software runs."""

from __future__ import annotations

import importlib

from gaudi_compile.fp8.scales import FP8_MAX


def name() -> str:
    """Such as "gaudi2". The import also registers Intel's ops and backend."""
    return importlib.import_module("habana_frameworks.torch.hpu").get_device_name().lower()


def is_lazy() -> bool:
    return importlib.import_module("habana_frameworks.torch.utils.internal").is_lazy()


def fp8_range() -> float:
    return FP8_MAX[name()]
