"""Stores a trace once its graph has run, and in a later process loads it in Dynamo's place."""

from __future__ import annotations

import functools
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import fx, nn

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.stored import conversions, guards
from gaudi_compile.compat.stored.conversions import Conversion
from gaudi_compile.compat.stored.traces import Differs, StoredTrace
from gaudi_compile.compat.stored.values import Unaudited, digest
from gaudi_compile.compiler.disk.entries import Made, folder_of, with_warnings
from gaudi_compile.compiler.disk.folder import Entry, Folder, Key
from gaudi_compile.compiler.disk.pickling import dumps
from gaudi_compile.errors import Unsupported
from gaudi_compile.options import Options
from gaudi_compile.quant.choice import NO_FP8
from gaudi_compile.report import events
from gaudi_compile.runtime import fallback
from gaudi_compile.runtime.graph import CompiledGraph, Traced, Version
from gaudi_compile.targets import attempt

WITHOUT = "cache_dir keeps no traces"


class _Thread(threading.local):
    graph: CompiledGraph | None = None


_latest = _Thread()
_retired = CACHES.add("retired traces", set[str]())  # a folder may be one that we cannot change


@dataclass(frozen=True)
class _Kept:
    """What is loaded only once the guards have passed."""

    traced: Traced
    versions: Mapping[tuple[str, ...], Version]
    dynamos_graph: bytes
    warnings: Sequence[str]


def install() -> None:
    conversions.install(_convert)


def note(graph: CompiledGraph) -> None:
    """The backend has made it, for the frame that is being converted."""
    _latest.graph = graph if graph.options.cache_dir else None


def _convert(conversion: Conversion) -> object:
    names = ("cache_dir", "cache_size_mb", "verify", "dump_dir")
    given = {name: conversion.options.get(name) for name in names}
    folder = folder_of(Options.parse(given | {"quant_config": NO_FP8}))
    if folder is None:
        return conversion.convert()
    key, fault = _audited(lambda: _key(conversion))
    found, reason = None, fault
    if key:
        found, reason = folder.find(key, functools.partial(_load, conversion))
    if found:
        return found
    watched, fault = _audited(conversion.watched) if key else (None, fault)
    _latest.graph = None
    result, warnings = with_warnings(watched or conversion.convert)
    graph, _latest.graph = _latest.graph, None
    if graph is None or not result.guarded_code:  # the frame does no work of its own
        return result
    events.cache_used("trace", conversion.name, "miss", reason)

    def pickled() -> tuple[bytes, str]:
        guards.check_calls(graph.module.graph)
        stored, renamed = conversion.take_apart(result)
        return dumps(stored, renamed), digest(
            stored.seen, stored.sizes.values(), stored.shape_guards
        )

    trace, fault = _audited(pickled) if watched else (None, fault)
    if key and trace:
        graph.once_settled = functools.partial(_store, folder, key, *trace, warnings)
    else:
        events.cache_used("trace", conversion.name, "not stored", fault)
    return result


def _key(conversion: Conversion) -> Key:
    context = conversion.context()
    # With fp8, a fragment's trace is for one module, since its name stands for a scale.
    context["the use of fp8"] = str(bool(Options.parse(conversion.options).quant_config))
    return Key("trace", conversion.name, conversion.group(), context, conversion.form())


def _audited(work: Callable[[], Made]) -> tuple[Made | None, str]:
    try:
        return work(), ""
    except Unaudited as reason:
        return None, str(reason)
    except pickle.PicklingError as error:
        return None, f"it holds something that cannot be pickled: {error}"
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        return None, _lacking(error)


def _lacking(error: Exception) -> str:
    reason = f"this version of torch lacks a hook ({error})"
    events.warn_once(f"{reason}: {WITHOUT}")
    return reason


def _store(
    folder: Folder,
    key: Key,
    trace: bytes,
    variant: str,
    warnings: Sequence[str],
    graph: CompiledGraph,
    fault: str,
) -> None:
    def pickled() -> bytes:
        plain = dumps((graph.module.graph, fallback.unsafe_calls(graph.module, graph.target)))
        return dumps(_Kept(graph.traced, graph.versions, plain, warnings))

    kept, fault = (None, fault) if fault else attempt(pickled)  # type: ignore[assignment]
    if kept:
        folder.store(key, variant, dumps((trace, kept)))
    else:
        events.cache_used(key.kind, key.name, "not stored", fault)


def _load(conversion: Conversion, entry: Entry) -> object:
    if entry.checksum in _retired:
        raise Differs("the stored trace could not serve a call")
    trace, kept = entry.value
    stored, fault = attempt(lambda: pickle.loads(trace))
    if not isinstance(stored, StoredTrace):
        raise Differs(f"an entry cannot be loaded: {fault}")

    def graph(function: int, retire: Callable[[], None]) -> Callable[..., object]:
        def retire_for_good() -> None:
            _retired.add(entry.checksum)
            entry.discard()
            retire()

        options, place = Options.parse(conversion.options), (function, conversion.models)
        return StoredGraph(pickle.loads(kept), options, place, retire_for_good).__call__

    try:
        return conversion.restore(stored, graph)
    except ImportError as error:
        raise Differs(f"it needs a module that is gone: {error}") from None
    except (AttributeError, TypeError) as error:
        raise Differs(_lacking(error)) from None


class StoredGraph(CompiledGraph):
    """It has no fake tensors, so a call that needs more than its capture is Dynamo's again."""

    def __init__(
        self,
        kept: _Kept,
        options: Options,
        place: tuple[int, Sequence[nn.Module]],
        retire: Callable[[], None],
    ) -> None:
        self._start(kept.traced, options, place)
        self.versions.update(kept.versions)
        self._dynamos_graph, self._retire = kept.dynamos_graph, retire
        for message in kept.warnings:
            events.warn_once(message)

    def _capture(self, floats: tuple[str, ...], args: Sequence[object]) -> Version:
        raise Unsupported("a Python float in it has changed")

    def _fall_back(self, reason: Unsupported) -> fallback.Call:
        self._retire()
        events.warn_once(
            f"one call runs op by op, and the next is traced anew, since a trace from cache_dir "
            f"cannot serve it: {reason}"
        )
        graph, unsafe = pickle.loads(self._dynamos_graph)
        module = fx.GraphModule(nn.Module(), graph)
        return fallback.with_safe_ops(module, self.target, unsafe).forward
