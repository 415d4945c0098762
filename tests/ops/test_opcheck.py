"""Each op's schema, shape function and body agree, on contiguous and on strided arguments."""

import pytest
import torch

from gaudi_compile.ops import BODIES, gaudi

from helpers import randn


def heads(count, length, width=8):
    return randn(2, length, count, width).transpose(1, 2)


def attention(mask=None, causal=False, softcap=None, sinks=None):
    return heads(4, 3), heads(2, 5), heads(2, 5, 6), mask, 0.3, causal, softcap, sinks


def moe(activation, interleaved, biases=(None, None)):
    routing = randn(8, 5).T, torch.randint(4, (5, 2)), randn(5, 2)
    return *routing, randn(4, 12, 8), randn(4, 8, 6), *biases, activation, interleaved, 1.7, 1.5


def fp8(*sizes):
    return randn(*sizes).to(torch.float8_e4m3fn)


def fp8_moe(x_scale, hidden_scale):
    x, ids, weights, _, _, *rest = moe("silu", False)
    scales = torch.rand(4), torch.rand(4), x_scale, hidden_scale
    return x, ids, weights, fp8(4, 12, 8), fp8(4, 8, 6), *rest, *scales, 240.0, []


def moe_peaks():
    x, ids, _, gate_up, _, bias, _, *rest = moe("silu", False)
    return x, ids, gate_up, bias, *rest


SCALE = torch.tensor(0.5)
SAMPLES = {
    "attention_peaks": lambda: [(heads(4, 3), heads(2, 5), None, 0.3, True, None, None)],
    "checked_index": lambda: [(torch.randint(4, (5, 2)).T, 4, False)],
    "dequantize": lambda: [(fp8(8, 6).T, torch.rand(6), [], torch.bfloat16)],
    "fp8_moe": lambda: [fp8_moe(None, None), fp8_moe(SCALE, torch.rand(4) + 1)],
    "fp8_projections": lambda: [(heads(2, 3), [fp8(4, 8)], [randn(4)], [SCALE], SCALE, 240.0)],
    "moe_peaks": lambda: [moe_peaks()],
    "quantize": lambda: [(heads(2, 3), SCALE, 240.0)],
    "attention": lambda: [
        attention(causal=True),
        attention(randn(2, 1, 3, 5) > 0),
        attention(randn(1, 4, 1, 5), softcap=2.0, sinks=randn(4)),
    ],
    "kv_append": lambda: [(None, heads(2, 3)), (heads(2, 4), heads(2, 1))],
    "moe": lambda: [moe("silu", False), moe("clamped_swiglu", True, (randn(4, 12), randn(4, 8)))],
    "projections": lambda: [(heads(2, 3), [randn(4, 8), randn(8, 6).T], [randn(4), None])],
    "rms_norm": lambda: [
        (heads(2, 3), None, 1e-6, False),
        (heads(2, 3).bfloat16(), randn(8), 1e-6, True),
    ],
    "rope": lambda: [
        (heads(2, 3), randn(2, 1, 3, 8), randn(2, 1, 3, 8), pairs) for pairs in (False, True)
    ],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name, monkeypatch):
    close = torch.allclose  # which opcheck calls on the arguments, and which lacks fp8
    monkeypatch.setattr(torch, "allclose", lambda a, b, **how: close(a.double(), b.double(), **how))
    op = getattr(gaudi, name).default
    for args in SAMPLES[name]():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_every_op_has_samples():
    needs_ranks = {"all_gather", "all_reduce"}
    assert {op.overloadpacket.__name__ for op in BODIES} - needs_ranks <= set(SAMPLES)


def test_a_query_that_sees_no_key_gives_zeros():
    mask = torch.ones(1, 1, 3, 5, dtype=torch.bool)
    mask[:, :, 1] = False
    result = gaudi.attention(*attention(mask))
    assert not result[:, :, 1].any()
    assert result[:, :, 0].all()


def test_an_expert_that_does_not_exist_adds_nothing():
    x, ids, weights, *rest = moe("silu", False)
    ids[:, 1] = 4
    expected = gaudi.moe(x, ids[:, :1], weights[:, :1], *rest)
    torch.testing.assert_close(gaudi.moe(x, ids, weights, *rest), expected)
