"""Continuous batching on a compiled model gives each request what ``generate`` gives it alone."""

import contextlib
from dataclasses import replace

import hybrids
import pytest
import torch
import transformers
from stored import outcomes, restart
from transformers import ContinuousBatchingConfig, GenerationConfig

import gaudi_compile
from gaudi_compile import ConfigError, GaudiCompileWarning, emulator
from gaudi_compile.targets.hpu import chip

import published
import zoo
from helpers import (
    assert_all_fused,
    by_default_on,
    compiled,
    needs_transformers,
    one_layer,
    opt_in,
    reasons,
    sample,
)

pytestmark = [
    needs_transformers("5.27", "the scheduler is another"),
    pytest.mark.filterwarnings("error::gaudi_compile.GaudiCompileWarning"),
    pytest.mark.filterwarnings("ignore:.*gets no Gaudi kernel"),
]
FAMILIES = ["llama", "mistral", "gemma2", "mixtral", "deepseek_v3", "gpt_oss", "gpt2", "qwen3"]
PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm"}


def prompts(*lengths, seed=0):
    rng = torch.Generator().manual_seed(seed)
    return [torch.randint(1, zoo.VOCAB_SIZE, (n,), generator=rng).tolist() for n in lengths]


def alone(model, given, steps):
    settings = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": None}
    made = (model.generate(torch.tensor([p], device=model.device), **settings) for p in given)
    return [ids[0, len(p) :].tolist() for ids, p in zip(made, given, strict=True)]


def greedy(steps=None, **others):
    return GenerationConfig(**{"do_sample": False, **others}, max_new_tokens=steps, eos_token_id=-1)


def small(**settings):
    return ContinuousBatchingConfig(**{"page_size": 4, "max_batch_tokens": 32, **settings})


def batched(model, given, steps, generation=None, **settings):
    results = model.generate_batch(given, generation or greedy(steps), small(**settings))
    assert [result.error for result in results.values()] == [None] * len(results)
    return [result.generated_tokens for result in results.values()]


def counted(device):
    return emulator.count() if device == "hpu" else contextlib.nullcontext()


def check(model, given, steps, options=None, **settings):
    stock = alone(model, given, steps)
    with gaudi_compile.record() as report, counted(model.device.type) as counts:
        assert batched(compiled(model, **options or {}), given, steps, **settings) == stock
    return report.to_dict(), counts


def of_the_model(report):
    return {"graphs": [graph for graph in report["graphs"] if graph["rewrites"]]}


@pytest.mark.parametrize("family", sample(FAMILIES, ["gemma2", "deepseek_v3"], ["gpt_oss"]))
def test_each_request_gets_its_own_tokens(family, device):
    """Prompts are chunked, wait for a place, and end below and past the window."""
    model = zoo.tiny(family).to(device)
    report, counts = check(model, prompts(1, 5, 17, 40, 3, 9), 12, max_requests_per_batch=4)
    assert len(report["graphs"]) == 2 and not any(g["graph_break"] for g in report["graphs"])
    assert_all_fused(of_the_model(report), attention=2, kv_append=4)
    paged = [
        graph["rewrites"].get("paged_attention", 0) for graph in of_the_model(report)["graphs"]
    ]
    assert sorted(paged) == [0, 2]
    if counts:
        assert not counts.left_recipe and not counts.on_host and not counts.syncs_in_recipes
        assert PRODUCTS.isdisjoint(counts.eager_ops)
        assert bool(counts.fused["sdpa_recomp_fwd"]) == (family != "gemma2")


@opt_in
@pytest.mark.codegen
@pytest.mark.parametrize("family", FAMILIES[:6])
def test_generated_code(family):
    check(zoo.tiny(family), prompts(1, 5, 17, 30), 12)


@pytest.mark.lazy
@pytest.mark.parametrize("family", ["llama", pytest.param("gpt_oss", marks=opt_in)])
def test_lazy_mode_replays_its_steps(family):
    _, counts = check(one_layer("hpu", family), prompts(5, 9, 3), 8, page_size=16)
    assert counts.replays >= 5 and not counts.on_host


def test_a_shared_prefix_is_computed_once_and_forks_copy_the_rest(device):
    model, (prefix, *ends) = one_layer(device), prompts(26, 2, 5, 3)
    given, ours = [prefix + end for end in ends], compiled(model)
    stock = alone(model, given, 3)
    with gaudi_compile.record() as report:
        tokens = batched(ours, given, 3, greedy(3, num_return_sequences=1), max_batch_tokens=28)
    assert tokens == stock
    buckets = report.to_dict()["buckets"]
    prefills = sum(use["calls"] for name, use in buckets.items() if name.startswith("prefill"))
    assert prefills == 2 and any("gathered" in name for name in buckets)
    twice = greedy(3, do_sample=True, top_k=1, num_return_sequences=2)
    assert batched(ours, given[:1], 3, twice, page_size=8) == stock[:1] * 2


@pytest.mark.parametrize("family", sample(["llama", "gemma2"], cpu=["llama"]))
def test_requests_that_run_out_of_blocks_start_again(family, device):
    model = one_layer(device) if family == "llama" else zoo.tiny(family).to(device)
    check(model, prompts(9, 10, 11, 8), 14, num_blocks=11, safety_margin=0.0)


@by_default_on("cpu")
def test_cancelled_and_bad_requests_leave_the_others_alone(device):
    model, given = one_layer(device), prompts(6, 7)
    bad = {
        "the prompt is empty": {"input_ids": []},
        "has the token 256, and ids go up to 255": {"input_ids": [1, 256]},
        "holds at most 48 tokens": {"input_ids": [1] * 48},
        "at least 1, not '2'": {"input_ids": [1], "max_new_tokens": "2"},
        "filled the KV cache": {"input_ids": [1] * 45, "max_new_tokens": 9},
    }
    ours = compiled(model, max_length=48)
    with ours.continuous_batching_context_manager(
        greedy(30), continuous_batching_config=small()
    ) as m:
        dropped = m.add_request(given[0], streaming=True, max_new_tokens=40)
        assert m.get_result(timeout=600).request_id == dropped
        with m.pause(release_memory=True):
            m.cancel_request(dropped)
        for message, request in bad.items():
            m.add_request(request_id=message, **request)
        m.add_request(given[1], request_id="good")
        results = {}
        while results.keys() - {dropped} != {"good", *bad}:
            result = m.get_result(timeout=600)
            results[result.request_id] = result
        assert not m.batch_processor.scheduler.has_pending_requests()
    assert [results["good"].generated_tokens] == alone(model, given[1:], 30)
    assert all(message in results[message].error for message in bad)


@by_default_on("cpu")
def test_one_requests_nan_reaches_no_other(device):
    model, given = one_layer(device), [[*p, 7][-5:] for p in prompts(5, 5, seed=3)]
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.model.embed_tokens.weight.data[0] = torch.nan
    assert batched(compiled(model), [[3, 0, 0, 0, 0], *given], 6)[1:] == alone(model, given, 6)


@by_default_on("cpu")
def test_an_attention_with_a_bias_of_its_own_is_right_and_says_that_it_is_dense(device):
    def biased(module, q, k, v, mask, **kwargs):
        mask = 0.1 * k.sum(-1).sum(1)[:, None, None] + (0 if mask is None else mask)
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, mask, **kwargs)

    transformers.AttentionInterface.register("biased", biased)
    transformers.AttentionMaskInterface.register("biased", transformers.masking_utils.eager_mask)
    model = one_layer(device)
    model.set_attn_implementation("biased")
    with pytest.warns(GaudiCompileWarning, match="attends to all requests' blocks"):
        report, _ = check(model, prompts(5, 9), 4)
    (found,) = (reason for g in report["graphs"] for reason in reasons(g, "paged_attention"))
    assert found.startswith("its mask or bias is its own")


@by_default_on("emulator")
def test_sampling_follows_each_requests_settings(device):
    model, (prompt,) = one_layer(device), prompts(6)
    with torch.no_grad():
        logits = model(torch.tensor([prompt], device=device)).logits[0, -1].cpu()
    top = logits.topk(3)
    settings = greedy(1, do_sample=True, temperature=0.7, top_k=20, top_p=0.99)
    batching = small(per_request_processors=True, return_logprobs=True, seed=1, max_batch_tokens=99)
    with compiled(model).continuous_batching_context_manager(settings, True, None, batching) as m:
        m.add_requests([prompt] * 200, top_k=3, temperature=2.0, top_p=1.0)
        m.add_request(prompt, "cold", temperature=-1.0)
        results = [m.get_result(timeout=600) for _ in range(201)]
    assert [r.error for r in results if r.error] == [
        "temperature must be from 1e-30 to 1e+30, not -1.0"
    ]
    expected = dict(zip(top.indices.tolist(), (top.values / 2).softmax(0).tolist(), strict=True))
    drawn = [(r.generated_tokens[0], r.logprobs[0]) for r in results if not r.error]
    for token, share in expected.items():
        own = [logprob for found, logprob in drawn if found == token]
        assert abs(len(own) / 200 - share) < 0.12
        assert own == pytest.approx([torch.tensor(share).log().item()] * len(own), abs=1e-3)
    assert {token for token, _ in drawn} == expected.keys()


@pytest.mark.parametrize("name", sample(["awq", "mxfp4"]))
def test_packed_weights(name, device, tmp_path):
    family = "gpt_oss" if name == "mxfp4" else "mixtral"
    published.write(one_layer(family=family, intermediate_size=96), tmp_path, name)
    report, _ = check(gaudi_compile.from_pretrained(tmp_path).to(device), prompts(5, 11), 6)
    assert_all_fused(of_the_model(report), packed_moe=1)


def logprobs(model, given, steps):
    results = model.generate_batch(given, greedy(steps), small(return_logprobs=True))
    return torch.tensor([result.logprobs for result in results.values()])


@pytest.mark.parametrize("family", sample(["llama", "gpt_oss", "deepseek_v3"], emulator=["llama"]))
def test_an_fp8_cache_is_measured_and_then_read_as_it_is(family, device, tmp_path):
    model, given = one_layer(device, family), prompts(12, 7, 3, 20, 9, 14)
    only_attention = {"allowlist": {"types": ["KVCache", "ModuleFusedSDPA"]}}
    config = {"dump_stats_path": str(tmp_path / "stats"), **only_attention}
    exact = logprobs(compiled(model, quant_config={"mode": "MEASURE", **config}), given, 2)
    gaudi_compile.save_measurements()
    with gaudi_compile.record() as report, counted(device) as counts:
        rounded = logprobs(compiled(model, quant_config={"mode": "QUANTIZE", **config}), given, 2)
    assert_all_fused(of_the_model(report.to_dict()), fp8_kv=2)
    errors = (rounded - exact).abs().median(0).values
    assert errors.min() > 0 and errors.max() < 0.25
    if counts and family == "llama":
        assert counts.fused["fp8_gemm_v2"] >= 2 and not counts.left_recipe


@opt_in
def test_a_checkpoints_own_cache_scales_are_used(device, tmp_path):
    published.write(one_layer(intermediate_size=96), tmp_path, "modelopt_beside")
    ours, given = compiled(gaudi_compile.from_pretrained(tmp_path).to(device)), prompts(6, 6, 6, 6)
    with gaudi_compile.record() as report:
        tokens = batched(ours, given, 3)
    assert_all_fused(of_the_model(report.to_dict()), fp8_kv=2)
    assert sum(a == b for a, b in zip(tokens, alone(ours, given, 3), strict=True)) >= 3


@pytest.mark.parametrize("family", sample(["llama", "gemma2"], emulator=["llama"]))
def test_after_warm_up_traffic_compiles_nothing_and_a_miss_is_named(family, device):
    model = zoo.tiny(family).to(device) if family == "gemma2" else one_layer(device)
    ours, batching = compiled(model, buckets=[16]), small(page_size=8, allow_block_sharing=False)
    gaudi_compile.warmup(ours, [3], [10], 5, serving=batching, do_sample=False)
    for seed, lengths in enumerate([(1,), (10, 10, 10, 2, 7), (3, 9)]):
        given = prompts(*lengths, seed=seed)
        stock = alone(model, given, 5)
        with gaudi_compile.record() as report, counted(device) as counts:
            results = ours.generate_batch(given, greedy(5), batching)
        assert [result.generated_tokens for result in results.values()] == stock
        assert not report.to_dict()["graphs"] and not report.to_dict()["programs"]
        assert not counts or not counts.recipes_compiled
    batching.max_requests_per_batch = 33 if device == "hpu" else 5
    batching.num_blocks = 96
    with pytest.warns(GaudiCompileWarning, match=r"warm-up did not cover .*\((prefill|decode): "):
        ours.generate_batch(prompts(*[2] * 33), greedy(2), batching)


@pytest.mark.emulator
def test_the_pool_is_sized_from_the_cards_memory_and_never_copied(monkeypatch):
    model, room, name = one_layer("hpu"), 96 << 20, chip.name()
    before = torch.hpu.memory_allocated()
    monkeypatch.setitem(chip.FIGURES, name, replace(chip.FIGURES[name], memory=before + room))
    batching = small(page_size=128)
    with compiled(model).continuous_batching_context_manager(greedy(4), True, None, batching) as m:
        pools = torch.hpu.memory_allocated() - before
        assert room / 8 < pools < 0.9 * room
        torch.hpu.reset_peak_memory_stats()
        m.add_requests(prompts(5, 9))
        assert [m.get_result(timeout=600).error for _ in range(2)] == [None, None]
        assert torch.hpu.max_memory_allocated() - before < 1.25 * pools


def test_a_model_that_the_scheduler_cannot_take_is_refused():
    t5 = transformers.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2, vocab_size=9)
    neo = transformers.GPTNeoConfig(
        hidden_size=8, num_heads=2, num_layers=1, attention_types=[[["local"], 1]], vocab_size=9
    )
    refused = {
        "only layers of full or sliding attention": hybrids.tiny("qwen3_5"),
        "its keys by their index": transformers.GPTNeoForCausalLM(neo),
        "it has an encoder": transformers.T5ForConditionalGeneration(t5),
    }
    for message, model in refused.items():
        with pytest.raises(ConfigError, match=f"cannot be batched continuously.*{message}"):
            compiled(model).generate_batch([[1, 2]], greedy(2))


@by_default_on("cpu")
def test_verify_passes_with_padded_rows(device):
    check(one_layer(device), prompts(5, 5, 5), 3, {"verify": True})


@pytest.mark.not_on("emulator", reason="transformers replaces other backends on a Gaudi")
def test_settings_that_need_earlier_tokens_are_named_and_another_threads_compile_is_harmless(
    device,
):
    model, given = one_layer(device), prompts(5)
    ours, settings = compiled(model), greedy(3, repetition_penalty=1.3, no_repeat_ngram_size=2)
    with pytest.warns(
        GaudiCompileWarning, match="ignores repetition_penalty, no_repeat_ngram_size"
    ):
        manager = ours.init_continuous_batching(settings, small())
    stock, results = alone(model, given, 3), []

    def ask():
        manager.add_request(given[0])
        results.append(manager.get_result(timeout=600).generated_tokens)

    manager.start()
    ask()
    torch.compile(lambda x: x + 1, backend=lambda graph, _: ask() or graph)(torch.ones(1))
    manager.stop()
    assert results == stock * 2


@opt_in
def test_an_uncompiled_model_keeps_the_stock_manager():
    model = one_layer()
    ours, stock = (each.init_continuous_batching(greedy(2)) for each in (compiled(model), model))
    assert type(stock) is transformers.ContinuousBatchingManager is not type(ours)
    model.compile(backend="gaudi")
    with torch.inference_mode(), gaudi_compile.record() as report:
        tokens = batched(model, prompts(4, 6), 3)
    assert len(report.to_dict()["graphs"]) == 2
    assert tokens == alone(one_layer(), prompts(4, 6), 3)


@by_default_on("cpu")
def test_a_second_start_loads_the_traces(device, tmp_path, monkeypatch):
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "")
    model, given = one_layer(device), prompts(5, 9)
    for _ in range(2):
        restart()
        with gaudi_compile.record() as report:
            ours = batched(compiled(model, cache_dir=tmp_path), given, 3)
        assert ours == alone(model, given, 3)
    assert set(outcomes(report)["trace"]) == {"hit"}, report.to_dict()["cache"]
