"""``mixture_of_experts``: ``out[t] = sum over k of weight[t,k] * expert[ids[t,k]](x[t])``.

``w1`` is the gate, ``w2`` up, ``w12`` both and ``w3`` down. The overloads differ in which arguments
they have, so that is how this file tells them apart.
"""

import functools
import os
from collections.abc import Callable

import torch
import torch.nn.functional as F

from gaudi_compile.emulator import machine
from gaudi_compile.emulator.ops import fp8, int4
from gaudi_compile.emulator.ops.contract import (
    Call,
    Kernel,
    check_float,
    confirmed,
    emulated,
    require,
)

_MAX_EXPERTS = 64
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


def _has_relu2() -> bool:
    return machine.current().release >= "1.24.2"


def _packing(call: Call) -> str | None:
    return "mxfp4" if hasattr(call, "is_fp4") else "int4" if hasattr(call, "is_signed") else None


def _scaling(call: Call) -> str | None:
    """Of the forms in fp8."""
    if _packing(call):
        return None
    if hasattr(call, "block_size"):
        return "blockwise"
    if hasattr(call, "d_scale_intermediate_hidden_states"):
        return "static"
    return "dynamic" if hasattr(call, "d_scale_hidden_states") else None


def _dtype(call: Call) -> torch.dtype:
    return torch.bfloat16 if _scaling(call) else call.hidden_states.dtype


def _check(call: Call) -> None:
    _check_routing(call)
    experts = len(call.w3)
    confirmed(experts <= _MAX_EXPERTS, f"more than {_MAX_EXPERTS} experts in a call ({experts})")
    require(
        call.experts_min >= 0 and experts == call.experts_max - call.experts_min + 1 > 0,
        f"experts_min and experts_max are inclusive, so {call.experts_min} to "
        f"{call.experts_max} does not describe {experts} experts",
    )
    confirmed(call.chunk_size == 0 and call.total_experts == 0, "chunk_size or total_experts")
    for name, value in vars(call).items():
        if isinstance(value, list):
            require(len(value) == experts, f"{name} must have one item for each of the experts")
    if hasattr(call, "w12_bias"):
        confirmed(call.permuted_weights, "biases without permuted_weights")
        hangs = machine.current().chip == "gaudi2" and not _scaling(call) and not _packing(call)
        require(not hangs, "bias_fused_weights hangs a Gaudi 2; use an fp8 form or plain matmuls")
    else:
        known = [name for name in ACTIVATIONS if name != "relu2" or _has_relu2()]
        require(call.activation in known, f"activation must be one of {known}")
    emulated(getattr(call, "is_gated", True), "experts with no gate")

    require(call.w3[0].ndim == 2, "each expert's weight must be a 2-D tensor")
    hidden, inner = call.hidden_states.shape[1], call.w3[0].shape[int(call.permuted_weights)]
    if _packing(call):
        confirmed(call.permuted_weights, "packed weights without permuted_weights")
        inner *= 2 * call.w3[0].itemsize
        _check_packed(call, "w12", 2 * inner, hidden)
        _check_packed(call, "w3", hidden, inner)
    elif hasattr(call, "w12"):
        _check_projection(call, "w12", 2 * inner, hidden)
    else:
        _check_projection(call, "w1", inner, hidden)
        _check_projection(call, "w2", inner, hidden)
    if not _packing(call):
        _check_projection(call, "w3", hidden, inner)
    if _scaling(call) == "static":
        for scale in (call.d_scale_hidden_states, *call.d_scale_intermediate_hidden_states):
            fp8.check_scale(scale, "a static activation scale")
    elif _scaling(call) == "dynamic":
        tokens = call.hidden_states.shape[0]
        fp8.check_scale(call.d_scale_hidden_states, "the input scale", (tokens,), (tokens, 1))


def _check_routing(call: Call) -> None:
    x, ids, weights = call.hidden_states, call.expert_routing_table, call.router_weights
    if _scaling(call) == "blockwise" or _packing(call):
        require(x.dtype == torch.bfloat16, f"hidden_states must be bf16, not {x.dtype}")
    elif _scaling(call):
        fp8.check_fp8(x.dtype, "hidden_states")
    else:
        check_float(x.dtype, "hidden_states")
    require(x.ndim == 2, f"hidden_states must be 2-D, not {list(x.shape)}")
    if _packing(call) == "mxfp4":  # Intel's tests pass int64, which vllm-gaudi says does not work
        confirmed(ids.dtype == torch.int32, f"a routing table of {ids.dtype} with MXFP4")
    else:
        require(ids.dtype == torch.int64, f"the routing table must be int64, not {ids.dtype}")
    require(
        weights.dtype == _dtype(call), f"router_weights must be {_dtype(call)}, not {weights.dtype}"
    )
    require(
        ids.ndim == 2 and ids.shape == weights.shape and ids.shape[0] == x.shape[0],
        f"the routing table {list(ids.shape)} and router_weights {list(weights.shape)} "
        f"must both be [{x.shape[0]}, K]",
    )


def _check_packed(call: Call, name: str, outputs: int, inputs: int) -> None:
    def each(listed: str, dtype: torch.dtype, *shape: int) -> None:
        for x in getattr(call, listed, None) or ():
            require((x.dtype, x.shape) == (dtype, shape), f"each {listed} must be {dtype} {shape}")
            confirmed(x.is_contiguous(), f"a strided {listed}, which a card may copy at every call")

    scales, groups = f"d_scale_{name}", getattr(call, f"d_scale_{name}")[0].shape[-1]
    each(f"{name}_bias", torch.bfloat16, outputs)
    if _packing(call) == "mxfp4":
        confirmed(call.is_fp4 and call.block_size == 32, "anything but fp4 in blocks of 32")
        require(inputs % 32 == 0, f"{inputs} inputs are no whole blocks")
        each(name, torch.uint8, outputs, inputs // 2)
        each(scales, torch.uint8, outputs, inputs // 32)
        return
    confirmed(inputs % (32 * groups) == 0, "groups that are no multiple of 32")
    has_all = (call.zero_point_w12 is None) == (call.zero_point_w3 is None)
    require(has_all, "zero points are given for all weights or for none")
    each(name, torch.int32, outputs, inputs // 8)
    for listed in (scales, f"zero_point_{name}"):
        each(listed, torch.bfloat16, outputs, groups)


def _unpacked(call: Call, name: str, expert: int) -> torch.Tensor:
    """The kernel expands an expert to bf16 before it multiplies."""
    words, scale = getattr(call, name)[expert], getattr(call, f"d_scale_{name}")[expert]
    if _packing(call) == "mxfp4":
        return int4.mxfp4(words, scale).bfloat16()
    codes, zeros = int4.nibbles(words), getattr(call, f"zero_point_{name}")
    values = ((codes ^ 8) - 8 if call.is_signed else codes).unflatten(1, (scale.shape[1], -1))
    values = values.float() - (zeros[expert][..., None] if zeros else 0)
    return (values * scale[..., None]).flatten(1).bfloat16()


def _check_projection(call: Call, name: str, outputs: int, inputs: int) -> None:
    shape = (outputs, inputs) if call.permuted_weights else (inputs, outputs)
    dtype = fp8.E4M3 if _scaling(call) else call.hidden_states.dtype
    for weight in getattr(call, name):
        require(weight.shape == shape, f"each {name} must be {shape}, not {tuple(weight.shape)}")
        confirmed(weight.is_contiguous(), f"a strided {name}, which a card may copy at every call")
        require(weight.dtype == dtype, f"each {name} must be {dtype}, not {weight.dtype}")
    for bias in getattr(call, f"{name}_bias", ()):
        require(
            bias.shape == (outputs,) and bias.dtype == _dtype(call),
            f"each {name}_bias must be {_dtype(call)} [{outputs}]",
        )
    for scale in getattr(call, f"d_scale_{name}", ()):
        if _scaling(call) == "blockwise":
            require(call.block_size > 0, "block_size must be positive")
            blocks = tuple(-(-size // call.block_size) for size in shape)
            require(
                scale.shape == blocks and scale.dtype == torch.bfloat16,
                f"each d_scale_{name} must be bf16 {list(blocks)}",
            )
        elif _scaling(call) == "dynamic":
            fp8.check_scale(scale, f"d_scale_{name}", (outputs,), (1, outputs))
        else:
            fp8.check_scale(scale, f"d_scale_{name}")


def _project(call: Call, name: str, expert: int, x: torch.Tensor) -> torch.Tensor:
    weight = _unpacked(call, name, expert) if _packing(call) else getattr(call, name)[expert]
    weight = fp8.decode(weight) if _scaling(call) else weight.float()
    scale = getattr(call, f"d_scale_{name}")[expert] if _scaling(call) else None
    if scale is not None and _scaling(call) == "blockwise":
        spread = scale.repeat_interleave(call.block_size, 0).repeat_interleave(call.block_size, 1)
        weight, scale = weight * spread[: weight.shape[0], : weight.shape[1]], None
    out = fp8.scaled(x @ (weight.T if call.permuted_weights else weight), scale)
    biases = getattr(call, f"{name}_bias", None)
    return out + biases[expert] if biases else out


def _gated(call: Call, expert: int, x: torch.Tensor) -> torch.Tensor:
    if not hasattr(call, "w12"):
        gate, up = _project(call, "w1", expert, x), _project(call, "w2", expert, x)
        return ACTIVATIONS[call.activation](gate) * up
    both = _project(call, "w12", expert, x)
    gate, up = both.chunk(2, -1)
    if not hasattr(call, "w12_bias"):
        return ACTIVATIONS[call.activation](gate) * up
    if os.environ.get("PT_HPU_GPT_MOE_WT_INTERLEAVED") != "0":
        gate, up = both[:, 0::2], both[:, 1::2]
    gate, up = gate.clamp(max=call.limit), up.clamp(-call.limit, call.limit)
    return (up + 1) * gate * torch.sigmoid(call.alpha * gate)


def _expert(call: Call, expert: int, x: torch.Tensor, compiled: bool) -> torch.Tensor:
    inner = _gated(call, expert, x)
    if _scaling(call) == "static":
        scale = call.d_scale_intermediate_hidden_states[expert]
        # The eager op misapplies this scale, and is right only when it is 1.
        inner = fp8.encode(inner / scale).float() * (scale if compiled else 1)
    elif _scaling(call) == "dynamic":
        scale = (inner.abs().amax(-1, keepdim=True) + 1e-8) / machine.current().fp8_max
        inner = fp8.encode(inner / scale).float() * scale
    return _project(call, "w3", expert, inner)


def _fake(call: Call) -> torch.Tensor:
    return call.hidden_states.new_empty(call.hidden_states.shape, dtype=_dtype(call))


def _run(call: Call) -> torch.Tensor:
    x, ids = call.hidden_states, call.expert_routing_table
    if _scaling(call) in ("static", "dynamic"):
        scale = call.d_scale_hidden_states
        x = fp8.decode(x) * (scale.reshape(-1, 1) if isinstance(scale, torch.Tensor) else scale)
    x = x.float()

    # Outside a compiled graph a card runs another implementation: every expert on every token,
    # with ids taken as positions in the weight lists.
    compiled = int4.is_in_a_graph()
    require(compiled or not _packing(call), "the packed forms run only in a compiled graph")
    if not compiled:
        require(
            ((ids >= 0) & (ids < len(call.w3))).all(),
            "outside a recipe the op ignores experts_min and experts_max, "
            f"so an expert id is out of range for these {len(call.w3)} weights",
        )
    out = x.new_zeros(x.shape)
    for expert in range(len(call.w3)):
        chosen = ids == expert + (call.experts_min if compiled else 0)
        weight = torch.where(chosen, call.router_weights.float(), 0).sum(-1, keepdim=True)
        tokens = chosen.any(-1) if compiled else slice(None)
        out[tokens] += weight[tokens] * _expert(call, expert, x[tokens], compiled)
    return out.to(_dtype(call))


KERNELS = {"mixture_of_experts": Kernel(_check, _fake, _run)}
