"""The self-check's faults, as they pass between ranks.

A kernel that fails on one card is given up on all. Otherwise what every rank computes for itself,
such as a router's choice, would be rounded differently, and the ranks would part ways.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gaudi_compile.targets.hpu import self_check


def _name(key: tuple[Any, ...]) -> str:
    _device, *what = key
    return " ".join(map(str, what))


def found() -> dict[str, str]:
    return {_name(key): fault for key, fault in self_check.results.items() if fault}


def adopt(faults: Mapping[str, str]) -> bool:
    """Returns whether any of them is in a kernel that this rank trusted."""
    trusted = [key for key, fault in self_check.results.items() if not fault]
    new = {key: faults[_name(key)] for key in trusted if _name(key) in faults}
    self_check.results.update(new)
    return bool(new)
