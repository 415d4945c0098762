import json

import pytest
import torch

import gaudi_compile
from gaudi_compile.cli.estimates import warmup_programs, weight_bytes
from gaudi_compile.cli.flags import Loading
from gaudi_compile.cli.loading import load_model
from gaudi_compile.options import Options

from helpers import compiled, one_layer, opt_in


def test_a_near_miss_has_its_place_cause_and_remedy(cli):
    text = cli("explain", "blocks.py:near_miss", "--strict", status=1).stdout
    for part in ("3 attention", "attention in layers.2", "blocks.py:", "set to -1", "Mask with"):
        assert part in text


def test_strict_passes_a_clean_function(cli):
    data = json.loads(cli("explain", "blocks.py:clean", "--strict", "--json").stdout)
    assert data["report"]["graphs"][0]["rewrites"] == {"rms_norm": 2, "attention": 2}


def test_a_graph_break_has_its_line_and_fails_strict(cli):
    data = json.loads(cli("explain", "blocks.py:broken", "--strict", "--json", status=1).stdout)
    (found,) = data["graph_breaks"]
    assert "blocks.py:" in found


def test_memory(cli, llama):
    sizes = ["--batch_size", 3, "--max_input_tokens", 100, "--max_new_tokens", 50]
    result = cli("explain", llama, "--bf16", "--bucket_size", 64, *sizes, "--json")
    traffic = json.loads(result.stdout)["traffic"]
    assert traffic["weight_bytes"] == 2 * one_layer().num_parameters()
    batch, rows, heads, width = 4, 192, 2, 16
    assert traffic["kv_bytes"] == 2 * batch * rows * heads * width * 2


@opt_in
def test_the_count_of_programs_is_what_warm_up_builds():
    model = one_layer()
    with gaudi_compile.record() as report:
        gaudi_compile.warmup(compiled(model, bucket_size=8), [2], [16], 4)
    predicted = warmup_programs(Options(bucket_size=8), model.config, 2, 16, 4)
    assert predicted == report.to_dict()["programs"]


@pytest.mark.emulator
def test_a_tied_weight_counts_once_on_a_card(tmp_path):
    model = one_layer(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    loaded = load_model(str(tmp_path), Loading(), torch.device("hpu:0"))
    assert weight_bytes(loaded.parameters()) == 4 * model.num_parameters()


def test_a_step_of_training(cli, llama):
    def explained(*flags):
        sizes = ["--batch_size", 2, "--max_input_tokens", 64]
        return json.loads(
            cli("explain", llama, "--train", "--strict", "--json", *sizes, *flags).stdout
        )

    full, lora = explained("--no-weights"), explained("--lora_rank", 2, "--gradient_checkpointing")
    assert full["report"]["graphs"][0]["rewrites"]["attention_backward"] == 1
    full, lora, weights = full["training"], lora["training"], 4 * one_layer().num_parameters()
    assert (full["gradient_bytes"], full["optimizer_bytes"]) == (weights, 2 * weights)
    assert lora["gradient_bytes"] < weights / 20
    assert 0 < lora["saved_bytes"] < full["saved_bytes"] < full["activation_bytes"]
    assert "need --train" in cli("explain", llama, "--lora_rank", 2, status=2).output
