"""The backward ops of attention, RMSNorm, rotary and experts. Each is written from its formula."""

import copy

import torch
import torch.nn.functional as F

from gaudi_compile.emulator import machine
from gaudi_compile.emulator.ops import attention, int4, moe, norm, rotary
from gaudi_compile.emulator.ops.contract import Call, Kernel, confirmed, require

Tensors = tuple[torch.Tensor, ...]


def _with(call: Call, **changes: object) -> Call:
    other = copy.copy(call)
    vars(other).update(changes)
    return other


def _same(given: torch.Tensor, like: torch.Tensor, name: str) -> None:
    wanted = f"{like.dtype} {list(like.shape)}, not {given.dtype} {list(given.shape)}"
    require((given.dtype, given.shape) == (like.dtype, like.shape), f"{name} must be {wanted}")


def _like(*tensors: torch.Tensor) -> Tensors:
    return tuple(x.new_empty(x.shape) for x in tensors)


def _forward_attention(call: Call) -> Call:
    absent = {"valid_seq_len": None, "seq_padding_type": "left", "window_size": [-1, -1]}
    return _with(call, requires_backward=True, sink=None, **absent)


def _check_attention(call: Call) -> None:
    forward, kernel = _forward_attention(call), attention.KERNELS["sdpa_recomp_fwd"]
    kernel.check(forward)
    result, m, linv, seed = kernel.fake(forward)
    for name, like in {"grad": result, "fwd_out": result, "m": m, "linv": linv}.items():
        _same(getattr(call, name), like, name)
    require(call.seed is not None or not call.p, "dropout needs the forward's seed")
    if call.seed is not None:
        _same(call.seed, seed, "seed")


def _run_attention(call: Call) -> Tensors:
    q, k, v, dy, result = (x.float() for x in (call.q, call.k, call.v, call.grad, call.fwd_out))
    scores = attention.scores(_forward_attention(call), q, k)
    # How a card scales its statistics is not known, so a caller may only hand them on.
    for given, own in zip((call.m, call.linv), attention.statistics(call, scores), strict=True):
        agrees = torch.isclose(given.float(), own.float(), rtol=0.05, atol=0.05, equal_nan=True)
        matters = (dy != 0).any(-1, keepdim=True) & dy.isfinite().all(-1, keepdim=True)
        require((agrees | ~matters).all(), "m and linv must be the forward's own")
    weights = scores.softmax(-1)
    gain = attention.dropout_gain(call.p, call.seed, weights)
    of_scores = weights * (dy @ v.mT * gain - (dy * result).sum(-1, keepdim=True)) * call.scale
    gradients = of_scores @ k, of_scores.mT @ q, (weights * gain).mT @ dy
    pairs = zip(gradients, (q, k, v), strict=True)
    return tuple(found.sum_to_size(x.shape).to(call.q.dtype).contiguous() for found, x in pairs)


def _check_norm(call: Call) -> None:
    kernel = norm.KERNELS["rms_norm"]
    kernel.check(call)
    result, inverse = kernel.fake(call)
    _same(call.grad_in, result, "grad_in")
    _same(call.inverse_rms, inverse, "inverse_rms")
    require(call.bwd_mode in (0, 1), "bwd_mode must be 0 or 1")


def _run_norm(call: Call) -> Tensors:
    normed, dy = call.data_in.float() * call.inverse_rms, call.grad_in.float()
    scaled = dy * call.gamma.float()
    dx = call.inverse_rms * (scaled - normed * (normed * scaled).mean(-1, keepdim=True))
    return dx.to(call.data_in.dtype).contiguous(), (dy * normed).sum((0, 1)).to(call.gamma.dtype)


_ROTARY = rotary.KERNELS["rotary_pos_embedding"]


def _run_rotary(call: Call) -> torch.Tensor:
    dy, zero, one = call.grad_in, torch.zeros_like(call.sin), torch.ones_like(call.sin)

    def rotary_of(x: torch.Tensor, sin: torch.Tensor, cos: torch.Tensor) -> torch.Tensor:
        return _ROTARY.run(_with(call, input=x.float(), sin=sin, cos=cos))

    turned = rotary_of(rotary_of(dy, zero, call.sin), one, zero)
    return (rotary_of(dy, zero, call.cos) - turned).to(dy.dtype)


_EXPERTS = moe.KERNELS["mixture_of_experts"]


def _check_experts(call: Call) -> None:
    _EXPERTS.check(call)
    confirmed(not machine.current().lazy, "the training ops for experts in lazy mode")
    if hasattr(call, "grad_tokens_in"):
        _same(call.grad_tokens_in, call.hidden_states, "grad_tokens_in")


def _weight_lists(call: Call) -> list[list[torch.Tensor]]:
    return [getattr(call, name) for name in ("w1", "w2", "w12", "w3") if hasattr(call, name)]


def _fake_experts(call: Call) -> list[torch.Tensor]:
    weights = (w for listed in _weight_lists(call) for w in listed)
    return [*_like(call.hidden_states, call.router_weights, *weights)]


def _run_recomputing_forward(call: Call) -> torch.Tensor:
    require(int4.is_in_a_graph(), "it runs only in a compiled graph")
    return _EXPERTS.run(call)


def _slope(activation: str, x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    if activation == "gelu":
        return torch.ops.aten.gelu_backward(dy, x, approximate="tanh")
    if activation == "silu":
        return dy * x.sigmoid() * (1 + x * (1 - x.sigmoid()))
    return dy * (2 * F.relu(x) if activation == "relu2" else x > 0)


def _run_experts(call: Call) -> list[torch.Tensor]:
    require(int4.is_in_a_graph(), "it runs only in a compiled graph")
    dx, of_router = (torch.zeros(x.shape) for x in (call.hidden_states, call.router_weights))
    by_expert = []
    for expert, weights in enumerate(zip(*_weight_lists(call), strict=True)):
        *firsts, down = (w.float() if call.permuted_weights else w.float().T for w in weights)
        rows, slots = (call.expert_routing_table == expert + call.experts_min).nonzero().T
        x, dy = call.hidden_states[rows].float(), call.grad_tokens_in[rows].float()
        gate, up = (x @ torch.cat(firsts).T).chunk(2, -1)
        gated = moe.ACTIVATIONS[call.activation](gate)
        of_router[rows, slots] = ((gated * up) @ down.T * dy).sum(-1)
        dy = dy * call.router_weights[rows, slots, None].float()
        inner = dy @ down
        both = torch.cat([_slope(call.activation, gate, inner * up), inner * gated], -1)
        dx.index_add_(0, rows, both @ torch.cat(firsts))
        found = *(both.T @ x).chunk(len(firsts)), dy.T @ (gated * up)
        by_expert.append([w if call.permuted_weights else w.T for w in found])
    gradients = [dx, of_router, *(w for listed in zip(*by_expert, strict=True) for w in listed)]
    return [gradient.to(call.hidden_states.dtype).contiguous() for gradient in gradients]


_NORM = Kernel(_check_norm, lambda call: _like(call.data_in, call.gamma), _run_norm)
KERNELS = {
    "sdpa_recomp_bwd": Kernel(_check_attention, lambda c: _like(c.q, c.k, c.v), _run_attention),
    "rms_norm_backward": _NORM,
    "rms_norm_fast_backward": _NORM,
    "rotary_pos_embedding_backward": Kernel(
        lambda call: _ROTARY.check(_with(call, input=call.grad_in)),
        lambda call: _like(call.grad_in)[0],
        _run_rotary,
    ),
    "mixture_of_experts_recomp_fwd": Kernel(
        _check_experts, _EXPERTS.fake, _run_recomputing_forward
    ),
    "mixture_of_experts_recomp_bwd": Kernel(_check_experts, _fake_experts, _run_experts),
}
