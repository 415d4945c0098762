"""Reads the options that a model was compiled with from the wrappers that Dynamo made for it."""

from __future__ import annotations

import inspect
from typing import Any

from gaudi_compile.compat.identity import innermost, is_ours
from gaudi_compile.compat.module_calls import CompiledModel, Switch, current_scopes


def compiled_options(model: Any) -> dict[str, Any] | None:
    """The ``options`` and ``mode`` that were given to ``torch.compile``.

    ``None`` if ``model`` was not compiled with this backend, in any of torch's three ways.
    """
    return next((_given(context) for _, context in _compiled_as(model)), None)


def compiled_model(model: Any) -> CompiledModel | None:
    """The whole that was compiled with this backend, if ``model`` is that or a part of it."""
    return next((CompiledModel(root, context) for root, context in _compiled_as(model)), None)


def options_of(model: CompiledModel) -> dict[str, Any]:
    return _given(model.context)


def _given(context: Any) -> dict[str, Any]:
    return {"options": None, **getattr(innermost(context.callback), "kwargs", {})}


def _compiled_as(model: Any) -> list[tuple[Any, Any]]:
    """Each module that was compiled, with its Dynamo context."""
    found = [(vars(model).get("_modules", {}).get("_orig_mod"), vars(model).get("dynamo_ctx"))]
    wholes = [scope.model for scope in current_scopes() if id(model) in scope.members]
    found += [(whole.root, whole.context) for whole in wholes]
    forward = vars(model).get("forward", getattr(type(model), "forward", None))
    for call in (getattr(model, "_compiled_call_impl", None), forward):
        if isinstance(call, Switch) and (whole := call.in_place()):
            found.append((whole.root, whole.context))
        elif inspect.isfunction(call) and hasattr(call, "_torchdynamo_orig_callable"):
            found.append((model, inspect.getclosurevars(call).nonlocals.get("self")))
    return [pair for pair in found if is_ours(innermost(getattr(pair[1], "callback", None)))]
