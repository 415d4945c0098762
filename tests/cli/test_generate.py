import json
import re
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gaudi_compile.cli import optimum_flags
from gaudi_compile.cli.generate_flags import Tuning
from gaudi_compile.targets.machine import Machine

from helpers import batch, one_layer, opt_in

# Two command lines for run_generation.py, with fewer new tokens.
BF16 = """--use_hpu_graphs --use_kv_cache --max_input_tokens 128 --max_new_tokens 4 --trim_logits
    --bf16 --warmup 2 --n_iterations 2 --limit_hpu_graphs --batch_size=32 --bucket_size 128
    --bucket_internal"""
MEASURE = """--use_hpu_graphs --trim_logits --use_kv_cache --reuse_cache --max_input_tokens 128
    --max_new_tokens 4 --bf16 --batch_size 1 --use_flash_attention --flash_attention_recompute
    --attn_softmax_bf16"""


def test_the_statistics_have_optimum_habanas_labels(cli, llama):
    result = cli("generate", "--model_name_or_path", llama, *BF16.split())
    assert re.findall(r"^(.{35}) = [\d.]+ (\S+)$", result.stdout, re.MULTILINE) == [
        (label.ljust(35), unit)
        for label, unit in [
            ("Throughput (including tokenization)", "tokens/second"),
            ("Average first token latency", "ms"),
            ("Average rest token latency", "ms"),
            ("Average end to end latency", "ms"),
            ("Memory allocated", "GB"),
            ("Max memory allocated", "GB"),
            ("Total memory available", "GB"),
            ("Graph compilation duration", "seconds"),
        ]
    ]
    for notice in ("--use_hpu_graphs has no effect", "--trim_logits has no", "--device is cpu"):
        assert notice in result.stderr


def test_quant_config_measures(cli, llama, monkeypatch):
    Path("measure.json").write_text('{"mode": "MEASURE", "dump_stats_path": "./stats/measure"}')
    monkeypatch.setenv("QUANT_CONFIG", "measure.json")
    cli("generate", "--model_name_or_path", llama, *MEASURE.split())
    assert "q_proj" in Path("stats/measure_hooks_maxabs.json").read_text()


@opt_in
def test_the_text_is_stocks_and_prompts_stay_text(cli, llama):
    prompts = ["w5 w6 w7", "[red]w8\x1b[2J w9"]
    sizes = ["--batch_size", 2, "--max_new_tokens", 3, "--warmup", 0, "--n_iterations", 1]
    ignored = ["--cache_size_limit", 64, "--bucket_size", -1]
    command = ["generate", "--model_name_or_path", llama, "--prompt", *prompts, *sizes, *ignored]
    result = cli(*command, "--output_dir", "out")
    tokenizer = AutoTokenizer.from_pretrained(llama, padding_side="left")
    inputs = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
    stock = AutoModelForCausalLM.from_pretrained(llama).generate(**inputs, max_new_tokens=3)
    results = json.loads(Path("out/results.json").read_text())
    assert results["output"] == tokenizer.batch_decode(stock, skip_special_tokens=True)
    assert results["throughput"] == pytest.approx(2 * 3 / results["avg_e2e_latency"])
    assert r"[red]w8\x1b[2J" in result.stdout


@opt_in
def test_an_adapter_and_an_assistant_give_the_adapted_models_text(cli, llama):
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(one_layer(), config).eval()
    adapted.save_pretrained("adapter")
    sizes = ["--max_new_tokens", 6, "--warmup", 0, "--n_iterations", 1, "--prompt", "w5 w6 w7"]
    models = ["--model_name_or_path", llama, "--peft_model", "adapter", "--assistant_model", llama]
    results = json.loads(cli("generate", *models, *sizes, "--json").stdout)
    ours, plain = (
        model.generate(input_ids=torch.tensor([[5, 6, 7]]), max_new_tokens=6)
        for model in (adapted, one_layer())
    )
    assert results["output"] == [" ".join(f"w{n}" for n in ours[0].tolist() if n)]
    assert not torch.equal(ours, plain)
    assert results["throughput"] == pytest.approx(6 / results["avg_e2e_latency"])


def test_flags_may_be_cut_short_as_with_argparse(cli):
    line = """--model_name blocks.py:clean --warm 0 --n_it=1 --batch 1 --local-rank=0 --reduce_rec
        --attn_impl sdpa --trust_remote_code_tok --flash_attention_fast_softmax false --paral tp"""
    notices = cli("generate", *line.split()).stderr
    for name in ("--local_rank", "--reduce_recompile", "--attn_implementation"):
        assert f"{name} has no effect" in notices
    assert "run 1 of 1" in notices and "fast_softmax" not in notices
    assert "--use_f is ambiguous" in cli("generate", "--use_f", status=2).stderr


def test_a_users_function_is_timed_call_by_call(cli):
    result = cli("generate", "--model_name_or_path", "blocks.py:clean")
    assert "each run is one call" in result.stderr
    assert "Average end to end latency" in result.stdout
    assert "token" not in result.stdout


def test_a_users_language_model_generates_from_its_example_ids(cli):
    Path("lm.py").write_text(
        "from helpers import batch, one_layer\nbuild = lambda: (one_layer(), batch([4, 2]))\n"
    )
    sizes = ["--max_new_tokens", 3, "--warmup", 0, "--n_iterations", 1]
    results = json.loads(
        cli("generate", "--model_name_or_path", "lm.py:build", *sizes, "--json").stdout
    )
    stock = one_layer().generate(**batch([4, 2]), max_new_tokens=3)
    assert [list(map(int, row.split())) for row in results["output"]] == stock.tolist()
    assert results["throughput"] == pytest.approx(2 * 3 / results["avg_e2e_latency"])


def test_flags_become_options_in_lazy_mode():
    tuning = Tuning(limit_hpu_graphs=True, reuse_cache=True, use_flash_attention=True)
    options = tuning.options(Machine("gaudi2", is_lazy=True), cached_tokens=255)
    assert options == {"hpu_graphs": "decode", "max_length": 255, "softmax_mode": "fast"}


def test_the_manual_has_every_flag():
    page = (Path(__file__).parents[2] / "docs/optimum-habana.md").read_text()
    names = [*optimum_flags.IGNORED, *optimum_flags.UNSUPPORTED]
    names += [f"--{name}" for name in vars(Tuning())]
    assert [name for name in names if f"`{name.rstrip('=')}`" not in page] == []
