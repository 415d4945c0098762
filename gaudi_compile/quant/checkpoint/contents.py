"""Sorts a checkpoint's tensors into packed weights, the scales of activations, and the rest."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from gaudi_compile.quant.checkpoint import schemes
from gaudi_compile.quant.checkpoint.deferred import Deferred
from gaudi_compile.quant.checkpoint.files import Entry
from gaudi_compile.quant.checkpoint.layouts import Fp8, Stored, layout_of, positive
from gaudi_compile.quant.checkpoint.schemes import Scheme
from gaudi_compile.quant.tensor import Usage

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_OF_ACTIVATIONS = re.compile(
    r"(\.|_proj_)(input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|zero_point)$"
    r"|_proj\.[kv]_bias$"
)
_OF_A_CACHE = re.compile(r"(attn|attention|[qkv]_proj)\.(q|k|v|kv|prob)_(scale|zero_point)$")
_OF_WEIGHTS = re.compile(
    r"\.(weight_(scale|zero_point|packed|global_scale)\w*|qweight|qzeros|pre_quant_scale|absmax)$"
    r"|_proj_(blocks|scales|scale_inv|weight_scale\w*)$"
    r"|\.(act|gelu_impl|act_fn)\.scales$"  # by which AWQ divides some models' activations
)


def packs_weights(key: str) -> bool:
    return bool(_OF_WEIGHTS.search(key))


def _input_keys(key: str) -> list[str]:
    """Where a weight's input scale may be."""
    stem = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
    return [f"{stem}input_scale", f"{stem}activation_scale"]


def _attention_keys(key: str, letter: str) -> list[str]:
    """Where the scale of q, k or v may be, if the weight is a projection of an attention block."""
    block = key.rsplit(".", 2)[0]
    own = [f"{block}.{letter}_scale", f"{block}.{letter}_proj.{letter}_scale"]
    return own if letter == "q" else [*own, f"{block}.kv_scale"]


def scales_of(key: str, usage: Usage, expert: int | None, method: str) -> dict[str, Tensor]:
    """The inverse of ``Contents.usage``, for one weight of a file that is being written."""
    found = {}
    if usage.inputs:
        own = usage.inputs if expert is None else [usage.inputs[expert % len(usage.inputs)]]
        found[_input_keys(key)[0]] = torch.tensor(own)
    for letter, scale in zip("qkv", usage.attention, strict=True):
        if scale:
            found[_attention_keys(key, letter)[method == "modelopt"]] = torch.tensor([scale])
    return found


class Contents:
    def __init__(self, entries: Mapping[str, Entry], scheme: Scheme | None) -> None:
        self.scheme, self.plain = scheme, dict(entries)
        self.packed: dict[str, Stored] = {}
        self._scales: dict[str, Entry] = {}
        if scheme:
            for entry in entries.values():
                self._take(entry, scheme)
            # Elsewhere, such a name is a parameter of the model's own.
            modules = {key.rpartition(".")[0] for key in self.packed}
            for key in list(filter(_OF_ACTIVATIONS.search, self.plain)):
                if key.rpartition(".")[0] in modules or _OF_A_CACHE.search(key):
                    self._scales[key] = self.plain.pop(key)
        for key, entry in self.plain.items():
            if entry.dtype.startswith("F8") or packs_weights(key):
                named = scheme.method if scheme else "no quantization_config"
                schemes.refuse(f"{entry} ({entry.dtype}, with {named})")

    def _take(self, entry: Entry, scheme: Scheme) -> None:
        if layout := layout_of(entry, scheme):
            stem = entry.key.removesuffix(layout.DATA)
            endings = [e for e in layout({}, scheme).endings() if stem + e in self.plain]
            parts = {ending: self.plain.pop(stem + ending) for ending in endings}
            self.packed[stem + layout.STEM_LACKS] = layout(parts, scheme)

    @property
    def dtype(self) -> torch.dtype:
        """That of the first tensor in floating point, as transformers chooses."""
        found = (_FLOATS[entry.dtype] for entry in self.plain.values() if entry.dtype in _FLOATS)
        return next(found, torch.bfloat16)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for key, stored in self.packed.items():
            yield key, Deferred(stored.read, (key,), stored.shape, torch.float32)
        for key, entry in self.plain.items():
            if len(entry.shape) >= 2 and entry.dtype in _FLOATS:
                yield key, Deferred(entry.read, (key,), entry.shape, _FLOATS[entry.dtype])
            else:
                yield key, entry.read().clone()

    def activation_scales(self) -> dict[str, Tensor]:
        return {key: entry.read().clone() for key, entry in self._scales.items()}

    def usage(self, keys: Sequence[str], experts: int) -> Usage | None:
        """Of the parameter that these weights make up, which has so many ``experts``, or 1."""
        stored = self.packed[keys[0]]
        if not isinstance(stored, Fp8):
            return None
        each = [self._values(_input_keys(key)) for key in keys]
        inputs = [value for values in each for value in values] if all(each) else []
        if inputs and len(inputs) != experts:  # parts that share an input, as gate and up do
            inputs = [max(inputs)]
        query, key, value = (
            max(self._values(_attention_keys(keys[0], letter)), default=None) for letter in "qkv"
        )
        rounds_inputs = bool(inputs) or stored.group.inputs != "exact"
        return Usage(rounds_inputs, tuple(inputs), (query, key, value))

    def _values(self, keys: Sequence[str]) -> list[float]:
        entry = next((self._scales[key] for key in keys if key in self._scales), None)
        return positive(entry).flatten().tolist() if entry else []
