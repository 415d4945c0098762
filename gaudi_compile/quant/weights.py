"""Copies of weights, in fp8 or transposed: made once, and made again when a weight changes.

A change is noticed by the parameter's version and address at each call, and by a sample of its
values at each prefill, since ``p.data += d`` changes neither.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.fakes import is_fake
from gaudi_compile.ir import Spec
from gaudi_compile.quant import fingerprints
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.measurements import Measurements
from gaudi_compile.quant.release import ReleasedWeight, fp8_copy, release
from gaudi_compile.quant.roles import WeightCopy
from gaudi_compile.quant.scales import fp8_max, quantize_weight, scale_chip
from gaudi_compile.quant.settings import measurements_of
from gaudi_compile.quant.tensor import Fp8Tensor, stamp
from gaudi_compile.report.events import warn_once

SAMPLE_SIZE = 256

_Identity = tuple[fingerprints.Fingerprint, float | None]  # with the largest magnitude


@dataclass
class _Copy:
    stamp: tuple[int, ...]
    layout: Spec
    sample: Tensor | None
    tensors: tuple[Tensor, ...]  # in fp8, the data and the scale
    identity: _Identity | None = None  # once there are measurements to compare it with

    def is_of(self, weight: Tensor) -> bool:
        return self.stamp == stamp(weight) and self.layout == Spec.of(weight)


# By the parameter's id, then by how it was quantized. An entry goes when its parameter does.
_copies: dict[int, dict[Hashable, _Copy]] = CACHES.add("fp8 copies", {}, lambda: _drop_all())
# By id too: the scale method and chip that a released weight was quantized for, and what it was.
_released: dict[int, tuple[tuple[str, str], _Identity | None]] = CACHES.keep("released", {})
# What `gathered` last returned, by plan. Any change to a copy empties it.
_gathered = CACHES.add(
    "fp8 inputs", weakref.WeakKeyDictionary[object, tuple[object, list[Tensor]]]()
)


def _drop_copies(weight_id: int) -> None:
    _copies[weight_id].clear()
    _gathered.clear()


def _forget(weight_id: int) -> None:
    _drop_copies(weight_id)
    del _copies[weight_id]
    _released.pop(weight_id, None)


def gathered(
    key: object, weights: Sequence[Tensor], gather: Callable[[], list[Tensor]]
) -> list[Tensor]:
    """``gather()``, remembered for as long as ``weights`` and their copies stay as they are."""
    stamps = list(map(id, weights)), list(map(stamp, weights))
    known = _gathered.get(key)
    if known is None or known[0] != stamps:
        known = _gathered[key] = (stamps, gather())
    return known[1]


def _sample(weight: Tensor) -> Tensor:
    """Values spread over all rows and columns."""
    return weight.detach().flatten()[:: (weight.numel() // SAMPLE_SIZE) | 1].clone()


@torch.no_grad()
def _identity(weight: Tensor) -> _Identity:
    peak = weight.detach().abs().amax().item() if weight.ndim == 2 else None
    return fingerprints.of(weight.shape, fingerprints.sample(weight)), peak


def _warn_of_mismatch(measured: Measurements, module: str, how: str) -> None:
    warn_once(
        f"{measured.source} holds the measurements of another model: the weight of {module!r} "
        f"{how}. Its scales may be far off; measure this model, with mode = MEASURE and a "
        "dump_stats_path of its own"
    )


def warn_if_not_measured(measured: Measurements, module: str, weight: Tensor) -> bool:
    """For a weight that is about to be converted, and cannot be compared afterwards."""
    if how := measured.mismatch(module, *_identity(weight)):
        _warn_of_mismatch(measured, module, how)
    return bool(how)


def warn_of_another_model(weights: Iterable[Fp8Weight], args: Sequence[Any]) -> None:
    """Graphs and plans are shared between models, so this is asked whenever the weights change."""
    for weight in weights:
        if weight.measured and (how := weight.mismatch(args)):
            _warn_of_mismatch(weight.measured, weight.name, how)
            return


class DerivedWeight:
    """Gives a copy of the weight that is a call's argument number ``index``."""

    index: int
    key: Hashable  # which copy

    def _copy(self, weight: Tensor) -> _Copy:
        copies = _copies.get(id(weight))
        if copies is None:
            copies = _copies[id(weight)] = {}
            weakref.finalize(weight, _forget, id(weight))
        copy = copies.get(self.key)
        if copy is None or not copy.is_of(weight):
            _gathered.clear()
            copies.pop(self.key, None)  # before the new one takes its memory
            with torch.inference_mode(False), torch.no_grad():
                copy = copies[self.key] = self._make(weight)
        return copy

    def _make(self, weight: Tensor) -> _Copy:
        raise NotImplementedError


class TransposedWeight(DerivedWeight):
    def __init__(self, index: int) -> None:
        self.index, self.key = index, "transposed"

    def __call__(self, args: Sequence[Any]) -> Tensor:
        return self._copy(args[self.index]).tensors[0]

    def _make(self, weight: Tensor) -> _Copy:
        return _Copy(stamp(weight), Spec.of(weight), _sample(weight), (weight.mT.contiguous(),))


class OwnWeight(DerivedWeight):
    """Gives the data and scale of a weight that is held in fp8, or of its transpose."""

    def __init__(self, copy: WeightCopy) -> None:
        self.index, self.transposed, self.key = copy.argument, copy.transposed, "own"

    def __call__(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        held = args[self.index].mT if self.transposed else args[self.index]
        return held.qdata, held.scale


class Fp8Weight(DerivedWeight):
    """Gives the fp8 data and scale of one of a call's weights."""

    def __init__(self, copy: WeightCopy, config: QuantConfig, chip: str) -> None:
        self.index, self.name, self.transposed = copy.argument, copy.module, copy.transposed
        self.chip, self.measured, self.is_only = chip, measurements_of(config), copy.is_only
        assert copy.scale_method
        self.config = replace(config, scale_method=copy.scale_method)
        self.method = (copy.scale_method, scale_chip(config, chip))
        self.key = (*self.method, copy.transposed)

    def __call__(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        weight = args[self.index]
        copy = self._copy(weight)
        if isinstance(weight, ReleasedWeight):
            method, copy.identity = _released.get(id(weight), (self.method, None))
            if method != self.method:
                warn_once(
                    f"release_weights has freed these weights, so they stay as {method[0]} "
                    f"quantized them for {method[1]}; load the model again to change that"
                )
        elif self.measured is not None and copy.identity is None and not is_fake(weight):
            copy.identity = _identity(weight)
        return copy.tensors

    def mismatch(self, args: Sequence[Any]) -> str | None:
        """After a call: how the weight differs from the one that was measured, if it does."""
        copy = _copies[id(args[self.index])].get(self.key)
        if self.measured is None or copy is None or copy.identity is None:
            return None
        fingerprint, peak = copy.identity
        return self.measured.mismatch(self.name, fingerprint, peak if self.is_only else None)

    def _make(self, weight: Any) -> _Copy:
        if isinstance(weight, ReleasedWeight):
            kept: Any = fp8_copy(weight)
            kept = kept.mT if self.transposed else kept
            return _Copy(stamp(weight), Spec.of(weight), None, (kept.qdata, kept.scale))
        oriented = weight.mT if self.transposed else weight
        tensors = quantize_weight(oriented, self.config, self.chip, name=self.name)
        sample = None if isinstance(weight, Fp8Tensor) else _sample(weight)
        return _Copy(stamp(weight), Spec.of(weight), sample, tensors)

    def release(self, args: Sequence[Any]) -> None:
        weight = args[self.index]
        if not isinstance(weight, ReleasedWeight):
            limit = fp8_max(self.config, self.chip)
            data, scale = self(args)
            release(weight, data, scale, fp8_max=limit, transposed=self.transposed)
            _released[id(weight)] = (self.method, _copies[id(weight)][self.key].identity)
            _drop_copies(id(weight))


def _drop_all() -> None:
    _gathered.clear()
    for copies in _copies.values():
        copies.clear()


def forget_changed(weights: Iterable[DerivedWeight], args: Sequence[Any]) -> None:
    """Drop the copies whose weights no longer hold the sampled values. One host read."""
    known = [(args[w.index], _copies.get(id(args[w.index]), {}).get(w.key)) for w in weights]
    for weight, copy in known:
        if copy and copy.layout != Spec.of(weight):  # its samples cannot even be compared
            _drop_copies(id(weight))
    pairs = [
        (weight, copy.sample)
        for weight, copy in known
        if copy and copy.sample is not None and _copies[id(weight)] and not is_fake(weight)
    ]
    if pairs:
        changed = torch.stack([(sample != _sample(weight)).any() for weight, sample in pairs])
        for (weight, _), has_changed in zip(pairs, changed.tolist(), strict=True):
            if has_changed:
                _drop_copies(id(weight))
