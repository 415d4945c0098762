"""Models with recurrent layers, end to end, against the uncompiled model."""

import copy
import functools

import hybrids
import pytest
import torch
from transformers import DynamicCache

import gaudi_compile
from gaudi_compile import emulator
from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.errors import GaudiCompileWarning
from gaudi_compile.integrations import scans, stand_ins

from helpers import (
    assert_all_fused,
    assert_close,
    assert_same_generation,
    batch,
    by_default_on,
    check_generation,
    compiled,
    generate,
    needs_transformers,
    opt_in,
    sample,
)

pytestmark = needs_transformers("5.27", "these models do not declare their scans")

ONE_OF_EACH = ("qwen3_5", "kimi_linear", "nemotron_h", "jamba", "mamba2")


def cache_of(result):
    return next(x for x in result.values() if isinstance(x, DynamicCache))


def states_of(cache):
    kinds = ("conv_states", "recurrent_states")
    held = tree_leaves([getattr(layer, kind, None) for layer in cache.layers for kind in kinds])
    return [state.cpu() for state in held if state is not None]


def assert_same(ours, stock):
    assert_same_generation(ours, stock)
    assert_close(states_of(cache_of(ours)), states_of(cache_of(stock)))


@pytest.mark.parametrize("kind", sample(hybrids.TYPES, cpu=["jamba"], emulator=["qwen3_5"]))
def test_a_left_padded_batch_is_fused_bucketed_and_right(kind, device, request):
    if device == "cpu":
        request.getfixturevalue("poison")
    model, inputs = hybrids.tiny(kind).to(device), batch([11, 3, 7], device)
    with gaudi_compile.record() as report:
        ours = generate(compiled(model, bucket_size=32), inputs, 6)
    assert_same(ours, generate(model, inputs, 6))
    assert_all_fused(report.to_dict(), **hybrids.counts(kind))
    assert all(graph["rewrites"]["short_conv"] for graph in report.to_dict()["graphs"])
    assert len(report.to_dict()["graphs"]) == 2


def check_prompts(kind, device):
    model = hybrids.tiny(kind).to(device)
    fast = compiled(model)
    with gaudi_compile.record() as report:
        for length in (5, 63, 64, 65, 130, 257, 600, 1000, 17):
            inputs = batch([length], device, seed=length)
            assert_same(generate(fast, inputs, 4), generate(model, inputs, 4))
    assert_all_fused(report.to_dict(), **hybrids.counts(kind))
    assert len(report.to_dict()["graphs"]) <= 3


@opt_in
@pytest.mark.parametrize("kind", hybrids.TYPES)
def test_prompts_of_any_length_take_at_most_three_graphs(kind, device):
    check_prompts(kind, device)


@opt_in
@pytest.mark.codegen
@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_generated_code(kind):
    report = check_generation(hybrids.tiny(kind), batch([70, 9, 33]), 6)
    assert_all_fused(report, **hybrids.counts(kind))


@pytest.mark.parametrize("kind", sample(ONE_OF_EACH, cpu=["mamba2"]))
def test_a_chat_continues_from_a_returned_cache_or_its_copy(kind, device):
    def chat(model, prepare):
        first = generate(model, batch([9, 4, 6], device), 3)
        mask = torch.ones_like(first.sequences)
        mask[:, :9] = batch([9, 4, 6], device)["attention_mask"]
        more = batch([5] * 3, device, seed=1)
        inputs = {
            "input_ids": torch.cat([first.sequences, more["input_ids"]], 1),
            "attention_mask": torch.cat([mask, more["attention_mask"]], 1),
        }
        return generate(model, inputs, 3, cache=prepare(cache_of(first)))

    model = hybrids.tiny(kind).to(device)
    fast, stock = compiled(model, bucket_size=32), chat(model, lambda cache: cache)
    with gaudi_compile.record() as report:
        assert_same(chat(fast, lambda cache: cache), stock)
        assert_same(chat(fast, copy.deepcopy), stock)
    assert_all_fused(report.to_dict())


@pytest.mark.parametrize("kind", sample(ONE_OF_EACH))
def test_chunked_prefill(kind, device):
    model, inputs = hybrids.tiny(kind).to(device), batch([29, 6, 17], device)
    assert_all_fused(check_generation(model, inputs, 3, prefill_chunk_size=8))


@pytest.mark.parametrize("kind", sample(ONE_OF_EACH, emulator=["mamba2"]))
def test_beam_search(kind, device):
    model, inputs = hybrids.tiny(kind).to(device), batch([9, 4], device)
    assert_all_fused(check_generation(model, inputs, 6, {"bucket_size": 32}, num_beams=3))


@opt_in
def test_verify_reads_a_state_before_it_is_overwritten(device):
    model = hybrids.tiny("mamba2").to(device)
    assert_all_fused(check_generation(model, batch([9, 4], device), 3, {"verify": True}))


def check_a_stop(kind, device):
    """The host has launched one more step by the time that it sees the stop token."""
    model, inputs = hybrids.tiny(kind).to(device), batch([9], device)
    stop = {"eos_token_id": generate(model, inputs, 6).sequences[0, -1].item()}
    with gaudi_compile.record() as report:
        ours = generate(compiled(model, bucket_size=32), inputs, 12, **stop)
    assert_same(ours, generate(model, inputs, 12, **stop))
    assert report.to_dict()["decode_loop"]["stock_loop"] == []
    return report.to_dict()


@pytest.mark.parametrize("kind", sample(ONE_OF_EACH))
def test_a_step_past_the_end_leaves_the_states_alone(kind, device):
    check_a_stop(kind, device)


@pytest.mark.lazy
@pytest.mark.parametrize("kind", [pytest.param("qwen3_5", marks=opt_in), "mamba2"])
def test_lazy_mode(kind):
    check_a_stop(kind, "hpu")


@pytest.mark.emulator
@pytest.mark.parametrize("kind", sample(hybrids.TYPES))
def test_another_batch_and_length_in_the_bucket_compile_nothing(kind):
    fast = compiled(hybrids.tiny(kind).to("hpu"), bucket_size=32)
    generate(fast, batch([11, 3, 7], "hpu"), 4)
    with emulator.count() as counts:
        generate(fast, batch([20, 5, 9, 2], "hpu"), 4)
    assert counts.recipes_compiled == 0
    assert set(counts.left_recipe) <= {"_to_copy"}  # a new cache's count of its tokens
    assert not [op for op in counts.eager_ops if "mm" in op or "conv" in op]


@by_default_on("cpu")
@torch.no_grad()
def test_a_step_updates_the_states_where_they_lie(device):
    fast = compiled(hybrids.tiny("mamba2").to(device), bucket_size=32)
    ids, cache = batch([9] * 3, device)["input_ids"], DynamicCache(config=fast.config)
    fast(ids, cache=cache, use_cache=True)
    (state,) = tree_leaves(cache.layers[0].recurrent_states)
    address, before = state.data_ptr(), state.clone()
    fast(ids[:, :1], cache=cache, use_cache=True)
    assert tree_leaves(cache.layers[0].recurrent_states)[0].data_ptr() == address
    assert state.untyped_storage().nbytes() == 4 * state[0].nbytes  # the batch's bucket
    assert not torch.equal(state, before)


@pytest.mark.parametrize("kind", sample(ONE_OF_EACH))
@torch.no_grad()
def test_bf16_and_fp8_stay_near_fp32(kind, device):
    model, exact = hybrids.tiny(kind, torch.bfloat16).to(device), hybrids.tiny(kind).to(device)
    exact.load_state_dict(model.state_dict())
    ids = batch([20] * 4, device)["input_ids"]

    def logits(model):
        cache = DynamicCache(config=exact.config)
        parts = ids.split([17, 1, 1, 1], 1)
        return torch.cat([model(x, cache=cache, use_cache=True).logits for x in parts], 1).float()

    def error(model):
        return (logits(model) - logits(exact)).abs().median().item()

    assert error(compiled(model)) <= 1.25 * error(model)
    with gaudi_compile.record() as report:
        config = {"scale_method": "maxabs_pcs_pow2", "dynamic_quantization": True}
        fp8 = compiled(model, quant_config={**config, "mode": "QUANTIZE"})
        assert error(fp8) <= 2**4 * 2 * error(model)  # fp8 has 4 bits fewer than bf16
        generate(fp8, batch([20] * 4, device), 3)
    assert report.to_dict()["decode_loop"]["stock_loop"] == []
    assert_all_fused(report.to_dict(), **hybrids.counts(kind))
    assert all(graph["rewrites"]["fp8_linear"] for graph in report.to_dict()["graphs"])


def test_a_scan_that_differs_from_its_stand_in_is_traced_as_it_is(monkeypatch):
    @functools.wraps(scans.ssd_scan)
    def halved(hidden_states, **others):
        return scans.ssd_scan(hidden_states / 2, **others)

    wrong = stand_ins.StandIn(halved, scans.examples.ssd_scans)
    model = hybrids.tiny("mamba2")
    fast, ids = compiled(model), batch([9])["input_ids"]
    monkeypatch.setitem(stand_ins._candidates, "mamba_chunk_scan_combined", [wrong])
    reason = "mamba_chunk_scan_combined is not fused.*does not compute what its stand-in does"
    warns = pytest.warns(GaudiCompileWarning, match=reason)
    with torch.no_grad(), warns, gaudi_compile.record() as report:
        assert_close(fast(ids, use_cache=False).logits, model(ids, use_cache=False).logits)
    assert "ssd_scan" not in report.to_dict()["graphs"][0]["rewrites"]
