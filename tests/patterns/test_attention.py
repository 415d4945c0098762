import math

import pytest
import torch
import torch.nn.functional as F

from gaudi_compile.ir import shape

from helpers import by_default_on, check_function, randn, reasons

LOWEST = torch.finfo(torch.float32).min


def qkv(device, kv_heads=4, keys=7, batch=1):
    q = randn(batch, 4, 5, 8, device=device)
    return q, *(randn(batch, kv_heads, keys, width, device=device) for width in (8, 6))


def repeated(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(-1, -1, 4 // heads, -1, -1).reshape(batch, 4, length, width)


def spelt_out(on_scores=lambda s: s, on_weights=lambda w: w):
    return lambda q, k, v: on_weights(on_scores(q @ k.mT).softmax(-1)) @ v


def fused(rewritten, function, *args):
    """The arguments of the one attention op that ``function`` becomes."""
    graph = check_function(function, *args)
    assert (graph["rewrites"], graph["refusals"], graph["bucketed"]) == ({"attention": 1}, [], True)
    (call,) = rewritten("attention")
    return call


@pytest.mark.parametrize(
    ("kv_heads", "function"),
    [
        (2, lambda q, k, v: (q @ repeated(k).mT * 0.3).softmax(-1) @ repeated(v)),
        (1, lambda q, k, v: (q @ k.mT / (1 / 0.3)).softmax(-1) @ v),
        (1, lambda q, k, v: F.scaled_dot_product_attention(q, repeated(k), repeated(v), scale=0.3)),
        (2, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=0.3, enable_gqa=True)),
    ],
)
def test_shared_heads_are_not_copied(device, rewritten, kv_heads, function):
    call = fused(rewritten, function, *qkv(device, kv_heads))
    assert shape(call["k"])[1] == shape(call["v"])[1] == kv_heads
    assert call["scale"] == pytest.approx(0.3)
    assert call["mask"] is None


def test_tiled_heads_are_not_taken_for_grouped_ones(device, rewritten):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1))

    assert shape(fused(rewritten, function, *qkv(device, 2))["k"])[1] == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m),
        lambda q, k, v, m: (q @ k.mT).masked_fill(~m, -math.inf).softmax(-1) @ v,
        lambda q, k, v, m: (q @ k.mT + torch.where(m, 0.0, LOWEST)).softmax(-1) @ v,
        lambda q, k, v, m: (torch.where(m, q @ k.mT + m.cumsum(-1), -1e9) / 2).softmax(-1) @ v,
    ],
    ids=["sdpa", "boolean", "additive", "bias, mask, then scale"],
)
def test_a_square_mask_that_is_an_input_is_kept(device, rewritten, poison, function):
    mask = (randn(1, 1, 5, 5) > 0) | torch.eye(5, dtype=torch.bool)
    call = fused(rewritten, function, *qkv(device, keys=5), mask.to(device))
    assert call["mask"] is not None
    assert not call["causal"]


def rows(s):
    return torch.arange(s.shape[-1], device=s.device)[:, None]


def square(s, value, dtype=None):
    return s.new_full(s.shape[-2:], value, dtype=dtype)


@pytest.mark.parametrize(
    ("is_causal", "masked"),
    [
        (True, lambda s: s + square(s, -math.inf).triu(1)),
        (True, lambda s: s.masked_fill(rows(s) < rows(s).T, LOWEST)),
        (True, lambda s: s.masked_fill(square(s, 1).tril() == 0, -math.inf)),
        (False, lambda s: s + square(s, -math.inf).triu(2)),
        (False, lambda s: s + square(s, -5.0).triu(1)),
        (False, lambda s: s.masked_fill(rows(s) > rows(s).T, LOWEST)),
        (False, lambda s: s.where(square(s, -math.inf).triu(1).logical_not().mT, -math.inf)),
        (False, lambda s: s.where(square(s, -math.inf).tril().logical_not(), LOWEST)),
    ],
)
def test_only_a_mask_proved_causal_is_dropped(device, rewritten, is_causal, masked):
    x = randn(1, 2, 5, 8, device=device)
    call = fused(rewritten, lambda x: spelt_out(masked)(x, x, x), x)
    assert (call["causal"], call["mask"] is None) == (is_causal, is_causal)


def test_causal_sdpa_with_more_keys_than_queries(device, rewritten, poison):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    assert fused(rewritten, function, *qkv(device, batch=3))["causal"]


def test_soft_cap(device, rewritten):
    call = fused(rewritten, spelt_out(lambda s: torch.tanh(s * 0.5 / 3) * 3), *qkv(device))
    assert (call["scale"], call["softcap"]) == pytest.approx((0.5, 3))


def test_sinks(device, rewritten):
    def function(q, k, v, sinks):
        column = sinks.reshape(1, -1, 1, 1).expand(*q.shape[:3], 1)
        scores = torch.cat([q @ k.mT, column], -1)
        return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v

    assert fused(rewritten, function, *qkv(device), 4 + randn(4, device=device))["sinks"]


def test_sinks_for_each_query(device, rewritten):
    def function(q, k, v, sinks):
        return torch.cat([q @ k.mT, sinks], -1).softmax(-1)[..., :-1] @ v

    call = fused(rewritten, function, *qkv(device), 4 + randn(1, 4, 5, 1, device=device))
    assert len(shape(call["sinks"])) == 4


def shared_with_sinks(share):
    def function(q, k, v, sinks):
        scores = q @ k.mT
        return (scores.softmax(-1) @ v) * share(scores.logsumexp(-1) - sinks[:, None])[..., None]

    return function


def test_sinks_as_a_share_of_the_logsumexp(device, rewritten):
    args = *qkv(device), torch.nn.Parameter(4 + randn(4, device=device))
    assert shape(fused(rewritten, shared_with_sinks(torch.sigmoid), *args)["sinks"]) == (4,)
    graph = check_function(shared_with_sinks(torch.tanh), *args)
    assert reasons(graph, "attention") == [
        "the result is scaled by something other than a sink's share"
    ]


def test_a_logsumexp_that_scales_nothing_is_no_sink(device):
    def function(q, k, v):
        scores = q @ k.mT
        result = scores.softmax(-1) @ v
        return result * result, scores.logsumexp(-1)

    assert "attention" not in check_function(function, *qkv(device))["rewrites"]


def test_weights_that_are_zeroed_under_the_same_mask(device, rewritten):
    def function(q, k, v, hidden, zeroed=None):
        weights = (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1)
        return weights.masked_fill(hidden if zeroed is None else zeroed, 0) @ v

    hidden = torch.ones(5, 7, dtype=torch.bool).triu().to(device)  # the first query sees no key
    fused(rewritten, function, *qkv(device), hidden)
    graph = check_function(function, *qkv(device), hidden.triu(1), hidden)
    assert reasons(graph, "attention") == ["masked_fill is applied to the attention weights"]


def test_heads_of_any_number_join_the_batch(device, rewritten):
    def function(x):
        return F.scaled_dot_product_attention(*[x.unflatten(2, (3, 8))] * 3)

    assert shape(fused(rewritten, function, randn(3, 5, 24, device=device))["q"])[1] == 1


def test_heads_folded_into_the_batch(device, rewritten):
    def function(q, k, v, slopes):
        bias = (slopes * torch.arange(k.shape[2], device=k.device)).repeat(q.shape[0], 1, 1)
        scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.4)
        weights = scores.unflatten(0, q.shape[:2]).softmax(-1)
        return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1))

    slopes = torch.nn.Parameter(randn(4, 1, 1, device=device))
    assert fused(rewritten, function, *qkv(device, batch=3), slopes)["scale"] == 0.4


def test_a_bias_of_zeros_is_dropped(device, rewritten):
    def function(q, k, v):
        zeros = q.new_zeros(q.shape[0] * 4, q.shape[2], k.shape[2])
        scores = torch.baddbmm(zeros, q.flatten(0, 1), k.flatten(0, 1).mT)
        return scores.unflatten(0, q.shape[:2]).softmax(-1) @ v

    assert fused(rewritten, function, *qkv(device, batch=3))["mask"] is None


def test_three_axes(device, rewritten):
    call = fused(rewritten, spelt_out(), *(x[0] for x in qkv(device)))
    assert call["scale"] == 1


def test_einsum(device, rewritten):
    def function(q, k, v):
        weights = torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1)
        return torch.einsum("bhqk,bhkd->bqhd", weights, v)

    assert fused(rewritten, function, *qkv(device))["scale"] == 1


def with_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("also returned", with_weights),
        ("not over the keys", lambda q, k, v: (q @ k.mT).softmax(-2) @ v),
        ("relu is applied to the scores", spelt_out(torch.relu)),
        ("does not hide them", spelt_out(lambda s: s.masked_fill(rows(s).T > 2, -1.0))),
        ("not positive", spelt_out(lambda s: s * -0.5)),
        ("cap comes after the mask", spelt_out(lambda s: (s + rows(s).T).tanh())),
        ("pow is applied to the attention weights", spelt_out(on_weights=lambda w: w**2)),
    ],
)
def test_look_alikes_are_refused(device, reason, function):
    graph = check_function(function, *qkv(device))
    (found,) = reasons(graph, "attention")
    assert reason in found
    assert (graph["rewrites"], graph["bucketed"]) == ({}, True)


BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def through(dtype):
    return lambda x: x.to(dtype).to(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "function", "reason"),
    [
        (torch.float32, spelt_out(through(FP8)), "scores are rounded from float32 to float8"),
        (BF16, spelt_out(through(torch.float16)), "scores are rounded from bfloat16 to float16"),
        (torch.float32, spelt_out(on_weights=through(BF16)), "weights are rounded from float32"),
        (
            torch.float32,
            lambda q, k, v: (q @ k.mT).softmax(-1, dtype=BF16) @ v.to(BF16),
            "scores are rounded from float32 to bfloat16",
        ),
    ],
)
@by_default_on("cpu")
def test_a_lossy_cast_is_refused(device, dtype, function, reason):
    graph = check_function(function, *(x.to(dtype) for x in qkv(device)))
    (found,) = reasons(graph, "attention")
    assert reason in found
    assert graph["rewrites"] == {}


def as_under_autocast(q, k, v):
    k, v = repeated(k), repeated(v)
    return ((q.to(BF16) @ k.mT.to(BF16)) * 0.3).softmax(-1, torch.float32).to(BF16) @ v.to(BF16)


def widened(q, k, v):
    k, v = repeated(k), repeated(v)
    return (q.float() @ k.float().mT * 0.3).to(BF16).softmax(-1) @ v


@pytest.mark.parametrize(
    ("dtype", "function"), [(torch.float32, as_under_autocast), (BF16, widened)]
)
@by_default_on("emulator")
def test_casts_to_the_working_precision_are_fused(device, rewritten, dtype, function):
    graph = check_function(function, *(x.to(dtype) for x in qkv(device, 2)), tolerance=0.03)
    assert (graph["rewrites"], graph["refusals"]) == ({"attention": 1}, [])
    assert shape(rewritten("attention")[0]["k"])[1] == 2


@by_default_on("cpu")
def test_a_constant_has_the_value_that_its_dtype_gives_it(device, rewritten):
    function = spelt_out(lambda s: s * s.new_full((), 0.3, dtype=BF16))
    assert fused(rewritten, function, *qkv(device))["scale"] == 0.30078125


def test_whole_numbers_in_a_bias_are_not_rounded_to_the_dtype_of_q():
    def function(q, k, v):
        scores = (q @ k.mT).float() + torch.arange(1000, 1007)
        return scores.softmax(-1).to(BF16) @ v

    graph = check_function(function, *(x.to(BF16) for x in qkv("cpu")), tolerance=0.05)
    assert graph["rewrites"] == {"attention": 1}


@pytest.mark.parametrize(
    "leading",
    [
        [(3, 1), (3, 1), (3, 2), (3, 1)],
        [(1, 2), (2,), (3, 2), (2,)],
        [(2,), (), (2, 1), (2,)],
        [(), (), (3,), ()],
        [(2,), (2, 1), (2,), (2,)],
    ],
    ids=str,
)
@by_default_on("cpu")
def test_batch_and_heads_broadcast(device, rewritten, poison, leading):
    tails = [(5, 8), (7, 8), (7, 6), (5, 7)]
    args = [randn(*a, *b, device=device) for a, b in zip(leading, tails, strict=True)]
    args = [torch.nn.Parameter(x) if x.ndim == 3 else x for x in args]  # their heads do not vary
    fused(rewritten, lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v, *args)
