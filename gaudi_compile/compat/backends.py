"""Calls Inductor and Intel's ``hpu_backend`` on a static graph, outside any Dynamo trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext, tracing

from gaudi_compile.compat.tracing import static_fakes
from gaudi_compile.ir import Spec


def _compile(backend: Callable[..., Any], module: fx.GraphModule, specs: Sequence[Spec]) -> Any:
    with static_fakes(specs) as fakes:
        mode = fakes[0].fake_mode if fakes else None  # type: ignore[attr-defined]
        with tracing(mode and TracingContext(mode)):
            return backend(module, fakes)


def inductor(module: fx.GraphModule, specs: Sequence[Spec], settings: Mapping[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return _compile(lambda *args: compile_fx(*args, config_patches=dict(settings)), module, specs)


def hpu_backend(module: fx.GraphModule, specs: Sequence[Spec], options: Mapping[str, Any]) -> Any:
    backend: Any = torch._dynamo.lookup_backend("hpu_backend")
    return _compile(lambda *args: backend(*args, options=dict(options)), module, specs)
