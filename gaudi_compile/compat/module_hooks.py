"""Makes Dynamo notice a hook that is added to a module after the first call.

Dynamo does not guard on a module having no hooks. Its setting for that is process-wide and guards
six dicts for each module, where two are enough for inference.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from gaudi_compile.compat.frames import tracing_for_us
from gaudi_compile.compat.module_calls import SLOT

_MODULE_FILE = torch_module.__file__
_FORWARD = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD = ("_backward_hooks", "_backward_pre_hooks")
_WITH_KWARGS = {f"{name}_with_kwargs": name for name in _FORWARD}
IGNORED: list[Callable[[object], bool]] = []  # each recognises hooks that change no result


def _are_all_ignored(hooks: Collection[object]) -> bool:
    return bool(hooks) and all(any(ignores(hook) for ignores in IGNORED) for hook in hooks)


def _matters(module: torch.nn.Module, name: str) -> bool:
    if name in _WITH_KWARGS:
        return bool(getattr(module, _WITH_KWARGS[name]))
    return name in _FORWARD or (name in _BACKWARD and torch.is_grad_enabled())


def _guard_own_hooks() -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables import ConstantVariable, ConstDictVariable
    from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

    get = UnspecializedNNModuleVariable.var_getattr

    @functools.wraps(get)
    def get_guarded(self: Any, tx: Any, name: str) -> Any:
        if not tracing_for_us():
            return get(self, tx, name)
        if name == SLOT:  # a switch comes and goes, and within a trace it only passes the call on
            return ConstantVariable.create(None)
        if name == "_forward_hooks_always_called" and tx.f_code.co_filename == _MODULE_FILE:
            # A trace makes no use of it, but would be guarded on the ids of the hooks' handles.
            return ConstDictVariable({})
        if self.source and _matters(self.value, name):
            install_guard(AttrSource(self.source, name).make_guard(GuardBuilder.SEQUENCE_LENGTH))
            if name in _FORWARD and _are_all_ignored(getattr(self.value, name).values()):
                return ConstDictVariable({})
        return get(self, tx, name)

    UnspecializedNNModuleVariable.var_getattr = get_guarded  # type: ignore[method-assign]


def _guard_global_hooks() -> None:
    """Guard on global hooks as on a module's own: by number and order, not by handles' ids."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import ConstDictKeySource, DictGetItemSource
    from torch._dynamo.variables import ConstantVariable, ConstDictVariable
    from torch._dynamo.variables import NNModuleHooksDictVariable as HooksVariable
    from torch._dynamo.variables.builder import VariableBuilder

    build = VariableBuilder.__call__
    lists = {id(getattr(torch_module, f"_global{name}")) for name in (*_FORWARD, *_BACKWARD)}
    always_called = torch_module._global_forward_hooks_always_called

    @functools.wraps(build)
    def build_guarded(self: Any, value: Any) -> Any:
        if value is always_called and tracing_for_us():
            return ConstDictVariable({})
        if id(value) not in lists or not tracing_for_us():
            return build(self, value)
        source, hooks = self.source, {}
        install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        for index, (key, hook) in enumerate(value.items()):
            self.tx.output.guard_on_key_order.add(source)
            place = DictGetItemSource(source, ConstDictKeySource(source, index))
            hooks[ConstantVariable.create(key)] = VariableBuilder(self.tx, place)(hook)
        return HooksVariable(hooks, type(value), source=source)

    VariableBuilder.__call__ = build_guarded  # type: ignore[method-assign]


def install() -> None:
    _guard_own_hooks()
    _guard_global_hooks()


def count_forward_hooks(model: torch.nn.Module) -> int:
    return sum(len(module._forward_hooks) for module in model.modules())


def has_users_hooks(module: torch.nn.Module) -> bool:
    homes = (str(getattr(hook, "__module__", "")) for hook in hooks_run_by(module))
    return not all(home.startswith("transformers.") for home in homes)


def hooks_run_by(module: torch.nn.Module) -> list[object]:
    """The forward hooks that matter in a call of the module, the global ones among them."""
    found = [getattr(module, name) for name in _FORWARD]
    found += [getattr(torch_module, f"_global{name}") for name in _FORWARD]
    return [hook for hooks in found for hook in hooks.values() if not _are_all_ignored([hook])]
