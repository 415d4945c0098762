"""Hooks into ``generate``: its decode loop, how long its cache will get, and its sampling.

The running call is found on the stack, so that every decoding method is served, a custom one too.
"""

from __future__ import annotations

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gaudi_compile.caches import CACHES
from gaudi_compile.compat import early_options
from gaudi_compile.compat.compiled_options import compiled_options
from gaudi_compile.compat.module_hooks import has_users_hooks
from gaudi_compile.compat.operators import script_as
from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.errors import StockStep
from gaudi_compile.integrations import serving, traffic
from gaudi_compile.integrations.decode_loop import CACHE_NAMES, DecodeLoop
from gaudi_compile.integrations.token_choice import TokenChoice, draw_on
from gaudi_compile.ir import Spec, aten
from gaudi_compile.options import Options
from gaudi_compile.report import events
from gaudi_compile.runtime import requests, slabs, states
from gaudi_compile.runtime.requests import Request
from gaudi_compile.targets import Target, target_for

_LIBRARY = "transformers.generation.utils"
_SAMPLE_TAKES = ("input_ids", "logits_processor", "stopping_criteria", "generation_config")


@dataclass
class _Served:
    """A call of ``generate`` that has run one of our programs."""

    target: Target
    request: Request
    max_length: int | None
    spares: dict[Spec, Tensor] = field(default_factory=dict)  # for reordering beams


# By the call's own copy of the settings.
_served = CACHES.add("requests", WeakIdKeyDictionary())


def install() -> None:
    requests.FINDERS.append(_find_request)
    early_options.ON_COMPILE.append(_hook_if_imported)
    _hook_if_imported()


def _hook_if_imported() -> None:
    if _LIBRARY in sys.modules:
        for hook, consequence in (
            (_hook_library, "generate runs its stock loop"),
            (serving.install, serving.WITHOUT),
        ):
            try:
                hook()
            except (AttributeError, ImportError) as error:
                events.warn_once(
                    f"this version of transformers lacks a hook ({error}): {consequence}"
                )


@functools.cache
def _hook_library() -> None:
    """``_sample`` is private. The public ``custom_generate`` would drop the caller's streamer."""
    from transformers import GenerationMixin
    from transformers.cache_utils import CacheLayerMixin

    sample, reorder = GenerationMixin._sample, CacheLayerMixin.reorder_cache
    expected = {*_SAMPLE_TAKES, "self", "synced_gpus", "streamer", "model_kwargs"}
    if inspect.signature(sample).parameters.keys() != expected or not GenerationMixin._prefill:
        raise AttributeError("_sample takes other arguments")

    @functools.wraps(sample)
    def sample_in_one_program(model: Any, /, *args: Any, **kwargs: Any) -> object:
        if (given := compiled_options(model)) is not None:
            arguments = inspect.signature(sample).bind(model, *args, **kwargs).arguments
            try:
                loop = _loop_for(model, arguments, Options.parse(**given))
            except StockStep as reason:
                events.stock_loop_ran(str(reason))
            else:
                return loop.run()
        return sample(model, *args, **kwargs)

    @functools.wraps(reorder)
    def reorder_in_place(layer: Any, beam_idx: Any) -> None:
        served = None if torch.compiler.is_compiling() else _running()
        if served and not served.request.is_callers_cache and layer.keys is not None:
            entries = [getattr(entry, "qdata", entry) for entry in (layer.keys, layer.values)]
            if slabs.reorder(entries, beam_idx.to(layer.keys.device), served.spares):
                return
        reorder(layer, beam_idx)

    GenerationMixin._sample = sample_in_one_program
    CacheLayerMixin.reorder_cache = reorder_in_place
    _hook_recurrent_layers()
    _hook_cross_caches()


def _hook_cross_caches() -> None:
    """All the beams of a row attend to the same source, so their order does not matter to it."""
    from transformers import EncoderDecoderCache, GenerationMixin

    reorder, search = (
        EncoderDecoderCache.reorder_cache,
        inspect.unwrap(GenerationMixin._beam_search),
    )

    @functools.wraps(reorder)
    def reorder_own_tokens(cache: Any, beam_idx: Tensor) -> None:
        served = None if torch.compiler.is_compiling() else _running()
        is_ours = served and not served.request.is_callers_cache
        if is_ours and sys._getframe(1).f_code is search.__code__:
            cache.self_attention_cache.reorder_cache(beam_idx)
        else:
            reorder(cache, beam_idx)

    EncoderDecoderCache.reorder_cache = reorder_own_tokens


def _hook_recurrent_layers() -> None:
    from transformers.cache_utils import LinearAttentionCacheLayerMixin as Layer

    reorder = Layer.reorder_cache

    @functools.wraps(reorder)
    def reorder_in_place(layer: Any, beam_idx: Any) -> None:
        served = None if torch.compiler.is_compiling() else _running()
        if served and not served.request.is_callers_cache:
            held = tree_leaves([layer.conv_states, layer.recurrent_states])
            rows = [state for state in held if state is not None]
            if states.are_in_slabs(rows) and all(len(x) == len(beam_idx) for x in rows):
                for state in rows:
                    order = beam_idx.to(state.device)
                    slabs.reorder_rows(state, order, served.spares, state.numel())
                return
        reorder(layer, beam_idx)

    Layer.reorder_cache = reorder_in_place


def _loop_for(model: Any, given: dict[str, Any], options: Options) -> DecodeLoop:
    if not options.decode_loop:
        raise StockStep("the option decode_loop is off")
    if requests.rehearses_stock_loop.get():
        raise StockStep("warm-up builds its programs too")
    if options.verify:
        raise StockStep("verify checks each call of the model")
    if given.get("synced_gpus"):
        raise StockStep("synced_gpus waits for the other ranks at each step")
    if model.device.type not in ("cpu", "hpu"):
        raise StockStep(f"the model is on {model.device}")
    ids, processors, criteria, settings = (given[name] for name in _SAMPLE_TAKES)
    choice, target = (
        TokenChoice(processors, criteria, settings),
        target_for({model.device}, options),
    )
    kwargs = given.get("model_kwargs", {})
    return DecodeLoop(model, ids, choice, settings, given.get("streamer"), kwargs, target)


def _generate_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "generate" and frame.f_globals.get("__name__") == _LIBRARY:
            return frame
    return None


def is_in_prefill() -> bool:
    """If the name has moved, warm-up only builds more programs than it needs."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code.co_name == "_prefill" for frame in frames)


def cache_of(result: Mapping[str, object]) -> dict[str, object]:
    """The argument with which ``generate`` goes on from its own result."""
    name = next(name for name in CACHE_NAMES if name in result)
    return {name: result[name]}


def _running() -> _Served | None:
    frame = _generate_frame()
    settings = frame.f_locals.get("generation_config") if frame else None
    return None if settings is None else _served.get(settings)


def _find_request(target: Target) -> Request | None:
    frame = _generate_frame()
    settings = frame.f_locals.get("generation_config") if frame else None
    if frame is None or settings is None:
        return None
    # An encoder runs before `generate` has worked out the length.
    if settings not in _served or _served[settings].max_length != settings.max_length:
        _served[settings] = _Served(target, _request_of(frame.f_locals), settings.max_length)
        if settings.do_sample and aten.multinomial.default in target.safe_ops:
            _redirect_sampling()
        if reason := _why_not_sampled(frame.f_locals):
            events.stock_loop_ran(reason)
    return _served[settings].request


def _request_of(names: dict[str, Any]) -> Request:
    model, settings, given = names["self"], names["generation_config"], names.get("kwargs")
    is_callers = given is None or any(given.get(name) is not None for name in CACHE_NAMES)
    is_callers = is_callers or any(map(_shows_cache_to_a_hook, model.modules()))
    # A graph that is only a part of the model cannot tell whether all the caches will fit.
    is_whole = any(compiled_options(part) is not None for part in (model, model.base_model))
    final = traffic.rows_to_reserve(model.config, settings.max_length or 0) if is_whole else 0
    hides_cache = not (is_callers or settings.return_dict_in_generate)
    return Request(final, hides_cache, is_callers, beams=settings.num_beams or 1)


def _shows_cache_to_a_hook(module: torch.nn.Module) -> bool:
    if not has_users_hooks(module):
        return False
    taken = inspect.signature(module.forward).parameters.values()
    return any(each.name in CACHE_NAMES or each.kind is each.VAR_KEYWORD for each in taken)


def _why_not_sampled(names: dict[str, Any]) -> str | None:
    from transformers import GenerationMixin

    mode = names["generation_config"].get_generation_mode(names.get("assistant_model")).value
    if mode not in ("greedy_search", "sample"):
        return f"{mode.replace('_', ' ')} chooses its tokens on the host"
    if compiled_options(names["self"]) is None:
        return "only a part of the model is compiled"
    if names.get("custom_generate") or type(names["self"])._sample is not GenerationMixin._sample:
        return "the model or the caller has a decoding function of its own"
    return None


@functools.cache
def _redirect_sampling() -> None:
    """The stock loops call ``torch.multinomial`` themselves, between our programs."""
    stock: Callable[..., Tensor] = torch.multinomial

    @functools.wraps(stock)
    def multinomial(*args: Any, **kwargs: Any) -> Tensor:
        served = None if torch.compiler.is_compiling() else _running()
        is_safe = served and aten.multinomial.default in served.target.safe_ops
        if (
            served
            and is_safe
            and args
            and args[0].device == served.target.device
            and "out" not in kwargs
        ):
            return draw_on(served.target, *args, **kwargs)
        return stock(*args, **kwargs)

    torch.multinomial = multinomial
    script_as(multinomial, "aten::multinomial")
