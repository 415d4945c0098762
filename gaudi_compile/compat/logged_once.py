"""Lets transformers' ``warning_once`` be logged while Dynamo traces, where it would break a graph.

The trace is a first call, so the message appears once, as it does uncompiled.
"""

from __future__ import annotations

import functools
from typing import Any

from gaudi_compile.compat.frames import tracing_for_us


def install() -> None:
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.misc import LoggingLoggerVariable

    call = LoggingLoggerVariable.call_method

    @functools.wraps(call)
    def log_now(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_once = tracing_for_us() and name in ("warning_once", "info_once") and not kwargs
        if not is_once or not all(arg.is_python_constant() for arg in args):
            return call(self, tx, name, args, kwargs)
        getattr(self.value, name)(*(arg.as_python_constant() for arg in args))
        return ConstantVariable.create(None)

    LoggingLoggerVariable.call_method = log_now  # type: ignore[method-assign]
