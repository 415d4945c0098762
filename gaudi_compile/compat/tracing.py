"""Tracing to pre-dispatch ATen, where ``linear``, ``matmul`` and SDPA are single nodes."""

from __future__ import annotations

import gc
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from gaudi_compile.compat import autocast
from gaudi_compile.compat.pullback import without_saving_hooks


class _WithLiterals(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, literals: Mapping[fx.Node, float]) -> None:
        super().__init__(module)
        self.literals, self.switcher = literals, autocast.Switcher()
        self.steps = {node: step for step, node in enumerate(module.graph.nodes)}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with self.switcher:
            return super().run(*args, **kwargs)

    def run_node(self, node: fx.Node) -> Any:
        if node.target == "item" and node.args[0] in self.literals:
            return self.literals[node.args[0]]  # type: ignore[index]
        is_data = getattr(node.target, "__name__", "") == "_get_data_attr"  # which no trace sees
        result = self.env[node.all_input_nodes[0]].detach() if is_data else super().run_node(node)
        self.switcher.follow(node)
        is_identity = any(result is self.env[source] for source in node.all_input_nodes)
        for new in reversed(graph_being_traced().nodes):
            if "step" in new.meta:
                break
            new.meta["step"], new.meta["is_identity"] = self.steps[node], is_identity
        return result


def example_values(module: fx.GraphModule) -> list[Any]:
    """The fake tensors and symbolic ints with which Dynamo traced ``module``."""
    return [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]


def note_inputs(module: fx.GraphModule) -> None:
    """Save in each input's ``meta`` its name, and whether it stands for a Python float.

    Dynamo knows these only while it is calling the backend.
    """
    for node in module.graph.find_nodes(op="placeholder"):
        if (argument := node.meta.get("grapharg")) is not None:
            is_number = getattr(argument, "pass_arg_as_tensor", False)
            node.meta["is_float"] = is_number and node.meta["example_value"].is_floating_point()
            name = str(getattr(argument.source, "name", node.target))
            node.meta["name"] = re.sub(r"^[LG]\['(\w+)'\]", r"\1", name)


def float_inputs(module: fx.GraphModule) -> list[int]:
    """The inputs through which Dynamo passes a Python float that it has seen change."""
    inputs = module.graph.find_nodes(op="placeholder")
    return [index for index, node in enumerate(inputs) if node.meta.get("is_float")]


def float_readers(module: fx.GraphModule) -> list[int]:
    """The places in the graph of the nodes that turn those inputs back into floats."""
    inputs = module.graph.find_nodes(op="placeholder")
    readers = {user for index in float_inputs(module) for user in inputs[index].users}
    return [step for step, node in enumerate(module.graph.nodes) if node in readers]


def written_inputs(module: fx.GraphModule) -> list[int]:
    """The inputs that the graph may write to, judged by the version counters of their fakes."""
    return [
        index
        for index, value in enumerate(example_values(module))
        if isinstance(value, torch.Tensor) and (value.is_inference() or value._version)
    ]


def arguments_of_frame() -> Mapping[str, object]:
    """The arguments of the function that Dynamo is tracing, by name."""
    from torch._dynamo.symbolic_convert import tls

    return getattr(getattr(tls, "current_tx", None), "f_locals", {})


def modules_of_frame() -> list[torch.nn.Module]:
    """The modules among those arguments, such as ``self``."""
    return modules_among(arguments_of_frame())


def modules_among(variables: Mapping[str, object]) -> list[torch.nn.Module]:
    given = variables.values()
    items = [item for value in given for item in (value if type(value) is tuple else [value])]
    items += [item.__self__ for item in items if type(item) is types.MethodType]
    return [item for item in items if isinstance(item, torch.nn.Module)]


def wants_static_sizes() -> bool:
    """Whether the graph that Dynamo is tracing was compiled with ``dynamic=False``."""
    config = torch._dynamo.config
    return config.assume_static_by_default and not config.automatic_dynamic_shapes


def traced_function(module: fx.GraphModule) -> int | None:
    """A number that is the same for all the graphs that Dynamo has traced from one function."""
    return getattr(module.meta.get("dynamo_compile_id"), "frame_id", None)


def input_name(node: fx.Node) -> str:
    """The input as the user's code would write it, such as ``x`` or ``kwargs['input_ids']``."""
    return node.meta.get("name", node.target)


def graph_break(module: fx.GraphModule) -> str | None:
    """Why and where Dynamo ended this graph early, if it did."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break:
        return None
    where = "".join(f" ({frame.filename}:{frame.lineno})" for frame in reason.user_stack[-1:])
    return reason.reason.strip().splitlines()[0] + where


def fake_mode(graph: fx.Graph) -> Any:
    """The mode of the fake tensors with which Dynamo traced ``graph``."""
    fakes = (node.meta.get("example_value") for node in graph.nodes)
    return next(fake.fake_mode for fake in fakes if isinstance(fake, FakeTensor))


def trace_symbolic(module: fx.GraphModule, floats: Mapping[int, float]) -> fx.GraphModule:
    """Retrace a Dynamo graph with its own symbols, adding no guards and keeping module paths.

    Each node's ``meta["step"]`` is the place in Dynamo's graph of the node that it came from.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    values = example_values(module)
    mode = fake_mode(module.graph)
    interpreter = _WithLiterals(module, {inputs[index]: value for index, value in floats.items()})
    with mode.shape_env.suppress_guards(), fx.traceback.preserve_node_meta(), mode:
        return make_fx(lambda *args: interpreter.run(*args), pre_dispatch=True)(*values)


class TensorLike(Protocol):
    def empty(self) -> torch.Tensor: ...


@contextmanager
def static_fakes(specs: Sequence[TensorLike]) -> Iterator[list[torch.Tensor]]:
    """Fake tensors for ``specs``, with gradients, autocast and inference mode off in the block."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        with mode:
            fakes = [spec.empty() for spec in specs]
        yield fakes


def trace_static(function: Callable[..., Any], specs: Sequence[TensorLike]) -> fx.GraphModule:
    """Trace ``function`` on inputs of fixed shapes."""
    with static_fakes(specs) as fakes:
        return make_fx(lambda *args: function(*args), tracing_mode="fake", pre_dispatch=True)(
            *fakes
        )


def as_module(graph: fx.Graph) -> fx.GraphModule:
    """Its Python code is written only if something asks for it."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return _LazyGraphModule(torch.nn.Module(), graph)


def graph_being_traced() -> fx.Graph:
    return get_proxy_mode().tracer.graph  # type: ignore[union-attr]


def needs_gradients(module: fx.GraphModule) -> bool:
    """Whether autograd would record anything that the graph returns or writes to."""
    nodes = [
        *module.graph.output_node().all_input_nodes,
        *module.graph.find_nodes(op="placeholder"),
    ]
    results = [(node, node.meta.get("example_value")) for node in nodes]
    return any(
        isinstance(value, torch.Tensor) and value.grad_fn is not None
        and (node.op != "placeholder" or torch.is_grad_enabled())
        for node, value in results
    )  # fmt: skip


def devices(module: fx.GraphModule) -> set[torch.device]:
    """The devices of the graph's tensors.

    It reads ``fake_device``, since ``device`` says "meta" while any thread runs an op in that mode.
    """
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return {getattr(tensor, "fake_device", tensor.device) for tensor in tensors}


@contextmanager
def rare_collections() -> Iterator[None]:
    """Collect garbage less often: a trace makes millions of objects and little garbage."""
    before = gc.get_threshold()
    try:
        gc.set_threshold(before[0] and max(before[0], 100_000), *before[1:])
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def compiling() -> Iterator[None]:
    """The lock and the flag that Dynamo holds while it compiles.

    torch's tracers are not thread-safe. And without the flag, a compiled function that another
    thread calls during one of our traces takes itself for the subject of that trace, and raises.
    """
    with torch._dynamo.convert_frame.compile_lock, rare_collections(), without_saving_hooks():
        before = torch.compiler._is_compiling_flag
        try:
            torch.compiler._is_compiling_flag = True
            yield
        finally:
            torch.compiler._is_compiling_flag = before
