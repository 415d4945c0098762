"""Each known fault of the card has its way round, judged by what runs on the emulator."""

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache

import gaudi_compile
from gaudi_compile import GaudiCompileError, GaudiCompileWarning, emulator
from gaudi_compile.emulator import faults, machine
from gaudi_compile.targets.hpu import pool, sdpa, self_check

import zoo
from helpers import (
    assert_close,
    batch,
    check_function,
    check_generation,
    compiled,
    generate,
    one_layer,
    randn,
)

on_emulator, lazy = pytest.mark.emulator, pytest.mark.lazy


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(self_check, "results", {})


def attend(q, k, mask=None):
    return F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)


@on_emulator
def test_queries_are_split_where_a_mask_would_be_too_large(monkeypatch):
    monkeypatch.setattr(sdpa, "MASK_PLANE_BYTES", 12 * 32 * 4 + 1)
    q, mask = randn(2, 2, 32, 8, device="hpu"), randn(2, 1, 32, 32, device="hpu")
    ours = gaudi_compile.compile(attend)
    ours(q, q, mask)
    with emulator.count() as counts:
        assert_close(ours(q, q, mask), attend(q, q, mask))
    assert counts.fused["sdpa_recomp_fwd"] == 3


@on_emulator
def test_the_fast_softmax_warns_at_long_context():
    k = randn(1, 1, 20_000, 8, device="hpu", dtype=torch.bfloat16)
    with pytest.warns(GaudiCompileWarning, match="wrong rows at long context"):
        check_function(attend, k[:, :, :1].clone(), k, tolerance=0.05, softmax_mode="fast")


@on_emulator
def test_rotary_angles_are_right_at_long_context():
    stock = one_layer()
    inputs = {
        "input_ids": batch([6])["input_ids"],
        "position_ids": torch.arange(6)[None] * 977 + 900_000,
    }
    with torch.no_grad():
        expected = stock(**inputs).logits
        on_card = {name: x.to("hpu") for name, x in inputs.items()}
        assert (stock.to("hpu")(**on_card).logits.cpu() - expected).abs().max() > 1e-2
        assert_close(compiled(stock)(**on_card).logits.cpu(), expected)


def total_variation(drawn, weights):
    return (
        drawn.cpu().flatten().bincount(minlength=len(weights)) / drawn.numel() - weights
    ).abs().sum() / 2


@on_emulator
@pytest.mark.filterwarnings("ignore::gaudi_compile.GaudiCompileWarning")
@pytest.mark.parametrize(("count", "replacement"), [(1, False), (2, False), (3, True)])
def test_multinomial_in_a_graph_draws_from_the_right_distribution(count, replacement):
    weights = torch.tensor([0.8, 0.15, 0.0, 0.05])
    drawn = gaudi_compile.compile(lambda p: p.multinomial(count, replacement))(
        weights.repeat(4000, 1).to("hpu")
    )
    assert total_variation(drawn if replacement else drawn[:, 0], weights) < 0.03
    assert (drawn != 2).all() and (replacement or count == 1 or (drawn[:, 0] != drawn[:, 1]).all())


@on_emulator
def test_generate_samples_from_the_right_distribution_and_stock_is_left_alone():
    stock, ids = one_layer("hpu"), torch.tensor([[5, 9]] * 1024, device="hpu")
    weights = torch.zeros(zoo.VOCAB_SIZE)
    weights[:3] = torch.tensor([0.85, 0.1, 0.05])

    def drawn(model):
        fixed = [lambda ids, scores: weights.log().to("hpu").expand_as(scores)]
        return model.generate(ids, max_new_tokens=1, do_sample=True, logits_processor=fixed)[:, -1]

    assert total_variation(drawn(compiled(stock)), weights) < 0.04
    assert total_variation(drawn(stock), weights) > 0.08


@lazy
def test_int64_is_cast_before_it_is_joined():
    def joined(x):
        return torch.cat([x, x + 1], 2).flatten(1).int()

    x = torch.arange(24).reshape(2, 3, 4)
    assert torch.equal(gaudi_compile.compile(joined)(x.to("hpu")).cpu(), joined(x))


@lazy
@pytest.mark.filterwarnings("ignore::gaudi_compile.GaudiCompileWarning")
def test_exponential_draws_start_from_uniform_ones(monkeypatch):
    monkeypatch.setenv("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")
    drawn = gaudi_compile.compile(lambda x: x.clone().exponential_(2))(randn(64, 64, device="hpu"))
    assert abs(drawn.mean().item() - 0.5) < 0.03


@lazy
def test_lazy_mode_gives_two_graphs_all_fused_and_one_replay_a_step(monkeypatch):
    monkeypatch.setattr(pool, "storage_users", lambda tensor: 7)  # it says nothing
    stock, inputs = zoo.tiny("llama").to("hpu"), batch([9, 6], "hpu")
    stock.model.norm.register_forward_hook(lambda module, args, result: result * 2)
    model, expected = compiled(stock), stock.generate(**inputs, max_new_tokens=6)
    with gaudi_compile.record() as report:
        model.generate(**inputs, max_new_tokens=6)
    with emulator.count() as counts:
        assert torch.equal(model.generate(**inputs, max_new_tokens=6), expected)
    assert (len(report.to_dict()["graphs"]), report.to_dict()["warnings"]) == (2, [])
    assert (counts.captures, counts.replays) == (0, 6)
    assert counts.fused == {"rms_norm": 30, "rotary_pos_embedding": 24, "sdpa_recomp_fwd": 12}

    # Where a use count says nothing, a slab that a caller has seen is never taken back.
    alias = generate(model, inputs, 6).past_key_values.layers[0].keys.detach()
    before = alias.clone()
    generate(model, batch([9, 6], "hpu", seed=1), 6)
    assert torch.equal(alias, before)


@on_emulator
@pytest.mark.usefixtures("gradients_fall_back")
def test_a_recipe_that_fails_at_its_first_call_runs_op_by_op():
    def normed(x):
        return F.rms_norm(x, (8,)).tanh()

    x = randn(2, 5, 8, device="hpu")
    with faults.failing_recipe(RuntimeError("synStatus 26"), "tanh"):
        with pytest.warns(GaudiCompileWarning, match="runs op by op, unfused.*synStatus 26"):
            graph = check_function(normed, x)
        assert graph["kernels"] == {} and "synStatus" in graph["without_kernel"][0]["reason"]
        with pytest.raises(GaudiCompileError, match="synStatus 26"):
            gaudi_compile.compile(normed, strict=True)(x)
        with pytest.warns(GaudiCompileWarning, match="hpu_backend cannot take a graph either"):
            assert_close(gaudi_compile.compile(normed)(x.requires_grad_()), normed(x))


@on_emulator
def test_running_out_of_memory_is_not_remembered_as_a_fault(unchecked):
    q, ours = randn(2, 2, 5, 8, device="hpu"), gaudi_compile.compile(attend)
    full = RuntimeError("PT_DEVMEM Allocation failed for size::1024")
    with faults.failing_recipe(full, "sdpa"), pytest.raises(RuntimeError, match="PT_DEVMEM"):
        ours(q, q)
    with emulator.count() as counts, gaudi_compile.record() as report:
        assert_close(ours(q, q), attend(q, q))
    assert counts.fused["sdpa_recomp_fwd"] and not report.to_dict()["warnings"]


@on_emulator
def test_the_moe_op_never_runs_eagerly():
    stock, inputs = one_layer("hpu", "mixtral"), batch([5], "hpu")
    with torch.no_grad():
        compiled(stock)(**inputs)  # its self-check passes
        torch.compiler.reset()
        refused = faults.refused_by_validation("mixture_of_experts")
        with (
            refused,
            emulator.count() as counts,
            pytest.warns(GaudiCompileWarning, match="outside the recipe"),
        ):
            assert_close(compiled(stock, bucket_size=24)(**inputs).logits, stock(**inputs).logits)
    assert not counts.fused["mixture_of_experts"] and counts.fused["sdpa_recomp_fwd"]


@on_emulator
@pytest.mark.parametrize(
    "fault", [lambda: faults.wrong_at_width("sdpa_recomp_fwd", 24), faults.corrupt_groups]
)
def test_the_self_check_meets_faults_at_the_real_widths_and_in_every_group(unchecked, fault):
    q, k = randn(2, 4, 5, 24, device="hpu"), randn(2, 2, 5, 24, device="hpu")
    with fault(), pytest.warns(GaudiCompileWarning, match="disagrees with plain PyTorch"):
        check_function(attend, q, k)


@on_emulator
def test_an_input_at_a_new_storage_offset_compiles_nothing():
    rows, ours = randn(4, 2, 32, device="hpu"), gaudi_compile.compile(lambda x: x.tanh())
    ours(rows[0])
    with emulator.count() as counts:
        assert_close([ours(row) for row in rows], list(rows.tanh()))
    assert counts.recipes_compiled == 0


@on_emulator
def test_static_scales_reach_the_kernels_as_numbers(unchecked):
    from gaudi_compile.targets.hpu import chip

    chip.prepare_for_fp8.cache_clear()
    model = compiled(
        one_layer("hpu", "mixtral"), quant_config={"mode": "QUANTIZE", "scale_method": "unit_scale"}
    )
    with emulator.count() as counts:
        generate(model, batch([9, 6], "hpu"), 2)
    assert {"fp8_gemm_v2", "fp8_sdpa_recomp_fwd", "mixture_of_experts"} <= counts.fused.keys()
    assert not counts.device_scales
    assert counts.setup_calls == {"hpu_inference_set_env": 1, "hpu_initialize": 1}


@on_emulator
def test_release_1_24_2_has_the_squared_relu(monkeypatch):
    model = one_layer("hpu", "mixtral", hidden_act="relu2")
    monkeypatch.setattr(machine, "installed", machine.current()._replace(release="1.24.2"))
    name = "mixture_of_experts.fp8_fused_weights_dynamic"
    with faults.changed_schema(name, emulator.ops.schemas()[name]):
        assert (
            check_generation(model, batch([5], "hpu"), 1)["graphs"][0]["kernels"][
                "mixture_of_experts"
            ]
            == 1
        )


@on_emulator
@pytest.mark.usefixtures("gradients_fall_back")
def test_a_graph_that_falls_back_keeps_the_ways_round():
    angles, weight = torch.linspace(0, 4e5, 64), torch.ones(64, device="hpu", requires_grad=True)
    with pytest.warns(GaudiCompileWarning, match="gradients"):
        ours = gaudi_compile.compile(lambda x: (x * weight).sin())(angles.to("hpu"))
    assert_close(ours.cpu(), angles.sin(), 1e-4)


@lazy
@pytest.mark.parametrize("through", ["the caller's cache", "a hook"])
def test_entries_that_a_caller_has_seen_are_never_reused(through, monkeypatch):
    monkeypatch.setattr(pool, "use_counts_tell", lambda device: False)
    model, cache, seen = one_layer("hpu"), DynamicCache(), []
    fast = compiled(model)
    if through == "a hook":
        with model.register_forward_hook(lambda m, a, out: seen.append(out.past_key_values)):
            fast.generate(**batch([5], "hpu"), max_new_tokens=2)
    else:
        fast.generate(**batch([5], "hpu"), max_new_tokens=2, past_key_values=cache)
    alias = (seen or [cache])[0].layers[0].keys.detach()
    before = alias.clone()
    del cache, seen[:]
    fast.generate(**batch([5], "hpu", seed=1), max_new_tokens=2)
    assert torch.equal(alias, before)


@pytest.mark.emulator
def test_a_running_maximum_stays_in_the_recipe():
    def function(x):
        return *x.cummax(1), *x.long().cummin(0)

    x = torch.randint(-3, 4, (3, 21)).float()
    x[1, [4, 9]] = torch.nan
    with torch.no_grad(), emulator.count() as counts:
        ours = gaudi_compile.compile(lambda x: function(x.nan_to_num()) + x.cummax(1))(x.to("hpu"))
    stock = function(x.nan_to_num()) + x.cummax(1)
    torch.testing.assert_close([y.cpu() for y in ours], list(stock), equal_nan=True)
    assert not {"cummax", "cummin"} & set(counts.left_recipe)
