"""Lets us act when Dynamo, tracing for this backend, is about to trace into a Python function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import Tensor
from torch.nn import Module

from gaudi_compile.compat.frames import tracing_for_us

Function = Callable[..., object]


def prepare_first_argument(
    is_wanted: Callable[[object], bool], prepare: Callable[[Any, Any], bool]
) -> None:
    """Call ``prepare(function, its first argument)`` for each function that ``is_wanted``.

    It returns whether it has changed that argument, and the trace then starts again.
    """
    from torch._dynamo.exc import RestartAnalysis
    from torch._dynamo.variables import UserFunctionVariable

    call = UserFunctionVariable.call_function

    @functools.wraps(call)
    def call_prepared(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        applies = tracing_for_us() and is_wanted(self.fn) and args and args[0].source
        if applies and prepare(self.fn, args[0].realize().value):
            tx.speculation_log.clear()
            raise RestartAnalysis(restart_reason="an argument was changed")
        return call(self, tx, args, kwargs)

    UserFunctionVariable.call_function = call_prepared  # type: ignore[method-assign]


def leave_out(is_wanted: Callable[[object], bool]) -> None:
    """Trace each call of a function that ``is_wanted`` as doing nothing and returning ``None``."""
    from torch._dynamo.variables import ConstantVariable, UserFunctionVariable

    call = UserFunctionVariable.call_function

    @functools.wraps(call)
    def call_unless_left_out(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if tracing_for_us() and is_wanted(self.fn):
            return ConstantVariable.create(None)
        return call(self, tx, args, kwargs)

    UserFunctionVariable.call_function = call_unless_left_out  # type: ignore[method-assign]


def substitute(
    is_wanted: Callable[[Function], bool],
    replacement_for: Callable[[Function, dict[str, Tensor], list[Module]], Function | None],
) -> None:
    """For each function that ``is_wanted``, trace what ``replacement_for`` gives instead.

    That is given the function, the call's tensors as fakes and by name, and the call's modules. A
    replacement is an attribute of its module.
    """
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables import (
        TensorVariable,
        UnspecializedNNModuleVariable,
        UserFunctionVariable,
        VariableTracker,
    )

    call = UserFunctionVariable.call_function

    @functools.wraps(call)
    def call_replacement(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if tracing_for_us() and is_wanted(self.fn):
            given = [*self.self_args(), *args]
            named = {**dict(zip(self.fn.__code__.co_varnames, given, strict=False)), **kwargs}
            tensors = {
                name: value.as_proxy().node.meta["example_value"]
                for name, value in named.items()
                if isinstance(value, TensorVariable)
            }
            modules: list[Any] = [
                x.value for x in named.values() if isinstance(x, UnspecializedNNModuleVariable)
            ]
            if found := replacement_for(self.fn, tensors, modules):
                source = AttrSource(tx.import_source(found.__module__), found.__name__)
                return VariableTracker.build(tx, found, source).call_function(tx, given, kwargs)
        return call(self, tx, args, kwargs)

    UserFunctionVariable.call_function = call_replacement  # type: ignore[method-assign]


def leave_numbers_unspelt(applies: Callable[[CodeType], bool]) -> None:
    """In such code, trace an f-string with "?" for each size. Spelling one would fix its value."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable

    spell = InstructionTranslatorBase._format_value

    @functools.wraps(spell)
    def spell_constants(self: Any, *args: Any) -> None:
        is_wanted = tracing_for_us() and applies(self.f_code)
        if is_wanted and isinstance(self.stack[-1].realize(), SymNodeVariable | TensorVariable):
            self.stack[-1] = ConstantVariable.create("?")
        else:
            spell(self, *args)

    InstructionTranslatorBase._format_value = spell_constants  # type: ignore[method-assign,assignment]
