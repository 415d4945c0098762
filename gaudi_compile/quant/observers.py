"""The process's running maxima, kept on the device until they are saved.

They belong to a ``dump_stats_path``, not to a model or a graph, and so outlive both.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from gaudi_compile import writable
from gaudi_compile.caches import CACHES
from gaudi_compile.distributed.rank import Rank, current_rank
from gaudi_compile.errors import ConfigError, GaudiCompileWarning
from gaudi_compile.quant import fingerprints, scales
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.measurements import Node, measurement_path, write_measurements
from gaudi_compile.quant.selection import plain_name
from gaudi_compile.quant.tensor import stamp
from gaudi_compile.report.events import warn_once

_INDEX_TYPES = {"inputs": int, "outputs": int, "params": str}
MOST_WEIGHTS = 1024  # sets of weights that are remembered under one name


def _rank(config: QuantConfig) -> Rank | None:
    """Several ranks never share a file: the last to write would erase the others' maxima."""
    rank = current_rank()
    several = rank is not None and rank.world_size > 1
    return rank if config.separate_measure_files or several else None


def check_writable(config: QuantConfig) -> None:
    """A place that cannot be written should fail now, not after the whole calibration run."""
    path, what = measurement_path(config, _rank(config)), f"{config.source}: dump_stats_path"
    writable.check_folder(path.parent, what)
    writable.check_file(path, what)


class _Store:
    def __init__(self, config: QuantConfig, rank: Rank | None) -> None:
        # The name is settled now, as the process group is usually gone by the time of exit.
        self.rank, self.path = rank, measurement_path(config, rank)
        self.maxima: dict[tuple[str, str, Any], torch.Tensor] = {}
        # By module: for each set of weights that it has run with, their shapes and samples.
        self.weights: dict[str, list[list[tuple[tuple[int, ...], torch.Tensor]]]] = {}
        self.sampled = WeakTensorKeyDictionary()  # the stamp at which each name last saw a weight
        self.unsaved = False
        check_writable(config)

    def _fingerprints(self) -> dict[str, list[fingerprints.Fingerprint]]:
        found, mixed = {}, []
        for name, sets in self.weights.items():
            distinct = {tuple(fingerprints.of(*each) for each in one): one for one in sets}
            sets[:] = distinct.values()
            found[name] = list(dict.fromkeys(each for one in distinct for each in one))
            first = next(iter(distinct))
            if not all(any(map(each.matches, first)) for each in found[name]):
                mixed.append(name)
        if mixed:
            warn_once(
                f"{self.path}: {mixed[0]!r} was measured with several different weights, so their "
                "ranges are mixed; give each model its own dump_stats_path"
            )
        self.sampled.clear()  # so that an edit through `.data` is in the next file
        return found

    def save(self) -> None:
        modules: dict[str, dict[str, dict[Any, float]]] = {}
        not_finite = set()
        for (name, field, index), tensor in self.maxima.items():
            name = plain_name(name)
            slots = modules.setdefault(name, {key: {} for key in _INDEX_TYPES})[field]
            for offset, amax in enumerate(tensor.cpu().reshape(-1).tolist()):
                slot = index if field == "params" else index + offset
                slots[slot] = max(amax, slots.get(slot, 0.0))
                if not math.isfinite(amax):
                    not_finite.add(name)
        nodes = {
            name: Node(_in_order(fields["inputs"]), _in_order(fields["outputs"]), fields["params"])
            for name, fields in modules.items()
            if name not in not_finite
        }
        write_measurements(self.path, nodes, self.rank, self._fingerprints())
        self.unsaved = False
        if not_finite:
            names = ", ".join(sorted(not_finite))
            message = f"{self.path}: left out the modules that saw NaN or infinity: {names}"
            warnings.warn(message, GaudiCompileWarning, stacklevel=3)


def _in_order(slots: dict[int, float]) -> tuple[float, ...]:
    return tuple(slots.get(index, 0.0) for index in range(max(slots, default=-1) + 1))


_stores: dict[tuple[str, Rank | None], _Store] = CACHES.keep("measurements", {})
_lock = threading.RLock()
_paused = ContextVar("measuring_paused", default=False)


def _store(config: QuantConfig) -> _Store:
    key = (config.dump_stats_path, _rank(config))
    if key not in _stores:
        _stores[key] = _Store(config, key[1])
        _save_at_exit()
    return _stores[key]


def has_unsaved(config: QuantConfig) -> bool:
    store = _stores.get((config.dump_stats_path, _rank(config)))
    return store is not None and store.unsaved


def observe_weights(config: QuantConfig, module_name: str, weights: Sequence[torch.Tensor]) -> None:
    """Note the weights that a module has just run with. They are read only if they are new."""
    if _paused.get():
        return
    with _lock:
        store, name = _store(config), plain_name(module_name)
        seen = [(store.sampled.setdefault(weight, {}), stamp(weight)) for weight in weights]
        if all(stamps.get(name) == now for stamps, now in seen):
            return
        sets = store.weights.setdefault(name, [])
        sets.append([(tuple(weight.shape), fingerprints.sample(weight)) for weight in weights])
        del sets[:-MOST_WEIGHTS]
        for weight in weights:
            if weight.ndim == 2:  # INC records nothing of experts' weights
                for rows in scales.in_pieces(weight.detach()):
                    observe(config, name, "params", "weight", rows.abs().amax())
        for stamps, now in seen:
            stamps[name] = now


def observe(
    config: QuantConfig, module_name: str, field: str, index: int | str, amax: torch.Tensor
) -> None:
    """Fold ``amax`` into a running maximum, without waiting for the device.

    ``field`` is "inputs" or "outputs", with a position, or "params", with a name. A vector (one
    value for each expert) fills the positions from ``index`` on. Positions that were skipped are
    saved as 0. ``amax`` is not kept, so its memory may be reused.
    """
    if not isinstance(index, _INDEX_TYPES.get(field, ())):
        raise ValueError(f"a module has no measurement {field}[{index!r}]")
    if _paused.get():
        return
    with _lock:
        store = _store(config)
        key = (module_name, field, index)
        old, new = store.maxima.get(key), amax.detach().float()
        if old is not None and old.numel() != new.numel():
            raise ConfigError(
                f"{store.path}: {module_name!r} was measured with {old.numel()} {field} and now "
                f"has {new.numel()}; give each model its own dump_stats_path"
            )
        # Never in place: a maximum that was made in inference mode cannot be updated outside it.
        store.maxima[key] = new.clone() if old is None else torch.maximum(old.to(new.device), new)
        store.unsaved = True


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Ignore this thread's observations inside the block, as warm-up needs."""
    token = _paused.set(True)
    try:
        yield
    finally:
        _paused.reset(token)


def save_measurements() -> list[Path]:
    """Write all that has been measured, and return the files. Measuring carries on from there."""
    with _lock:
        failures = []
        for store in _stores.values():
            try:
                store.save()
            except ConfigError as error:  # the other stores should still reach the disk
                failures.append(str(error))
        if failures:
            raise ConfigError("\n".join(failures))
        return [store.path for store in _stores.values()]


def finish(config: QuantConfig) -> Path:
    """Write one config's measurements, and forget them."""
    with _lock:
        store = _store(config)
        del _stores[config.dump_stats_path, store.rank]
        store.save()
        return store.path


def discard_measurements() -> None:
    """Forget every running maximum. Files that were saved stay."""
    with _lock:
        _stores.clear()


@functools.cache
def _save_at_exit() -> None:
    owner = os.getpid()

    @atexit.register
    def save() -> None:
        if os.getpid() != owner:  # a forked child holds a stale copy
            return
        for store in list(_stores.values()):
            try:
                if store.unsaved:
                    store.save()
            except ConfigError as error:
                print(f"gaudi_compile: measurements were lost: {error}", file=sys.stderr)
