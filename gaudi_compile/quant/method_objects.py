"""Reads a ``scale_method`` that is an object: a default, and other methods for some modules."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from gaudi_compile.errors import ConfigError
from gaudi_compile.quant import jsonfile, old_names
from gaudi_compile.quant.jsonfile import show
from gaudi_compile.quant.methods import Rounding, ScaleMethod

_TABLES = ("nodes", "layers", "layer_types")  # in the order in which they are tried
_ROUNDINGS: dict[str, Rounding] = {
    "identity": "none", "pow2": "pow2", "hw_aligned": "hw", "hw_aligned_fixed": "largest_hw",
    "scale_unit": "unit",
}  # fmt: skip
_CHOICES = {
    "granularity": ("pts", "pcs"),
    "scale_value_type": ("maxabs", "fixed_value", "opt"),
    "rounding_method": tuple(_ROUNDINGS),
}


@dataclass(frozen=True)
class Exceptions:
    """Each is a table's name, a key, and a method as text."""

    entries: tuple[tuple[str, str, str], ...] = ()

    def method_for(self, module: str, kind: str) -> str | None:
        layer = re.search(r"layers\.(\d+)", module)
        keys: dict[str, list[str]] = {
            "nodes": old_names.of(module),
            "layers": [layer[1]] if layer else [],
            "layer_types": [kind],
        }
        return next((method for table, key, method in self.entries if key in keys[table]), None)


def _object(value: object, keys: tuple[str, ...], where: str) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{where} must be an object with {', '.join(keys)}, not {show(value)}")
    table = {k: v for k, v in jsonfile.lower_keys(value, where).items() if v is not None}
    if unknown := table.keys() - set(keys):
        raise ConfigError(f"{where} has the unknown key {show(min(unknown))}")
    return table


def _side(value: object, where: str) -> tuple[Rounding, bool, bool, float]:
    """The rounding, whether there is a scale for each row, whether it is optimised, the backoff."""
    table, words = _object(value, (*_CHOICES, "backoff", "params"), where), []
    for key, known in _CHOICES.items():
        words.append(str(table.get(key, known[0])).strip().lower())
        if words[-1] not in known:
            raise ConfigError(f"{where}.{key} = {show(table[key])}: use {' or '.join(known)}")
    if table.get("params"):
        raise ConfigError(f"{where}.params is not implemented; remove it or leave it empty")
    backoff = table.get("backoff", 1.0)
    if not isinstance(backoff, int | float) or not 0 < backoff < math.inf:
        raise ConfigError(f"{where}.backoff = {show(backoff)} is not a positive number")
    granularity, value_type, rounding = words[0], words[1], _ROUNDINGS[words[2]]
    if value_type == "fixed_value" and rounding not in ("unit", "largest_hw"):
        raise ConfigError(f"{where}: a fixed_value is scale_unit's or hw_aligned_fixed's")
    return rounding, granularity == "pcs", value_type == "opt", float(backoff)


def _method(value: object, where: str) -> str:
    table = _object(value, ("weight", "activation"), where)
    weights, per_channel, optimised, of_weights = _side(table.get("weight"), f"{where}.weight")
    inputs, per_token, is_opt, of_inputs = _side(table.get("activation"), f"{where}.activation")
    if is_opt:
        raise ConfigError(f"{where}.activation: only a weight's scale can be opt")
    settings = per_channel, optimised, per_token, of_inputs, of_weights
    return ScaleMethod(inputs, weights, *settings).text


def read(value: object, where: str) -> tuple[str, Exceptions]:
    """The default method as text, and the others."""
    tables, entries = _object(value, ("default", *_TABLES), where), []
    for name in _TABLES:
        table = tables.get(name, {})
        if not isinstance(table, Mapping):
            raise ConfigError(f"{where}.{name} must be an object, not {show(table)}")
        for key, entry in table.items():
            entries.append((name, str(key).strip(), _method(entry, f"{where}.{name}[{show(key)}]")))
    return _method(tables.get("default"), f"{where}.default"), Exceptions(tuple(entries))
