"""Warns wherever Dynamo leaves code uncompiled for this backend, or raises under ``strict``.

Dynamo gives up on a whole function after a graph break in a loop, at its recompile limit and, with
``suppress_errors``, on any error. It gives up on the rest of one after a break in a ``try`` block.
A backend is told of none of these, nor of a break that no graph comes before.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from traceback import FrameSummary
from types import CodeType
from typing import Any

import torch

from gaudi_compile.compat import bytecode, untraceable
from gaudi_compile.compat.identity import given_options, is_ours
from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.report.events import warn_once

_PLUMBING = tuple(os.path.join(os.path.dirname(file), "") for file in (__file__, torch.__file__))
_LAYERS = os.path.join(os.path.dirname(torch.nn.modules.__file__), "")
_RESUMED = "torch_dynamo_resume_in_"
_GIVEN_UP = "gaudi_compile"


@dataclass
class _Trace:
    """What was seen while Dynamo worked on one frame."""

    failure: Exception | None = None
    limit: str | None = None
    last_break: str = "a graph break"
    breaks: list[str] = field(default_factory=list)  # that end no graph
    uncompiled: list[str] = field(default_factory=list)


class _Thread(threading.local):
    trace: _Trace | None = None


_thread = _Thread()


def say(backend: object, message: str) -> None:
    """Warn that tensor work is about to run uncompiled, or raise under ``strict``."""
    if given_options(backend).get("strict"):
        raise GaudiCompileError(f"{message} (strict=True makes this an error)") from None
    warn_once(message)


def note_failure(error: Exception) -> None:
    if _thread.trace:
        _thread.trace.failure = error


def note_limit(limit: str) -> None:
    if _thread.trace:
        _thread.trace.limit = limit


def _name(code: CodeType) -> str:
    name = code.co_name
    return name.removeprefix(_RESUMED).rpartition("_at_")[0] if name.startswith(_RESUMED) else name


def _cause(reason: object, stack: Iterable[FrameSummary]) -> str:
    frames = [frame for frame in stack if not frame.filename.startswith(_PLUMBING)]
    where = "".join(f" ({frame.filename}:{frame.lineno})" for frame in frames[-1:])
    return f"{reason}".strip().partition("\n")[0] + where


def _has_tensor(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return any(isinstance(item, torch.Tensor) for item in items)
    return isinstance(value, torch.Tensor)


def _work(code: CodeType, variables: Mapping[str, object], from_line: int = 0) -> str | None:
    """The ``file:line`` where a function itself computes with tensors, if it does.

    What it calls does not count, since that is compiled separately.
    """
    from torch._dynamo.resume_execution import ContinueExecutionCache

    if code.co_filename.startswith(_PLUMBING) and not code.co_filename.startswith(_LAYERS):
        return None
    tensors = {name for name, value in variables.items() if _has_tensor(value)}
    if resumed := ContinueExecutionCache.generated_code_metadata.get(code):
        code, last_break = resumed.code, int(code.co_name.rpartition("_at_")[2])
        from_line = max(from_line, last_break + 1)
        if any(name.startswith("___stack") for name in tensors):  # what the breaking call returned
            tensors |= bytecode.assigned_at(code, last_break)
    line = bytecode.tensor_work(code, tensors, from_line)
    return f"{code.co_filename}:{line}" if line else None


def _why_given_up(frame: Any, trace: _Trace) -> str | None:
    """The message for a frame with no graph, if tensor work is lost by that."""
    code, error = frame.f_code, trace.failure
    if trace.limit:
        return (
            f"{_name(code)}() ({code.co_filename}:{code.co_firstlineno}) reached Dynamo's "
            f"{trace.limit}, so calls that match none of its graphs run uncompiled; "
            'TORCH_LOGS="recompiles" shows what keeps changing'
        )
    if error is None:
        return None
    if known := untraceable.called_from(frame):
        return known.warning
    cause = _cause(error, getattr(error, "real_stack", None) or ())
    if where := _work(code, frame.f_locals):
        return f"{_name(code)}() runs uncompiled ({where}), since Dynamo gave up on it: {cause}"
    if not code.co_flags & inspect.CO_GENERATOR:
        trace.breaks.append(cause)
    return None


def _is_torchs_layer(frame: Any) -> bool:
    """Whether the frame is the ``forward`` of one of torch's own layers, such as ``Linear``.

    Dynamo would not trace one when uncompiled code calls it.
    """
    code = frame.f_code
    if code.co_name != "forward" or not code.co_filename.startswith(_LAYERS):
        return False
    return not isinstance(frame.f_locals.get("self"), torch.nn.Sequential)


def _why_switched_off() -> str | None:
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    for mode in _get_current_dispatch_mode_stack():
        if not mode.is_infra_mode() and not mode.ignore_compile_internals():
            return f"Dynamo does not trace under the dispatch mode {type(mode).__name__}"
    return None


def _watch_frames() -> None:
    from torch._dynamo.code_context import code_context
    from torch._dynamo.convert_frame import CatchErrorsWrapper, compile_lock

    convert = CatchErrorsWrapper.__call__

    def convert_any(self: Any, frame: Any, entry: Any, state: Any) -> tuple[Any, str | None]:
        code, trace = frame.f_code, _Trace()
        if cause := _why_switched_off():
            result, where = convert(self, frame, entry, state), _work(code, frame.f_locals)
            message = where and f"{_name(code)}() runs uncompiled ({where}): {cause}"
            return dataclasses.replace(result, apply_to_code=not where), message
        before, _thread.trace = _thread.trace, trace
        try:
            if _is_torchs_layer(frame) and not torch._dynamo.config.disable:
                with compile_lock:
                    result = self._torchdynamo_orig_backend(frame, entry, self.hooks, state, skip=1)
            else:  # Dynamo's split for DDP would hand us pieces with no sizes, in mid-layer
                with torch._dynamo.config.patch(optimize_ddp=False):
                    result = convert(self, frame, entry, state)
        finally:
            _thread.trace = before
        message = None
        if not result.guarded_code:
            message = _why_given_up(frame, trace) or next(iter(trace.uncompiled), None)
        if message:
            # Dynamo would mark the code, and never ask again: not even for a strict compile.
            result = dataclasses.replace(result, apply_to_code=False)
            code_context.get_context(code)[_GIVEN_UP] = result, message
        for text in trace.uncompiled:
            say(self, text)
        for cause in trace.breaks if not message and not trace.uncompiled else ():
            warn_once(f"a graph break splits the code into fragments: {cause}", key="graph break")
        return result, message

    @functools.wraps(convert)
    def convert_aloud(self: Any, frame: Any, entry: Any, state: Any) -> Any:
        if not is_ours(self):
            return convert(self, frame, entry, state)
        if skipped := untraceable.running_in(frame):
            if skipped.warning:
                say(self, skipped.warning)
            return untraceable.skip_frame()
        code = frame.f_code
        known = code_context.has_context(code) and code_context.get_context(code).get(_GIVEN_UP)
        result, message = known or convert_any(self, frame, entry, state)
        if message:
            say(self, message)
        return result

    CatchErrorsWrapper.__call__ = convert_aloud  # type: ignore[method-assign,assignment]


def _watch_breaks() -> None:
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    end_graph, log = OutputGraph.compile_subgraph, InstructionTranslatorBase.log_graph_break

    @functools.wraps(log)
    def log_and_keep(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.trace and (error := kwargs.get("exc")):
            _thread.trace.last_break = _cause(error, getattr(error, "real_stack", None) or ())
        return log(self, *args, **kwargs)

    @functools.wraps(end_graph)
    def end_graph_aloud(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        trace, reason = _thread.trace, kwargs.get("reason")
        if trace and reason and reason.graph_break:
            cause = _cause(reason.reason, reason.user_stack)
            if reason.reason == "step_unsupported":  # nothing after this line is traced
                cause = trace.last_break
                if where := _work(tx.f_code, tx.f_locals, tx.lineno):
                    trace.uncompiled.append(
                        f"the rest of {_name(tx.f_code)}() runs uncompiled ({where}), since "
                        f"Dynamo gave up on it: {cause}"
                    )
            if not self.count_calls():
                trace.breaks.append(cause)
        return end_graph(self, tx, *args, **kwargs)

    InstructionTranslatorBase.log_graph_break = log_and_keep  # type: ignore[method-assign]
    OutputGraph.compile_subgraph = end_graph_aloud  # type: ignore[method-assign]


def _note_disabled(what: str) -> None:
    if _thread.trace:
        text = f"{what} is under torch.compiler.disable, so it runs uncompiled"
        _thread.trace.uncompiled.append(_cause(text, torch._guards.TracingContext.extract_stack()))


def _watch_disabled_functions(kind: Any, attribute: str) -> None:
    call = kind.call_function

    @functools.wraps(call)
    def call_function(self: Any, *args: Any, **kwargs: Any) -> Any:
        function: Any = _thread.trace and getattr(self, attribute)
        if inspect.isfunction(function) and getattr(function, "_torchdynamo_disable", False):
            code = getattr(inspect.unwrap(function), "__code__", None)
            if code and _is_work(code):
                _note_disabled(f"{code.co_qualname}()")
        return call(self, *args, **kwargs)

    kind.call_function = call_function


def _watch_disabled() -> None:
    from torch._dynamo.variables.functions import SkipFunctionVariable, UserFunctionVariable
    from torch._dynamo.variables.misc import DelayGraphBreakVariable

    call = DelayGraphBreakVariable.call_function

    @functools.wraps(call)
    def call_module(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "torch.compiler.disable" in (self.msg or ""):
            _note_disabled("a submodule")
        return call(self, *args, **kwargs)

    DelayGraphBreakVariable.call_function = call_module  # type: ignore[method-assign]
    _watch_disabled_functions(SkipFunctionVariable, "value")
    _watch_disabled_functions(UserFunctionVariable, "fn")


def _is_work(code: CodeType) -> bool:
    """Whether a function under ``torch.compiler.disable`` computes with tensors.

    One that is disabled so that it can print or count is a plain graph break.
    """
    if code.co_name in ("forward", "_call_impl", "_wrapped_call_impl"):
        return True
    arguments = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self"}
    return bytecode.tensor_work(code, arguments, with_calls=True) is not None


def install() -> None:
    _watch_frames()
    _watch_breaks()
    _watch_disabled()
