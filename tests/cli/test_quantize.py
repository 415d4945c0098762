import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gaudi_compile
from gaudi_compile.quant.tensor import Fp8Tensor

from helpers import batch, by_default_on, compiled, needs_transformers, one_layer, opt_in


@pytest.fixture
def text(cli):
    words = torch.randint(2, 256, (400,), generator=torch.Generator().manual_seed(0))
    Path("text.txt").write_text(" ".join(f"w{n}" for n in words.tolist()))
    return "text.txt"


def of_family(llama, family):
    shutil.copytree(llama, family)
    one_layer(family=family).save_pretrained(family)
    return family


@needs_transformers("5.27", "stock transformers cannot load fp8 experts")
@pytest.mark.parametrize("family", ["mixtral", pytest.param("llama", marks=opt_in)])
@by_default_on("cpu")
@torch.no_grad()
def test_stock_transformers_loads_what_it_writes(cli, llama, text, family, monkeypatch):
    Path("other.json").write_text('{"dump_stats_path": "never/measured"}')
    monkeypatch.setenv("QUANT_CONFIG", "other.json")
    result = cli("quantize", of_family(llama, family), "--out", "out", "--text", text, "--json")
    monkeypatch.delenv("QUANT_CONFIG")
    found = json.loads(result.stdout)
    assert "calibrating 1 of 2" in result.stderr
    assert found["perplexity_after"] == pytest.approx(found["perplexity_before"], rel=0.06)
    assert found["perplexity_after"] != found["perplexity_before"]
    assert AutoTokenizer.from_pretrained("out")("w7")["input_ids"] == [7]
    ours, stock = gaudi_compile.from_pretrained("out"), AutoModelForCausalLM.from_pretrained("out")
    held = [weight for weight in ours.parameters() if isinstance(weight, Fp8Tensor)]
    assert len(held) == found["fp8_weights"] == (6 if family == "mixtral" else 7)
    assert all(weight.usage.inputs and weight.fp8_max == 240 for weight in held)
    ids = batch([20])["input_ids"]
    original = AutoModelForCausalLM.from_pretrained(family)(ids).logits
    for logits in (compiled(ours)(ids).logits, stock(ids).logits):
        assert ((logits - original).norm(dim=-1) / original.norm(dim=-1)).median() < 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "."], "is not empty"),
        (["--out", "out", "--text", "absent.txt"], "absent.txt cannot be read"),
        (["--out", "out", "--text", "text.txt", "--max_tokens", 3], "needs 16 tokens or more"),
    ],
)
def test_bad_input_writes_nothing(cli, llama, text, flags, message):
    assert message in cli("quantize", llama, *flags, status=2).stderr
    assert not Path("out").exists()


def test_a_model_that_the_format_cannot_hold(cli, llama):
    result = cli("quantize", of_family(llama, "gpt2"), "--out", "out", status=2)
    assert "no weight that the checkpoint could hold" in result.stderr
