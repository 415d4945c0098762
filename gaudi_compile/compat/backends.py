"""Calls Inductor and Intel's ``hpu_backend`` on a graph of ours, or on one that we pass on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import fx
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._pytree import tree_leaves

from gaudi_compile.compat import compiler_probe, inductor_cache
from gaudi_compile.compat.patching import replaced
from gaudi_compile.compat.tracing import TensorLike, example_values, static_fakes
from gaudi_compile.report.events import warn_once

Result = TypeVar("Result")
_EXTERN_KERNELS = "from torch._inductor.select_algorithm import extern_kernels\n"
_AS_EAGER = {"fallback_random": True}


def _compile(
    backend: Callable[..., Any], module: fx.GraphModule, specs: Sequence[TensorLike]
) -> Any:
    with static_fakes(specs) as fakes:
        mode = fakes[0].fake_mode if fakes else None  # type: ignore[attr-defined]
        with tracing(mode and TracingContext(mode)):
            return backend(module, fakes)


def inductor(
    module: fx.GraphModule, specs: Sequence[TensorLike], settings: Mapping[str, Any], tag: str
) -> Generated:
    """Compile ``module`` with Inductor, for a list of inputs like ``specs``.

    Its outputs must share storage with no input and no other output. AOTAutograd's wrappers then
    have nothing to do, yet cost about as much per call as a small layer's kernels, so the generated
    function is called directly.

    ``tag`` joins the key of Inductor's disk cache. That key leaves out the schemas of custom ops,
    although generated code spells out their default arguments. On torch 2.11 it also leaves out the
    default dtype.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    generated, sources, building = [], [], Building()
    compiler_probe.wait()

    def inner(graph: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        code: Any = compile_fx_inner(graph, inputs, **kwargs)
        if len(inputs) == len(specs) and _result_count(graph) == _result_count(module):
            generated.append(getattr(code, "current_callable", code))
            if not getattr(code, "constants", True) and not getattr(code, "frozen_param_names", 0):
                sources.append(code.source_code)
        return code

    def backend(graph: fx.GraphModule, inputs: Any) -> Any:
        config: Any = torch.compiler.config
        with (
            torch._functorch.config.patch(enable_autograd_cache=False),
            config.patch(cache_key_tag=f"{config.cache_key_tag}{tag} {torch.get_default_dtype()}"),
            inductor_cache.checked(),
            _keeping_casts() if settings.get("emulate_precision_casts") else nullcontext(),
            building.in_the_background(),
        ):
            return compile_fx(graph, inputs, inner_compile=inner, config_patches=dict(settings))

    wrapped = _compile(backend, module, specs)
    run = generated[0] if len(generated) == 1 else lambda inputs: wrapped(*inputs)
    source = sources[0] if len(generated) == 1 and len(sources) == 1 else None
    return Generated(building, run, source)


def _keeping_casts() -> AbstractContextManager[None]:
    """torch 2.11 drops a cast to 16 bits and back from its C++, even when told to emulate casts."""
    try:
        from torch._inductor.codegen.cpp import CppKernel

        is_there = hasattr(CppKernel, "cache_dtype_convert")
    except ImportError:
        is_there = False
    if not is_there:
        warn_once("this version of torch lacks a hook: a cast to 16 bits and back may not round")
        return nullcontext()
    return replaced(CppKernel, "cache_dtype_convert", lambda *_: None)


def from_source(source: str) -> Generated:
    """What ``inductor`` gave in another process, with none of its work."""
    from torch._inductor.codecache import PyCodeCache

    compiler_probe.wait()
    building = Building()
    # This import takes half a second, and most code has no use for it.
    loaded = source if "extern_kernels." in source else source.replace(_EXTERN_KERNELS, "")
    with inductor_cache.checked(), building.in_the_background():
        return Generated(building, PyCodeCache.load(loaded).call, source)


@dataclass(frozen=True)
class Generated:
    building: Building
    function: Callable[..., Any]
    source: str | None  # if it needs nothing else

    def once_built(self) -> Callable[..., Any]:
        self.building.wait()
        return self.function


class Building:
    """Lets the C++ compiler go on while Inductor writes the next region's code."""

    def __init__(self) -> None:
        self._waits: list[Callable[[], object]] = []

    @contextmanager
    def in_the_background(self) -> Iterator[None]:
        try:
            from torch._inductor.async_compile import AsyncCompile

            wait = AsyncCompile.wait
        except (AttributeError, ImportError):
            warn_once("this version of torch lacks a hook, so regions are built one at a time")
            yield
            return
        with replaced(AsyncCompile, "wait", lambda *args: self._waits.append(partial(wait, *args))):
            yield

    def wait(self) -> None:
        for wait in self._waits:
            wait()
        self._waits = []


def _result_count(module: fx.GraphModule) -> int:
    return len(tree_leaves(module.graph.output_node().args))


def hpu_backend(
    module: fx.GraphModule, specs: Sequence[TensorLike], options: Mapping[str, Any]
) -> Any:
    backend: Any = torch._dynamo.lookup_backend("hpu_backend")
    return _compile(lambda *args: backend(*args, options=dict(options)), module, specs)


def stock(compiler: str, module: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., Any]:
    """What ``torch.compile`` would make of the graph with that backend. Random numbers stay those
    of eager code."""
    backend: Any = torch._dynamo.lookup_backend(compiler)
    with _saved_tensors_kept():
        if compiler != "inductor":
            return backend(module, inputs)
        with inductor_cache.checked():
            return backend(module, inputs, config_patches=_AS_EAGER)


@contextmanager
def _saved_tensors_kept() -> Iterator[None]:
    """Keep a backward pass that is compiled in this block from reusing saved tensors' memory.

    One that does reuse it refuses ``retain_graph=True``. torch's own setting for this is read again
    during that pass, where we cannot hold it.
    """
    steps = getattr(torch._functorch._aot_autograd, "graph_compile", None)
    if not hasattr(steps, "collect_bw_donated_buffer_idxs"):
        warn_once("this version of torch lacks a hook, so a backward pass may refuse retain_graph")
        yield
        return
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        replaced(steps, "collect_bw_donated_buffer_idxs", lambda *_: []),
    ):
        yield


@dataclass(frozen=True)
class Guarded:
    run: Callable[..., Any]
    holds_for: Callable[[Sequence[object]], bool]


def stock_with_guards(compiler: str, module: fx.GraphModule, args: Sequence[object]) -> Guarded:
    """Compile as ``stock`` does, after Dynamo's trace is over, and add a test of the arguments.

    Sizes that vary in that trace get new symbols. ``holds_for`` checks the guards on them.
    """
    env = ShapeEnv()
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=env)

    def kind(size: object) -> DimDynamic:
        varies = isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        return DimDynamic.DYNAMIC if varies else DimDynamic.STATIC

    def fake(index: int, arg: object, traced: Any) -> object:
        source = ConstantSource(f"input{index}")
        if isinstance(arg, torch.Tensor):
            context: Any = StatelessSymbolicContext(list(map(kind, traced.shape)))
            leaf = arg.detach().requires_grad_(arg.requires_grad and torch.is_grad_enabled())
            return mode.from_tensor(leaf, source=source, symbolic_context=context)
        if type(arg) is not int:
            raise TypeError(f"it takes a {type(arg).__name__}")
        symbol = env.create_unspecified_symbol(arg, source, DimDynamic.DYNAMIC)
        return env.create_symintnode(symbol, hint=arg, source=source)

    fakes: list[Any] = list(map(fake, itertools.count(), args, example_values(module)))
    graph = fx.Graph()  # a copy that holds none of the first trace's symbols
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.meta = {}
    with tracing(TracingContext(mode)):
        run = stock(compiler, fx.GraphModule(module, graph), fakes)
    guards = env.produce_guards_expression(fakes, ignore_static=False) or "True"
    return Guarded(run, lambda given: env.evaluate_guards_expression(guards, given))


def attempt(action: Callable[[], Result]) -> tuple[Result | None, str]:
    """Run ``action``, a stock compile, and return ``(result, "")`` or ``(None, why it failed)``.

    Such an error is not ours to mend, and the graph can still run op by op.
    """
    try:
        return action(), ""
    except RestartAnalysis:  # how a backend asks Dynamo to trace again
        raise
    except Exception as error:  # noqa: BLE001
        first_line = next(iter(str(error).strip().splitlines()), "")
        return None, f"it raised {type(error).__name__}: {first_line}"
