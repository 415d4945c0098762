"""Names the modules of a fragment as ``named_modules`` of the whole model does.

After a graph break, a trace starts in some submodule, and Dynamo names modules from there. Layers
of one class then share a graph, and so their names. That is left so, since it saves a trace for
each layer, except under fp8, where a name stands for a scale.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch.nn import Module

from gaudi_compile.compat.frames import tracing_for_us
from gaudi_compile.compat.identity import given_options, is_ours
from gaudi_compile.compat.module_calls import CompiledModel


def _whole_model() -> Module | None:
    """The outermost module compiled with this backend that the thread is in a call of."""
    from torch._dynamo.eval_frame import OptimizedModule

    found, frame = None, inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is CompiledModel.run.__code__:
            found = frame.f_locals["self"].root
        elif frame.f_code is Module._call_impl.__code__:
            owner = frame.f_locals["self"]
            if isinstance(owner, OptimizedModule) and is_ours(owner.dynamo_ctx.callback):
                found = owner._orig_mod
    return found


def all_modules() -> list[tuple[str, str]]:
    """The name and class of each module of the model being called, of which a graph may be part."""
    model = _whole_model()
    named = () if model is None else model.named_modules()
    return [(name, type(module).__name__) for name, module in named]


def _rename(output: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GetItemSource, LocalSource

    variables = output.root_tx.f_locals
    source: Any = LocalSource("self")
    start = variables.get("self")
    if start is None and isinstance(args := variables.get("args"), tuple) and args:
        start, source = args[0], GetItemSource(LocalSource("args"), 0)  # a decorator's frame
    model = _whole_model() if isinstance(start, Module) else None
    if model is None or model is start:
        return
    paths = {str(id(module)): path for path, module in model.named_modules()}
    if str(id(start)) not in paths:
        return
    if given_options(output.compiler_fn).get("quant_config"):
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
    elif sum(type(module) is type(start) for module in model.modules()) > 1:
        return
    for node in output.graph.nodes:
        stack = {str(id(start)): ("", type(start)), **node.meta.get("nn_module_stack", {})}
        for key, (_, kind) in stack.items():
            if (path := paths.get(key.partition("@")[0])) is not None:
                stack[key] = f"L['self'].{path}", kind
        node.meta["nn_module_stack"] = stack


def install() -> None:
    from torch._dynamo.output_graph import OutputGraph

    compile_graph = OutputGraph.compile_and_call_fx_graph

    @functools.wraps(compile_graph)
    def compile_renamed(self: Any, *args: Any, **kwargs: Any) -> Any:
        if tracing_for_us():
            _rename(self)
        return compile_graph(self, *args, **kwargs)

    OutputGraph.compile_and_call_fx_graph = compile_renamed  # type: ignore[method-assign]
