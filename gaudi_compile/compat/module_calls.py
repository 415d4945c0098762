"""Sends the calls that uncompiled code makes to a model, or to any part of it, into Dynamo.

A method such as ``generate`` is ordinary Python, and calls whichever modules it likes. Each module
gets a switch in ``_compiled_call_impl``, the slot that ``Module.compile`` uses. The switch compiles
the call if the calling thread is inside a method of the compiled model, and is stock otherwise.
"""

from __future__ import annotations

import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from gaudi_compile.caches import CACHES
from gaudi_compile.compat import uncompiled
from gaudi_compile.compat.patching import replaced
from gaudi_compile.errors import GaudiCompileError

Path = tuple[str, ...]
Call = Callable[..., Any]
WeakModel = Callable[[], "CompiledModel | None"]
SLOT = "_compiled_call_impl"

lock = threading.RLock()  # a dropped generator releases its switches from the garbage collector


class _Thread(threading.local):
    scopes: tuple[Scope, ...] = ()
    is_in_dynamo = False
    takes_calls: Call | None = None  # of modules, in the place of Dynamo
    works_for: Scope | None = None  # whose method started this thread


_thread = _Thread()
# Each takes the model, the module, the arguments, the keywords and a function that makes the call.
AROUND_CALLS: list[Call] = []


def is_outermost() -> bool:
    """Whether this thread is neither in a compiled call nor in one that ``taken_by`` gave away."""
    return not _thread.is_in_dynamo and not _thread.takes_calls


@contextmanager
def taken_by(function: Call) -> Iterator[None]:
    """In the block, ``function(module, args, kwargs)`` makes each call that would be compiled."""
    with replaced(_thread, "takes_calls", function):
        yield


@contextmanager
def as_stock() -> Iterator[None]:
    """In the block, no switch compiles a call."""
    with replaced(_thread, "is_in_dynamo", True):
        yield


def call_stock(module: Module, args: Any, kwargs: Any) -> Any:
    """Past the module's own switch."""
    return module._call_impl(*args, **kwargs)


def _call(function: Call, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_part(module: Any, path: Path, is_forward: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Call the submodule at ``path`` of the whole model, ``module``.

    Dynamo names a module by how it was reached, so a part is reached from the whole model.
    """
    for name in path:
        module = getattr(module, name)
    return module.forward(*args, **kwargs) if is_forward else module(*args, **kwargs)


@functools.cache
def own_copy(function: Call, name: str, key: Hashable = None) -> Call:
    """``function`` with a code object of its own, for each name and key.

    Dynamo keeps graphs, limits and its decision to give up for each code object. Under each name it
    also notes which numbers have varied, and makes symbols of those.
    """
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__)


def _paths(root: Module) -> dict[int, Path]:
    return {id(m): tuple(name.split(".")) if name else () for name, m in root.named_modules()}


class CompiledModel:
    """A module, and the Dynamo context that it was compiled with."""

    def __init__(self, root: Module, context: Any) -> None:
        self.root, self.context = root, context
        self._in_dynamo: Call = context(_call)
        self._paths: dict[int, Path] = {}

    def weakly(self) -> WeakModel:
        """A getter for this object that does not keep the model alive.

        It works for as long as the module lives, even if the compiled wrapper is dropped at once.
        """
        alive, root, context = weakref.ref(self), weakref.ref(self.root), self.context

        def get() -> CompiledModel | None:
            module = root()
            return None if module is None else alive() or CompiledModel(module, context)

        return get

    def path(self, module: Module) -> Path | None:
        """The attribute names from the root to ``module``; ``None`` if it is not in the model.

        Parts may be moved at any time, so a remembered path is checked.
        """
        part: Module | None = self.root
        for name in self._paths.get(id(module), ()):
            part = part._modules.get(name) if part is not None else None
        if part is not module:
            self._paths = _paths(self.root)
        return () if module is self.root else self._paths.get(id(module))

    def call(self, module: Module, forward: Call | None, args: Any, kwargs: Any) -> Any:
        """Run ``module`` compiled, or only its ``forward`` if that is given."""
        path = self.path(module)
        if path is None:
            return (forward or module._call_impl)(*args, **kwargs)
        return self.around(
            module, functools.partial(self._call, module, path, forward), args, kwargs
        )

    def around(self, module: Module, call: Call, args: Any, kwargs: Any) -> Any:
        """Gives ``call(args, kwargs)``, where that is a compiled call of ``module``."""
        for each in AROUND_CALLS:
            call = functools.partial(each, self, module, call=call)
        return call(args, kwargs)

    def _call(
        self, module: Module, path: Path, forward: Call | None, args: Any, kwargs: Any
    ) -> Any:
        function = forward or module._call_impl
        if path or _is_torchs(type(module).forward):
            function = own_copy(
                call_part, ".".join(path) or type(module).__name__, type(module).__name__
            )
            args = (self.root, path, forward is not None, *args)
        return self.run(function, *args, **kwargs)

    def run(self, function: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Run a function that calls the model, compiled as the model is."""
        _thread.is_in_dynamo = True
        try:
            return self._in_dynamo(function, *args, **kwargs)
        except GaudiCompileError as error:
            if _thread.works_for:
                _thread.works_for.errors.append(error)
            raise
        finally:
            _thread.is_in_dynamo = False


@CACHES.memo(256)
def _is_torchs(forward: Call) -> bool:
    """Whether ``forward`` is in torch's own files, where Dynamo starts no trace."""
    return torch._dynamo.trace_rules.check(forward)


def _none() -> None:
    return None


class Switch:
    """Decides, at each call of a module, whether the call is compiled.

    It stays in the module's ``_compiled_call_impl`` from the first ``hold`` to the last
    ``release``.
    """

    def __init__(self, module: Module) -> None:
        self.module = weakref.ref(module)
        self.before: Call | None = vars(module).get(SLOT)
        self.holders = self.forward_holders = 0
        # These choose the model for a call that comes from no method.
        self.in_place: WeakModel = _none
        self.fetched: Callable[[Switch], CompiledModel | None] | None = None
        self.fetched_forward = False  # whether the fetch holds the module's `forward` too

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if not torch.compiler.is_dynamo_compiling() and not _thread.is_in_dynamo:
            model = self.model(module)
            if model is not None and _thread.takes_calls:
                return _thread.takes_calls(module, args, kwargs)
            if model is not None:
                return model.call(module, None, args, kwargs)
        return (self.before or module._call_impl)(*args, **kwargs)

    def model(self, module: Module) -> CompiledModel | None:
        for scope in _thread.scopes:
            if id(module) in scope.members:
                if not _thread.takes_calls:
                    scope.notice(module)
                return scope.model
        return self.in_place() or (fetched(self) if (fetched := self.fetched) else None)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of a module is uncompiled, as after ``Module.compile``."""
        return type(None), ()


@CACHES.memo(256)
def _switched_forward(stock: Call) -> Call:
    """Wrap a class's ``forward`` so that a direct call of it asks the module's switch too.

    The wrapper holds no module, so that it is stock on a copy, and one guard fits it at every call.
    """

    @functools.wraps(stock)
    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and is_outermost():
            switch: Any = vars(self).get(SLOT)
            is_direct = isinstance(switch, Switch) and not _is_called_by_its_module()
            if is_direct and (model := switch.model(self)):
                return model.call(self, types.MethodType(stock, self), args, kwargs)
        return stock(self, *args, **kwargs)

    forward.__name__ = "forward"  # a bound method is pickled by its name
    return forward


def _is_called_by_its_module() -> bool:
    """Whether ``forward`` was reached by calling its module, whose switch chose not to compile."""
    frame: Any = inspect.currentframe()
    return bool(frame.f_back.f_back.f_code.co_filename == Module._call_impl.__code__.co_filename)


def hold(module: Module, with_forward: bool = False) -> Switch:
    """Give a module a switch, or add a holder to the one that it has. ``release`` undoes this.

    ``with_forward`` also catches direct calls of ``forward``. Few modules get that, since Dynamo
    guards on an instance's own ``forward``.
    """
    with lock:
        state = vars(module)
        switch = state.get(SLOT)
        if not isinstance(switch, Switch):
            switch = state[SLOT] = Switch(module)
        switch.holders += 1
        if with_forward:
            switch.forward_holders += 1
            stock = inspect.getattr_static(module, "forward")
            if "forward" not in state and inspect.isfunction(stock):
                state["forward"] = types.MethodType(_switched_forward(stock), module)
        return switch


def release(switch: Switch, with_forward: bool = False) -> None:
    with lock:
        module = switch.module()
        state = {} if module is None else vars(module)
        switch.holders -= 1
        switch.forward_holders -= with_forward
        if with_forward and not switch.forward_holders:
            code = getattr(state.get("forward"), "__code__", None)
            if code is _switched_forward(_call).__code__:
                del state["forward"]
        if not switch.holders and state.get(SLOT) is switch:
            state[SLOT] = switch.before
            if switch.before is None:
                del state[SLOT]


def parts(root: Module, forwards: Collection[str] = ()) -> Iterable[tuple[Module, bool]]:
    """Each module, and whether it is the root or has one of the names in ``forwards``."""
    found, waiting = {id(root): (root, True)}, [root]
    while waiting:
        for name, child in waiting.pop()._modules.items():
            if child is not None and id(child) not in found:
                found[id(child)] = child, name in forwards
                waiting.append(child)
    return found.values()


class Scope:
    """One call of a method of a compiled model, with the threads and generators that it starts."""

    def __init__(self, model: CompiledModel, forwards: Collection[str] = ()) -> None:
        self.model = model
        self._parts = parts(model.root, forwards)
        self.members = {id(module) for module, _ in self._parts}
        self.errors: list[GaudiCompileError] = []  # of its threads
        self._noticed = {id(model.root)}

    @contextmanager
    def held(self) -> Iterator[None]:
        switches = [(hold(module, forward), forward) for module, forward in self._parts]
        try:
            yield
        finally:
            for switch, forward in switches:
                release(switch, forward)

    @contextmanager
    def entered(self, is_background: bool = False) -> Iterator[None]:
        before = _thread.scopes, _thread.works_for
        _thread.scopes = (self, *_thread.scopes)
        if is_background:
            _thread.works_for = self
        try:
            yield
        finally:
            _thread.scopes, _thread.works_for = before

    def notice(self, module: Module) -> None:
        """Report it if ``module`` is being called from an uncompiled ``forward`` of the model."""
        if id(module) in self._noticed:
            return
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            code = frame.f_code
            if code.co_name != "forward" or code.co_filename == __file__:
                continue
            owner = frame.f_locals.get("self")
            if id(owner) in self.members and not _is_torchs(type(owner).forward):  # type: ignore
                uncompiled.say(
                    self.model.context.callback,
                    f"forward() runs uncompiled between its submodules ({code.co_filename}:"
                    f"{frame.f_lineno}): call the module itself, and not its forward",
                )
                break
        self._noticed.add(id(module))


def current_scopes() -> tuple[Scope, ...]:
    return _thread.scopes


def install() -> None:
    from torch._dynamo.eval_frame import skip_code

    for function in (_call, Switch.__call__, _switched_forward(_call)):
        skip_code(function.__code__)
