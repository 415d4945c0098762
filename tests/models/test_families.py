"""Every family of the zoo, end to end, against the uncompiled model."""

import pytest
import torch

import gaudi_compile

import zoo
from helpers import (
    assert_all_fused,
    batch,
    check_generation,
    compiled,
    generate,
    opt_in,
    sample,
)

DENSE = ("llama", "gemma", "qwen2", "qwen3", "phi3", "gpt2")
# Between them these have grouped and latent attention, windows, sinks and two kinds of experts.
DISTINCT = ("deepseek_v3", "gpt_oss")
MOE = [family for family in zoo.FAMILIES if zoo.BLOCKS[family].moe]
# In two layers and the final norm. Any other family has 5 norms, and rotates q and k in each layer.
NORMS = {"mpt": 0, "gpt2": 0, "gemma2": 9, "gemma3_text": 13, "qwen3": 9, "qwen3_moe": 9}
NORMS |= {"deepseek_v2": 7, "deepseek_v3": 9, "llama4_text": 7}
ROTATIONS = {"mpt": 0, "gpt2": 0, "llama4_text": 2}


def check_family(family, device, **settings):
    """From 11 tokens to 35: past the window, and over the boundaries at 16 and 32."""
    model = zoo.tiny(family, **settings).to(device)
    report = check_generation(model, batch([11, 3, 7], device), 24, {"bucket_size": 16})
    assert_all_fused(
        report,
        attention=zoo.BLOCKS[family].attention,
        kv_append=2 * zoo.BLOCKS[family].attention,
        moe=zoo.BLOCKS[family].moe,
        rms_norm=NORMS.get(family, 5),
        rope=ROTATIONS.get(family, 4),
    )
    assert len(report["graphs"]) <= 3
    # A card has no kernel for a soft cap. GPT-OSS's experts get either none or a transposed copy.
    assert len(report["warnings"]) == (family in ("gemma2", "gpt_oss") and device == "hpu")


@pytest.fixture(autouse=True)
def poison_on_the_cpu(request):
    if request.config.getoption("device") == "cpu":
        request.getfixturevalue("poison")


@pytest.mark.parametrize("family", sample(zoo.FAMILIES, cpu=["gpt2", "mixtral"], emulator=DISTINCT))
def test_family_is_fused_bucketed_and_right(family, device):
    check_family(family, device, attn="sdpa" if family in DENSE else None)


@pytest.mark.parametrize("family", sample(DENSE, cpu=["gemma"]))
def test_eager_attention(family, device):
    check_family(family, device, attn="eager")


@pytest.mark.parametrize("family", sample([f for f in MOE if f != "llama4_text"]))
def test_batched_mm_experts(family, device):
    check_family(family, device, experts="batched_mm")


@pytest.mark.parametrize("family", sample(["mistral", "gemma2"]))
def test_prompts_on_either_side_of_the_window(family, device):
    model = zoo.tiny(family).to(device)
    for length in (7, 8, 9, 20):
        report = check_generation(model, batch([length, 3], device), 12, {"bucket_size": 16})
        assert all(graph["bucketed"] for graph in report["graphs"] + report["reused_graphs"])


@pytest.mark.parametrize("family", sample(zoo.FAMILIES, emulator=["llama"]))
@torch.no_grad()
def test_bf16_is_about_as_accurate_as_stock_bf16(family, device):
    model = zoo.tiny(family, dtype=torch.bfloat16).to(device)
    exact = zoo.tiny(family).to(device)
    exact.load_state_dict(model.state_dict())
    ids = batch([20] * 8, device)["input_ids"]

    def logits(model):
        """The same tokens for every model, so that one near tie cannot change what follows."""
        steps = [model(ids[:, :14])]
        for position in range(14, 20):
            cache = steps[-1].past_key_values
            steps.append(model(ids[:, position : position + 1], past_key_values=cache))
        return torch.cat([step.logits for step in steps], 1).float().cpu()

    with gaudi_compile.record() as report:
        ours = logits(compiled(model, bucket_size=16))
    reference = logits(exact)
    # The median, since rounding moves a few tokens to other experts in either bf16 run.
    assert (ours - reference).abs().median() <= 1.25 * (logits(model) - reference).abs().median()
    assert ours.isfinite().all()
    assert_all_fused(report.to_dict(), attention=2, moe=zoo.BLOCKS[family].moe)


@opt_in
def test_a_fully_masked_row_spreads_no_nan(device):
    model = zoo.tiny("gemma2", dtype=torch.bfloat16, sliding_window=4).to(device)
    with gaudi_compile.record() as report:
        ours = generate(compiled(model, bucket_size=16), batch([2, 12, 0], device), 3)
    assert torch.stack(ours.logits)[:, :2].isfinite().all()
    for layer in ours.past_key_values.layers:
        assert layer.keys[:2].isfinite().all() and layer.values[:2].isfinite().all()
    assert_all_fused(report.to_dict(), attention=2)
