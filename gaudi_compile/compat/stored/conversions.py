"""Lets a stored trace take the place of Dynamo's work on a frame. No public hook is so early."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.compat import tracing
from gaudi_compile.compat.identity import given_options, is_ours
from gaudi_compile.compat.patching import replaced
from gaudi_compile.compat.stored import guards, traces
from gaudi_compile.compat.stored.traces import StoredTrace, Witness
from gaudi_compile.compat.stored.values import Describer, Unaudited, digest


class Conversion:
    """One frame that Dynamo has been asked for."""

    def __init__(
        self, convert: Callable[[], Any], converter: Any, frame: Any, hooks: Any, state: Any
    ) -> None:
        self.convert, self._converter, self._frame = convert, converter, frame
        self._hooks, self._state = hooks, state
        self._describer, self._witness = Describer(), Witness()
        self.options = given_options(converter)
        self.name = f"{frame.f_code.co_name}()"
        self.models = tracing.modules_among(frame.f_locals)

    def group(self) -> str:
        """Equal for the frames whose traces are worth comparing."""
        code, kinds = self._frame.f_code, [type(model).__qualname__ for model in self.models]
        return digest(code.co_name, code.co_varnames, kinds)

    def context(self) -> dict[str, str]:
        if self._hooks.guard_filter_fn or self._converter._export:
            raise Unaudited("it is exported, or its guards are filtered")
        return {
            "the function's code": self._describer.code(self._frame.f_code),
            "fullgraph": str(self._converter._one_graph),
            **guards.ambient(),
        }

    def form(self) -> list[str]:
        """A rough look at the arguments, by which the likeliest trace is tried first."""
        weights = [(x.dtype, x.shape) for model in self.models for x in model.parameters()]
        return [digest(weights), *_forms("", dict(self._frame.f_locals), 3)]

    def watched(self) -> Callable[[], Any]:
        """Dynamo's own conversion, with all noted. Raises at once if a private name has moved."""
        from torch._dynamo import guards as dynamo_guards
        from torch._dynamo import symbolic_convert
        from torch._dynamo.symbolic_convert import InliningInstructionTranslator
        from torch._dynamo.variables import (
            BuiltinVariable,
            ConstDictVariable,
            UserDefinedObjectVariable,
            functions,
            nn_module,
        )

        build, witness = dynamo_guards.CheckFunctionManager.__init__, self._witness
        invoke, thread = functions.invoke_and_store_as_constant, threading.current_thread()
        inline = InliningInstructionTranslator.__init__
        get = ConstDictVariable.getitem_const_raise_exception_if_absent

        def build_and_note(manager: Any, code: Any, output: Any, *args: Any, **kwargs: Any) -> None:
            build(manager, code, output, *args, **kwargs)
            if code is self._frame.f_code and threading.current_thread() is thread:
                witness.note_if_possible(output)

        def invoke_and_note(tx: Any, function: Any, *rest: Any) -> Any:
            def noted(*args: object, **kwargs: object) -> object:
                witness.constant_calls.append(
                    (function, args, kwargs, x := function(*args, **kwargs))
                )
                return x

            return invoke(tx, noted, *rest)

        def get_guarded(variable: Any, tx: Any, key: Any) -> Any:
            """Dynamo does not guard a key that it finds absent, as in ``os.environ.get``."""
            if key not in variable:
                variable.install_dict_contains_guard(tx, [key])
            return get(variable, tx, key)

        def inline_and_note(tracer: Any, parent: Any, code: Any, *args: Any, **kwargs: Any) -> None:
            """Dynamo's own list leaves out a function that raises."""
            witness.codes[id(code)] = code
            inline(tracer, parent, code, *args, **kwargs)

        def unless_of_an_object(stock: Any) -> Any:
            def as_text(builtin: Any, tx: Any, x: Any) -> Any:
                if isinstance(x, UserDefinedObjectVariable) and x.source:
                    witness.fault = f"it makes text of {x.source.name}, which no guard describes"
                return stock(builtin, tx, x)

            return as_text

        patches = [
            # Dynamo takes the globals of Python's library to be constant, `os.environ` among them.
            (symbolic_convert, "is_stdlib", lambda _: False),
            (BuiltinVariable, "call_str", unless_of_an_object(BuiltinVariable.call_str)),
            (BuiltinVariable, "call_repr", unless_of_an_object(BuiltinVariable.call_repr)),
            (InliningInstructionTranslator, "__init__", inline_and_note),
            (dynamo_guards.CheckFunctionManager, "__init__", build_and_note),
            (functions, "invoke_and_store_as_constant", invoke_and_note),
            (nn_module, "invoke_and_store_as_constant", invoke_and_note),
            (ConstDictVariable, "getitem_const_raise_exception_if_absent", get_guarded),
        ]
        for owner, name, _ in patches:
            getattr(owner, name)

        def convert() -> Any:
            with ExitStack() as stack:
                for patch in patches:
                    stack.enter_context(replaced(*patch))
                return self.convert()

        return convert

    def take_apart(self, result: Any) -> tuple[StoredTrace, Callable[[object], object]]:
        return traces.take_apart(self._witness, result.guarded_code.code, self._frame)

    def restore(
        self, stored: StoredTrace, graph: Callable[[int, Callable[[], None]], Callable[..., object]]
    ) -> Any:
        """Raises ``Differs``. ``graph`` is given the function's number, and a way to retire it."""
        from torch._dynamo import convert_frame
        from torch._dynamo.eval_frame import _debug_get_cache_entry_list
        from torch._dynamo.types import GuardedCode, wrap_guarded_code

        frame = self._frame
        traces.compare(stored, frame, self._describer)
        traces.check_sizes(stored, frame)
        built = traces.rebuilt_guards(stored, frame, _debug_get_cache_entry_list(frame.f_code))
        number: Any = convert_frame.get_compile_id(self._state)
        run = graph(number.frame_id, functools.partial(built.invalidate, "its stored trace"))
        code = traces.bytecode(stored, frame, run)
        label = f"Torch-Compiled Region: {number}"
        return wrap_guarded_code(GuardedCode(code, built.guard_manager, number, label))


def _forms(path: str, value: object, depth: int) -> Iterator[str]:
    if isinstance(value, Tensor):
        yield f"{path} {value.dtype} {[min(size, 2) for size in value.shape]}"
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value[:4])
        for key, item in items if depth > -2 else ():
            if isinstance(key, str | int):
                yield from _forms(f"{path}.{key}", item, depth - 1)
    elif value is None or isinstance(value, bool):
        yield f"{path} {value}"
    elif depth >= 0 and not isinstance(value, torch.nn.Module | type) and not callable(value):
        state: Mapping[str, object] = getattr(value, "__dict__", {})
        yield from _forms(path, dict(state), depth)


def install(around: Callable[[Conversion], object]) -> None:
    """``around`` converts each frame of a call that has a ``cache_dir``."""
    from torch._dynamo.convert_frame import ConvertFrameAssert

    convert = ConvertFrameAssert.__call__

    @functools.wraps(convert)
    def convert_or_load(
        self: Any, frame: Any, entry: Any, hooks: Any, state: Any, **kw: Any
    ) -> Any:
        stock = functools.partial(convert, self, frame, entry, hooks, state, **kw)
        if not is_ours(self) or not given_options(self).get("cache_dir"):
            return stock()
        return around(Conversion(stock, self, frame, hooks, state))

    ConvertFrameAssert.__call__ = convert_or_load  # type: ignore[method-assign,assignment]
