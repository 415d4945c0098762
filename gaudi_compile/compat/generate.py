"""Makes ``torch.compile(model, backend="gaudi").generate()`` run compiled.

The wrapper that ``torch.compile`` returns hands ``generate`` to the original model, which then
calls its own uncompiled ``forward``. For the length of that call we compile the model in place, as
``model.compile()`` would, for the calling thread only. The hook is on the wrapper's class because
the entry point may load this package while ``torch.compile`` is already running.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gaudi_compile.compat.identity import is_ours

_lock = threading.Lock()


class _CallPerThread:
    """Stands in for a module's compiled call while any thread is inside ``generate``."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.before = module._compiled_call_impl
        self.otherwise = self.before or module._call_impl
        self.calls: dict[int, Callable[..., Any]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.calls.get(threading.get_ident(), self.otherwise)(*args, **kwargs)


@contextmanager
def _compiled_in_place(module: Any, call: Callable[..., Any]) -> Iterator[None]:
    thread = threading.get_ident()
    with _lock:
        if not isinstance(module._compiled_call_impl, _CallPerThread):
            module._compiled_call_impl = _CallPerThread(module)
        switch = module._compiled_call_impl
        outermost = switch.calls.setdefault(thread, call) is call
    try:
        yield
    finally:
        with _lock:
            if outermost:
                del switch.calls[thread]
            if not switch.calls:
                module._compiled_call_impl = switch.before


def _generators(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules that ``generate`` may end up calling: an adapter passes it on to its base."""
    found = [module] if hasattr(type(module), "generate") else []
    if not found or not hasattr(type(module), "_sample"):
        found += [inner for child in module.children() for inner in _generators(child)]
    return found


def _compiled_generate(wrapper: Any, generate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(generate)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for module in _generators(wrapper._orig_mod):
                call = wrapper.dynamo_ctx(module._call_impl)
                stack.enter_context(_compiled_in_place(module, call))
            return generate(*args, **kwargs)

    return compiled


def install() -> None:
    from torch._dynamo.eval_frame import OptimizedModule

    get = OptimizedModule.__getattr__

    @functools.wraps(get)
    def get_compiled(self: Any, name: str) -> Any:
        value = get(self, name)
        if name == "generate" and is_ours(getattr(self.dynamo_ctx, "callback", None)):
            return _compiled_generate(self, value)
        return value

    OptimizedModule.__getattr__ = get_compiled  # type: ignore[method-assign]
