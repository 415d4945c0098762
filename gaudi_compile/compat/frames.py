"""Knows when Dynamo is tracing for this backend, and lifts its recompile limit meanwhile.

All transformers models enter through one wrapper function, so they share one limit of 8 graphs,
and past it calls run eagerly. No public hook scopes Dynamo's settings to one backend.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.torch_version import TorchVersion

from gaudi_compile.compat import uncompiled, untraceable
from gaudi_compile.compat.identity import is_ours
from gaudi_compile.compat.tracing import rare_collections
from gaudi_compile.report.events import warn_once

RECOMPILE_LIMIT = 256
_PAST_SELECTIONS = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
# By default its guards miss `weight.data = ...`, which is how `model.to` changes a dtype.
_MISSES_NEW_DATA = TorchVersion(torch.__version__) < "2.13"
_SKIPS_TENSOR_GUARDS = "skip_tensor_guards_with_matching_dict_tags"

BEFORE_TRACE: list[Callable[[], None]] = []

_state = threading.local()


def tracing_for_us() -> bool:
    return getattr(_state, "ours", False)


def is_merging() -> bool:
    return getattr(_state, "is_merging", False)


@contextmanager
def merging() -> Iterator[None]:
    """For a call that merges media into text. Its traces go on past a selection by a mask."""
    before, _state.is_merging = is_merging(), True
    try:
        yield
    finally:
        _state.is_merging = before


def install() -> None:
    from torch._dynamo import convert_frame
    from torch._dynamo.exc import TorchDynamoException

    convert = convert_frame.ConvertFrameAssert.__call__
    exceeds_limit = convert_frame.exceeds_recompile_limit

    @functools.wraps(convert)
    def convert_with_room(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(self):
            return convert(self, frame, *args, **kwargs)
        untraceable.warn_if_called_from(frame)
        for listener in BEFORE_TRACE:
            listener()
        config = torch._dynamo.config
        limits: dict[str, object] = {
            "recompile_limit": max(config.recompile_limit, RECOMPILE_LIMIT),
            "accumulated_recompile_limit": max(
                config.accumulated_recompile_limit, 4 * RECOMPILE_LIMIT
            ),
        }
        if hasattr(config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):
            limits["skip_fwd_side_effects_in_bwd_under_checkpoint"] = True  # we rerun no Python
        if getattr(config, "side_effect_replay_policy", None) == "info":
            limits["side_effect_replay_policy"] = "silent"  # it formats a stack for each, for a log
        if _MISSES_NEW_DATA and hasattr(config, _SKIPS_TENSOR_GUARDS):
            limits[_SKIPS_TENSOR_GUARDS] = False
        elif _MISSES_NEW_DATA:
            warn_once("this version of torch lacks a hook: a graph may miss `weight.data = ...`")
        before, _state.ours = tracing_for_us(), True
        try:
            with config.patch(limits), convert_frame.compile_lock, rare_collections():
                if is_merging():
                    # Code that cannot take a size that is unknown is traced again, with breaks.
                    with suppress(TorchDynamoException), config.patch(_PAST_SELECTIONS):
                        return convert(self, frame, *args, **kwargs)
                return convert(self, frame, *args, **kwargs)
        except Exception as error:
            uncompiled.note_failure(error)
            raise
        finally:
            _state.ours = before

    @functools.wraps(exceeds_limit)
    def exceeds_limit_aloud(*args: Any, **kwargs: Any) -> Any:
        exceeded, limit = exceeds_limit(*args, **kwargs)
        if exceeded and tracing_for_us():
            uncompiled.note_limit(limit)
        return exceeded, limit

    convert_frame.ConvertFrameAssert.__call__ = convert_with_room  # type: ignore[method-assign]
    convert_frame.exceeds_recompile_limit = exceeds_limit_aloud
