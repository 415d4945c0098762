"""Runs a whole call as a tower, for a model that takes no features made beforehand.

Its ``forward`` is glue, and so is its merge. Its language model is one graph, as usual.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import nn
from torch.overrides import handle_torch_function

from gaudi_compile.compat.module_calls import CompiledModel
from gaudi_compile.integrations.media.tower import Tower
from gaudi_compile.report import events

REASON = "it runs its tower itself, so its merge is outside the programs"


def language_model_of(module: nn.Module) -> nn.Module | None:
    """``None`` if the layers of text are not in a module of their own."""
    getter = getattr(module, "get_decoder", None)
    found = getter() if getter else None
    return None if found is module or found is getattr(module, "base_model", None) else found


class Whole(Tower):
    """Nothing is put off from the language model on, so no call is repeated once it has begun."""

    def __init__(self, model: CompiledModel, language_model: nn.Module) -> None:
        super().__init__(model)
        self._language_model, self._has_merged = language_model, False

    def call_module(
        self, module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        self._has_merged |= module is self._language_model
        if self._has_merged:
            return handle_torch_function(self.call_now, (), module, (args, kwargs))
        if self._language_model in module.modules():
            events.glue_ran(".".join(self._model.path(module) or ()), REASON)
            return self.call_as_glue(module, args, kwargs)
        return super().call_module(module, args, kwargs)
