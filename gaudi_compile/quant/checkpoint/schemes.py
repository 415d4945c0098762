"""What a checkpoint's ``quantization_config`` says of its weights. Unknown formats are refused."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

from gaudi_compile.errors import ConfigError
from gaudi_compile.ops.four_bit import MXFP4_GROUP
from gaudi_compile.ops.fp8_casts import Block
from gaudi_compile.quant import backtracking
from gaudi_compile.quant.jsonfile import show
from gaudi_compile.quant.scales import FP8_MAX

Table = Mapping[str, object]
# Checkpoints that were made for Gaudi 2 say so with the name of another 240-range format.
FOR_GAUDI2 = {"fp8_dtype_flavor": "float8_e4m3fnuz"}
UNNAMED = "unnamed"
_KNOWN = "fp8, compressed-tensors (fp8, int4, MXFP4), ModelOpt fp8, GPTQ and AWQ in 4 bits, MXFP4"


@dataclass(frozen=True)
class Group:
    """Weights that are packed alike."""

    kind: Literal["fp8", "int4", "mxfp4"]
    block: Block | None = None  # of weights that share a scale; without it, a row or the tensor
    per_channel: bool = True
    inputs: Literal["exact", "dynamic", "static"] = "exact"
    has_zeros: bool = False
    is_ordered: bool = False
    targets: tuple[str, ...] = ("Linear",)  # class names, module names, or "re:" and a pattern


@dataclass(frozen=True)
class Scheme:
    config: Table
    method: str
    groups: tuple[Group, ...]
    left_out: tuple[str, ...]  # patterns that match the whole of a module's name
    has_fp8_cache: bool = False
    zero_offset: int = 0  # GPTQ's first format stores each zero less 1

    @property
    def fp8_max(self) -> float:
        return FP8_MAX["gaudi2" if FOR_GAUDI2.items() <= self.config.items() else "gaudi3"]

    def group_of(self, module: str) -> Group | None:
        """For a linear layer. One that names it goes before one for its class."""
        if any(re.fullmatch(pattern, module) for pattern in self.left_out):
            return None
        named = (g for g in self.groups if any(re.fullmatch(_target(t), module) for t in g.targets))
        return next(named, None) or next((g for g in self.groups if "Linear" in g.targets), None)

    @property
    def patterns(self) -> tuple[str, ...]:
        return *self.left_out, *(_target(t) for group in self.groups for t in group.targets)

    def expect(self, modules: Sequence[str]) -> None:
        """Raise if one of the checkpoint's patterns would hang on these names."""
        backtracking.check(self.patterns, tuple(modules), "quantization_config")


def refuse(what: str) -> NoReturn:
    raise ConfigError(
        f"{what} is not a format that gaudi_compile reads, and without its scales a model gives "
        f"garbage. It reads {_KNOWN}"
    )


def _target(text: str) -> str:
    return f"(?:{text[3:]}).*" if text.startswith("re:") else re.escape(text)


def _table(config: Table, key: str) -> Table:
    value = config.get(key) or {}
    if not isinstance(value, Mapping):
        raise ConfigError(f"{key} must be an object, not {show(value)}")
    return value


def _names(config: Table, *keys: str) -> tuple[str, ...]:
    value = next(filter(None, map(config.get, keys)), [])
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise ConfigError(f"{keys[0]} must be a list of names, not {show(value)}")
    return tuple(value)


def _left_out(config: Table, *keys: str) -> tuple[str, ...]:
    """A name stands for any part of a module's, ``*`` for any text, and the head is left out."""
    names = "lm_head", *_names(config, *keys)
    patterns = (re.escape(name).replace(r"\*", ".*") for name in names)
    return tuple(rf"(.*\.)?{pattern}(\..*)?" for pattern in patterns)


def _block(value: object) -> Block | None:
    match value:
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise ConfigError(f"the block size {show(value)} is not two positive integers")


def _group_size(value: object) -> Block | None:
    return None if value in (None, -1) else _block([1, value])


def _word(config: Table, *keys: str, default: str = "") -> str:
    return str(next(filter(None, map(config.get, keys)), default)).strip().lower()


def _fp8(config: Table, method: str) -> Scheme:
    if (form := _word(config, "fmt", default="e4m3")) not in ("e4m3", "float8_e4m3fn"):
        refuse(f"fp8 as {show(form)}")
    is_static = _word(config, "activation_scheme") == "static"
    block = _block(config.get("weight_block_size", (128, 128) if method == "fp8" else None))
    group = Group("fp8", block, method != "fp8", "static" if is_static else "dynamic")
    left_out = _left_out(config, "modules_to_not_convert", "ignored_layers")
    return Scheme(config, method, (group,), left_out, bool(config.get("kv_cache_scheme")))


def _modelopt(config: Table, method: str) -> Scheme:
    settings = _table(config, "quantization") or config
    groups = {
        "fp8": Group("fp8", per_channel=False, inputs="static"),
        "fp8_per_channel_per_token": Group("fp8", inputs="dynamic"),
        "fp8_pb_wo": Group("fp8", (128, 128)),
    }
    if _word(settings, "quant_algo") not in groups:
        refuse(f"ModelOpt's {show(settings.get('quant_algo'))}")
    cache = settings.get("kv_cache_scheme")
    has_fp8_cache = _word(settings, "kv_cache_quant_algo") == "fp8" or _is_fp8(cache)
    left_out = _left_out(settings, "exclude_modules", "ignore")
    saved = {**settings, "quant_method": method}
    return Scheme(saved, method, (groups[_word(settings, "quant_algo")],), left_out, has_fp8_cache)


def _is_fp8(arguments: object) -> bool:
    if not isinstance(arguments, Mapping):
        return False
    return (arguments.get("type"), arguments.get("num_bits")) == ("float", 8)


def _compressed_group(group: Table) -> Group:
    weights, inputs = _table(group, "weights"), _table(group, "input_activations")
    number, size = f"{weights.get('type')}{weights.get('num_bits')}", weights.get("group_size")
    block = _block(weights.get("block_structure")) or _group_size(size)
    targets = _names(group, "targets") or ("Linear",)
    if number == "float8":
        is_static = _is_fp8(inputs) and not inputs.get("dynamic")
        per_channel = weights.get("strategy") != "tensor"
        if is_static:
            return Group("fp8", block, per_channel, "static", targets=targets)
        return Group("fp8", block, per_channel, "dynamic" if inputs else "exact", targets=targets)
    if number == "int4" and weights.get("strategy") in (None, "group", "channel"):
        has_zeros = not weights.get("symmetric", True)
        is_ordered = weights.get("actorder") in (True, "group", "dynamic")
        return Group("int4", block, has_zeros=has_zeros, is_ordered=is_ordered, targets=targets)
    if (number, size) == ("float4", MXFP4_GROUP):
        return Group("mxfp4", block, targets=targets)
    by = f" by {weights.get('strategy')}" if number == "int4" else ""
    refuse(f"compressed-tensors' {'NVFP4' if number == 'float4' else number}{by}")


def _compressed(config: Table, method: str) -> Scheme:
    if _table(config, "transform_config").get("config_groups"):
        refuse("compressed-tensors with transforms")
    sparsity = _word(_table(config, "sparsity_config"), "format", default="dense")
    for form in (sparsity, _word(config, "format")):
        if "sparse" in form or "marlin" in form:
            refuse(f"compressed-tensors' {show(form)}")
    if _word(config, "format") == "dense" and config.get("config_groups"):
        refuse("compressed-tensors' 'dense', whose weights are not compressed yet,")
    listed = _table(config, "config_groups")
    tables = [_table(listed, name) for name in listed]
    groups = tuple(_compressed_group(table) for table in tables if table.get("weights"))
    left_out = tuple(map(_target, _names(config, "ignore")))
    return Scheme(config, method, groups, left_out, _is_fp8(config.get("kv_cache_scheme")))


def _int4(config: Table, method: str) -> Scheme:
    bits = config.get("bits", config.get("w_bit"))
    known = ("gptq", "gptq_v2") if method == "gptq" else ("gemm",)
    keys = ("checkpoint_format", "format") if method == "gptq" else ("version", "format")
    form = "marlin" if config.get("is_marlin_format") else _word(config, *keys, default=known[0])
    if bits != 4:
        refuse(f"{method.upper()} in {show(bits)} bits")
    if form not in known:
        refuse(f"{method.upper()} as {show(form)}")
    block = _group_size(config.get("group_size", config.get("q_group_size", 128)))
    group = Group("int4", block, has_zeros=True, is_ordered=bool(config.get("desc_act")))
    left_out, offset = _left_out(config, "modules_to_not_convert"), int(form == "gptq")
    saved = {**config, "quant_method": method}
    return Scheme(saved, method, (group,), left_out, zero_offset=offset)


def _mxfp4(config: Table, method: str) -> Scheme:
    group = Group("mxfp4", (1, MXFP4_GROUP), targets=(r"re:.*\bexperts\b",))
    return Scheme(config, method, (group,), _left_out(config, "modules_to_not_convert"))


_READERS: dict[str, Callable[[Table, str], Scheme]] = {
    "fp8": _fp8, "fbgemm_fp8": _fp8, "modelopt": _modelopt, "compressed-tensors": _compressed,
    "gptq": _int4, "awq": _int4, "mxfp4": _mxfp4,
}  # fmt: skip


def method_of(config: Table) -> str:
    """Older tools do not name themselves."""
    if "producer" in config or "quant_algo" in config or "quantization" in config:
        return "modelopt"
    unnamed = "awq" if "w_bit" in config else "gptq" if "desc_act" in config else UNNAMED
    return _word(config, "quant_method", default=unnamed)


def read(config: object, where: str) -> Scheme:
    try:
        if not isinstance(config, Mapping):
            raise ConfigError(f"expected an object, found {show(config)}")
        method = method_of(config)
        if method not in _READERS:
            refuse(show(method))
        scheme = _READERS[method](config, method)
        for pattern in scheme.patterns:
            re.compile(pattern)
    except (ConfigError, re.error) as error:
        raise ConfigError(f"{where}: {error}") from None
    return scheme
