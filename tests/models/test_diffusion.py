"""Denoisers from diffusers."""

import pytest
import torch

import gaudi_compile

from helpers import (
    assert_all_fused,
    assert_close,
    by_default_on,
    compiled,
    heavy_ops,
    randn,
    sample,
    watching,
)

diffusers = pytest.importorskip("diffusers")

WIDTHS = {"attention_head_dim": 16, "num_attention_heads": 2, "num_layers": 1, "in_channels": 4}


def flux():
    model = diffusers.FluxTransformer2DModel(
        **WIDTHS, num_single_layers=1, joint_attention_dim=24, pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )  # fmt: skip

    def inputs(height, width, words):
        places = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width))
        return {
            "hidden_states": randn(2, height * width, 4),
            "encoder_hidden_states": randn(2, words, 24),
            "pooled_projections": randn(2, 8),
            "timestep": torch.rand(2),
            "img_ids": places.float(),
            "txt_ids": torch.zeros(words, 3),
        }

    return model, inputs, {"attention": 2, "rope": 4}


def _latents(height, width, words):
    text = {"encoder_hidden_states": randn(2, words, 24), "timestep": torch.tensor([3, 500])}
    return {"hidden_states": randn(2, 4, height, width), **text}


def sd3():
    model = diffusers.SD3Transformer2DModel(
        **WIDTHS, sample_size=8, joint_attention_dim=24, caption_projection_dim=32,
        pooled_projection_dim=8, out_channels=4, pos_embed_max_size=16, qk_norm="rms_norm",
    )  # fmt: skip

    def inputs(height, width, words):
        return _latents(height, width, words) | {"pooled_projections": randn(2, 8)}

    return model, inputs, {"attention": 1}


def wan():
    model = diffusers.WanTransformer3DModel(
        **WIDTHS, out_channels=4, text_dim=24, freq_dim=16, ffn_dim=48, rope_max_seq_len=32
    )

    def inputs(height, width, words):
        return _latents(height, width, words) | {"hidden_states": randn(2, 4, 3, height, width)}

    return model, inputs, {"attention": 2, "rope": 2}


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4, attention_head_dim=2,
        cross_attention_dim=24, down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
    )  # fmt: skip

    def inputs(height, width, words):
        given = _latents(height, width, words)
        return {"sample": given.pop("hidden_states"), **given}

    return model, inputs, {"attention": 2}


def denoise(model, ours, inputs):
    inputs = {name: x.to(model.device) for name, x in inputs.items()}
    with torch.no_grad():
        stock = model(**inputs).sample
        with gaudi_compile.record() as report, watching(model.device) as counts:
            assert_close(ours(**inputs).sample, stock)
    return report.to_dict(), counts


def assert_fused(report, counts, fused):
    (graph,) = report["graphs"] + report["reused_graphs"]
    assert {name: graph["rewrites"].get(name) for name in fused} == fused
    if counts:
        assert heavy_ops(counts) == []
        assert counts.fused["sdpa_recomp_fwd"] == fused["attention"]
        assert counts.fused["rotary_pos_embedding"] == fused.get("rope", 0)


@by_default_on("emulator")
def test_a_transformer_of_tokens_takes_one_program_for_a_bucket(device):
    model, inputs, fused = flux()
    ours = compiled(model.eval().to(device))
    report, _ = denoise(model, ours, inputs(4, 5, 7))
    assert_all_fused(report, **fused)
    assert list(report["buckets"]) == ["forward: length 32"]
    report, counts = denoise(model, ours, inputs(6, 3, 5))
    assert report["programs"] == 0
    assert_fused(report, counts, fused)


@pytest.mark.parametrize("build", sample([sd3, wan, unet], cpu=[unet]))
def test_a_model_that_convolves_gets_a_program_for_each_size_and_says_so(build, device):
    model, inputs, fused = build()
    ours = compiled(model.eval().to(device))
    for size in ((8, 12), (12, 8)):
        report, _ = denoise(model, ours, inputs(*size, words=5))
        assert report["programs"] == 1
    assert not report["graphs"][0]["bucketed"]
    assert any("each height and width" in warning for warning in report["warnings"])
    report, counts = denoise(model, ours, inputs(*size, words=7))
    assert report["programs"] == 0
    assert_fused(report, counts, fused)
