"""Makes every method of a compiled module, such as ``generate``, run its model compiled.

The wrapper that ``torch.compile`` returns hands methods to the original model, which then calls its
own uncompiled modules, and ``Module.compile`` covers only a call of the whole model. The hooks are
on Dynamo's classes because the entry point may load this package while either is already running.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

import torch
from torch.nn import Module

from gaudi_compile.compat import bytecode, fetched_parts, module_calls, threads, uncompiled
from gaudi_compile.compat.identity import is_ours
from gaudi_compile.compat.module_calls import Call, CompiledModel, Scope

_MODEL = "_gaudi_model"
# Each is told of a module that is compiled. It gives whether calls must go through AROUND_CALLS.
ON_MODULE: list[Callable[[Module], bool]] = []


def _resumed(scope: Scope, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Wrap the generator ``steps`` so that it is inside the scope while it runs, and only then."""
    resume: Call = steps.send
    value = None
    with scope.held():
        while True:
            try:
                with scope.entered():
                    item = resume(value)
            except StopIteration as stop:
                _raise_for_threads(scope)
                return stop.value
            try:
                resume, value = steps.send, (yield item)
            except GeneratorExit:
                with scope.entered():
                    steps.close()
                raise
            except BaseException as error:  # noqa: BLE001  (thrown on into the generator)
                resume, value = steps.throw, error


@types.coroutine
def _awaitable(scope: Scope, work: Awaitable[Any]) -> Generator[Any, Any, Any]:
    return (yield from _resumed(scope, work.__await__()))


async def _awaited(scope: Scope, work: Awaitable[Any]) -> Any:
    return await _awaitable(scope, work)


async def _streamed(scope: Scope, items: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
    async with contextlib.aclosing(items):
        value = None
        with contextlib.suppress(StopAsyncIteration):
            while True:
                value = yield await _awaitable(scope, items.asend(value))


def _raise_for_threads(scope: Scope) -> None:
    """Raise an error of ours from a thread that the method started.

    A library may only log what its thread raised, and return nothing.
    """
    if scope.errors:
        raise scope.errors.pop()


def _still_compiled(scope: Scope, result: Any) -> Any:
    """Keep the model compiled for a result that does its work later, such as a generator."""
    if inspect.isgenerator(result) and inspect.getgeneratorstate(result) == inspect.GEN_CREATED:
        return _resumed(scope, result)
    if inspect.iscoroutine(result):
        return _awaited(scope, result)
    if inspect.isasyncgen(result):
        return _streamed(scope, result)
    if isinstance(result, contextlib._GeneratorContextManager):
        result.gen = _resumed(scope, result.gen)
    elif not isinstance(result, Module):
        threads.follow(result, scope)
    return result


def _compiled_method(model: CompiledModel, method: Call) -> Call:
    code = getattr(inspect.unwrap(method), "__code__", None)
    owner = getattr(method, "__self__", None)

    def run(function: Call, args: Any, kwargs: Any) -> Any:
        if code and isinstance(owner, Module) and (found := bytecode.model_work(code, owner)):
            helper, line = found
            uncompiled.say(
                model.context.callback,
                f"{helper.co_name}() applies a weight or attends outside any module's forward, so "
                f"that runs uncompiled ({helper.co_filename}:{line}); compile the method itself",
            )
        scope = Scope(model, bytecode.owners_of_forward(code))
        with scope.held(), scope.entered():
            result = function(*args, **kwargs)
        _raise_for_threads(scope)
        if isinstance(result, Module) and id(result) in scope.members:
            fetched_parts.expect_call(model, result)
        return _still_compiled(scope, result)

    function = method.__func__ if inspect.ismethod(method) else method
    compiled = functools.wraps(function)(lambda *args, **kwargs: run(function, args, kwargs))
    return types.MethodType(compiled, owner) if inspect.ismethod(method) else compiled


def _is_method(root: Module, name: str, value: Any) -> bool:
    if inspect.ismethod(value):
        return isinstance(value.__self__, Module) and not name.startswith("__")
    is_patch = name in vars(root) and hasattr(type(root), name)
    return is_patch and isinstance(value, types.FunctionType | functools.partial)


def _property_that_uses_a_part(root: Module, name: str) -> Call | None:
    getter = getattr(getattr(type(root), name, None), "fget", None)
    names = getattr(getattr(getter, "__code__", None), "co_names", ())
    return getter if any(part in root._modules for part in names) else None


def _announce(root: Module) -> bool:
    return any([listener(root) for listener in ON_MODULE])


def _with_around_calls(model: CompiledModel, forward: Call) -> Call:
    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not module_calls.is_outermost():
            return forward(*args, **kwargs)
        return model.around(model.root, lambda given, named: forward(*given, **named), args, kwargs)

    return call


def _compile_in_place(root: Module, context: Any) -> Call:
    """Do ``Module.compile`` for this backend: give every module a switch, and return the root's.

    The switches are never released. Those of the parts do nothing once the root's is replaced.
    """
    model = CompiledModel(root, context)
    _announce(root)
    alive = weakref.ref(model)
    forwards = {
        name
        for kind in type(root).__mro__
        for member in vars(kind).values()
        if inspect.isfunction(member) and member.__name__ != "forward"
        for name in bytecode.owners_of_forward(getattr(inspect.unwrap(member), "__code__", None))
    }
    vars(root).pop(module_calls.SLOT, None)
    for module, with_forward in module_calls.parts(root, forwards):
        module_calls.hold(module, with_forward).in_place = alive
    switch: module_calls.Switch = vars(root)[module_calls.SLOT]
    switch.in_place = lambda: model
    return switch


def install() -> None:
    from torch._dynamo.eval_frame import OptimizeContext, OptimizedModule

    module_calls.install()
    get, wrap = OptimizedModule.__getattr__, OptimizeContext.__call__
    initialize = OptimizedModule._initialize

    @functools.wraps(get)
    def get_compiled(self: Any, name: str) -> Any:
        state = vars(self)
        if name == "_orig_mod" or not is_ours(getattr(state.get("dynamo_ctx"), "callback", None)):
            return get(self, name)
        root = get(self, "_orig_mod")
        if _MODEL not in state or state[_MODEL].root is not root:
            state[_MODEL] = CompiledModel(root, self.dynamo_ctx)
        if getter := _property_that_uses_a_part(root, name):
            return _compiled_method(state[_MODEL], types.MethodType(getter, root))()
        value = get(self, name)
        if isinstance(value, Module):
            fetched_parts.expect_call(state[_MODEL], value)
        return _compiled_method(state[_MODEL], value) if _is_method(root, name, value) else value

    @functools.wraps(wrap)
    def wrap_with_parts(self: Any, function: Any) -> Any:
        root = getattr(function, "__self__", None) if inspect.ismethod(function) else None
        if isinstance(root, Module) and function == root._call_impl and is_ours(self.callback):
            return _compile_in_place(root, self)
        return wrap(self, function)

    @functools.wraps(initialize)
    def initialize_with_listeners(self: Any) -> None:
        initialize(self)
        if is_ours(getattr(self.dynamo_ctx, "callback", None)) and _announce(self._orig_mod):
            model = CompiledModel(self._orig_mod, self.dynamo_ctx)
            self.forward = _with_around_calls(model, self.forward)

    OptimizedModule._initialize = initialize_with_listeners  # type: ignore[method-assign]
    OptimizedModule.__getattr__ = get_compiled  # type: ignore[method-assign]
    OptimizeContext.__call__ = wrap_with_parts  # type: ignore[method-assign,assignment]
