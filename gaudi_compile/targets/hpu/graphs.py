"""Captures a program in an ``HPUGraph`` and replays it. Gaudi has these in lazy mode only.

A replay reruns recorded ops on the recorded tensors. So inputs that vary are copied to fixed
buffers, results are copied out, and a capture is keyed by the identity of everything else: weights,
slabs and caches that the caller allocated. Their addresses would not do, since a lazy tensor gets
new memory when it is computed.
"""

from __future__ import annotations

import importlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.tensors import storage_id
from gaudi_compile.errors import ConfigError
from gaudi_compile.ir import Spec, origin, shape
from gaudi_compile.ir.nodes import is_mutation, is_random, specs
from gaudi_compile.options import Options
from gaudi_compile.report import events
from gaudi_compile.targets.hpu import chip, pool
from gaudi_compile.targets.launcher import Access, Launcher, Lease, Run, SameInputs

_LAZY_COLLECTIVES = "PT_HPU_ENABLE_LAZY_COLLECTIVES"
MOST_HOST_VALUES = 4  # each needs a capture; a program that sees more runs uncaptured

# One capture at a time, and one replay: a capture's buffers are shared by all who use it.
_lock = threading.RLock()
# By the program, how it uses its inputs, the ids of those that stay and the values of those
# on the host. The oldest comes first.
_Key = tuple[Run, str, tuple[int, ...], str]
_captures = CACHES.add("captures", OrderedDict[_Key, "_Capture"](), lambda: _drop_all())


class GraphLauncher(Launcher):
    """Replays every program or, with ``hpu_graphs="decode"``, those of decode steps."""

    reuses_slabs = True

    def __init__(self, options: Options, has_peers: bool) -> None:
        if has_peers and os.environ.get(_LAZY_COLLECTIVES, "").lower() not in ("1", "true"):
            raise ConfigError(
                f"HPU graphs across cards need {_LAZY_COLLECTIVES}=true; set it before the "
                "processes start, or pass hpu_graphs=False"
            )
        self._only_decode, self._most = options.hpu_graphs == "decode", options.max_graphs

    def launch(
        self, program: Run, graph: fx.Graph, access: Sequence[Access], is_decode: bool
    ) -> Run:
        if self._only_decode and not is_decode:
            return program
        return _replayed(program, graph, access, self._most)

    def slabs(self, wanted: Sequence[tuple[int, Spec]]) -> list[Lease]:
        return pool.acquire(wanted, _drop_captures_of)

    def views_of(self, lease: Lease) -> int:
        if not pool.use_counts_tell(lease.slab.device):
            return sum(view() is not None for view in lease.views)
        chip.flush()
        return super().views_of(lease) - pool.held_by_graphs[id(lease.slab)]


def _replayed(program: Run, graph: fx.Graph, access: Sequence[Access], most: int) -> Run:
    """``program``, run through HPU graphs unless it works on the CPU too.

    A replay keeps what was computed on the host when it was captured. That is right only for
    constants, and for single numbers that the call gives, whose values are then part of the key.
    """
    inputs = graph.find_nodes(op="placeholder")
    written = {node.args[0] for node in graph.nodes if is_mutation(node)}
    numbers = [n for n in inputs if _is_on_host(n) and not shape(n) and n not in written]
    changing: set[fx.Node] = set()
    for node in graph.nodes:
        is_input = node.op == "placeholder" and node not in numbers
        if is_input or is_random(node) or not changing.isdisjoint(node.all_input_nodes):
            changing.add(node)
            if _is_on_host(node):
                _warn_of_host_tensor(node)
                return program
    return Replayed(program, access, most, {inputs.index(node): node for node in numbers})


def _is_on_host(node: fx.Node) -> bool:
    return any(like.device.type == "cpu" for like in specs(node))


def _warn_of_host_tensor(node: fx.Node) -> None:
    place = origin(min(node.users) if node.op == "placeholder" else node).source
    events.warn_once(
        f"a program is not captured in an HPU graph, since a tensor on the CPU changes from call "
        f'to call ({place}); move that tensor to "hpu"'
    )


def _drop_all() -> None:
    for key in list(_captures):
        _drop(key)


def _drop_captures_of(slab: Tensor) -> None:
    for key, capture in list(_captures.items()):
        if any(slab is held for held in capture.slabs):
            _drop(key)


def _drop(key: _Key) -> None:
    with _lock:
        if (capture := _captures.pop(key, None)) is not None:
            capture.close()


class _Capture:
    def __init__(self, inputs: Sequence[Tensor], replayed: Replayed) -> None:
        hpu = importlib.import_module("habana_frameworks.torch.hpu")
        self.slabs = [inputs[position] for position in replayed.slabs]
        self.watchers: list[Any] = []
        before = list(map(pool.users, self.slabs))
        # Outside inference mode, so that a call from either mode can refresh the buffers.
        with torch.inference_mode(False), torch.no_grad():
            self.buffers = [inputs[position].clone() for position in replayed.varying]
            self._last = torch.empty(1, device="hpu")
        # Aliases: a recording of the weights themselves would keep a deleted model alive.
        recorded = [tensor.detach() for tensor in inputs]
        for position, buffer in zip(replayed.varying, self.buffers, strict=True):
            recorded[position] = buffer
        self.graph = hpu.HPUGraph()
        with hpu.graph(self.graph):
            self.outputs = replayed.program(recorded)
            self._last.zero_()  # a capture that has no ATen op replays nothing
        self.recorded, self._callers = recorded, replayed.callers
        self._placement = self._placement_of(inputs)
        self.held = {id(s): pool.users(s) - n for s, n in zip(self.slabs, before, strict=True)}
        pool.held_by_graphs.update(self.held)

    def _placement_of(self, inputs: Sequence[Tensor]) -> list[tuple[bool, object]]:
        return [
            (storage_id(inputs[p]) == storage_id(self.recorded[p]), inputs[p].storage_offset())
            for p in self._callers
        ]

    def is_stale(self, inputs: Sequence[Tensor]) -> bool:
        """Whether one of the caller's tensors has been pointed elsewhere, as ``.data =`` does."""
        return self._placement_of(inputs) != self._placement

    def close(self) -> None:
        for watcher in self.watchers:
            watcher.detach()
        self.graph.reset()
        self.recorded = self.outputs = []
        pool.held_by_graphs.subtract(self.held)
        for slab in self.held:
            if not pool.held_by_graphs[slab]:
                del pool.held_by_graphs[slab]


class Replayed:
    def __init__(
        self, program: Run, access: Sequence[Access], most: int, numbers: Mapping[int, fx.Node]
    ) -> None:
        def positions(*wanted: Access) -> list[int]:
            return [position for position, kind in enumerate(access) if kind in wanted]

        self.program, self.most = program, most
        self.slabs, self.varying = positions(Access.SLAB), positions(Access.READ, Access.UPDATED)
        self._fixed, self._updated = positions(Access.FIXED, Access.SLAB), positions(Access.UPDATED)
        self.callers = positions(Access.FIXED)
        self._numbers = numbers  # the inputs on the host, by position
        self._seen: set[str] = set()
        self._access = " ".join(kind.name for kind in access)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        known = inputs.ids if isinstance(inputs, SameInputs) else ()
        ids = known or tuple([id(inputs[position]) for position in self._fixed])
        if isinstance(inputs, SameInputs):
            inputs.ids = ids
        numbers = repr([inputs[position].item() for position in self._numbers])
        if numbers not in self._seen:
            if len(self._seen) == MOST_HOST_VALUES:
                _warn_of_host_tensor(next(iter(self._numbers.values())))
                return self.program(inputs)
            self._seen.add(numbers)
        key = (self.program, self._access, ids, numbers)
        with _lock:
            capture = _captures.get(key)
            if capture is None or (not known and capture.is_stale(inputs)):
                _drop(key)
                capture = self._capture(key, inputs)  # which also runs it
            else:
                _captures.move_to_end(key)
                for position, buffer in zip(self.varying, capture.buffers, strict=True):
                    buffer.copy_(inputs[position])
                capture.graph.replay()
                events.count_hpu_graph("replayed")
            for position in self._updated:
                inputs[position].copy_(capture.recorded[position])
            return [output.clone() for output in capture.outputs]

    def _capture(self, key: _Key, inputs: Sequence[Tensor]) -> _Capture:
        while len(_captures) >= self.most:
            _drop(next(iter(_captures)))
            events.count_hpu_graph("dropped")
            events.warn_once(
                f"more than max_graphs={self.most} HPU graphs are needed, so the least recently "
                "used is dropped and will be captured again"
            )
        events.count_hpu_graph("captured")
        if any(program is self.program for program, *_ in _captures):
            events.count_hpu_graph("captured_for_further_caches")
        capture = _captures[key] = _Capture(inputs, self)
        for position in self.callers:
            capture.watchers.append(weakref.finalize(inputs[position], _drop, key))
            capture.watchers[-1].atexit = False
        return capture
