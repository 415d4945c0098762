"""Models that take images, video or audio beside their text. docs/media.md is the manual.

Such a model has a method for each kind of input, which runs its *tower* and gives *features*. Its
``forward`` then merges those into the text's embeddings.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable

import torch
from torch import nn

from gaudi_compile.compat import methods, module_calls
from gaudi_compile.compat.compiled_options import compiled_model
from gaudi_compile.integrations.media import checks, merge, packed, steps, tower
from gaudi_compile.report.events import warn_once

WITHOUT = "a model with images is compiled in fragments, and for each size of image"
_METHODS = [f"get_{kind}_features" for kind in ("image", "video", "audio")]


def install() -> None:
    methods.ON_MODULE.append(_prepare)
    module_calls.AROUND_CALLS.append(merge.around_call)
    checks.install()


def _prepare(root: nn.Module) -> bool:
    """Gives whether the model takes media. A dual encoder, such as CLIP, needs none of this."""
    if "transformers" not in sys.modules:
        return False
    kinds = {type(part) for part in root.modules()}
    found = [(kind, name) for kind in kinds for name in _METHODS if hasattr(kind, name)]
    found = [(kind, name) for kind, name in found if _writes_text(kind)]
    takes_media = bool(found) or any(_writes_text(kind) and _states_media(kind) for kind in kinds)
    try:
        if takes_media:
            steps.collector()
            packed.register()
    except (AttributeError, ImportError) as error:
        warn_once(f"this version of transformers lacks a hook ({error}): {WITHOUT}")
        return False
    for kind, name in found:
        if not hasattr(method := getattr(kind, name), "is_tower"):
            setattr(kind, name, _as_tower(method))
    return takes_media


def _states_media(kind: type[nn.Module]) -> bool:
    stated = getattr(kind, "input_modalities", ())
    return "image" in stated or "audio" in stated


def _writes_text(kind: type[nn.Module]) -> bool:
    return (
        hasattr(kind, "generate") or "inputs_embeds" in inspect.signature(kind.forward).parameters
    )


def _as_tower(stock: Callable[..., object]) -> Callable[..., object]:
    """``generate`` calls the method on a part of the model, so the hook is on that part's class."""

    @functools.wraps(stock)
    def method(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        is_ours = not torch.compiler.is_dynamo_compiling() and module_calls.is_outermost()
        model = compiled_model(self) if is_ours and not torch.is_grad_enabled() else None
        if model is None:
            return stock(self, *args, **kwargs)
        with packed.on_segments(self):
            return tower.Tower(model).run(functools.partial(stock, self, *args, **kwargs))

    vars(method)["is_tower"] = True
    return method
