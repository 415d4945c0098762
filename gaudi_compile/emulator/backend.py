"""``hpu_backend``: runs AOTAutograd, then cuts the graph into recipes where Intel's would."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from gaudi_compile.compat import devices
from gaudi_compile.compat.operators import (
    HigherOrderOperator,
    OpOverload,
    schema_of,
)
from gaudi_compile.compat.tensors import storage_id
from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.emulator import bridge_config, counting, native, support, timing
from gaudi_compile.ir import Spec
from gaudi_compile.ir.graphs import copy_of

_DEFAULTS: dict[str, Any] = {
    "keep_input_mutations": True,
    "force_static_compile": False,
    "use_eager_fallback": True,
    "use_inplace_index_copy": True,
    "decomposition_mode": "habana",
}
_ALWAYS_EAGER = {"nonzero", "_unique2", "bincount", "masked_select", "_local_scalar_dense"}
_INDEX_PUT = {"index_put", "index_put_", "_unsafe_index_put"}
_STATIC_ONLY = {"sdpa_recomp_fwd", "sdpa_recomp_fwd_non_dropout", "index", *_INDEX_PUT}


def hpu_backend(
    graph_module: fx.GraphModule, example_inputs: Sequence[Any], **kwargs: Any
) -> Callable[..., Any]:
    """Like Intel's, this reads ``options`` and silently ignores every other keyword."""
    return compile_graph(graph_module, example_inputs, kwargs.get("options") or {})


def compile_graph(
    graph_module: fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    if unknown := sorted(options.keys() - _DEFAULTS.keys()):
        raise AttributeError(f"hpu_backend has no option {unknown[0]!r}")
    options = _DEFAULTS | options
    if options["force_static_compile"] and _is_symbolic(example_inputs):
        raise RuntimeError("hpu_backend got symbolic sizes although force_static_compile is set")

    def compile_aten(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if options["use_inplace_index_copy"]:
            _write_rows_in_place(module.graph)
        return _Recipes(module, _is_symbolic(inputs), options["use_eager_fallback"]).boxed()

    compiler = devices.aot_backend(compile_aten, options["keep_input_mutations"])
    return compiler(graph_module, example_inputs)


def _write_rows_in_place(graph: fx.Graph) -> None:
    """AOTAutograd has spelt ``index_copy_`` as a copy of the whole input, which Intel's undoes."""
    aten = torch.ops.aten
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, value = store.args[:2]
        is_row_write = value.target is aten.index_copy.default and value.args[0] is target
        if is_row_write and set(target.users) == {store, value}:
            value.target = aten.index_copy_.default
            store.replace_all_uses_with(value)
            graph.erase_node(store)


class _Recipes:
    """An ATen graph in which each unbroken run of ops that can join a recipe is one recipe."""

    def __init__(self, module: fx.GraphModule, dynamic: bool, allow_eager: bool) -> None:
        ops = [node for node in module.graph.nodes if _is_op(node)]
        eager = {node for node in ops if _leaves_recipe(node, dynamic)}
        self.module = module
        self.left = sorted({_name(node) for node in eager})
        results = module.graph.output_node().all_input_nodes
        views = [_name(node) for node in results if getattr(node.target, "is_view", False)]
        if (self.left or views) and not allow_eager:
            raise RuntimeError(
                f"use_eager_fallback is off, and these cannot join a recipe: {self.left + views}"
            )
        inputs = module.graph.find_nodes(op="placeholder")
        written = {node.args[0] for node in ops if _name(node).endswith("_")}
        self._written = [index for index, node in enumerate(inputs) if node in written]
        self._results = [Spec.of(x) for x in _tensors_of(module.graph.output_node())]
        self._offsets: set[tuple[int, ...]] = set()  # those that it has been compiled for
        self._count, self._launch = 0, timing.launcher(copy_of(module.graph))
        for is_eager, (first, *_) in itertools.groupby(ops, eager.__contains__):
            with module.graph.inserting_before(first):
                module.graph.call_function(_end_recipe if is_eager else _begin_recipe)
            self._count += not is_eager
        for node in ops:
            _keep_traced_layout(node, dynamic)
        module.recompile()
        self._tally_left()

    def boxed(self) -> Callable[[list[Any]], Any]:
        def run(args: list[Any]) -> Any:
            self._check_states(args)
            self._compile_for(args)
            if bridge_config.get_pt_compile_only_mode():
                return list(map(_garbage, self._results))
            self._tally_left()
            native.library().set_in_recipe(True)  # which stops the host's clock
            self._launch()
            _end_recipe()
            syncs_before = native.library().host_syncs()
            try:
                return self.module.forward(*args)
            finally:
                _end_recipe()
                for _ in range(native.library().host_syncs() - syncs_before):
                    counting.tally("syncs_in_recipes")

        return devices.taking_a_list(run)

    def _check_states(self, args: Sequence[Any]) -> None:
        storages = [storage_id(args[index]) for index in self._written]
        if len(set(storages)) < len(storages):
            raise RuntimeError("forbidden: a card corrupts written inputs that share an allocation")

    def _compile_for(self, args: Sequence[Any]) -> None:
        """A recipe compiles at its first call, and again for an input at a new storage offset."""
        offsets = tuple(int(x.storage_offset()) for x in args if isinstance(x, torch.Tensor))
        if offsets not in self._offsets:
            for _ in range(self._count):
                compile_recipe(self.module)
            self._offsets.add(offsets)

    def _tally_left(self) -> None:
        for name in self.left:
            counting.tally(f"left_recipe:{name}")


def _tensors_of(output: fx.Node) -> list[torch.Tensor]:
    values = (
        node.meta.get("val") for node in tree_leaves(output.args) if isinstance(node, fx.Node)
    )
    return [value for value in values if isinstance(value, torch.Tensor)]


def _garbage(like: Spec) -> torch.Tensor:
    return like.empty().fill_(math.nan if like.dtype.is_floating_point else 1)


def compile_recipe(module: fx.GraphModule) -> None:
    counting.tally("recipes_compiled")


def passes_validation(op: OpOverload) -> bool:
    """Intel checks each of its own ops, and runs one that it refuses eagerly, with no message."""
    return True


def _begin_recipe() -> None:
    counting.tally("recipes_run")
    native.library().set_in_recipe(True)


def _end_recipe() -> None:
    native.library().set_in_recipe(False)


def _keep_traced_layout(node: fx.Node, dynamic: bool) -> None:
    """The graph's views hold for its traced strides, which a kernel need not reproduce."""
    aten, op, traced = torch.ops.aten, node.target, node.meta.get("val")
    if dynamic:
        if op in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    elif (
        isinstance(op, OpOverload)
        and isinstance(traced, torch.Tensor)
        and schema_of(op).returns[0].alias_info is None
        and all(isinstance(n, int) for n in (*traced.shape, *traced.stride()))
    ):
        with node.graph.inserting_after(node):
            laid_out = node.graph.call_function(_with_strides, (node, traced.stride()))
        node.replace_all_uses_with(laid_out, lambda user: user is not laid_out)


def _with_strides(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if x.stride() == strides or 0 in strides:
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _leaves_recipe(node: fx.Node, dynamic: bool) -> bool:
    name = _name(node)
    if name in _ALWAYS_EAGER or (dynamic and name in _STATIC_ONLY):
        return True
    if getattr(node.target, "namespace", "aten") not in ("aten", "prims", "hpu"):
        return True  # the graph compiler knows no custom op, and a collective ends a recipe
    if any(tensor.device.type != "hpu" for tensor in _tensors(node)):
        return True
    if name in ("_to_copy", "copy", "copy_") and any(
        tensor.device.type != "hpu" for arg in node.all_input_nodes for tensor in _tensors(arg)
    ):
        return True
    if any(isinstance(x, float) and math.isnan(x) for x in tree_leaves((node.args, node.kwargs))):
        return True
    if isinstance(op := node.target, OpOverload):
        given = [x for source in node.all_input_nodes for x in _tensors(source)] or _tensors(node)
        if op.namespace == "aten" and not support.runs_on_the_card(op, [x.dtype for x in given]):
            return True
        if op.namespace == "hpu" and not passes_validation(op):
            return True
    if name == "permute":
        return _tensors(node)[0].dtype == torch.int64
    if name == "index" or name in _INDEX_PUT:
        indices: Any = node.args[1]
        if None in indices:
            return True
        masks = sum(_tensors(index)[0].dtype == torch.bool for index in indices)
        return masks > (0 if name == "index" else 1)  # reading through a mask needs nonzero
    return False


def _is_op(node: fx.Node) -> bool:
    """Whether the node computes on tensors, and not merely on sizes or tuples."""
    if isinstance(node.target, HigherOrderOperator):
        return True
    return isinstance(node.target, OpOverload) and (
        bool(_tensors(node)) or _name(node) in _ALWAYS_EAGER
    )


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def _is_symbolic(inputs: Sequence[Any]) -> bool:
    sizes = (n for x in inputs for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return any(isinstance(n, torch.SymInt) and not n.node.expr.is_number for n in sizes)
