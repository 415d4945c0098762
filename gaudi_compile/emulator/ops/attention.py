"""Fused attention, in bf16 or fp32 and in fp8.

q is ``[B,H,Sq,D]``, k ``[B,H,Sk,D]`` and v ``[B,H,Sk,Dv]``. The op only broadcasts leading dims, so
grouped heads come as q ``[B,Hkv,H/Hkv,Sq,D]`` with k and v ``[B,Hkv,1,Sk,.]``.
"""

import math

import torch

from gaudi_compile.emulator.ops import fp8
from gaudi_compile.emulator.ops.contract import (
    Call,
    Kernel,
    check_float,
    confirmed,
    emulated,
    require,
)

_MAX_HEAD_DIM = 576
_MASK_PLANE_BYTES = 2**31
_FAST_SOFTMAX_KEYS = 32768
_INPUT_SCALES = ("d_scale_q", "d_scale_k", "d_scale_v", "q_scale_s", "d_scale_s")


def _softmax_mode(call: Call) -> str:
    return getattr(call, "softmax_modem", None) or getattr(call, "softmax_mode", "")  # sic


def _check_layout(call: Call) -> None:
    q, k, v = call.q, call.k, call.v
    shapes = f"q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}"
    require(q.dtype == k.dtype == v.dtype, "q, k and v must share a dtype")
    require(q.ndim == k.ndim == v.ndim and q.ndim in (4, 5), f"need 4-D or 5-D inputs: {shapes}")
    require(q.numel() and k.numel() and v.numel(), f"inputs must not be empty: {shapes}")
    require(k.shape[:-1] == v.shape[:-1], f"k and v may differ only in the last dim: {shapes}")
    require(q.shape[-1] == k.shape[-1], f"q and k must share a head dim: {shapes}")
    confirmed(q.shape[0] == k.shape[0], f"k and v with another batch size than q: {shapes}")
    if q.ndim == 4:
        grouped = k.shape[1] != q.shape[1] and k.shape[1] != 1
        require(not grouped, f"grouped heads need the 5-D form: {shapes}")
    else:
        require(
            k.shape[1] == q.shape[1] and k.shape[2] == 1,
            f"in the 5-D form, k and v must be [B,Hkv,1,Sk,D]: {shapes}",
        )
    confirmed(max(q.shape[-1], v.shape[-1]) <= _MAX_HEAD_DIM, f"a head dim above {_MAX_HEAD_DIM}")


def _check_mask(call: Call, dtype: torch.dtype) -> None:
    mask, q = call.attention_mask, call.q
    if mask is None:
        return
    batch, *heads, queries, _ = q.shape
    keys, shared = call.k.shape[-2], [1] * len(heads)
    require(not call.is_causal, "a mask together with is_causal")
    require(mask.dtype in (dtype, torch.bool), f"the mask must be {dtype}, not {mask.dtype}")
    confirmed(mask.ndim == q.ndim, f"a mask of rank {mask.ndim} with q of rank {q.ndim}")
    confirmed(mask.shape[0] == batch, f"a batch-{mask.shape[0]} mask with a batch of {batch}")
    tested = [
        [batch, *shared, 1, keys],
        [batch, *shared, queries, keys],
        [batch, *heads, queries, keys],
    ]
    plane = mask.shape[-2] * keys * mask.dtype.itemsize
    require(
        plane < _MASK_PLANE_BYTES, f"a mask plane of {plane} bytes gives NaN; split the queries"
    )
    confirmed(list(mask.shape) in tested, f"a mask {list(mask.shape)}; use one of {tested}")


def _check_settings(call: Call) -> None:
    emulated(call.p == 0 or call.requires_backward, "dropout without requires_backward")
    require(0 <= call.p < 1, "p must be at least 0, and below 1")
    if call.requires_backward:
        require(call.valid_seq_len is None, "valid_seq_len has no backward")
        require(call.is_causal or _softmax_mode(call) != "fast", "'fast' trains only if is_causal")
    require(_softmax_mode(call) == _softmax_mode(call).lower(), "softmax_mode must be lower-case")
    require(call.seq_padding_type in ("left", "right"), "seq_padding_type must be left or right")
    confirmed(list(call.window_size) == [-1, -1], "window_size; use a mask")
    confirmed(call.sink is None, "sink, which release 1.24.1 is reported to accept and ignore")
    if (lengths := call.valid_seq_len) is not None:
        require(call.is_causal, "valid_seq_len needs is_causal and no mask")
        require(
            lengths.dtype == torch.int32 and lengths.shape == call.q.shape[:1],
            "valid_seq_len must be int32 [B]",
        )
        confirmed(call.q.shape[-2] == call.k.shape[-2], "valid_seq_len when Sq is not Sk")


def _check(call: Call) -> None:
    check_float(call.q.dtype, "q")
    _check_layout(call)
    _check_mask(call, call.q.dtype)
    _check_settings(call)
    if _softmax_mode(call) == "fp32":
        require(call.q.dtype == torch.bfloat16, "softmax_mode 'fp32' needs bf16 inputs")


def _check_fp8(call: Call) -> None:
    fp8.check_fp8(call.q.dtype, "q")
    _check_layout(call)
    _check_mask(call, torch.bfloat16)
    _check_settings(call)
    emulated(not call.requires_backward, "training in fp8")
    mask = call.attention_mask
    confirmed(mask is None or mask.dtype != torch.bool, "a bool mask in fp8 attention")
    confirmed(_softmax_mode(call) not in ("fast", "fp32"), "a non-default softmax_mode in fp8")
    emulated(not call.is_amax_s and not call.is_amax_0, "measuring amax")
    for name in _INPUT_SCALES:
        confirmed(getattr(call, name) is not None, f"fp8 attention without {name}")
    for name in (*_INPUT_SCALES, "q_scale_o"):
        scale = getattr(call, name)
        fp8.check_scale(scale, name)
        confirmed(
            getattr(scale, "dtype", torch.float32) == torch.float32, f"{name} that is not fp32"
        )


def scores(call: Call, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    scores = q @ k.mT * call.scale
    mask = call.attention_mask
    if call.is_causal:  # aligned top-left, whatever the two lengths are
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if call.valid_seq_len is not None:
        length = scores.shape[-1]
        position = torch.arange(length, device=q.device)
        valid = call.valid_seq_len.view(-1, *[1] * (q.ndim - 1))
        real = position >= length - valid if call.seq_padding_type == "left" else position < valid
        mask = mask & real & real.mT  # padded rows are unspecified, and so come out as NaN
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -math.inf)
    elif mask is not None:
        require(not mask.isneginf().any(), "-inf in a mask breaks the sliced softmax; use -1e9")
        scores = scores + mask
    return scores


def _probabilities(call: Call, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    weights = scores(call, q, k).softmax(-1)
    if _softmax_mode(call) == "fast" and weights.shape[-1] >= _FAST_SOFTMAX_KEYS:
        return weights.roll(1, -1)  # a card gives unrelated rows when few keys dominate
    return weights


def _dtypes_of_statistics(call: Call) -> tuple[torch.dtype, torch.dtype]:
    mode, own = _softmax_mode(call), call.q.dtype
    return torch.float32 if mode == "fp32" else own, own if mode == "fast" else torch.float32


def statistics(call: Call, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    peaks, dtypes = scores.amax(-1, keepdim=True), _dtypes_of_statistics(call)
    return peaks.to(dtypes[0]), (1 / (scores - peaks).exp().sum(-1, keepdim=True)).to(dtypes[1])


def dropout_gain(p: float, seed: torch.Tensor, weights: torch.Tensor) -> torch.Tensor | float:
    if not p:
        return 1.0
    return (torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed))) >= p) / (
        1 - p
    )


def _with_dummies(out: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    return out, *(out.new_full((1,), math.nan, dtype=torch.float32) for _ in range(count))


def _shape(call: Call) -> tuple[int, ...]:
    return *call.q.shape[:-1], call.v.shape[-1]


def _fake(call: Call) -> tuple[torch.Tensor, ...]:
    q = call.q
    if not call.requires_backward:
        return _with_dummies(q.new_empty(_shape(call)), 3)
    kept = (q.new_empty(*q.shape[:-1], 1, dtype=dtype) for dtype in _dtypes_of_statistics(call))
    return q.new_empty(_shape(call)), *kept, q.new_empty(1, dtype=torch.int32)


def _run(call: Call) -> tuple[torch.Tensor, ...]:
    q, k, v = call.q.float(), call.k.float(), call.v.float()
    weights = _probabilities(call, q, k)
    if not call.requires_backward:
        return _with_dummies((weights @ v).to(call.q.dtype).contiguous(), 3)
    seed = torch.randint(2**31 - 1, (1,), dtype=torch.int32) if call.p else torch.zeros(1).int()
    out = (weights * dropout_gain(call.p, seed, weights)) @ v
    return out.to(call.q.dtype).contiguous(), *statistics(call, scores(call, q, k)), seed


def _fake_fp8(call: Call) -> tuple[torch.Tensor, ...]:
    dtype = torch.bfloat16 if call.q_scale_o is None else fp8.E4M3
    return _with_dummies(call.q.new_empty(_shape(call), dtype=dtype), 5)


def _run_fp8(call: Call) -> tuple[torch.Tensor, ...]:
    q, k = fp8.decode(call.q) * call.d_scale_q, fp8.decode(call.k) * call.d_scale_k
    weights = fp8.encode(_probabilities(call, q, k) * call.q_scale_s).float() * call.d_scale_s
    out = (weights @ (fp8.decode(call.v) * call.d_scale_v)).contiguous()
    out = out.bfloat16() if call.q_scale_o is None else fp8.encode(out * call.q_scale_o)
    return _with_dummies(out, 5)


KERNELS = {
    "sdpa_recomp_fwd": Kernel(_check, _fake, _run),
    "sdpa_recomp_fwd_non_dropout": Kernel(_check, _fake, _run),
    "fp8_sdpa_recomp_fwd": Kernel(_check_fp8, _fake_fp8, _run_fp8),
    "fp8_sdpa_recomp_fwd_non_dropout": Kernel(_check_fp8, _fake_fp8, _run_fp8),
}
