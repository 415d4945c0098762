"""Reads the ``QUANT_CONFIG`` file of Intel Neural Compressor (INC).

Keys and enumerated values ignore letter case, and booleans may be strings. Limits: a file of
1 MiB, 16 levels of nesting, 10,000 entries in a list and 1,000 characters in an entry.
"""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaudi_compile.errors import ConfigError
from gaudi_compile.quant import backtracking, jsonfile, method_objects
from gaudi_compile.quant.jsonfile import show
from gaudi_compile.quant.method_objects import Exceptions
from gaudi_compile.quant.methods import SCALE_METHODS, ScaleMethod
from gaudi_compile.report.events import warn_once

if TYPE_CHECKING:
    from gaudi_compile.quant.measurements import Measurements

MAX_BYTES = 1 << 20
MAX_ENTRIES = 10_000
MAX_ENTRY_LENGTH = 1_000
_MOST_NAMED = 10  # unknown keys in one warning
_TYPICAL_NAME = "model.layers.10.self_attn.fused_scaled_dot_product_attention"

_DEFAULT_PREFIX = "hqt_output/measure"
_BOOLEAN = ("false", "true")
# key: (the values that we implement, the default first; the values that only INC implements)
_CHOICES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "mode": (("quantize", "measure", "none"), ("shape", "load")),
    "observer": (("maxabs",), ("maxabs_per_channel", "shape", "save")),
    "scale_method": (
        tuple(SCALE_METHODS),
        (
            "smoothquant_opt",
            "smoothquant_weights_output_channel_maxabs_pow2",
            "weaksmoothquant_weights_output_channel_maxabs_pow2",
        ),
    ),
    "fp8_config": (("e4m3",), ("e5m2",)),
    "measure_exclude": (("output", "none"), ("input", "params", "all")),
    "device_for_scales": (("none", "gaudi2", "gaudi3"), ()),
    "dynamic_quantization": (_BOOLEAN, ()),
    "ignore_modules_wo_measures": (_BOOLEAN, ()),
    "seperate_measure_files": (("true", "false"), ()),  # INC's spelling
    "use_qdq": (("false",), ("true",)),
    "fake_quant": (("false",), ("true",)),
    "row_parallel_linear_allreduce_quantization": (("false",), ("true",)),
    # Checked, with nothing to act on: results keep the model's dtype, scales are always
    # recomputed and held in tensors, and measuring happens where the model is.
    "hp_dtype": (("bf16", "fp16", "fp32"), ()),
    "scale_format": (("scalar", "const"), ()),
    "recalc_scales": (_BOOLEAN, ()),
    "measure_on_hpu": (_BOOLEAN, ()),
}
_MUST_BE_EMPTY = ("scale_params", "mod_dict")
_LISTS = {"allowlist": "whitelist", "blocklist": "blacklist"}
_IGNORED = (
    *("method", "quantize_weight", "dump_stats_xlsx_path", "verbose"),
    *("device_type", "local_rank", "global_rank", "world_size"),  # these are found out
)
_OTHERS = ("dump_stats_path", "calibration_sample_interval")
_KEYS = (*_CHOICES, *_MUST_BE_EMPTY, *_LISTS, *_LISTS.values(), *_IGNORED, *_OTHERS)


@dataclass(frozen=True)
class ModuleList:
    names: tuple[str, ...] = ()  # regular expressions, searched for in the dotted module name
    types: tuple[str, ...] = ()  # exact class names

    def __bool__(self) -> bool:
        return bool(self.names or self.types)


@dataclass(frozen=True)
class QuantConfig:
    """Validated settings; made by ``load_config``."""

    mode: str  # "measure", "quantize" or "none"
    scale_method: str  # a `ScaleMethod` as text
    allowlist: ModuleList
    blocklist: ModuleList
    dump_stats_path: str  # absolute, so that a later change of directory does not move the files
    dynamic_quantization: bool
    device_for_scales: str | None  # "gaudi2" or "gaudi3"
    ignore_modules_wo_measures: bool
    separate_measure_files: bool
    measure_outputs: bool  # whether measuring also records the outputs of linear layers
    source: str = field(compare=False)  # for messages
    warning: str | None = field(default=None, compare=False)
    exceptions: Exceptions = field(default_factory=Exceptions)  # modules with another method
    # Filled by `settings.measurements_of`, so that all graphs of a compiled model agree.
    loaded: list[Measurements] = field(default_factory=list, init=False, compare=False, repr=False)

    @property
    def method(self) -> ScaleMethod:
        return ScaleMethod.of(self.scale_method)

    @property
    def all_methods(self) -> list[str]:
        return [self.scale_method, *(method for *_, method in self.exceptions.entries)]

    def for_module(self, name: str, kind: str) -> QuantConfig:
        method = self.exceptions.method_for(name, kind)
        return replace(self, scale_method=method) if method else self

    def with_single_scales(self) -> QuantConfig:
        """For experts with the clamped SwiGLU, whose kernel has no static scales for channels."""
        is_static = self.method.per_channel and not self.dynamic_quantization
        return replace(self, scale_method="maxabs_pow2") if is_static else self

    @property
    def needs_measurements(self) -> bool:
        are_constant = all(ScaleMethod.of(method).constant for method in self.all_methods)
        return self.mode == "quantize" and not (self.dynamic_quantization or are_constant)


def load_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> QuantConfig:
    """Read a config from a JSON file, or from a mapping of the same form."""
    if isinstance(source, Mapping):
        where, document = "quant_config", source
        jsonfile.check_depth(document, where)
    elif isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        where, document = str(path), jsonfile.read_object(path, MAX_BYTES)
    else:
        raise ConfigError(f"quant_config must be a path or a dict, not {show(source)}")

    settings = {k: v for k, v in jsonfile.lower_keys(document, where).items() if v is not None}
    warning = _check_keys(settings, where)
    method, exceptions = None, Exceptions()
    if isinstance(settings.get("scale_method"), Mapping):
        at = f"{where}: scale_method"
        method, exceptions = method_objects.read(settings.pop("scale_method"), at)
    # It says how often INC saves what it has measured. We save at exit, and when asked to.
    if not str(interval := settings.get("calibration_sample_interval", 0)).strip().isdecimal():
        raise ConfigError(f"{where}: calibration_sample_interval = {show(interval)} is no count")
    chosen = {key: _choice(settings, key, where) for key in _CHOICES}
    chip = chosen["device_for_scales"]
    prefix = settings.get("dump_stats_path", _DEFAULT_PREFIX)
    config = QuantConfig(
        mode=chosen["mode"],
        scale_method=method or chosen["scale_method"],
        allowlist=_module_list(settings, "allowlist", where),
        blocklist=_module_list(settings, "blocklist", where),
        dump_stats_path=_prefix(_DEFAULT_PREFIX if prefix == "" else prefix, where),
        dynamic_quantization=chosen["dynamic_quantization"] == "true",
        device_for_scales=None if chip == "none" else chip,
        ignore_modules_wo_measures=chosen["ignore_modules_wo_measures"] == "true",
        separate_measure_files=chosen["seperate_measure_files"] == "true",
        measure_outputs=chosen["measure_exclude"] == "none",
        source=where,
        warning=warning,
        exceptions=exceptions,
    )
    if prefix == "" and (config.mode == "measure" or config.needs_measurements):
        raise ConfigError(f"{where}: dump_stats_path is empty, and these settings need its files")
    for method in config.all_methods:
        _check_dynamic(replace(config, scale_method=method))
    check_patterns(config, (_TYPICAL_NAME,))
    if warning:
        warn_once(warning)
    return config


def check_patterns(config: QuantConfig, names: tuple[str, ...]) -> None:
    """Raise if a pattern in one of the lists would hang on these module names."""
    for key, listed in (("allowlist", config.allowlist), ("blocklist", config.blocklist)):
        backtracking.check(listed.names, names, f"{config.source}: {key}.names")


def _nearest(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word[:100], known, n=1, cutoff=0.8)
    return f" (did you mean {close[0]!r}?)" if close else ""


def _check_keys(settings: Mapping[str, Any], where: str) -> str | None:
    """Returns a warning about the keys that are ignored. INC ignores them too, in silence."""
    if "nodes" in settings:
        raise ConfigError(f"{where}: this is a file of measurements or scales, not a config")
    for key, value in settings.items():
        if key in _MUST_BE_EMPTY and value:
            raise ConfigError(f"{where}: {key} is not implemented; remove it or leave it empty")
        if key not in _KEYS and isinstance(value, Mapping):
            raise ConfigError(f"{where}: unknown key {_with_hint(key)}")
    unknown = [key for key in settings if key not in _KEYS]
    if not unknown:
        return None
    named = ", ".join(map(_with_hint, unknown[:_MOST_NAMED]))
    more = f" and {len(unknown) - _MOST_NAMED} more" if len(unknown) > _MOST_NAMED else ""
    return f"{where}: ignoring the unknown key{'s' * (len(unknown) > 1)} {named}{more}"


def _with_hint(key: str) -> str:
    hint = _nearest(key, _KEYS)
    if not hint and re.search("exclude|ignore|skip|not_convert", key):
        hint = ' (to leave modules out, use "blocklist": {"names": [...]})'
    return show(key) + hint


def _choice(settings: Mapping[str, Any], key: str, where: str) -> str:
    ours, theirs = _CHOICES[key]
    value = settings.get(key, ours[0])
    word = str(value).strip().lower() if isinstance(value, str | int) else ""
    if word in ours:
        return word
    problem = "is not implemented" if word in theirs else f"is not valid{_nearest(word, ours)}"
    raise ConfigError(f"{where}: {key} = {show(value)} {problem}; use {' or '.join(ours)}")


def _module_list(settings: Mapping[str, Any], key: str, where: str) -> ModuleList:
    """Read one list. Entries under its current name and under its older one add up."""
    entries: dict[str, list[str]] = {"names": [], "types": []}
    for spelling in (key, _LISTS[key]):
        table, at = settings.get(spelling, {}), f"{where}: {spelling}"
        if not isinstance(table, Mapping):
            raise ConfigError(
                f'{at} must look like {{"names": [...], "types": [...]}}, not {show(table)}'
            )
        for kind, values in jsonfile.lower_keys(table, at).items():
            if kind not in entries:
                raise ConfigError(f"{at} has the unknown key {show(kind)}; use names or types")
            entries[kind] += _entries(values, f"{at}.{kind}", patterns=kind == "names")
    return ModuleList(**{kind: tuple(dict.fromkeys(found)) for kind, found in entries.items()})


def _entries(values: object, where: str, *, patterns: bool) -> list[str]:
    if values is None:
        return []
    if isinstance(values, str):
        values = [values]
    if not isinstance(values, list | tuple) or len(values) > MAX_ENTRIES:
        raise ConfigError(f"{where} must be a list of at most {MAX_ENTRIES} strings")
    for value in values:
        if not isinstance(value, str) or not 0 < len(value.strip()) <= MAX_ENTRY_LENGTH:
            raise ConfigError(
                f"{where}: {show(value)} is not a string of 1 to {MAX_ENTRY_LENGTH} characters"
            )
        if any(ord(character) < 32 for character in value.strip()):
            raise ConfigError(f"{where}: {show(value)} holds a control character")
        try:
            if patterns:
                re.compile(value.strip())
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise ConfigError(
                f"{where}: {show(value)} is not a regular expression: {error}"
            ) from None
    return [value.strip() for value in values]


def _prefix(value: object, where: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or not text.strip().isprintable():
        raise ConfigError(f"{where}: dump_stats_path = {show(value)} is not a path")
    # File names are appended to the prefix as text, so a trailing slash has to survive.
    folder, stem = os.path.split(os.path.expanduser(text.strip()))
    return os.path.join(os.path.abspath(folder), stem)


def _check_dynamic(config: QuantConfig) -> None:
    setting = f"{config.source}: scale_method = {config.scale_method!r}"
    if not config.dynamic_quantization:
        if config.method.per_token:
            raise ConfigError(f"{setting} needs dynamic_quantization = true")
    elif config.mode == "measure":
        raise ConfigError(
            f"{config.source}: dynamic_quantization needs no measurements; use mode = QUANTIZE"
        )
    elif not config.method.can_be_dynamic:
        usable = " or ".join(name for name, m in SCALE_METHODS.items() if m.can_be_dynamic)
        raise ConfigError(f"{setting} does not work with dynamic_quantization; use {usable}")
