"""Differentiates a function of fixed shapes with torch's own formulas, even inside another trace.

A pre-dispatch trace cannot see what autograd saves inside an op. So the function and its backward
pass are traced apart, into plain ATen ops, and those are then called.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from gaudi_compile.errors import Unsupported

aten = torch.ops.aten
_KEYS = torch._C.DispatchKey
# The passes after this one treat tensors as values, and choose their own strides.
_WITHOUT_STRIDES = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.detach.default: aten.alias.default,
}


def pull_back(
    function: Callable[..., object],
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    cotangents: Sequence[Tensor | None],
) -> list[Tensor]:
    """The gradients of the ``wanted`` inputs, given those of some of the function's results."""
    given = [*inputs, *(x for x in cotangents if x is not None)]

    def joint(*tensors: Tensor) -> Sequence[Tensor]:
        results = zip(tree_leaves(function(*tensors[: len(inputs)])), cotangents, strict=True)
        ends = [result for result, cotangent in results if cotangent is not None]
        pairs = [(y, dy) for y, dy in zip(ends, tensors[len(inputs) :], strict=True)]
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        leaves = [tensors[at] for at in wanted]
        if not pairs:
            return [torch.zeros_like(x) for x in leaves]
        ys, dys = zip(*pairs, strict=True)
        return torch.autograd.grad(ys, leaves, dys, allow_unused=True, materialize_grads=True)

    likes = [(tuple(x.shape), x.dtype, x.device) for x in given]
    with _outside_any_trace():
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True):
            fakes = [
                torch.empty(shape, dtype=dtype, device=device, requires_grad=at in wanted)
                for at, (shape, dtype, device) in enumerate(likes)
            ]
        traced = make_fx(joint, tracing_mode="fake")(*fakes)
        if any(map(_writes, traced.graph.nodes)):
            pure = torch.func.functionalize(traced.forward)
            traced = make_fx(lambda *x: pure(*x), tracing_mode="fake")(*map(Tensor.detach, fakes))
        _as_values(traced)
    return [gradient.contiguous() for gradient in traced.forward(*given)]


def eager_pullback(
    function: Callable[[Tensor], Tensor], x: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The result, and a function from its gradient to that of ``x``, inside an op's own kernel."""
    with _outside_any_trace():
        leaf = x.clone().requires_grad_()
        result = function(leaf)

    def pull(dy: Tensor) -> Tensor:
        with _outside_any_trace():
            return torch.autograd.grad(result, leaf, dy)[0]

    return result.detach(), pull


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _as_values(traced: fx.GraphModule) -> None:
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        if node.op == "get_attr" or "as_strided" in str(node.target):
            raise Unsupported("torch's formula for its gradient holds a constant, or reads strides")
        node.target = _WITHOUT_STRIDES.get(node.target, node.target)
    traced.recompile()


@contextmanager
def _outside_any_trace() -> Iterator[None]:
    """With autograd on, which it is not inside an op's own kernel."""
    with ExitStack() as stack:
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        for key in (_KEYS.AutogradFunctionality, _KEYS.ADInplaceOrView, _KEYS.Python):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(without_saving_hooks())
        yield


@contextmanager
def without_saving_hooks() -> Iterator[None]:
    """A checkpoint around the call counts what autograd saves, and must not see our fakes."""
    before = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(before)


def release_saved_tensors(context: object) -> None:
    """In a backward pass that does not retain its graph, so that each is freed after its use."""
    if clear := getattr(context, "maybe_clear_saved_tensors", None):
        clear()


def is_reentrant_checkpoint_replaying() -> bool:
    """The other kind of checkpoint also runs code in a backward pass, but under its own hooks."""
    is_in_backward = torch._C._current_graph_task_id() != -1
    return is_in_backward and not torch._C._autograd._top_saved_tensors_default_hooks(True)
