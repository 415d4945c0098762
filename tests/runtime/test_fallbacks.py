"""An op that cannot be handled costs only that op; a whole graph goes to the stock compiler."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import metrics
from torch.utils.checkpoint import checkpoint

import gaudi_compile
from gaudi_compile import GaudiCompileError, GaudiCompileWarning, emulator
from gaudi_compile.emulator import faults
from gaudi_compile.runtime import graph as graphs

from helpers import assert_close, batch, compiled, one_layer, randn, reasons

pytestmark = pytest.mark.filterwarnings("ignore::gaudi_compile.errors.GaudiCompileWarning")


@torch.library.custom_op("tests::running_total", mutates_args=())
def running_total(x: torch.Tensor, scale: int) -> tuple[torch.Tensor, torch.Tensor]:
    return x.cumsum(-2) / scale, x.flip(-2)


running_total.register_fake(lambda x, scale: (x.new_empty(x.shape), x.new_empty(x.shape)))


@torch.library.custom_op("tests::halve", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x.mul_(0.5)


def halved(x):
    halve(x[:, 1:])
    return x


def into_out(x):
    return torch.sin(x, out=torch.empty_like(x))


def hollow(x):
    x.diagonal(0, 1, 2).zero_()
    return x


def with_switches(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = torch.vmap(torch.sum)(x)[:, None, None]
        return x + y + x @ x.new_ones(8, 8)


def with_statistics(x):
    mean, variance = x.new_zeros(8), x.new_ones(8)
    return F.batch_norm(x.mT, mean, variance, training=True).mT + mean


def of_a_view(x):
    return x + x[:, 1:].as_strided((8,), (2,)) + x[:, :, ::2].stride(2)


# Each maps [batch, length, 8] to the same shape.
ODD = {
    "no padding rule for running_total": lambda x: sum(running_total(x, x.shape[1])),
    "running_total": lambda x: running_total(x.flatten(0, 1), 9)[0].view(x.shape),
    "torch.vmap": lambda x: torch.vmap(lambda row: row.sin().cumsum(0).cos())(x),
    "vmap": with_switches,
    "torch.func.grad": lambda x: torch.func.grad(lambda y: y.sin().sum())(x),
    "higher-order op cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "laid out in memory": of_a_view,
    "not a whole number": lambda x: x / round(math.sqrt(x.shape[1])),
    "reads a tensor's value": lambda x: x + x.argmax().item() % 3,
    "depends on a tensor's values": lambda x: x + x[x > 0].mean(),
    "mutates a tensor with": halved,
    "mutates a tensor with sin": into_out,
    "through diagonal": hollow,
    "running statistics": with_statistics,
}


class Sandwich(nn.Module):
    def __init__(self, odd):
        super().__init__()
        self.odd, self.first, self.last = odd, nn.Linear(8, 8), nn.Linear(8, 8)

    def attend(self, x):
        return F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]

    def forward(self, x):
        y = self.attend(self.first(x))
        return self.attend(self.last(self.odd(y * 2) + y))


def check_sandwich(reason, device):
    stock = Sandwich(ODD[reason]).to(device)
    ours = torch.compile(stock, backend="gaudi", fullgraph=True)
    with gaudi_compile.record() as report:
        for sizes in [(3, 5), (4, 7), (3, 11)]:
            x = randn(*sizes, 8, device=device)
            with gaudi_compile.record() as last:
                assert_close(ours(x), stock(x), 1e-4)
    (graph,) = report.to_dict()["graphs"]
    assert (graph["rewrites"], graph["bucketed"]) == ({"attention": 2}, False)
    assert last.to_dict()["programs"] == 0
    assert any(reason in refusal["reason"] for refusal in graph["refusals"]), graph["refusals"]
    assert all(r["source"].startswith(__file__) and r["advice"] for r in graph["refusals"])
    return lambda: ours(x)


@pytest.mark.parametrize("reason", ODD)
@torch.no_grad()
def test_the_rest_of_the_graph_is_fused_and_bucketed(device, poison, reason):
    call = check_sandwich(reason, device)
    if device == "hpu":
        with emulator.count() as counts:
            call()
        assert counts.fused == {"sdpa_recomp_fwd": 2}
        assert not {"addmm", "linear"} & counts.eager_ops.keys()


@pytest.mark.lazy
@pytest.mark.parametrize("reason", ["running_total", "torch.vmap"])
@torch.no_grad()
def test_the_rest_of_the_graph_is_replayed(reason):
    call = check_sandwich(reason, "hpu")
    with emulator.count() as counts:
        call()
    assert (counts.captures, counts.replays, counts.fused) == (0, 2, {"sdpa_recomp_fwd": 2})


@pytest.mark.codegen
@torch.no_grad()
def test_the_stock_compiler_takes_a_long_odd_step_once_for_all_sizes(device):
    def function(x):
        return torch.vmap(lambda row: (row.sin() @ row.mT).cos().sum(0))(x)

    def compiles():
        return counts.recipes_compiled if device == "hpu" else metrics.generated_kernel_count

    ours, seen = gaudi_compile.compile(function), []
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        emulator.count() if device == "hpu" else torch.no_grad() as counts,
        gaudi_compile.record() as report,
    ):
        seen.append(compiles())
        for sizes in [(3, 5), (4, 7), (2, 11)]:
            x = randn(*sizes, 8, device=device)
            assert_close(ours(x), function(x), 1e-4)
            seen.append(compiles())
    assert seen[0] < seen[1] == seen[3]
    assert len(report.to_dict()["warnings"]) == 1


@torch.no_grad()
def test_a_cache_is_still_written_in_place_around_an_op_with_no_rule(device, poison):
    stock, inputs = one_layer(device), batch([6, 3], device)
    attention = stock.model.layers[0].self_attn
    for layer in (attention.v_proj, attention.o_proj):
        layer.register_forward_hook(
            lambda module, args, out: running_total(out[..., None], 8)[0][..., 0]
        )
    with gaudi_compile.record() as report:
        ours = compiled(stock).generate(**inputs, max_new_tokens=4)
    assert ours.tolist() == stock.generate(**inputs, max_new_tokens=4).tolist()
    for graph in report.to_dict()["graphs"]:
        assert (graph["rewrites"]["attention"], graph["rewrites"]["kv_append"]) == (1, 2)
        assert [refusal["module"].rpartition(".")[2] for refusal in graph["refusals"]] == [
            "v_proj",
            "o_proj",
        ]


@torch.no_grad()
def test_a_checkpointed_function_is_part_of_the_graph(device):
    stock = Sandwich(torch.sin).to(device)
    x = randn(3, 5, 8, device=device)
    ours = gaudi_compile.compile(lambda x: checkpoint(stock, x, use_reentrant=False), strict=True)
    with gaudi_compile.record() as report:
        assert_close(ours(x), stock(x), 1e-4)
    assert report.to_dict()["graphs"][0]["rewrites"] == {"attention": 2}


@torch.no_grad()
def test_a_float_with_many_values_costs_only_the_op_that_reads_it(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_PLANS", 2)
    stock, x = Sandwich(torch.sin), randn(3, 5, 8)
    ours = gaudi_compile.compile(lambda x, gain: stock(x) * gain)
    for gain in (0.5, 1.5, 2.5, 3.5, 4.5, 5.5):
        with gaudi_compile.record() as report:
            assert_close(ours(x, gain), stock(x) * gain, 1e-4)
    found = report.to_dict()
    assert (found["programs"], len(found["buckets"])) == (0, 1)
    assert "more than 2 values" in reasons(found["reused_graphs"][0], "graph")[0]


@pytest.mark.parametrize("reason", ["running_total", "torch.vmap"])
@torch.no_grad()
def test_strict_makes_a_cut_an_error_at_every_call(reason):
    ours = gaudi_compile.compile(Sandwich(ODD[reason]), strict=True)
    for _ in range(2):
        with pytest.raises(GaudiCompileError, match=rf"{reason}.*strict=True"):
            ours(randn(2, 5, 8))


def gradients(call, layer, x):
    torch.manual_seed(1)
    return torch.autograd.grad(call(x).square().sum(), list(layer.parameters()))


@pytest.mark.codegen
@pytest.mark.usefixtures("gradients_fall_back")
def test_gradients_that_we_hand_on_go_to_the_stock_compiler(device):
    layer, x = nn.Linear(8, 8).to(device), randn(3, 5, 8, device=device)

    def function(x):
        return F.dropout(layer(x).sin(), 0.5 if device == "cpu" else 0)

    ours, name = gaudi_compile.compile(function), "inductor" if device == "cpu" else "hpu_backend"
    with pytest.warns(GaudiCompileWarning, match=f"goes to {name}.*test_fallbacks.py.*gradients"):
        assert "CompiledFunction" in ours(x).grad_fn.name()
    assert_close(gradients(ours, layer, x), gradients(function, layer, x), 1e-4)
    if device == "hpu":
        with emulator.count() as counts:
            ours(x)
        assert counts.recipes_run and not counts.eager_ops


@pytest.mark.emulator
@pytest.mark.usefixtures("gradients_fall_back")
def test_a_graph_that_the_stock_compiler_fails_on_runs_op_by_op_and_says_so():
    layer, x = nn.Linear(8, 8).to("hpu"), randn(3, 5, 8, device="hpu")
    with faults.failing_backend("no room"), pytest.warns(match="either.*op by op.*no room"):
        ours = gradients(gaudi_compile.compile(layer), layer, x)
    assert_close(ours, gradients(layer, layer, x))


@pytest.mark.emulator
@pytest.mark.usefixtures("gradients_fall_back")
def test_the_stock_compilers_code_is_not_given_a_written_alias():
    def function(a, b, weight):
        a.add_(1)
        return (b * weight).sum()

    ours, weight = gaudi_compile.compile(function), nn.Parameter(torch.ones(4).to("hpu"))
    a, b = torch.zeros(4).to("hpu"), torch.zeros(4).to("hpu")
    assert ours(a, b, weight).item() == 0
    with pytest.warns(match="op by op.*aliases another"):
        assert ours(b, b.view(4), weight).item() == 4


@pytest.mark.emulator
@pytest.mark.usefixtures("gradients_fall_back")
def test_a_graph_can_be_kept_for_a_second_backward_pass_and_has_the_callers_line():
    layers = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).to("hpu")
    ours, x = gaudi_compile.compile(layers), randn(3, 7, 8, device="hpu")
    with gaudi_compile.record() as report:
        ours(x[:, :5].contiguous()).sum().backward()
    assert report.to_dict()["graphs"][0]["refusals"][0]["source"].startswith(__file__)
    loss, weights = ours(x).square().sum(), list(layers.parameters())
    for _ in range(2):
        found = torch.autograd.grad(loss, weights, retain_graph=True)
        assert_close(found, gradients(layers, layers, x), 1e-4)
