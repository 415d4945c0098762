"""What the nodes of a Dynamo graph mean, where only their private targets say so."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

_RESTRIDING = (
    "as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_", "t_",
    "transpose_", "unsqueeze_",
)  # fmt: skip
# The calls that open and close a function transform, and the transform's name.
_TRANSFORMS = {
    "_vmap_increment_nesting": ("_vmap_decrement_nesting", "torch.vmap"),
    "_grad_increment_nesting": ("_grad_decrement_nesting", "torch.func.grad"),
    "_jvp_increment_nesting": ("_jvp_decrement_nesting", "torch.func.jvp"),
    "_enter_dual_level": ("_exit_dual_level", "forward-mode gradients"),
}
BEFORE_VMAP = "lazy_load_decompositions"
_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")
_ALLOW_REQUIRES_GRAD = "set_inplace_requires_grad_allowed"


def name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def value(node: fx.Node) -> object:
    """The fake tensor or symbolic number with which Dynamo traced the node, or several."""
    return node.meta.get("example_value")


def tensors(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value(node)) if isinstance(leaf, torch.Tensor)]


def is_higher_order(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def is_switch(node: fx.Node) -> bool:
    """Whether the node only changes torch's state, as entering ``autocast`` or ``no_grad`` does."""
    if node.op != "call_function" or name(node).startswith(("_assert", "_check", "sym_")):
        return False
    values = tree_leaves([value(other) for other in (node, *node.all_input_nodes)])
    return not any(
        isinstance(v, torch.Tensor | torch.SymInt | torch.SymFloat | int) for v in values
    )


def restrides(node: fx.Node) -> bool:
    """Whether the node changes a tensor's shape in place. Dynamo keeps only the last shape."""
    return node.op in ("call_method", "call_function") and name(node) in _RESTRIDING


def transforms(graph: fx.Graph) -> Iterator[tuple[str, list[fx.Node]]]:
    """Each outermost use of ``vmap`` or the like, with all the nodes that run under it."""
    inside: list[fx.Node] = []
    closers: list[str] = []
    for node in graph.nodes:
        if node.op == "call_function" and name(node) in _TRANSFORMS:
            closers.append(_TRANSFORMS[name(node)][0])
        if closers:
            inside.append(node)
            if name(node) == closers[-1] and closers.pop() and not closers:
                yield _TRANSFORMS[name(inside[0])][1], inside
                inside = []


@dataclass(frozen=True)
class VmapNest:
    """``vmap`` within ``vmap``, each over the first axis of one tensor. The outermost is first."""

    sizes: list[fx.node.Argument]
    inputs: list[fx.Node]  # each takes an entry of its tensor
    body: list[fx.Node]
    results: list[fx.Node]  # each stacks the one before it, so here the innermost is first

    @classmethod
    def of(cls, nodes: list[fx.Node]) -> VmapNest | None:
        steps = ("_vmap_increment_nesting", "_add_batch_dim", "_remove_batch_dim")
        opened, inputs, results = ([n for n in nodes if name(n) == step] for step in steps)
        is_nest = (
            len(opened) == len(inputs) == len(results) > 0
            and [n.args[1:] for n in inputs] == [(0, level + 1) for level in range(len(inputs))]
            and all(n.args[3] == 0 for n in results)
            and all(list(a.users) == [b] for a, b in itertools.pairwise(results))
            and not any(n.args[0] in nodes for n in inputs)
        )
        body = [node for node in nodes if not is_transform_plumbing(node)]
        return cls([n.args[0] for n in opened], inputs, body, results) if is_nest else None


def is_mapped(tensor: torch.Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(tensor)


def is_transform_plumbing(node: fx.Node) -> bool:
    return "functorch" in (getattr(node.target, "__module__", None) or "")


def without_training_marks(module: fx.GraphModule) -> fx.GraphModule:
    """Inline checkpointed functions, and drop a ``requires_grad_()`` whose gradient nobody can see.

    ``gradient_checkpointing_enable()`` leaves both in a model. ``checkpoint`` then tells what was
    inside such a function.
    """
    if not any(name(n) in (*_CHECKPOINTS, _ALLOW_REQUIRES_GRAD) for n in module.graph.nodes):
        return module
    graph = fx.Graph()
    root: dict[str, object] = {}
    graph.output(_copy_into(graph, module, {}, root))
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    return fx.GraphModule(root, graph)


def checkpoint(node: fx.Node) -> int:
    """A number for the checkpointed call that the node was in, or 0."""
    return node.meta.get("checkpoint", 0)


def steers_autograd(node: fx.Node) -> bool:
    """Whether it acts on the recording of other nodes, so that no cut may come between them."""
    words = ("register_hook", "retain_grad", "inference_mode")
    return node.op != "placeholder" and any(word in name(node) for word in words)


def hides_a_backward(node: fx.Node) -> bool:
    """Dynamo does not look into a function under ``allow_in_graph``, which may have its own."""
    home = getattr(node.target, "__module__", None) or ""
    is_foreign = (
        isinstance(node.target, FunctionType | MethodType) and home.split(".")[0] != "torch"
    )
    return is_foreign and any(x.grad_fn is not None for x in tensors(node))


def _copy_into(
    graph: fx.Graph,
    module: fx.GraphModule,
    copies: dict[fx.Node, fx.node.Argument],
    root: dict[str, object],
) -> fx.node.Argument:
    returned = module.graph.output_node().all_input_nodes
    marks = {
        node: node.all_input_nodes[0]
        for node in module.graph.find_nodes(op="call_method", target="requires_grad_")
        if name(node.prev) == name(node.next) == _ALLOW_REQUIRES_GRAD
        and not any(value(node) is value(result) for result in returned)
    }
    for node in module.graph.nodes:
        if node.op == "output" or node in copies or node.prev in marks or node.next in marks:
            continue
        args = fx.map_arg(node.args, copies.__getitem__)
        if node in marks:
            copies[node] = copies[marks[node]]
        elif is_higher_order(node) and name(node) in _CHECKPOINTS:
            body = getattr(module, node.args[0].target)
            inputs = dict(zip(body.graph.find_nodes(op="placeholder"), args[1:], strict=True))
            before = len(graph.nodes)
            copies[node] = _copy_into(graph, body, inputs, root)
            for inside in itertools.islice(reversed(graph.nodes), len(graph.nodes) - before):
                inside.meta["checkpoint"] = before
        elif node.target is operator.getitem and isinstance(args[0], tuple):
            copies[node] = args[0][args[1]]
        else:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op in ("get_attr", "call_module"):
                copy.target = f"held{len(root)}"
                root[copy.target] = operator.attrgetter(node.target)(module)
    return fx.map_arg(module.graph.output_node().args[0], copies.__getitem__)


def calls_of(module: fx.GraphModule, functions: Collection[str], device: torch.device) -> set[int]:
    """The places of the calls, on ``device``, of torch's functions and methods of these names."""

    def is_replaced(node: fx.Node) -> bool:
        is_torchs = node.op == "call_method" or node.target is getattr(torch, name(node), None)
        is_plain = bool(node.args) and "out" not in node.kwargs
        is_there = [getattr(x, "fake_device", None) for x in tensors(node)] == [device]
        return name(node) in functions and is_torchs and is_plain and is_there

    return {at for at, node in enumerate(module.graph.nodes) if is_replaced(node)}


def with_calls_replaced(
    module: fx.GraphModule, functions: Mapping[str, Callable[..., object]], places: Collection[int]
) -> fx.GraphModule:
    if not places:
        return module
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in [node for at, node in enumerate(graph.nodes) if at in places]:
        function = functions[name(node)]
        with graph.inserting_before(node):
            new = graph.call_function(_named(function), node.args, node.kwargs)
        new.meta = node.meta
        node.replace_all_uses_with(new)
        graph.erase_node(node)
    return fx.GraphModule(module, graph)


def _named(function: Callable[..., object]) -> Callable[..., object]:
    """fx needs a ``__name__``, which a partial function lacks."""

    def replacement(*args: object, **kwargs: object) -> object:
        return function(*args, **kwargs)

    return replacement


def is_parameter(placeholder: fx.Node, argument: object) -> bool:
    """Whether a graph's input is a parameter.

    A parameter's shard is a plain tensor, so what ``mark_parameter`` has recorded comes first.
    """
    return placeholder.meta.get("is_parameter", isinstance(argument, torch.nn.Parameter))


def mark_parameter(placeholder: fx.Node, argument: object) -> None:
    placeholder.meta["is_parameter"] = isinstance(argument, torch.nn.Parameter)
