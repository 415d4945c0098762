"""Spells out what a pre-dispatch trace hides inside an op.

Such a trace keeps ``einsum`` or ``linear`` as one node, which is what patterns want. But it
shows neither the casts that autocast makes inside, nor that ``einsum`` may return a view.
Dynamo has run each op on the same symbolic sizes, so its guards cover the branches taken here.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gaudi_compile.compat import autocast
from gaudi_compile.compat.tensors import storage_id

aten = torch.ops.aten
_PLACE = ("nn_module_stack", "stack_trace", "step")
_VIEWS_IN_PLACE = {
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
    aten.swapaxes_.default: aten.transpose.int,
    aten.swapdims_.default: aten.transpose.int,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
}


def spell_out(traced: fx.Graph) -> None:
    """Rewrite the graph so that autocast has no effect on it, and only view ops return views."""
    inputs = traced.find_nodes(op="placeholder")
    values = [node.meta.get("val") for node in traced.nodes]
    mode = next((v.fake_mode for v in values if hasattr(v, "fake_mode")), None)
    if mode is None:
        return
    with (
        mode.shape_env.suppress_guards(),
        mode,
        enable_python_dispatcher(),  # as Dynamo has it; some C++ composites would fix a size
        torch.inference_mode(False),
        torch.no_grad(),
        autocast.Switcher() as switcher,
    ):
        for node in list(traced.nodes):
            switcher.follow(node)
            if node.target in _VIEWS_IN_PLACE and node.args[0] not in inputs:
                # Later nodes read the tensor through this one, so to them it is a view.
                node.target = _VIEWS_IN_PLACE[node.target]
            elif not _may_hide_something(node):
                continue
            elif _returns_an_input(node):
                _replace_by(node, node.all_input_nodes[0])
            elif _returns_a_view(node):
                _inline(node)
            elif autocast.is_on():
                _make_casts_explicit(node)


def _may_hide_something(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or op.is_view or op._schema.is_mutable:
        return False
    key = "CompositeImplicitAutograd"
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return bool(_tensors(node)) and (is_composite or autocast.acts_on(op))


def _tensors(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]


def _returns_a_view(node: fx.Node) -> bool:
    read = {storage_id(x) for source in node.all_input_nodes for x in _tensors(source)}
    return any(storage_id(x) in read for x in _tensors(node))


def _returns_an_input(node: fx.Node) -> bool:
    """Whether the op returns its input itself.

    Dropout that is switched off does, although on fake tensors it makes a copy.
    """
    if node.target is aten.dropout.default:
        return not (node.args[1] and node.args[2])
    return node.target is aten.type_as.default and _returns_a_view(node)


class _Recorder(TorchDispatchMode):
    """Records the ops that a call comes down to, and which of its tensors were cast."""

    def __init__(self) -> None:
        super().__init__()
        self.ops = Counter[tuple[object, ...]]()
        self.casts: list[tuple[object, torch.dtype]] = []

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if made := [leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]:
            self.ops[func, *made] += 1
        if func is aten._to_copy.default:
            self.casts.append((args[0], result.dtype))
        return result


def _call(node: fx.Node, read: Callable[[fx.Node], Any]) -> object:
    args, kwargs = fx.map_arg((node.args, node.kwargs), read)
    assert callable(node.target)
    return node.target(*args, **kwargs)


def _make_casts_explicit(node: fx.Node) -> None:
    """Turn the casts that autocast makes inside an op into nodes.

    The op stays whole if casting its arguments does all that autocast did, and is inlined
    otherwise.
    """
    with _no_cast_cache(), _Recorder() as seen:
        _call(node, lambda source: source.meta["val"])
    cast = {
        source: dtype
        for tensor, dtype in reversed(seen.casts)
        for source in node.all_input_nodes
        if source.meta["val"] is tensor
    }
    # The op itself may widen an argument that autocast has left alone, as attention does.
    narrowing = {x: to for x, to in cast.items() if to.itemsize < x.meta["val"].dtype.itemsize}
    for casts in ({}, cast, narrowing) if cast else ({},):
        if _without_autocast(node, casts) == seen.ops:
            for source, dtype in casts.items():
                with node.graph.inserting_before(node):
                    new = node.graph.call_function(
                        aten._to_copy.default, (source,), {"dtype": dtype}
                    )
                new.meta = {**_place(node), "val": source.meta["val"].to(dtype)}
                node.replace_input_with(source, new)
            return
    _inline(node)


def _without_autocast(node: fx.Node, casts: Mapping[fx.Node, torch.dtype]) -> object:
    def read(source: fx.Node) -> object:
        value = source.meta["val"]
        return value.to(casts[source]) if source in casts else value

    with autocast.off(), autocast.quiet_errors(), _Recorder() as seen:
        try:
            _call(node, read)
        except (RuntimeError, AssertionError):  # the dtypes do not go together
            return None
    return seen.ops


@contextmanager
def _no_cast_cache() -> Iterator[None]:
    """Turn off autocast's cache, with which a weight's cast would be seen only the first time."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _place(node: fx.Node) -> dict[str, object]:
    return {key: node.meta[key] for key in _PLACE if key in node.meta}


def _inline(node: fx.Node) -> None:
    """Replace the node by the ops that it comes down to."""
    sources = node.all_input_nodes

    def run(*values: object) -> object:
        return _call(node, dict(zip(sources, values, strict=True)).__getitem__)

    with _no_cast_cache():
        inner = make_fx(run)(*(source.meta["val"] for source in sources)).graph
    if inner.find_nodes(op="get_attr"):
        node.meta["is_opaque"] = True
        return
    copies = dict(zip(inner.find_nodes(op="placeholder"), sources, strict=True))
    with node.graph.inserting_before(node):
        result = node.graph.graph_copy(inner, copies)
    for copy in set(copies.values()) - set(sources):
        copy.meta.update(_place(node))
    _replace_by(node, result)


def _replace_by(node: fx.Node, result: fx.node.Argument) -> None:
    if isinstance(result, list | tuple):
        for user in list(node.users):
            _, index = user.args
            assert isinstance(index, int)
            _replace_by(user, result[index])
    else:
        assert isinstance(result, fx.Node)
        node.replace_all_uses_with(result)
    node.graph.erase_node(node)
