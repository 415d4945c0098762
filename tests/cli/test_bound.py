"""``explain``'s bound, against counts that are worked out from the config."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, MistralConfig

import gaudi_compile
from gaudi_compile.cli.estimates import weight_bytes

import published
from helpers import one_layer, opt_in, sample

pytestmark = pytest.mark.emulator
HIDDEN, INNER, VOCABULARY, KV = 1024, 4096, 8000, 256
MATRICES = 2 * HIDDEN * (HIDDEN + KV) + 3 * HIDDEN * INNER
FP8 = {"mode": "QUANTIZE", "scale_method": "unit_scale"}


@pytest.fixture
def config(tmp_path):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=8, num_key_value_heads=2
    ).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("item_size", [pytest.param(2, marks=opt_in), 1])
def test_the_bound_counts_weights_cache_and_products(cli, config, item_size):
    (config / "quant.json").write_text(json.dumps(FP8))
    fp8 = ["--quant_config", config / "quant.json", "--release_weights"] * (item_size == 1)
    sizes = ["--batch_size", 16, "--max_input_tokens", 512, "--max_new_tokens", 512]
    found = json.loads(
        cli("explain", config, "--no-weights", "--bf16", "--json", *sizes, *fp8).stdout
    )["bound"]
    weights, cache = item_size * (MATRICES + HIDDEN * VOCABULARY), item_size * 16 * 1024 * 2 * KV
    assert 1 <= found["step"]["bytes"] / (weights + cache) < 1.25
    assert 1 <= found["prefill"]["flops"] / (16 * 512 * (2 * MATRICES + 2 * 512 * HIDDEN)) < 1.05
    assert found["step"]["limited_by"] == "memory bandwidth"
    assert item_size == 1 or found["prefill"]["limited_by"] == "matrix compute"
    assert (found["step"]["launches"], len(found["step"]["costliest"])) == (1, 3)
    assert found["step"]["largest_temporary_bytes"] < cache / 8
    seconds = found["prefill"]["seconds"] + 511 * found["step"]["seconds"]
    assert found["tokens_per_second"] == pytest.approx(16 * 512 / seconds)
    memory = found["memory"]
    assert memory["fits"] and memory["kv_bytes"] == cache
    assert memory["weight_bytes"] == pytest.approx(weights + 2 * HIDDEN * VOCABULARY, rel=0.01)
    assert memory["activation_bytes"] >= 2 * 2 * 16 * 512 * INNER


@pytest.mark.parametrize("name", sample(published.FORMATS, emulator=["mxfp4"]))
def test_with_no_weights_they_are_as_large_as_when_loaded(cli, tmp_path, name):
    model = one_layer(family="gpt_oss" if name == "mxfp4" else "mixtral", intermediate_size=96)
    folder = published.write(model, tmp_path / "model", name)
    loaded = gaudi_compile.from_pretrained(folder, dtype=torch.bfloat16)
    found = json.loads(cli("explain", folder, "--no-weights", "--bf16", "--json").stdout)
    for counted in (found["traffic"], found["bound"]["memory"]):
        assert counted["weight_bytes"] == pytest.approx(weight_bytes(loaded.parameters()), rel=0.04)


def test_it_is_called_a_bound_and_the_dump_shows_it_for_each_op(cli, llama, tmp_path):
    text = cli("explain", llama, "--max_input_tokens", 16, "--max_new_tokens", 2).stdout
    assert "a bound from a model, not a measurement" in text and "at most" in text
    cli("dump", llama, "--out", tmp_path / "dump", "--max_input_tokens", 16)
    lines = (tmp_path / "dump/decode/program-1-lowered.py").read_text().splitlines()
    assert all(
        "FLOP, " in line for line in lines if "= hpu.sdpa" in line or "= aten.linear" in line
    )


@opt_in
def test_the_benchmark_runs():
    script = Path(__file__).parents[2] / "benchmarks/gaudi_bounds.py"
    command = [sys.executable, script, "--layers", "2", "--only", "gaudi2 MPT"]
    assert "6,019" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def bound_of(cli, folder, batch, new_tokens, *flags):
    sizes = ["--batch_size", batch, "--max_input_tokens", 16, "--max_new_tokens", new_tokens]
    return json.loads(
        cli("explain", folder, "--no-weights", "--bf16", "--json", *sizes, *flags).stdout
    )["bound"]


@opt_in
def test_a_slab_that_is_outgrown_counts_beside_the_new_one(cli, config):
    memory = bound_of(cli, config, 64, 1000, "--buckets", "16,896,1024")["memory"]
    assert memory["activation_bytes"] == memory["kv_bytes"] * 7 // 8


@opt_in
def test_a_window_that_fills_stops_the_growth(cli, config):
    sizes = LlamaConfig.from_pretrained(config).to_diff_dict()
    del sizes["model_type"]
    MistralConfig(
        **sizes | {"sliding_window": 1024, "max_position_embeddings": 2**14}
    ).save_pretrained(config)
    found = bound_of(cli, config, 512, 8192)
    ideal = 2 * (MATRICES + HIDDEN * VOCABULARY) + 2 * 512 * 2 * KV * 1024 * 15 / 16
    assert 1 <= found["step"]["bytes"] / ideal < 1.3
    assert found["memory"]["activation_bytes"] <= found["memory"]["kv_bytes"]
