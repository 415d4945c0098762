import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from gaudi_compile import emulator
from gaudi_compile.emulator import faults, machine

pytestmark = pytest.mark.emulator

hpu = torch.ops.hpu


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape).to("hpu", dtype)


def attend(q, k, v, mask=None, *extra, causal=False, mode="none", lengths=None, side="left"):
    settings = (0.0, 0.3, causal, False, mode, lengths, side, *extra)
    return hpu.sdpa_recomp_fwd(q, k, v, mask, *settings)[0]


def qkv(kv_heads=4, dtype=torch.float32):
    shapes = [(2, 4, 3, 8), (2, kv_heads, 5, 8), (2, kv_heads, 5, 6)]
    return [rand(*shape, dtype=dtype) for shape in shapes]


def test_grouped_attention_in_the_5d_form():
    (q, k, v), mask = qkv(kv_heads=2), rand(2, 1, 3, 5)
    with emulator.count() as counts:
        out = attend(q.unflatten(1, (2, 2)), k[:, :, None], v[:, :, None], mask[:, :, None])
    expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
    assert_close(out.flatten(1, 2), expected)
    assert counts.fused == counts.eager_ops == {"sdpa_recomp_fwd": 1}


def test_causal_attention_is_aligned_top_left():
    q, k, v = qkv()
    assert_close(attend(q, k, v, causal=True)[:, :, 0], v[:, :, 0])


def test_valid_lengths_hide_padding():
    x, lengths = rand(1, 2, 5, 8), torch.tensor([3], dtype=torch.int32, device="hpu")
    out, real = attend(x, x, x, causal=True, lengths=lengths), x[:, :, 2:]
    assert_close(out[:, :, 2:], attend(real, real, real, causal=True))
    assert out[:, :, :2].isnan().all()


def rotate(x, sin, cos=None, ids=None, mode=0):
    return hpu.rotary_pos_embedding(x, sin, sin if cos is None else cos, ids, 0, mode)


def moe(count=4, ids=None, first=0, activation="silu", weights=None):
    ids = torch.zeros(3, 2, dtype=torch.int64) if ids is None else ids
    w12, w3 = list(rand(count, 12, 8)), list(rand(count, 8, 6))
    weights = rand(3, 2) if weights is None else weights
    return hpu.mixture_of_experts.fused_weights(
        rand(3, 8), ids.to("hpu"), weights, w12, w3, True, activation, first, first + count - 1
    )


MALFORMED = {
    "forbidden: grouped heads need the 5-D form": lambda: attend(*qkv(kv_heads=2)),
    "unconfirmed on a card: a batch-1 mask": lambda: attend(*qkv(), rand(1, 1, 3, 5)),
    "a mask of rank 2": lambda: attend(*qkv(), rand(3, 5)),
    "use one of": lambda: attend(*qkv(), rand(2, 4, 1, 5)),
    "together with is_causal": lambda: attend(*qkv(), rand(2, 1, 3, 5), causal=True),
    "mask must be torch.bfloat16": lambda: attend(*qkv(dtype=torch.bfloat16), rand(2, 1, 3, 5)),
    "fp16": lambda: attend(*qkv(dtype=torch.float16)),
    "window_size": lambda: attend(*qkv(), None, [4, 0]),
    "sink": lambda: attend(*qkv(), None, [-1, -1], rand(4)),
    "lower-case": lambda: attend(*qkv(), mode="None"),
    "needs bf16": lambda: attend(*qkv(), mode="fp32"),
    "reshape it to 3-D": lambda: hpu.rms_norm(rand(2, 8), rand(8), 1e-6),
    "on the hpu device": lambda: hpu.rms_norm(torch.ones(1, 2, 8), torch.ones(8), 1e-6),
    "share a dtype": lambda: rotate(rand(1, 2, 3, 4, dtype=torch.bfloat16), rand(1, 1, 3, 4)),
    "input's rank": lambda: rotate(rand(1, 2, 3, 4), rand(3, 4)),
    "input's last dim": lambda: rotate(rand(1, 2, 3, 4), rand(1, 1, 3, 2)),
    "more than 64 experts": lambda: moe(count=65),
    "must be int64": lambda: moe(ids=torch.zeros(3, 2, dtype=torch.int32)),
    "router_weights must be": lambda: moe(weights=rand(3, 2, dtype=torch.bfloat16)),
    "activation must be": lambda: moe(activation="tanh"),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_call_raises_when_run_and_when_traced(message):
    with pytest.raises(RuntimeError, match=message):
        MALFORMED[message]()
    with FakeTensorMode(), pytest.raises(RuntimeError, match=message):
        MALFORMED[message]()


def test_minus_infinity_in_a_mask_raises():
    mask = rand(2, 1, 3, 5)
    mask[0, 0, 0, 0] = -math.inf
    with pytest.raises(RuntimeError, match="-inf"):
        attend(*qkv(), mask)


def test_rms_norm_of_mixed_dtypes_is_fp32():
    x, weight = rand(2, 3, 8, dtype=torch.bfloat16), rand(8)
    out, inverse_rms = hpu.rms_norm(x, weight, 0.1)
    assert_close(out, F.rms_norm(x.float(), (8,), weight, 0.1))
    assert inverse_rms.shape == (2, 3, 1)


def test_fused_ops_have_no_gradient():
    out, _ = hpu.rms_norm(rand(1, 2, 8).requires_grad_(), rand(8), 0.1)
    with pytest.raises(RuntimeError, match="not implemented"):
        out.sum().backward()


@pytest.mark.parametrize(("mode", "expected"), [(0, [-3, -4, 1, 2]), (1, [-2, 1, -4, 3])])
def test_rotary_takes_sin_first(mode, expected):
    x = torch.tensor([[[1.0, 2, 3, 4]]], device="hpu")
    assert rotate(x, torch.ones_like(x), torch.zeros_like(x), mode=mode).tolist() == [[expected]]


def test_rotary_gathers_by_position():
    x, table, ids = rand(1, 2, 2, 4), rand(1, 1, 9, 4), torch.tensor([[7, 2]], device="hpu")
    assert_close(rotate(x, table, ids=ids), rotate(x, table[:, :, ids[0]]))


def routed(x, ids, weights, expert):
    rows = zip(x, ids.tolist(), weights, strict=True)
    return torch.stack(
        [sum(w * expert(e, row) for e, w in zip(es, ws, strict=True)) for row, es, ws in rows]
    )


def routing():
    return rand(3, 8), torch.tensor([[0, 3], [2, 1], [3, 2]], device="hpu"), rand(3, 2)


def test_moe_layouts_agree_with_the_formula():
    inputs, gate, up, down = routing(), rand(4, 6, 8), rand(4, 6, 8), rand(4, 8, 6)
    expected = routed(*inputs, lambda e, x: down[e] @ (F.silu(gate[e] @ x) * (up[e] @ x)))
    separate = hpu.mixture_of_experts.default(
        *inputs, list(gate), list(up), list(down), True, "silu", 0, 3
    )
    fused = hpu.mixture_of_experts.fused_weights(
        *inputs,
        list(torch.cat([gate, up], 1).mT.contiguous()),
        list(down.mT.contiguous()),
        False,
        "silu",
        0,
        3,
    )
    assert_close(separate, expected, atol=1e-4, rtol=1e-4)
    assert_close(fused, expected, atol=1e-4, rtol=1e-4)


def test_moe_with_biases_hangs_a_gaudi_2(monkeypatch):
    monkeypatch.setattr(machine, "installed", machine.current()._replace(chip="gaudi2"))
    tables = map(list, (rand(4, 12, 8), rand(4, 8, 6), rand(4, 12), rand(4, 8)))
    with pytest.raises(RuntimeError, match="hangs a Gaudi 2"):
        hpu.mixture_of_experts.bias_fused_weights(
            *routing(), *tables, permuted_weights=True, experts_min=0, experts_max=3
        )


def test_moe_with_biases_is_interleaved_and_clamped(monkeypatch):
    monkeypatch.setattr(machine, "installed", machine.current()._replace(chip="gaudi3"))
    inputs, w12, w3, b12, b3 = routing(), rand(4, 12, 8), rand(4, 8, 6), rand(4, 12), rand(4, 8)

    def expert(e, x):
        z = w12[e] @ x + b12[e]
        gate, up = z[0::2].clamp(max=1.5), z[1::2].clamp(-1.5, 1.5)
        return w3[e] @ ((up + 1) * gate * (1.702 * gate).sigmoid()) + b3[e]

    out = hpu.mixture_of_experts.bias_fused_weights(
        *inputs,
        *map(list, (w12, w3, b12, b3)),
        permuted_weights=True,
        experts_min=0,
        experts_max=3,
        limit=1.5,
    )
    assert_close(out, routed(*inputs, expert), atol=1e-4, rtol=1e-4)


def test_moe_slices_work_only_inside_a_recipe():
    inputs, w12, w3 = routing(), list(rand(4, 12, 8)), list(rand(4, 8, 6))

    def experts(first, last):
        lists = w12[first : last + 1], w3[first : last + 1]
        return hpu.mixture_of_experts.fused_weights(*inputs, *lists, True, "silu", first, last)

    halves = torch.compile(lambda: experts(0, 1) + experts(2, 3), backend="hpu_backend")
    assert_close(halves(), experts(0, 3), atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="ignores experts_min"):
        experts(2, 3)


@pytest.mark.parametrize("fault", [faults.wrong_attention_scale, faults.ignored_mask])
def test_a_planted_attention_fault_changes_the_result_until_it_ends(fault):
    inputs = (*qkv(), rand(2, 1, 3, 5))
    right = attend(*inputs)
    with fault():
        assert (attend(*inputs) - right).abs().max() > 0.1
    assert torch.equal(attend(*inputs), right)


def test_a_planted_missing_op():
    with faults.missing_op("mixture_of_experts"):
        assert not hasattr(hpu, "mixture_of_experts")
    with faults.missing_op("mixture_of_experts.fused_weights"):
        assert not hasattr(hpu.mixture_of_experts, "fused_weights")
    assert moe().shape == (3, 8)


def test_a_planted_schema_change():
    x, weight, held = rand(1, 2, 8), rand(8), hpu.rms_norm.default
    with faults.changed_schema("rms_norm"):
        assert hpu.rms_norm.default._schema.arguments[1].name == "added"
        with pytest.raises(RuntimeError, match="added"):
            hpu.rms_norm(x, weight, 0.1)
    assert torch.equal(hpu.rms_norm(x, weight, 0.1)[0], held(x, weight, 0.1)[0])


def test_attentions_backward_takes_only_the_forwards_own_statistics():
    q, k, v, dy = (rand(2, 2, 5, 8) for _ in range(4))
    out, m, linv, seed = hpu.sdpa_recomp_fwd(
        q, k, v, None, 0.0, 0.3, True, True, "none", None, "left"
    )

    def backward(m, linv):
        return hpu.sdpa_recomp_bwd(dy, q, k, v, None, m, linv, seed, True, 0.0, 0.3, "none", out)

    leaves = [x.cpu().requires_grad_() for x in (q, k, v)]
    stock = F.scaled_dot_product_attention(*leaves, is_causal=True, scale=0.3)
    assert_close([x.cpu() for x in backward(m, linv)], torch.autograd.grad(stock, leaves, dy.cpu()))
    with pytest.raises(RuntimeError, match="forward's own"):
        backward(linv, m)


def test_the_fast_softmax_trains_only_in_causal_mode():
    q = rand(1, 2, 5, 8, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="only if is_causal"):
        hpu.sdpa_recomp_fwd(q, q, q, None, 0.0, 0.3, False, True, "fast", None, "left")
