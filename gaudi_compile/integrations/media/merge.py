"""Prepares a call that has media, so that the merge and the language model are one graph.

The towers run first, as they do in ``generate``. Their features are joined, so that the number of
images does not matter.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from gaudi_compile.caches import CACHES
from gaudi_compile.compat import frames, module_calls
from gaudi_compile.compat.module_calls import CompiledModel, Scope
from gaudi_compile.compat.module_hooks import hooks_run_by
from gaudi_compile.compat.tensors import with_varying_rows
from gaudi_compile.errors import Unmet
from gaudi_compile.integrations.decode_loop import CACHE_NAMES
from gaudi_compile.integrations.media import packed, whole
from gaudi_compile.integrations.media.tower import Tower
from gaudi_compile.report.events import warn_once

Arguments = dict[str, object]
FEATURES = "mm_encoder_outputs"
_PIXELS = {"pixel_values", "pixel_values_images", "pixel_values_videos", "image_patches"}
_SOUNDS = {"input_features", "input_values"}
_MEDIA = _PIXELS | _SOUNDS
_OF_THE_TOWER = ("last_hidden_state", "hidden_states", "attentions")
_ASKED_OF_ALL = ("output_hidden_states", "output_attentions")


@CACHES.memo(256)
def _parameters(function: Callable[..., object]) -> list[str]:
    found = inspect.signature(function).parameters.values()
    return [each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD][1:]


def around_call(
    model: CompiledModel,
    module: nn.Module,
    args: tuple[object, ...],
    kwargs: Arguments,
    call: Callable[[tuple[object, ...], Arguments], object],
) -> object:
    is_model = hasattr(module, "input_modalities") and module_calls.is_outermost()
    if not is_model or torch.is_grad_enabled():
        return call(args, kwargs)
    names = _parameters(type(module).forward)
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    has_media = given.get(FEATURES) or any(given.get(name) is not None for name in _MEDIA)
    if given.get("image_embeds") is not None and not has_media:
        return _merged(module, lambda: call(args, kwargs), args, kwargs)
    if not has_media or len(given) != len(args) + len(kwargs):
        return call(args, kwargs)
    if _is_encoder(model, module):
        with _all_switched(model, module):
            return Tower(model).run(functools.partial(module, *args, **kwargs))
    takes_features = FEATURES in names and _may_be_rearranged(module, given)
    writes_text = "input_ids" in names and ("inputs_embeds" in names or hasattr(module, "generate"))
    if writes_text and not takes_features and (text := whole.language_model_of(module)):
        with _all_switched(model, module):
            return whole.Whole(model, text).run(functools.partial(module, *args, **kwargs))
    if "inputs_embeds" not in names or not takes_features:
        return call(args, kwargs)
    base = cast(nn.Module, module.base_model)
    with _all_switched(model, module):
        features = _run_towers(base, given)
    joined = {kind: _joined(base, made) for kind, made in features.items()}
    result = _merged(module, lambda: call((), {**given, FEATURES: joined}), args, kwargs)
    for kind, made in features.items():
        if isinstance(result, MutableMapping) and f"{kind}_outputs" in result:
            result[f"{kind}_outputs"] = made
    return result


def _may_be_rearranged(module: nn.Module, given: Arguments) -> bool:
    """Whether we know all that the towers would be given, and nobody would see the change."""
    known = {*_parameters(type(module).forward), *_ASKED_OF_ALL, *CACHE_NAMES, "return_dict"}
    present = {name for name, value in given.items() if value is not None}
    has_other_keywords = present & _PIXELS and present - known
    is_dict = given["return_dict"] if "return_dict" in present else _returns_dicts(module)
    return bool(is_dict) and not (has_other_keywords or present & _SOUNDS or hooks_run_by(module))


def _returns_dicts(module: nn.Module) -> bool:
    return getattr(module.config, "return_dict", True)


def _merged(
    module: nn.Module, call: Callable[[], object], args: tuple[object, ...], kwargs: Arguments
) -> object:
    try:
        with frames.merging():
            return call()
    except Unmet as error:
        failure = str(error)
    with module_calls.as_stock():
        result = module(*args, **kwargs)  # for the model's own error; no layer has run yet
    warn_once(f"a prompt with media ran uncompiled: {failure}")
    return result


def _is_encoder(model: CompiledModel, module: nn.Module) -> bool:
    """Such as ``generate`` calls by itself."""
    is_part = module is not model.root and hasattr(model.root, "generate")
    stated = getattr(model.root, "get_encoder", None)
    if is_part and stated and getattr(model.root.config, "is_encoder_decoder", False):
        return module is stated() or _takes_no_cache(module)
    return is_part and _takes_no_cache(module)


def _takes_no_cache(module: nn.Module) -> bool:
    return not set(CACHE_NAMES) & set(_parameters(type(module).forward))


@contextmanager
def _all_switched(model: CompiledModel, module: nn.Module) -> Iterator[None]:
    scope = Scope(model)
    with scope.held(), scope.entered(), packed.on_segments(module):
        yield


def _call_by_name(
    owner: nn.Module, name: str, given: Mapping[str, object], **more: object
) -> object:
    cache = next((given[key] for key in CACHE_NAMES if given.get(key) is not None), None)
    keys = _parameters(getattr(type(owner), name))
    taken = {key: cache if key in CACHE_NAMES else given.get(key) for key in keys}
    return getattr(owner, name)(**taken | more)


def _run_towers(base: nn.Module, given: Arguments) -> dict[str, object]:
    """Takes the pixels out of ``given``, and puts in positions that need the images' sizes."""
    if given.get("position_ids") is None and hasattr(base, "compute_3d_position_ids"):
        like = given.get("inputs_embeds")
        if like is None:
            like = cast(Tensor, given["input_ids"]).unsqueeze(2)  # only its shape is read
        positions = _call_by_name(base, "compute_3d_position_ids", given, inputs_embeds=like)
        given["position_ids"] = positions
    if isinstance(made := given.get(FEATURES), Mapping):
        return dict(made)
    features = {}
    asked = {name: given[name] for name in _ASKED_OF_ALL if given.get(name)}
    for kind in ("image", "video"):
        if method := getattr(type(base), f"get_{kind}_features", None):
            own = {key: given[key] for key in _parameters(method) if given.get(key) is not None}
            if pixels := own.keys() & _PIXELS:
                features[kind] = method(base, **own, **asked, return_dict=True)
                given.update(dict.fromkeys(pixels))
    return features


@CACHES.memo(64)
def _scatters_rows(kind: type[nn.Module]) -> bool:
    """Whether ``forward``, or a method that it calls, merges rows without counting the images."""

    def names_in(method: str) -> tuple[str, ...]:
        found = inspect.getattr_static(kind, method, None)
        return inspect.unwrap(found).__code__.co_names if inspect.isfunction(found) else ()

    methods = map(names_in, ("forward", *names_in("forward")))
    return any("masked_scatter" in names and "len" not in names for names in methods)


def _joined(base: nn.Module, made: object) -> object:
    """In the form that transformers gives a chunk of a prompt: all the rows, as of one image."""
    if not _scatters_rows(type(base)) or not isinstance(made, Mapping):
        return made
    main = "pooler_output" if "pooler_output" in made else "last_hidden_state"
    # Dynamo would guard on the sizes of these, though nothing reads them.
    kept = {name: x for name, x in made.items() if name not in _OF_THE_TOWER}
    kept |= {name: with_varying_rows(x) for name, x in kept.items() if getattr(x, "ndim", 0) == 1}
    joined = {**kept, main: _rows(made.get(main))}
    if (layers := made.get("deepstack_features")) and isinstance(layers[0], list | tuple):
        joined["deepstack_features"] = list(map(_rows, layers))
    return type(made)(**joined)


def _rows(features: object) -> object:
    if isinstance(features, Tensor):
        rows = features.reshape(-1, features.shape[-1]).detach()
        return with_varying_rows(rows) if features.ndim == 2 else rows[None].detach()
    if isinstance(features, list | tuple) and all(isinstance(x, Tensor) for x in features):
        return [with_varying_rows(torch.cat([x.reshape(-1, x.shape[-1]) for x in features]))]
    return features
