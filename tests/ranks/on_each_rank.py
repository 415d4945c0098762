"""Tests that every rank runs, in step: ``torchrun --nproc-per-node N -m pytest -x <this file>``."""

import contextlib
import os
import tempfile
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import hybrids
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from fp8.conftest import write_fp8_checkpoint  # noqa: F401
from trainees import labelled
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import gaudi_compile
from gaudi_compile.cli.estimates import weight_bytes
from gaudi_compile.compat.distributed import local
from gaudi_compile.emulator import faults
from gaudi_compile.errors import ConfigError, GaudiCompileError, GaudiCompileWarning, Unsupported
from gaudi_compile.passes import pipeline
from gaudi_compile.quant import observers
from gaudi_compile.quant.tensor import Fp8Tensor
from gaudi_compile.quant.wrapper import PackedTensor
from gaudi_compile.runtime import graph
from gaudi_compile.targets.hpu import self_check

import published
import zoo
from helpers import (
    assert_all_fused,
    assert_close,
    batch,
    compiled,
    generate,
    one_layer,
    opt_in,
    sample,
)

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@pytest.fixture(scope="session", autouse=True)
def process_group(request):
    backend = "gloo" if request.config.getoption("device") == "cpu" else "hccl"
    dist.init_process_group(backend, timeout=timedelta(minutes=5))
    yield
    dist.destroy_process_group()


@pytest.fixture
def folder():
    """One folder for all ranks."""
    with tempfile.TemporaryDirectory() as own:
        yield Path(from_all_ranks(own)[0])
        from_all_ranks("done")


def from_all_ranks(value):
    values = [None] * RANKS
    dist.all_gather_object(values, value)
    return values


def both(family, folder, layers=1, experts=None, **settings):
    """A whole model on the CPU, and the same one sharded."""
    if layers == 1:
        settings |= {"num_hidden_layers": 1}
        settings |= {"layer_types": ["full_attention"]} if family == "gpt_oss" else {}
    whole = zoo.tiny(family, experts=experts, **settings)
    whole.save_pretrained(folder)
    from_all_ranks("saved")
    return whole, load(folder, family, experts_implementation=experts)


def load(folder, family, **settings):
    sizes = DistributedConfig(tp_size=RANKS, ep_size=1 if family == "llama" else RANKS)
    return gaudi_compile.from_pretrained(folder, distributed_config=sizes, **settings)


def check(whole, sharded, device, lengths=(5, 3, 2), **options):
    stock = generate(whole, batch(lengths), 4)
    with gaudi_compile.record() as report:
        ours = generate(compiled(sharded, **options), batch(lengths, device), 4)
    assert ours.sequences.tolist() == stock.sequences.tolist()
    assert_close(torch.stack(ours.logits).cpu(), torch.stack(stock.logits))
    assert report.to_dict()["decode_loop"]["stock_loop"] == []
    return report.to_dict()


@torch.no_grad()
def prefill(model, device, **options):
    with gaudi_compile.record() as report:
        logits = compiled(model, **options)(**batch([6, 6, 6], device)).logits
    return logits.cpu(), report.to_dict()


def error(ours, stock):
    return float((ours - stock).norm() / stock.norm())


@opt_in
@pytest.mark.parametrize("family", ["llama", "mixtral", "deepseek_v3", "gpt_oss"])
def test_the_zoo_gives_the_tokens_of_one_process(family, folder, device):
    whole, sharded = both(family, folder, layers=2)
    moe = sum(name.endswith(".experts") for name, _ in whole.named_modules())
    assert_all_fused(check(whole, sharded, device), attention=2, kv_append=4, moe=moe)


@opt_in
@pytest.mark.parametrize("kind", ["qwen3_5", "granitemoehybrid", "jamba"])
def test_a_hybrid_gives_the_tokens_of_one_process(kind, folder, device):
    whole = hybrids.tiny(kind)
    whole.save_pretrained(folder)
    from_all_ranks("saved")
    sizes = DistributedConfig(tp_size=RANKS)
    report = check(whole, gaudi_compile.from_pretrained(folder, distributed_config=sizes), device)
    assert_all_fused(report, **hybrids.counts(kind))


@pytest.mark.parametrize(
    "case", sample(["llama", "mixtral batched_mm"], cpu=["llama"], emulator=[])
)
def test_one_layer_with_biases_and_an_uneven_vocabulary(case, folder, device, poison):
    family, _, experts = case.partition(" ")
    settings = {"attention_bias": True, "mlp_bias": True, "vocab_size": zoo.VOCAB_SIZE + 1}
    settings["num_key_value_heads"] = max(2, RANKS)
    whole, sharded = both(family, folder, experts=experts or None, **settings)
    assert_all_fused(check(whole, sharded, device), attention=1, moe=int(bool(experts)))


@opt_in
@pytest.mark.parametrize("on_rank_0", ["nothing", "streamer", "stopping_criteria"])
def test_ranks_run_ahead_only_if_all_can(folder, device, on_rank_0):
    whole, sharded = both("llama", folder)
    new = whole.generate(**batch([5]), max_new_tokens=3)[0, 5:].tolist()
    settings = {"max_new_tokens": 9, "eos_token_id": new[-1], "pad_token_id": 0}
    own = {
        "streamer": SimpleNamespace(put=lambda tokens: None, end=lambda: None),
        "stopping_criteria": [lambda ids, scores: torch.zeros_like(ids[:, 0], dtype=torch.bool)],
    }
    if on_rank_0 in own and RANK == 0:
        settings[on_rank_0] = own[on_rank_0]
    is_stock = "stopping_criteria" in settings
    with gaudi_compile.record() as report:
        ours = compiled(sharded).generate(**batch([5], device), **settings)
    assert ours[0, 5:].tolist() == new and len(set(new)) == 3
    is_ahead = device == "hpu" and on_rank_0 == "nothing"
    loop = report.to_dict()["decode_loop"]
    assert (len(loop["stock_loop"]), loop["steps"]) == ((1, 0) if is_stock else (0, 2 + is_ahead))
    check_sum(gaudi_compile.compile(summed))  # the ranks still count their calls alike


def test_experts_of_other_ranks_add_nothing(folder, device, poison):
    whole, sharded = both("gpt_oss", folder)
    ours, report = prefill(sharded, device)
    assert_close(ours, whole(**batch([6, 6, 6])).logits.detach())
    assert_all_fused(report, attention=1, moe=1)


@opt_in
@pytest.mark.codegen
def test_generated_code_for_a_single_prompt(folder):
    assert_all_fused(check(*both("mixtral", folder), "cpu", lengths=[5]), attention=1, moe=1)


@pytest.mark.parametrize("family", sample(["llama", "mixtral"], emulator=["mixtral"]))
def test_fp8_from_each_ranks_own_measurements(family, folder, device):
    whole, sharded = both(family, folder)
    config = {"dump_stats_path": str(folder / "stats"), "device_for_scales": "GAUDI2"}
    prefill(sharded, device, quant_config={**config, "mode": "MEASURE"})
    written = gaudi_compile.save_measurements()
    observers.discard_measurements()
    assert written == [folder / f"stats_hooks_maxabs_{RANK}_{RANKS}.json"]

    ours, report = prefill(sharded, device, quant_config={**config, "mode": "QUANTIZE"})
    assert_all_fused(report, fp8_moe=int(family == "mixtral"))
    assert report["graphs"][0]["rewrites"]["fp8_linear"] >= 4
    assert 0.001 < error(ours, whole(**batch([6, 6, 6])).logits.detach()) < 0.2
    assert all(torch.equal(ours, theirs) for theirs in from_all_ranks(ours))


@opt_in
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_fp8_with_equal_scales_gives_the_tokens_of_one_process(family, folder, device):
    config = {"mode": "QUANTIZE", "scale_method": "unit_scale", "device_for_scales": "GAUDI2"}
    whole, sharded = both(family, folder)
    alone, ours = (
        generate(compiled(model, quant_config=config, strict=True), batch([5, 3], device), 4)
        for model in (whole.to(device), sharded)
    )
    assert ours.sequences.tolist() == alone.sequences.tolist()


@opt_in
@pytest.mark.parametrize(
    "case",
    ["gptq_ordered llama", "awq mixtral", "w4a16 llama", "mxfp4 gpt_oss", "fp8_dynamic llama"],
)
def test_a_rank_keeps_its_own_share_of_a_packed_checkpoint(case, folder, device):
    name, family = case.split()
    if RANK == 0:
        published.write(one_layer(family=family, intermediate_size=96), folder, name)
    from_all_ranks("saved")
    sharded, whole = load(folder, family), gaudi_compile.from_pretrained(folder)
    for ours, all_of_it in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert type(local(ours)) is type(all_of_it) or not isinstance(all_of_it, PackedTensor)
    assert weight_bytes(sharded.parameters()) < 0.9 * weight_bytes(whole.parameters())
    check(AutoModelForCausalLM.from_pretrained(folder / "expanded"), sharded, device)


@opt_in
def test_each_rank_converts_its_own_share_as_it_loads(folder, device):
    config = {"scale_method": "unit_scale", "device_for_scales": "GAUDI2"}
    _, plain = both("mixtral", folder)
    converted = load(folder, "mixtral", quant_config=config)
    assert isinstance(local(converted.model.layers[0].mlp.experts.down_proj), Fp8Tensor)
    assert_close(*(prefill(model, device, quant_config=config)[0] for model in (converted, plain)))


@opt_in
def test_a_rank_keeps_its_own_share_of_an_fp8_checkpoint(folder, write_fp8_checkpoint):  # noqa: F811
    if RANK == 0:
        model = zoo.tiny("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0)
        write_fp8_checkpoint(model, folder, (8, 8))
    from_all_ranks("saved")
    sharded = load(folder, "deepseek_v3", dtype=torch.float32)
    layer = sharded.model.layers[0]
    for weight in (layer.mlp.experts.gate_up_proj, layer.self_attn.o_proj.weight):
        assert isinstance(local(weight), Fp8Tensor)
        assert local(weight).qdata.numel() * RANKS == weight.numel()
    whole = AutoModelForCausalLM.from_pretrained(folder / "expanded", dtype=torch.float32)
    ours, report = prefill(sharded, "cpu")
    assert_all_fused(report, moe=1, attention=1)
    assert_close(ours, whole(**batch([6, 6, 6])).logits.detach())


@opt_in
def test_shards_can_be_released(folder):
    config = {"mode": "QUANTIZE", "scale_method": "unit_scale", "device_for_scales": "GAUDI2"}
    _, sharded = both("llama", folder)
    first, _ = prefill(sharded, "cpu", quant_config=config, release_weights=True)
    assert isinstance(local(sharded.model.layers[0].mlp.up_proj.weight), Fp8Tensor)
    assert_close(prefill(sharded, "cpu", quant_config=config, release_weights=True)[0], first)


@opt_in
def test_warm_up_covers_later_calls_and_only_rank_0_prints(folder, capsys):
    model = compiled(both("llama", folder)[1], bucket_size=16)
    capsys.readouterr()
    gaudi_compile.warmup(model, [2], [8], max_new_tokens=2)
    assert ("warming up" in capsys.readouterr().err) == (RANK == 0)
    with gaudi_compile.record() as report:
        model.generate(**batch([7, 4]), max_new_tokens=2)
    assert report.to_dict()["programs"] == 0


def summed(x):
    y = x * (RANK + 1)
    dist.all_reduce(y)
    return y


def check_sum(function, length=5):
    x = torch.arange(3.0 * length * 4).reshape(3, length, 4)
    with gaudi_compile.record() as report, torch.no_grad():
        assert_close(function(x), x * sum(range(1, RANKS + 1)))
    return report.to_dict()


def raising(error):
    def fail(*args):
        raise error

    return fail


@pytest.mark.parametrize(("module", "step"), [(graph, "capture"), (pipeline, "pad")])
def test_all_ranks_follow_one_that_falls_back(module, step, monkeypatch):
    real, refusals = getattr(module, step), [Unsupported("it is planted")] * (RANK == 1)
    monkeypatch.setattr(
        module, step, lambda *a: (raising(refusals.pop()) if refusals else real)(*a)
    )
    function = gaudi_compile.compile(summed)
    with pytest.warns(GaudiCompileWarning, match="it is planted"):
        (found,) = check_sum(function)["graphs"]
    assert not found["bucketed"]
    check_sum(function, 7)


def test_one_rank_may_compile_again_alone():
    function = gaudi_compile.compile(summed)
    check_sum(function)
    if RANK == 1:
        torch.compiler.reset()
    assert check_sum(function)["programs"] == (RANK == 1)


def test_ranks_with_different_buckets_are_told_so():
    with pytest.raises(GaudiCompileError, match="the ranks chose different programs"):
        check_sum(gaudi_compile.compile(summed, bucket_size=16 * (RANK + 1)))


def test_every_rank_hears_of_an_error_on_one(monkeypatch):
    if RANK == 1:
        monkeypatch.setattr(graph, "capture", raising(RuntimeError("out of memory")))
    with pytest.raises(RuntimeError if RANK == 1 else GaudiCompileError, match="out of memory"):
        check_sum(gaudi_compile.compile(summed))


def test_a_rank_that_never_comes_is_named():
    group = dist.new_group(timeout=timedelta(minutes=5))
    group.set_timeout(timedelta(seconds=1))

    @gaudi_compile.compile
    def total(x):
        dist.all_reduce(x, group=group)

    if RANK == 0:
        with pytest.raises(GaudiCompileError, match="rank 1 did not reach this call"):
            total(torch.ones(4))
    from_all_ranks("done")


def test_a_collective_runs_even_where_its_result_is_unused():
    @gaudi_compile.compile
    def first_rank_only(x):
        total = summed(x)
        return total if RANK == 0 else x * sum(range(1, RANKS + 1))

    assert_all_fused(check_sum(first_rank_only))


def test_verify_is_refused():
    with pytest.raises(ConfigError, match="needs a single rank"):
        check_sum(gaudi_compile.compile(summed, verify=True))


@pytest.mark.lazy
def test_hpu_graphs_replay_collectives_once_that_is_switched_on(monkeypatch):
    x = torch.ones(3, 5, 4).to("hpu")
    with pytest.raises(ConfigError, match="PT_HPU_ENABLE_LAZY_COLLECTIVES"):
        gaudi_compile.compile(summed, hpu_graphs=True)(x)
    monkeypatch.setenv("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")
    function = gaudi_compile.compile(summed, hpu_graphs=True)
    with gaudi_compile.record() as report:
        for step in range(1, 5):
            assert_close(function(x * step).cpu(), summed(x.cpu() * step))
    assert report.to_dict()["hpu_graphs"]["captured"] == 1


@pytest.mark.lazy
@pytest.mark.parametrize("replays_collectives", ["false", "true"])
def test_the_decode_loop_in_lazy_mode(folder, monkeypatch, replays_collectives):
    monkeypatch.setenv("PT_HPU_ENABLE_LAZY_COLLECTIVES", replays_collectives)
    report = check(*both("llama", folder), "hpu", hpu_graphs=replays_collectives == "true")
    assert report["decode_loop"]["steps"] == 3


@pytest.mark.emulator
def test_a_kernel_that_fails_on_one_card_is_given_up_on_all(monkeypatch):
    monkeypatch.setattr(self_check, "results", {})

    def attend(q):
        return summed(F.scaled_dot_product_attention(q, q, q))

    q = torch.randn(2, 2, 5, 16)
    fault = faults.wrong_attention_scale() if RANK == 1 else contextlib.nullcontext()
    with fault, torch.no_grad(), pytest.warns(GaudiCompileWarning, match="sdpa_recomp_fwd"):
        ours = gaudi_compile.compile(attend)(q.to("hpu"))
    assert_close(ours.cpu(), attend(q))


@opt_in
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_continuous_batching_gives_the_tokens_of_one_process(family, folder, device):
    whole, sharded = both(family, folder)
    prompts, settings = [[5, 9, 17], [3], list(range(1, 20))], {"max_new_tokens": 5}
    stock = [whole.generate(torch.tensor([p]), **settings)[0, len(p) :].tolist() for p in prompts]
    with gaudi_compile.record() as report:
        results = compiled(sharded).generate_batch(
            prompts,
            transformers.GenerationConfig(**settings, do_sample=False, eos_token_id=-1),
            transformers.ContinuousBatchingConfig(page_size=4, max_batch_tokens=16),
        )
    assert [result.generated_tokens for result in results.values()] == stock
    assert any(graph["rewrites"].get("paged_attention") for graph in report.to_dict()["graphs"])
    assert not any(graph["refusals"] for graph in report.to_dict()["graphs"])


@pytest.mark.parametrize("way", ["ddp", "fsdp2"])
def test_training_averages_the_gradients_of_all_ranks(way, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def inputs(rank, seed):
        return labelled([9 + 30 * rank + seed, 5], device, seed=rank) | {"use_cache": False}

    stock, model = (zoo.tiny("llama").to(device).train() for _ in range(2))
    if way == "fsdp2":
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=init_device_mesh(device, (RANKS,)))
    ours = compiled(model if way == "fsdp2" else torch.nn.parallel.DistributedDataParallel(model))
    with gaudi_compile.record() as report:
        for seed in range(2):
            ours(**inputs(RANK, seed)).loss.backward()
            for rank in range(RANKS):
                (stock(**inputs(rank, seed)).loss / RANKS).backward()
    for mine, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(mine.grad.full_tensor() if way == "fsdp2" else mine.grad, theirs.grad)
    graphs = report.to_dict()["graphs"]
    assert all(graph["bucketed"] and not graph["refusals"] for graph in graphs), graphs
    assert sum(graph["rewrites"].get("attention_backward", 0) for graph in graphs) in (1, 2), graphs
    assert way == "fsdp2" or len(graphs) == 1
