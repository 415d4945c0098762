"""Learns from one call of a model how its arguments change from step to step.

Dynamo's bytecode stores a graph's results in the cache object. Steps that bypass Dynamo need to
know where, so the arguments' attributes are compared before and after a step that went through it.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.traced_frame import SizeTest, TracedFrame
from gaudi_compile.errors import StockStep
from gaudi_compile.ir import Size
from gaudi_compile.ir.plan import Plan
from gaudi_compile.ir.results import Output, Value
from gaudi_compile.ir.roles import Argument
from gaudi_compile.ir.symbols import plain_size
from gaudi_compile.quant.roles import QuantizedPast
from gaudi_compile.quant.tensor import Fp8Tensor

_DEPTH = 5  # as deep as a layer's entry in a cache within a cache


@dataclass(frozen=True)
class Place:
    holder: object
    name: str  # empty for an item of a list, or a part of a tensor
    value: object


def places_in(arguments: Mapping[str, object]) -> dict[str, Place]:
    """Everything that the arguments hold, by a path such as ``cache.layers[0].keys``."""

    def walk(path: str, place: Place, depth: int) -> Iterator[tuple[str, Place]]:
        yield path, place
        value = place.value
        if isinstance(value, Fp8Tensor):  # Dynamo guards the tensors within it too
            yield f"{path}.qdata", Place(value, "", value.qdata)
            yield f"{path}.scale", Place(value, "", value.scale)
        if not depth or isinstance(value, Tensor | torch.nn.Module | type):
            return
        if isinstance(value, list | tuple):
            for index, item in enumerate(value):
                yield from walk(f"{path}[{index}]", Place(value, "", item), depth - 1)
        elif hasattr(value, "__dict__"):
            for name, item in vars(value).items():
                yield from walk(f"{path}.{name}", Place(value, name, item), depth - 1)
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from walk(f"{path}[{key!r}]", Place(value, "", item), depth - 1)

    roots = (walk(name, Place(None, "", value), _DEPTH) for name, value in arguments.items())
    return dict(pair for root in roots for pair in root)


def _path(name: str, places: Mapping[str, Place]) -> str | None:
    """Dynamo's ``kwargs['cache'].layers`` is the path ``cache.layers``."""
    paths = (name, re.sub(r"^\w+\['(\w+)'\]", r"\1", name))
    return next((path for path in paths if path in places), None)


def _numbers(value: object) -> list[int]:
    if isinstance(value, Tensor):
        return [*value.shape, *value.stride()]
    assert isinstance(value, int)
    return [value]


@dataclass(frozen=True)
class _Motion:
    """The sizes and strides of an argument at the next step, and what each step adds to them."""

    start: Sequence[int]
    change: Sequence[int]

    @classmethod
    def of_entry(cls, old: object, new: object) -> _Motion:
        growth = _numbers(new)[2] - _numbers(old)[2]
        return cls(_numbers(new), [0, 0, growth, 0, 0, 0, 0, 0])


@dataclass(frozen=True)
class Seen:
    """The graph's call in a step that went through Dynamo."""

    args: Sequence[object]
    symbol_values: Sequence[int]
    results: Sequence[object]
    before: Mapping[str, Place]  # what the model's arguments held


class Carried:
    """Raises ``StockStep`` unless each step only appends to caches, and counts.

    ``growing`` is the model's argument, if any, that gains a column at each step.
    """

    def __init__(
        self,
        plan: Plan,
        frame: TracedFrame,
        seen: Seen,
        after: Mapping[str, Place],
        growing: str | None,
    ) -> None:
        self._entries: list[tuple[object, str, int]] = []  # with the place among the results
        self._counters: list[tuple[object, str, int]] = []  # with the value after the first step
        pasts = {slab.past: slab.returned.number for slab in plan.slabs}
        returned = {
            role.argument: n
            for role, n in pasts.items()
            if isinstance(role, Argument | QuantizedPast)
        }
        self.entry_arguments, before = set(returned), seen.before
        known = _read_inputs(frame, before)
        motions = self._learn(plan, seen, after, returned, known.counters)
        if growing and isinstance(mask := before[growing].value, Tensor):
            rows, columns = mask.shape
            motions[growing] = _Motion([rows, columns + 1, columns + 1, 1], [0, 1, 1, 0])
        guarded = known.guarded(frame, before, motions)

        given = dict(zip(frame.arguments, seen.args, strict=True))
        lines: list[tuple[int, int]] = []  # a value at the next step, and its change
        for name, path in guarded.inputs:
            if path in motions:
                lines += zip(motions[path].start, motions[path].change, strict=True)
            else:
                lines += [(n, 0) for n in _numbers(before[path].value if path else given[name])]
        places: dict[tuple[int, int], int] = {}
        self._holds = guarded.guards.of_shared(
            tuple(places.setdefault(line, len(places)) for line in lines)
        )
        self._lines = list(places)
        by_size = dict(zip(guarded.sizes, lines, strict=True))
        pairs = zip(plan.calling.symbols, seen.symbol_values, strict=True)
        self._symbols = [by_size.get(symbol, (value, 0)) for symbol, value in pairs]

    def _learn(
        self,
        plan: Plan,
        seen: Seen,
        after: Mapping[str, Place],
        returned: Mapping[int, int],
        counters: Mapping[str | None, Size],
    ) -> dict[str, _Motion]:
        """``returned`` gives the output that follows each argument that is a cache's entry."""
        results, before = plan.calling.results, seen.before
        places = {
            result.number: at for at, result in enumerate(results) if isinstance(result, Output)
        }
        pasts = {id(seen.args[index]): places.get(number) for index, number in returned.items()}
        counted = {result.value for result in results if isinstance(result, Value)}
        if before.keys() != after.keys():
            raise StockStep(f"a step adds or removes {min(before.keys() ^ after.keys())}")
        motions = {}
        for path, place in after.items():
            old, new = before[path].value, place.value
            if old is new or (type(old) is int and old == new):
                continue
            at = pasts.pop(id(old), None)
            is_counter = path in counters and counters[path] + 1 in counted
            if place.name and at is not None and new is seen.results[at]:
                self._entries.append((place.holder, place.name, at))
                motions[path] = _Motion.of_entry(old, new)
            elif isinstance(place.holder, Fp8Tensor) and new is place.holder.qdata:
                motions[path] = _Motion.of_entry(old, new)  # it is stored with its holder
            elif place.name and is_counter and isinstance(old, int) and new == old + 1:
                self._counters.append((place.holder, place.name, old + 1))
                motions[path] = _Motion([old + 1], [1])
            else:
                raise StockStep(f"a step changes {path} in a way that the loop cannot repeat")
        if pasts or len(returned) != len(plan.slabs):
            raise StockStep("a cache's new entry does not take the place of its old one")
        return motions

    def symbol_values(self, step: int) -> list[int] | None:
        """At a later step, counted from 1. ``None`` if Dynamo's graph does not hold there."""
        if not self._holds([start + (step - 1) * change for start, change in self._lines]):
            return None
        return [start + (step - 1) * change for start, change in self._symbols]

    def store(self, step: int, results: Sequence[object]) -> None:
        """Leave the arguments as that step would have, if it had gone through Dynamo."""
        for holder, name, at in self._entries:
            setattr(holder, name, results[at])
        for holder, name, first in self._counters:
            setattr(holder, name, first + step)


@dataclass(frozen=True)
class _Guarded:
    """The inputs whose sizes Dynamo's guards may test, by name and path, and those sizes."""

    inputs: Sequence[tuple[str, str | None]]
    sizes: Sequence[Size]
    guards: SizeTest


class _Inputs:
    """Where a frame's inputs are among the arguments. Every request would find the same."""

    def __init__(self, frame: TracedFrame, places: Mapping[str, Place]) -> None:
        self.held = set(places)
        self._paths = paths = {name: _path(name, places) for name in frame.inputs}
        self.counters = {
            paths[name]: plain_size(x.sizes[0])
            for name, x in frame.inputs.items()
            if not x.is_tensor
        }
        self._guarded: dict[frozenset[str], _Guarded] = {}  # by the paths that move

    def guarded(
        self, frame: TracedFrame, places: Mapping[str, Place], motions: Mapping[str, _Motion]
    ) -> _Guarded:
        if known := self._guarded.get(frozenset(motions)):
            return known
        _refuse_other_effects(frame, self._paths, places, motions)
        inputs: list[tuple[str, str | None]] = []
        traced: dict[int, Size] = {}  # by their places in the frame
        moving: set[int] = set()
        for name, seen in frame.inputs.items():
            sizes, path = dict(enumerate(seen.sizes, seen.first)), self._paths[name]
            is_given = path or name in frame.arguments
            if path in motions or (is_given and not all(type(n) is int for n in seen.sizes)):
                inputs.append((name, path))
                traced |= sizes
                moving.update(list(sizes)[seen.is_tensor :] if path in motions else ())  # no batch
        try:
            guards = frame.guards.on(list(traced), moving)
        except LookupError as guard:
            raise StockStep(f"{guard} tests a size that the loop cannot see") from None
        found = _Guarded(inputs, list(map(plain_size, traced.values())), guards)
        return self._guarded.setdefault(frozenset(motions), found)


_inputs = CACHES.add("size guards", weakref.WeakKeyDictionary[TracedFrame, _Inputs]())


def _read_inputs(frame: TracedFrame, places: Mapping[str, Place]) -> _Inputs:
    if frame not in _inputs or _inputs[frame].held != places.keys():
        _inputs[frame] = _Inputs(frame, places)
    return _inputs[frame]


def _refuse_other_effects(
    frame: TracedFrame,
    paths: Mapping[str, str | None],
    places: Mapping[str, Place],
    motions: Mapping[str, _Motion],
) -> None:
    for name in frame.changed:
        is_own_dict = any(other.startswith(f"{name}['") for other in frame.inputs if paths[other])
        if not is_own_dict and not _path(name, places):
            raise StockStep(f"each call of the model changes {name}")
    roots = {re.split(r"[.\[]", path)[0] for path in motions}
    for name, path in paths.items():
        if path is None and any(re.search(rf"\b{root}\b", name) for root in roots):
            raise StockStep(f"the model reads {name} in a way that the loop cannot follow")
