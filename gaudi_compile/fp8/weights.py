"""The fp8 copies of weights: made once, shared by all graphs, and made again when a weight changes.

A change is noticed by the parameter's version and address at each call, and by a sample of its
values at each prefill, since ``p.data += d`` changes neither.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gaudi_compile.compat.tensors import version
from gaudi_compile.fp8.config import QuantConfig
from gaudi_compile.fp8.release import ReleasedWeight, fp8_copy, release
from gaudi_compile.fp8.scales import fp8_max, quantize_weight
from gaudi_compile.fp8.tensor import Fp8Tensor

SAMPLE_SIZE = 256


@dataclass(frozen=True)
class _Copy:
    stamp: tuple[int, int]
    sample: Tensor | None
    tensors: tuple[Tensor, Tensor]  # data and scale


# By the parameter's id, then by how it was quantized. An entry goes when its parameter does.
_copies: dict[int, dict[Any, _Copy]] = {}
# What `gathered` last returned, by plan. Any change to a copy empties it.
_gathered: weakref.WeakKeyDictionary[Any, tuple[Any, list[Any]]] = weakref.WeakKeyDictionary()


def _stamp(weight: Any) -> tuple[int, int]:
    is_held = type(weight) is not Parameter and isinstance(weight, Fp8Tensor)
    stored = weight.qdata if is_held else weight
    return version(stored), stored.data_ptr()


def _drop_copies(weight_id: int) -> None:
    _copies[weight_id].clear()
    _gathered.clear()


def _forget(weight_id: int) -> None:
    _drop_copies(weight_id)
    del _copies[weight_id]


def gathered(key: Any, weights: Sequence[Tensor], gather: Callable[[], list[Any]]) -> list[Any]:
    """``gather()``, remembered for as long as ``weights`` and their copies stay as they are."""
    stamps = list(map(id, weights)), list(map(_stamp, weights))
    known = _gathered.get(key)
    if known is None or known[0] != stamps:
        known = _gathered[key] = (stamps, gather())
    return known[1]


def _sample(weight: Tensor) -> Tensor:
    """Values spread over all rows and columns."""
    return weight.detach().flatten()[:: (weight.numel() // SAMPLE_SIZE) | 1].clone()


class Fp8Weight:
    """Gives the fp8 data and scale of the weight that is a call's argument number ``index``."""

    def __init__(
        self, index: int, name: str, transposed: bool, config: QuantConfig, chip: str | None
    ) -> None:
        self.index, self.name, self.transposed = index, name, transposed
        self.config, self.chip = config, chip
        self.key = (config.scale_method, config.device_for_scales, chip, transposed)

    def __call__(self, args: Sequence[Any]) -> tuple[Tensor, Tensor]:
        weight = args[self.index]
        copies = _copies.get(id(weight))
        if copies is None:
            copies = _copies[id(weight)] = {}
            weakref.finalize(weight, _forget, id(weight))
        copy = copies.get(self.key)
        if copy is None or copy.stamp != _stamp(weight):
            _gathered.clear()
            copy = copies[self.key] = self._make(weight)
        return copy.tensors

    def _make(self, weight: Any) -> _Copy:
        with torch.inference_mode(False), torch.no_grad():
            if isinstance(weight, ReleasedWeight):
                kept: Any = fp8_copy(weight)
                kept = kept.mT if self.transposed else kept
                return _Copy(_stamp(weight), None, (kept.qdata, kept.scale))
            oriented = weight.mT if self.transposed else weight
            tensors = quantize_weight(oriented, self.config, self.chip, name=self.name)
            sample = None if isinstance(weight, Fp8Tensor) else _sample(weight)
            return _Copy(_stamp(weight), sample, tensors)

    def release(self, args: Sequence[Any]) -> None:
        weight = args[self.index]
        if not isinstance(weight, ReleasedWeight):
            limit = fp8_max(self.config, self.chip)
            release(weight, *self(args), fp8_max=limit, transposed=self.transposed)
            _drop_copies(id(weight))


def forget_copies() -> None:
    _gathered.clear()
    for copies in _copies.values():
        copies.clear()


def forget_changed(weights: Iterable[Fp8Weight], args: Sequence[Any]) -> None:
    """Drop the copies whose weights no longer hold the sampled values. One host read."""
    known = [(args[w.index], _copies.get(id(args[w.index]), {}).get(w.key)) for w in weights]
    pairs = [(weight, copy.sample) for weight, copy in known if copy and copy.sample is not None]
    if pairs:
        changed = torch.stack([(_sample(weight) != sample).any() for weight, sample in pairs])
        for (weight, _), has_changed in zip(pairs, changed.tolist(), strict=True):
            if has_changed:
                _drop_copies(id(weight))
