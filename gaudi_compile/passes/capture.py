"""From Dynamo's retraced graph to ours: ATen ops only, sizes as sympy, module paths kept."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx
from torch.nn import Parameter

from gaudi_compile.caches import CACHES
from gaudi_compile.compat import autocast, dynamo_nodes, tracing
from gaudi_compile.compat.operators import (
    OpOverload,
)
from gaudi_compile.compat.symbols import SYMBOLIC, example
from gaudi_compile.compat.tensors import storage_id
from gaudi_compile.errors import Unsupported
from gaudi_compile.ir import Builder, Origin, Spec, aten, facts, is_op, spec
from gaudi_compile.ir.graphs import inputs, outputs
from gaudi_compile.ir.nodes import blamed, is_tensor, is_view, op_name, sizes_in
from gaudi_compile.ir.plan import Calling, Captured
from gaudi_compile.ir.roles import Activation, Weight
from gaudi_compile.ir.symbols import to_size
from gaudi_compile.passes.obstacles import odd_ops
from gaudi_compile.quant.wrapper import PackedTensor

# Dynamo's guards have already checked what these assert.
_CHECKED = (aten._assert_scalar, aten._assert_tensor_metadata, aten.sym_constrain_range_for_size)
_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")
# transformers wraps some functions in global modules, whose ops belong to the module that calls.
_LIBRARY_GLOBAL = "G['__import_transformers_dot_"
_PLAIN_INPUTS = (torch.Tensor, Parameter, tracing.FakeTensor, int, torch.SymInt)


def refuse_odd_inputs(module: fx.GraphModule, args: Sequence[object]) -> None:
    if reason := odd_input(module) or next(filter(None, odd_ops(module).values()), None):
        raise Unsupported(reason)
    for arg in args:  # Dynamo traces some tensor subclasses as plain tensors
        if isinstance(arg, torch.Tensor) and not _is_taken(arg):
            raise Unsupported(f"it has an input of type {type(arg).__name__}")


def _is_taken(value: object) -> bool:
    return type(value) in _PLAIN_INPUTS or isinstance(value, PackedTensor)


def read(
    module: fx.GraphModule, traced: fx.GraphModule, args: Sequence[object], is_training: bool
) -> Captured:
    """``traced`` is Dynamo's ``module`` in ATen ops. The result still has its mutations."""
    weights = list(map(dynamo_nodes.is_parameter, inputs(module.graph), args))
    reader = _Reader(traced, args, weights, is_training)
    reader.read()
    return as_captured(reader.graph, module, reader.constants)


def as_captured(
    graph: fx.Graph, module: fx.GraphModule, constants: Sequence[torch.Tensor]
) -> Captured:
    values = tracing.example_values(module)
    return Captured(graph, Calling(len(values), _symbol_sources(values), constants, (), ()), ())


def refuse_unknown_sizes(captured: Captured) -> None:
    known = captured.calling.symbols.keys()
    for node in captured.graph.nodes:
        if any(not size.free_symbols <= known for size in sizes_in(node)):
            raise Unsupported(f"a size at {op_name(node)} depends on a tensor's values")


def note_training(captured: Captured, module: fx.GraphModule) -> Captured:
    """Say which arguments need gradients, and which nodes are inside a checkpointed call."""
    if not torch.is_grad_enabled():
        raise Unsupported("it switches gradients on")
    nodes = list(module.graph.nodes)
    for node in captured.graph.nodes:
        if (step := facts.step(node)) and (number := dynamo_nodes.checkpoint(nodes[step])):
            facts.origin.set(node, replace(facts.origin(node), checkpoint=number))
    values = enumerate(tracing.example_values(module))
    trained = [at for at, value in values if getattr(value, "requires_grad", False)]
    results = enumerate(outputs(module.graph))
    made = [
        at
        for at, x in results
        if isinstance(x, fx.Node) and any(y.requires_grad for y in dynamo_nodes.tensors(x))
    ]
    calling = replace(captured.calling, trained=trained, tracked_results=made)
    return replace(captured, calling=calling)


def add_argument(end: fx.Node, index: int, value: torch.Tensor, weight: object = None) -> fx.Node:
    """``value`` is as it was traced. A weight is used as it lies, and any other made contiguous."""
    with end.graph.inserting_before(end):
        node = end.graph.placeholder(f"input{index}")
    like = _spec(value)
    if isinstance(weight, torch.Tensor) and all(isinstance(size, int) for size in like.shape):
        facts.result_specs.set(node, Spec.of(weight))
        facts.role.set(node, Weight(index))
    else:
        facts.result_specs.set(node, like)
        facts.role.set(node, Activation(index))
    return node


def odd_input(module: fx.GraphModule) -> str | None:
    """What is wrong with an input of Dynamo's graph that we cannot take, if there is one."""
    for value in tracing.example_values(module):
        if not _is_taken(value):
            return f"it has an input of type {type(value).__name__}"
        if isinstance(value, torch.Tensor) and (
            value.layout != torch.strided or value.is_quantized
        ):
            return "it has a sparse or quantized input"
    return None


def _symbol_sources(values: Sequence[Any]) -> dict[sympy.Symbol, tuple[int, int | None]]:
    found: list[tuple[Any, tuple[int, int | None]]] = []
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            found += [(to_size(size), (index, axis)) for axis, size in enumerate(value.shape)]
    # Last, so that they win: a plain int is the quickest to read.
    found += [(to_size(v), (i, None)) for i, v in enumerate(values) if isinstance(v, SYMBOLIC)]
    return {size: source for size, source in found if isinstance(size, sympy.Symbol)}


class _Reader:
    def __init__(
        self,
        traced: fx.GraphModule,
        args: Sequence[Any],
        weights: Sequence[bool],
        is_training: bool,
    ) -> None:
        self.traced, self.args, self.weights, self.graph = traced, args, weights, fx.Graph()
        self.constants: list[torch.Tensor] = []
        self.end = self.graph.output(())
        self.values: dict[fx.Node, Any] = {}
        self._is_training, self._grad_enabled = is_training, torch.is_grad_enabled()
        self._switch: fx.Node | None = None  # the last node before gradients were switched off

    def read(self) -> None:
        for index, node in enumerate(self.traced.graph.nodes):
            facts.origin.set(self.end, origin_of(node))
            if node.op == "output":
                self.end.args = (tuple(fx.map_arg(node.args[0], self.values.__getitem__)),)
            elif node.target is autocast.SET_GRAD_ENABLED:
                self._grad_enabled = bool(node.args[0])
                self._switch = self.end.prev if self._is_training and not node.args[0] else None
            elif node.target not in autocast.SWITCHES and not is_op(node, *_CHECKED):
                try:
                    self.values[node] = self._translate(node, index)
                except Unsupported as reason:
                    raise Unsupported(str(reason), blamed(node)) from None
        if self._grad_enabled != torch.is_grad_enabled():
            raise Unsupported("it switches gradients on or off for good")

    def _translate(self, node: fx.Node, index: int) -> Any:
        value = node.meta.get("val")
        if isinstance(value, (*SYMBOLIC, int, float)):
            return to_size(value) if _is_used(node) else None
        if node.op == "placeholder" and value is None:  # a constant, which the trace has inlined
            return None
        if node.op == "placeholder":
            assert isinstance(value, torch.Tensor)
            return add_argument(self.end, index, value, self.weights[index] and self.args[index])
        if node.op == "get_attr":
            return self._constant(getattr(self.traced, str(node.target)))
        if not isinstance(node.target, OpOverload) and node.target != operator.getitem:
            raise Unsupported(f"it calls {op_name(node)}, which is not a tensor op")
        if node.meta.get("is_opaque"):
            raise Unsupported(f"what {op_name(node)} does inside cannot be retraced")
        if self._switch and node.meta.get("is_identity") and is_view(node):
            return self.values[node.all_input_nodes[0]]  # the very tensor, so it keeps its gradient
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._operand)
        new = Builder(self.end).call(node.target, *args, like=_spec(value), **kwargs)
        facts.step.set(new, facts.step(node))
        if isinstance(value, torch.Tensor):
            facts.stride_order.set(new, _stride_order(value))
        if is_view(node):  # reshape, contiguous and to are views only sometimes
            source = node.all_input_nodes[0].meta["val"]
            is_copy = isinstance(value, torch.Tensor) and storage_id(value) != storage_id(source)
            facts.aliases.set(new, not is_copy)
        return new

    def _operand(self, node: fx.Node) -> Any:
        """Under ``no_grad``, an op reads what was made before through a ``detach``."""
        x = self.values[node]
        if self._switch is None or not isinstance(x, fx.Node) or x > self._switch:
            return x
        if not is_tensor(x) or not (spec(x).dtype.is_floating_point or spec(x).dtype.is_complex):
            return x
        stopped = Builder(self.end).call(aten.detach.default, x, like=spec(x).like())
        facts.aliases.set(stopped, True)
        return stopped

    def _constant(self, value: torch.Tensor) -> fx.Node:
        if isinstance(value, tracing.FakeTensor):
            raise Unsupported("it makes a tensor in a way that cannot be retraced")
        if value.numel() <= 1:
            return Builder(self.end).full(Spec.of(value), value.item() if value.numel() else 0)
        self.constants.append(value)
        return add_argument(self.end, len(self.args) + len(self.constants) - 1, value)


def _is_used(number: fx.Node) -> bool:
    """Whether anything reads the number, other than a check that Dynamo's guards have made."""
    return any(
        _is_used(user)
        if isinstance(user.meta.get("val"), torch.SymBool)
        else not is_op(user, *_CHECKED)
        for user in number.users
    )


def _spec(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Spec(tuple(map(to_size, value.shape)), value.dtype, value.device)
    return tuple(map(_spec, value)) if isinstance(value, list | tuple) else None


def _stride_order(value: torch.Tensor) -> tuple[int, ...] | None:
    axes = [axis for axis, size in enumerate(value.shape) if example(size) != 1]
    strides = [example(stride) for stride in value.stride()]
    order = sorted(axes, key=lambda axis: -strides[axis])
    if order == axes or 0 in strides:
        return None
    return (*(axis for axis in range(value.ndim) if axis not in axes), *order)


def origin_of(node: fx.Node) -> Origin:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    while stack and stack[-1][0].startswith(_LIBRARY_GLOBAL):
        stack.pop()
    path, kind = stack[-1] if stack else ("", "")
    kind = kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__
    return _parse_origin(path, kind, node.meta.get("stack_trace") or "")


@CACHES.memo(4096)
def _parse_origin(path: str, kind: str, stack_trace: str) -> Origin:
    """``L['args'][0].model.layers.0`` is ``model.layers.0``, as ``named_modules`` has it."""
    path = re.sub(r"^[LG]\['\w+'\](\[\d+\])?", "", path)
    path = "." + facts.dotted(path)
    path = re.sub(r"\.slice\([^)]*\)|\._orig_mod\b|\.forward\.__self__", "", path)
    frames = re.findall(r'File "(.*)", line (\d+)', stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    return Origin(path.lstrip("."), kind, ":".join(frames[-1]) if frames else "")
