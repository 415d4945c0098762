"""What Intel's fused ops compute and read, for the cost model."""

from __future__ import annotations

import math

from torch import Tensor, fx

from gaudi_compile.ir import aten, is_op
from gaudi_compile.ir.graphs import ancestors
from gaudi_compile.ir.nodes import arguments, op_name

_WEIGHTS = ("w1", "w2", "w12", "w3")


def _value(node: fx.Node) -> Tensor:
    return node.meta["val"]


def operations(node: fx.Node) -> float:
    """On the matrix engine: two for each multiply-add."""
    name, a = op_name(node), arguments(node)
    if name == "fp8_gemm_v2":
        return 2.0 * _value(node).numel() * _value(a["A"]).shape[-1]
    if name.endswith("sdpa_recomp_fwd"):
        q, v = _value(a["q"]), _value(a["v"])
        scores = math.prod(q.shape[:-1]) * v.shape[-2] / (2 if a["is_causal"] else 1)
        return 2.0 * scores * (q.shape[-1] + v.shape[-1])
    if name == "sdpa_recomp_bwd":  # it makes the scores again, and then four gradients
        q, v = _value(a["q"]), _value(a["v"])
        scores = math.prod(q.shape[:-1]) * v.shape[-2] / (2 if a["is_causal"] else 1)
        return 2.0 * scores * (3 * q.shape[-1] + 2 * v.shape[-1])
    if name.startswith("mixture_of_experts"):
        weights = [_value(w) for name in _WEIGHTS for w in a.get(name, ())]
        entries = sum(w.numel() * (1 if w.is_floating_point() else 2 * w.itemsize) for w in weights)
        entries *= 3 if name.endswith("bwd") else 1
        return 2.0 * _value(a["hidden_states"]).shape[0] * _share_per_token(node) * entries
    return 0.0


def is_in_fp8(node: fx.Node) -> bool:
    return _value(node.all_input_nodes[0]).dtype.itemsize == 1


def expert_weights(node: fx.Node) -> list[fx.Node]:
    """With their scales and biases: all that is read only for an expert that is chosen."""
    a = arguments(node) if op_name(node).startswith("mixture_of_experts") else {}
    lists = (value for value in a.values() if isinstance(value, list))
    return [each for listed in lists for each in listed if isinstance(each, fx.Node)]


def share_of_experts_read(node: fx.Node) -> float:
    """The expected share that at least one token chooses, if routing is uniform."""
    tokens = _value(arguments(node)["hidden_states"]).shape[0]
    return 1 - (1 - _share_per_token(node)) ** tokens


def _share_per_token(node: fx.Node) -> float:
    """A call may have only some of the experts, so their number is taken from the router."""
    a = arguments(node)
    ids = a["expert_routing_table"]
    choices = (n for n in reversed(ancestors([ids])) if is_op(n, aten.topk))
    router = next(choices, None)
    if router is None:
        return min(_value(ids).shape[1] / (a["experts_max"] + 1), 1.0)
    return (
        arguments(router)["k"] / _value(router.all_input_nodes[0]).shape[arguments(router)["dim"]]
    )
