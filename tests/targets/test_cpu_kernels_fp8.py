"""The C++ kernels round activations as an fp8 accelerator does.

Where a rounded value is computed inexactly it may land on either side of a boundary, which spoils
its row. Those tests ask that nearly all rows agree to fp32 precision, and the others roughly.
"""

from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_compile.targets.cpu import kernels

F32, BF16, FP8 = torch.float32, torch.bfloat16, torch.float8_e4m3fn
INF, NAN = float("inf"), float("nan")
ops = torch.ops.gaudi_cpu
cases = pytest.mark.parametrize
pytestmark = pytest.mark.codegen


@pytest.fixture(autouse=True)
def loaded() -> None:
    kernels.load()


def round8(y: Tensor, limit: float) -> Tensor:
    return y.clamp(-limit, limit).to(FP8).float()


def quantize(x: Tensor, scale: Tensor, limit: float) -> Tensor:
    return round8(x.float() * (1 / scale), limit).double()


def fp8(*shape: int) -> Tensor:
    return torch.randn(shape).to(FP8)


def scales(*shape: int) -> Tensor:
    """A strided view, small enough that some normal values saturate."""
    return (0.003 + torch.rand(*shape, 2) / 200)[..., 0]


def check(actual: Tensor, expected: Tensor, dtype: torch.dtype, spoilt: float = 0.0) -> None:
    assert actual.dtype == dtype and actual.shape == expected.shape
    if expected.numel():
        error, size = (actual - expected).abs(), expected.abs().amax(-1, keepdim=True)
        close = error <= 1e-5 * size + (2**-8 if dtype == BF16 else 0) * expected.abs()
        assert (~close.all(-1)).float().mean() <= spoilt
        assert (error <= 0.1 * size).all()


@cases("limit", [240.0, 448.0])
@cases("dtype", [F32, BF16])
def test_linear_rounds_every_value_like_torch(dtype: torch.dtype, limit: float) -> None:
    x = torch.arange(2**16).short().view(BF16).to(dtype)
    x = x[~x.isnan()]
    if dtype == F32:
        x = torch.cat([x, x.nextafter(torch.tensor(INF)), x.nextafter(torch.tensor(-INF))])
    x = F.pad(x, (0, -len(x) % 19)).view(-1, 19)
    rest = [torch.eye(19).to(FP8)], [None], [None], torch.tensor(1.0), limit
    assert torch.equal(ops.linear(x, *rest).float(), round8(x.float(), limit))
    x[0, 3] = NAN
    assert ops.linear(x[0], *rest).isnan().all()


@cases("per_row", [False, True])
@cases("dtype", [F32, BF16])
def test_linear(dtype: torch.dtype, per_row: bool) -> None:
    for *rows, k in [(85,), (1, 576), (2, 3, 85), (700, 70), (20, 1), (3, 0), (0, 8)]:
        x = torch.randn(*rows, k + 3).to(dtype)[..., :k]
        s = scales(*rows, 1) if per_row else scales()
        a, b, bias, scale = fp8(131, k), fp8(k, 70).T, torch.randn(131), torch.rand(131)
        wide = quantize(x, s, 240)
        expected = torch.cat([wide @ a.double().T * scale * s + bias, wide @ b.double().T * s], -1)
        check(ops.linear(x, [a, b], [bias, None], [scale, None], s, 240.0), expected, dtype)


def attention_arguments(*sizes: int, dtype: torch.dtype = F32) -> dict[str, Any]:
    b, h, kv_heads, queries, keys, d, dv = sizes
    return {
        "q": torch.randn(b, queries, h, d).to(dtype).transpose(1, 2),
        "k": fp8(b, keys, kv_heads, d).transpose(1, 2),
        "v": fp8(b, kv_heads, keys, dv),
        "mask": None,
        "scale": 0.2,
        "causal": False,
        "softcap": None,
        "sinks": None,
        "fp8_scales": torch.tensor([0.009, 0.7, 1.3, 0.0031]).repeat_interleave(2)[::2],
        "limit": 240.0,
    }


def check_attention(a: dict[str, Any]) -> None:
    q, mask, (sq, sk, sv, sp) = a["q"], a["mask"], a["fp8_scales"]
    k, v = (a[t].double().repeat_interleave(q.shape[1] // a[t].shape[1], 1) for t in "kv")
    scores = quantize(q, sq, a["limit"]) @ k.mT * a["scale"] * sq * sk
    if a["softcap"]:
        scores = a["softcap"] * torch.tanh(scores / a["softcap"])
    if mask is not None:
        scores = scores.masked_fill(~mask, -INF) if mask.dtype == torch.bool else scores + mask
    if a["causal"]:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).triu(1).bool(), -INF)
    if a["sinks"] is not None:
        scores = torch.cat([scores, a["sinks"][:, None, None].expand(*q.shape[:3], 1)], -1)
    p = scores.softmax(-1).nan_to_num(0)[..., : k.shape[2]]
    check(ops.attention(**a), quantize(p, sp, a["limit"]) @ v * sp * sv, q.dtype, spoilt=0.04)


@cases("dtype", [F32, BF16])
@cases(
    "sizes",
    [
        (1, 9, 3, 1, 200, 64, 64),
        (3, 16, 1, 1, 861, 72, 130),
        (2, 4, 2, 3, 37, 5, 7),
        (1, 2, 1, 290, 280, 32, 19),
        (1, 2, 1, 40, 3000, 16, 16),
        (1, 2, 1, 0, 4, 8, 8),
        (1, 2, 1, 3, 0, 8, 8),
    ],
)
def test_attention(sizes: tuple[int, ...], dtype: torch.dtype) -> None:
    a = attention_arguments(*sizes, dtype=dtype)
    b, h, _, queries, keys = sizes[:5]
    check_attention(a)
    check_attention(a | {"causal": True, "softcap": 1.5, "limit": 448.0})
    distance = torch.randint(keys + 1, (b, h, queries, 1)) - torch.arange(keys)
    window = (distance > 0) & (distance < 150)
    window[:, 0, :1] = False
    check_attention(a | {"mask": window})
    bias = torch.randn(b, 1, queries, keys).masked_fill(~window[:, 1:2], -INF)
    check_attention(a | {"mask": bias, "sinks": 2 + 2 * torch.randn(h)})


def test_attention_propagates_visible_nan() -> None:
    a = attention_arguments(1, 2, 1, 1, 500, 64, 64)
    a["q"][0, 0, 0, 0] = NAN
    out = ops.attention(**a)
    assert out[0, 0].isnan().all() and out[0, 1].isfinite().all()


def moe_arguments(t: int, h: int, i: int, dtype: torch.dtype = F32) -> dict[str, Any]:
    return {
        "x": torch.randn(t, h).to(dtype),
        "ids": torch.randint(-1, 5, (t, 3)),
        "weights": torch.rand(t, 3),
        "gate_up": fp8(4, 2 * i, h),
        "down": fp8(4, h, i),
        "gate_up_bias": torch.randn(4, 2 * i),
        "down_bias": torch.randn(4, h),
        "activation": "silu",
        "interleaved": False,
        "alpha": 0.0,
        "limit": 0.0,
        "gate_up_scale": torch.rand(4, 2 * i) / 4,
        "down_scale": torch.rand(4, h),
        "x_scale": scales(t, 1),
        "hidden_scale": scales(4) * 4,
        "fp8_limit": 240.0,
    }


def check_moe(a: dict[str, Any]) -> None:
    def project(name: str, e: int, x: Tensor) -> Tensor:
        y = x @ a[name][e].double().T
        return y if a[f"{name}_bias"] is None else y * a[f"{name}_scale"][e] + a[f"{name}_bias"][e]

    limit = a["fp8_limit"]
    x = quantize(a["x"], a["x_scale"], limit) * a["x_scale"]
    expected = torch.zeros_like(x)
    for e in range(4):
        token, slot = torch.where(a["ids"] == e)
        z = project("gate_up", e, x[token])
        gate, up = (z[:, ::2], z[:, 1::2]) if a["interleaved"] else z.tensor_split(2, -1)
        h = (F.silu(gate) * up).float()
        measured = (h.abs().amax(-1, keepdim=True) + 1e-8) / limit
        s = measured if a["hidden_scale"] is None else a["hidden_scale"][e]
        y = project("down", e, quantize(h, s, limit) * s)
        expected.index_add_(0, token, y * a["weights"][token, slot, None])
    check(ops.moe(**a), expected, a["x"].dtype, spoilt=0.04)


@cases("sizes", [(1, 130, 21), (60, 67, 300), (1300, 9, 5), (0, 8, 8)])
@cases("dtype", [F32, BF16])
def test_moe(dtype: torch.dtype, sizes: tuple[int, int, int]) -> None:
    a = moe_arguments(*sizes, dtype)
    check_moe(a)
    check_moe(a | {"hidden_scale": None, "interleaved": True, "fp8_limit": 448.0})
    a["x"][1:2] = 0
    absent = ["gate_up_bias", "down_bias", "gate_up_scale", "down_scale", "hidden_scale"]
    check_moe(a | dict.fromkeys(absent) | {"x_scale": scales()})


def valid_arguments(op: str) -> dict[str, Any]:
    if op == "linear":
        plain = {"x": torch.randn(2, 8), "weights": [fp8(4, 8)], "biases": [None], "scales": [None]}
        return plain | {"x_scale": scales(2, 1), "limit": 240.0}
    return moe_arguments(2, 8, 4) if op == "moe" else attention_arguments(1, 4, 2, 3, 5, 8, 6)


@cases("op", ["linear", "attention", "moe"])
def test_fake_kernels(op: str) -> None:
    arguments = tuple(valid_arguments(op).values())
    torch.library.opcheck(getattr(ops, op).default, arguments, test_utils="test_faketensor")


@cases(
    ("op", "change", "message"),
    [
        ("linear", {"x_scale": scales(2)}, "x_scale must have shape"),
        ("linear", {"x_scale": scales().double()}, "x_scale must be float32"),
        ("linear", {"limit": 0.0}, "limit must be 240 or 448"),
        ("attention", {"fp8_scales": scales(3)}, "fp8_scales must have shape"),
        ("attention", {"fp8_scales": scales(4).to(BF16)}, "fp8_scales must be float32"),
        ("attention", dict.fromkeys("kv", torch.ones(1, 2, 5, 8)), "needs fp8 k and v"),
        ("attention", {"limit": 500.0}, "limit must be 240 or 448"),
        ("moe", {"x_scale": scales(3, 1)}, "x_scale must have shape"),
        ("moe", {"x_scale": None}, "hidden_scale needs x_scale"),
        ("moe", {"hidden_scale": scales(3)}, "hidden_scale must have shape"),
        ("moe", {"hidden_scale": scales(4).to(BF16)}, "hidden_scale must be float32"),
        ("moe", {"fp8_limit": 0.0}, "fp8_limit must be 240 or 448"),
    ],
)
def test_bad_arguments(op: str, change: dict[str, Any], message: str) -> None:
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, op)(**valid_arguments(op) | change)
