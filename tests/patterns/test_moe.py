import pytest
import torch
import torch.nn.functional as F
from torch.nn import Parameter

from gaudi_compile.ir import shape, spec
from gaudi_compile.ops import moe

from helpers import by_default_on, check_function, randn, reasons

TOKENS, WIDTH, INNER, SLOTS = 5, 16, 8, 2


def inputs(device, experts=4):
    x = randn(1, TOKENS, WIDTH, device=device)
    sizes = [(WIDTH, experts), (experts, WIDTH, 2 * INNER), (experts, INNER, WIDTH)]
    return x, *(Parameter(randn(*size, device=device) / 3) for size in sizes)


def gated(activation):
    return lambda z: activation(z[..., :INNER]) * z[..., INNER:]


def clamped(z, up_limit=1.5):
    gate, up = z[..., ::2].clamp(max=1.5), z[..., 1::2].clamp(-up_limit, up_limit)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def batched(combine):
    def function(x, router, gate_up, down):
        weights, ids = (x[0] @ router).softmax(-1).topk(SLOTS)
        rows, ids = x[0].repeat_interleave(SLOTS, 0), ids.flatten()
        hidden = combine(torch.bmm(rows[:, None], gate_up[ids]).squeeze(1))
        y = torch.bmm(hidden[:, None], down[ids]).view(-1, SLOTS, WIDTH)
        return (y * weights[..., None]).sum(1)

    return function


def grouped(token_of):
    def function(x, router, gate_up, down):
        weights, ids = (x[0] @ router).softmax(-1).topk(SLOTS)
        ids, order = ids.flatten().sort()
        offsets = ids.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
        z = F.grouped_mm(x[0][token_of(order)].bfloat16(), gate_up, offs=offsets)
        y = F.grouped_mm(gated(F.silu)(z), down, offs=offsets)
        y = torch.empty_like(y).index_copy(0, order, y).view(-1, SLOTS, WIDTH)
        return (y * weights[..., None]).sum(1)

    return function


def weighted_while_sorted(weight_of):
    """transformers 5.9's spelling."""

    def function(x, router, gate_up, down):
        weights, ids = (x[0] @ router).softmax(-1).topk(SLOTS)
        ids, order = ids.flatten().sort()
        offsets = ids.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
        z = F.grouped_mm(x[0][order // SLOTS].bfloat16(), gate_up, offs=offsets)
        y = F.grouped_mm(gated(F.silu)(z), down, offs=offsets)
        y = (y * weights.flatten()[weight_of(order)][:, None]).masked_fill((ids >= 4)[:, None], 0)
        inverse = torch.empty_like(order)
        inverse[order] = torch.arange(len(order), device=order.device)
        return y[inverse].view(-1, SLOTS, WIDTH).sum(1)

    return function


def normed_after(counted=lambda ids: ids):
    def function(x, router, gate_up, down):
        ids, order = (x[0] @ router).topk(SLOTS).indices.flatten().sort()
        offsets = counted(ids).float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
        z = F.grouped_mm(x[0][order // SLOTS].bfloat16(), gate_up, offs=offsets)
        return F.grouped_mm(gated(F.silu)(z), down, offs=offsets).float().softmax(-1)

    return function


def dense(absent):
    def function(x, router, gate_up, down):
        logits = x[0] @ router
        top, ids = logits.topk(SLOTS)
        scores = torch.full_like(logits, absent).scatter(1, ids, top).sigmoid()
        rows = x[0].repeat(4, 1) * scores.T.reshape(-1, 1)
        return torch.bmm(gated(F.silu)(torch.bmm(rows.view(4, -1, WIDTH), gate_up)), down).sum(0)

    return function


def fused(rewritten, function, *args, **settings):
    graph = check_function(function, *args, **settings)
    assert (graph["rewrites"], graph["refusals"], graph["bucketed"]) == ({"moe": 1}, [], True)
    (call,) = rewritten("moe")
    return call


@pytest.mark.filterwarnings("ignore:.*every expert runs on every token")
@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("silu", lambda x: x * x.sigmoid()),
        ("gelu", F.gelu),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
        ("relu", F.relu),
        ("relu2", lambda x: F.relu(x).square()),
        ("sigmoid", torch.sigmoid),
        ("tanh", torch.tanh),
    ],
)
def test_the_activation_is_read(device, rewritten, name, activation):
    call = fused(rewritten, batched(gated(activation)), *inputs(device))
    assert (call["activation"], call["interleaved"]) == (name, False)


def test_clamped_swiglu_is_not_silu(device, rewritten):
    call = fused(rewritten, batched(clamped), *inputs(device))
    found = [call[name] for name in ("activation", "interleaved", "alpha", "limit")]
    assert found == ["clamped_swiglu", True, 1.702, 1.5]


@pytest.mark.filterwarnings("ignore:.*every expert runs on every token")
@pytest.mark.parametrize(
    "combine", [gated(lambda x: x * (1.702 * x).sigmoid()), lambda z: clamped(z, up_limit=1.0)]
)
def test_another_activation_is_kept_as_a_formula(device, rewritten, combine):
    assert "sigmoid(" in fused(rewritten, batched(combine), *inputs(device))["activation"]


@pytest.mark.filterwarnings("ignore:.*every expert runs on every token")
def test_experts_with_no_gate(device, rewritten):
    x, router, gate_up, down = inputs(device)
    up = Parameter(gate_up[..., :INNER].contiguous())
    call = fused(rewritten, batched(lambda z: z.relu().square()), x, router, up, down)
    assert call["activation"] == "relu2(x)"


@pytest.mark.emulator
@pytest.mark.filterwarnings("ignore:.*every expert runs on every token")
def test_with_no_kernel_one_token_reads_only_its_own_experts(monkeypatch):
    stacks = []
    monkeypatch.setattr(moe, "each_expert", recording(stacks, moe.each_expert))
    x, *weights = inputs("hpu", 16)
    check_function(batched(gated(torch.tanh)), x[:, :1], *weights)
    assert set(stacks) == {SLOTS}


def recording(stacks, each_expert):
    return lambda x, weight, bias: stacks.append(len(weight)) or each_expert(x, weight, bias)


def test_experts_that_all_get_every_token_are_no_mixture(device):
    def shared(x, router, gate_up, down):
        return torch.bmm(gated(F.silu)(torch.bmm(x.expand(4, -1, -1), gate_up)), down).sum(0)

    graph = check_function(shared, *inputs(device))
    assert (graph["rewrites"], graph["refusals"]) == ({}, [])


def test_more_than_64_experts(device, rewritten, poison):
    assert fused(rewritten, batched(gated(F.silu)), *inputs(device, 150))["activation"] == "silu"


def test_dense(device, rewritten, poison):
    assert fused(rewritten, dense(-torch.inf), *inputs(device))["activation"] == "silu"


def in_blocks(z):
    gate, up = z.view(-1, 2, INNER).chunk(2, -1)
    return (F.silu(gate) * up).flatten(1)


def with_a_spare_expert(device):
    return *inputs(device)[:3], inputs(device, 5)[3]


@pytest.mark.parametrize("function", [batched(gated(F.silu)), dense(-torch.inf)])
@by_default_on("cpu")
def test_experts_that_multiply_in_bf16_as_under_autocast(device, rewritten, monkeypatch, function):
    monkeypatch.setattr(torch, "bmm", lambda x, w: x.bfloat16() @ w.bfloat16())
    call = fused(rewritten, function, *inputs(device), tolerance=2**-4)
    assert spec(call["gate_up"]).dtype == torch.bfloat16


def bf16_inputs(device):
    x, router, *experts = inputs(device)
    return x, router, *(Parameter(weight.bfloat16()) for weight in experts)


@pytest.mark.parametrize(
    "function",
    [
        grouped(lambda order: order // SLOTS),
        weighted_while_sorted(lambda order: order),
        normed_after(),
    ],
)
def test_grouped(device, rewritten, function):
    """The result is rounded to bf16, and is below 4: that is an error of at most 2**-6."""
    assert fused(rewritten, function, *bf16_inputs(device), tolerance=2**-6)["activation"] == "silu"


def test_rows_that_take_other_weights_are_fused_before_those(device, rewritten):
    """Each slot is rounded by itself, and these weights need not sum to 1."""
    function = weighted_while_sorted(lambda order: order.flip(0))
    call = fused(rewritten, function, *bf16_inputs(device), tolerance=SLOTS * 2**-6)
    assert shape(call["ids"])[1] == 1


@pytest.mark.parametrize(
    ("reason", "function", "make"),
    [
        ("uses softplus", batched(gated(F.softplus)), inputs),
        ("uses cumsum", batched(gated(lambda x: x.cumsum(-1))), inputs),
        ("no score is known to be zero", dense(-3.0), inputs),
        ("from float32 to bfloat16", batched(gated(lambda x: F.silu(x).bfloat16())), inputs),
        ("reshaped into several rows", batched(in_blocks), inputs),
        ("number of experts", batched(gated(F.silu)), with_a_spare_expert),
        ("not the tokens in slot order", grouped(lambda order: order % TOKENS), bf16_inputs),
        ("not known from a sort", normed_after(lambda ids: ids.flip(0)), bf16_inputs),
    ],
)
def test_look_alikes_are_refused(device, reason, function, make):
    graph = check_function(function, *make(device))
    (found,) = reasons(graph, "moe")
    assert reason in found
    assert graph["rewrites"] == {}
