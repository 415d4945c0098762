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


SAMPLES = {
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
def test_opcheck(name):
    op = getattr(gaudi, name).default
    assert op in BODIES
    for args in SAMPLES[name]():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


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
