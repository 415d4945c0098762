"""Packed checkpoints: what ``quantize`` costs, and whether the large published models fit."""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import fp8
import subjects
import torch
from huggingface_hub import snapshot_download
from measure import Case, Result, Settings, figure, in_new_process
from subjects import SMOLLM2
from transformers import AutoConfig, AutoTokenizer

import gaudi_compile

# The ranks, where the published config differs from transformers' default, and its quantization.
PUBLISHED = {
    "GPT-OSS 120B": (1, {"model_type": "gpt_oss"}, {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens",
            "lm_head",
        ],
    }),
    "DeepSeek-R1": (8, {"model_type": "deepseek_v3", "max_position_embeddings": 163840}, {
        "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }),
}  # fmt: skip


def _command(*words: object) -> dict[str, Any]:
    line = [sys.executable, "-m", "gaudi_compile", *map(str, words), "--json"]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


def _peak_of_converting(name: str, out: str) -> int:
    config = {"scale_method": "unit_scale", "blocklist": {"names": ["lm_head"]}}
    gaudi_compile.from_pretrained(name, quant_config=config).save_pretrained(out)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def _peak_of_the_command(name: str, out: str) -> tuple[int, dict[str, Any]]:
    found = _command("quantize", name, "--out", out)
    return 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, found


def quantize(settings: Settings) -> Result:
    """The fixed cost is the peak of the same work on a model of next to no size.

    Both are folders, since the hub's client takes memory too.
    """
    with tempfile.TemporaryDirectory() as folder:
        tokenizer, tiny = AutoTokenizer.from_pretrained(SMOLLM2), f"{folder}/tiny"
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        sizes |= {
            "num_hidden_layers": 30,
            "vocab_size": len(tokenizer),
            "tie_word_embeddings": True,
        }
        subjects.random_model("llama", torch.bfloat16, settings, **sizes).save_pretrained(tiny)
        tokenizer.save_pretrained(tiny)
        real = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
        fixed, peak = (
            in_new_process(_peak_of_converting, name, f"{folder}/saved") for name in (tiny, real)
        )
        least, _ = in_new_process(_peak_of_the_command, tiny, f"{folder}/small")
        most, found = in_new_process(_peak_of_the_command, real, f"{folder}/out")
        stock = subjects.pretrained(SMOLLM2, torch.float32, settings)
        ours = gaudi_compile.from_pretrained(f"{folder}/out", dtype=torch.float32)
    _, windows = fp8.texts(SMOLLM2, settings)
    worse = fp8.perplexity(gaudi_compile.compile(ours), windows) / fp8.perplexity(stock, windows)
    layer = sum(2 * weight.numel() for weight in stock.model.layers[0].parameters())
    allowed = found["bytes"] + 2 * layer
    own = found["perplexity_after"] / found["perplexity_before"]
    return {
        "title": "quantize, SmolLM2-135M-Instruct",
        "figures": [
            figure("perplexity once loaded again, over fp32's", worse, at_most=1.06),
            figure("perplexity after over before, as it reports", own, at_most=1.06),
            figure(
                "peak while converting, over the output and two layers",
                (peak - fixed) / allowed,
                at_most=1,
            ),
            figure("peak of the whole command, over the same", (most - least) / allowed),
        ],
    }


def fits(settings: Settings) -> Result:
    figures = []
    for name, (ranks, sizes, quantization) in PUBLISHED.items():
        with tempfile.TemporaryDirectory() as folder:
            AutoConfig.for_model(**sizes, quantization_config=quantization).save_pretrained(folder)
            how = "--no-weights", "--bf16", "--target", "gaudi2", "--ranks", ranks
            memory = _command("explain", folder, *how)["bound"]["memory"]
        used = sum(memory[f"{part}_bytes"] for part in ("weight", "kv", "activation"))
        where = f"{name} on {ranks}"
        figures.append(figure(f"{where}: GiB of weights on each", memory["weight_bytes"] / 2**30))
        figures.append(
            figure(f"{where}: share of memory", used / memory["device_bytes"], at_most=1)
        )
    return {"title": "Gaudi 2, 1 x 128/128, modelled", "figures": figures}


CASES: dict[str, Case] = {"quantize-smollm2": quantize, "packed-fits": fits}
