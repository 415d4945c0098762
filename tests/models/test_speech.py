"""Encoder-decoder models: Whisper, and what a step does with the cross-attention cache."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from towers import reinitialise, whisper

import gaudi_compile
from gaudi_compile import emulator
from gaudi_compile.integrations.media.inputs import sound

import zoo
from helpers import (
    assert_all_fused,
    assert_same_generation,
    compiled,
    generate,
    heavy_ops,
    needs_transformers,
    opt_in,
    randn,
    sample,
)

pytestmark = needs_transformers("5.27", "Whisper's generate takes other settings")

SPEECH = Path(__file__).parent / "data" / "speech.ogg"  # 16 seconds, spoken by eSpeak NG
FRAMES = 200
SETTINGS = {"loop": {}, "beams": {"num_beams": 3}}


class Touched(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the ops that write a tensor as long as the cross-attention cache."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_cache = getattr(result, "ndim", 0) == 4 and result.shape[2] in (FRAMES // 2, 128)
        self.count += is_cache and not op.is_view
        return result

    @classmethod
    def ignore_compile_internals(cls):
        return True


@pytest.mark.parametrize("way", sample(SETTINGS, cpu=["beams"]))
def test_the_cross_attention_cache_is_written_once(way):
    model, inputs = whisper(FRAMES), {"input_features": randn(3, 8, FRAMES)}
    ours, touches = compiled(model, bucket_size=32), []
    with gaudi_compile.record() as report:
        got = generate(ours, inputs, 6, **SETTINGS[way])
    assert_same_generation(got, generate(model, inputs, 6, **SETTINGS[way]))
    assert_all_fused(report.to_dict())
    rows = 4 * SETTINGS[way].get("num_beams", 1)
    assert any(f"decode: batch {rows}," in name for name in report.to_dict()["buckets"])
    for steps in (1, 6):
        with Touched() as touched:
            generate(ours, inputs, steps, **SETTINGS[way])
        touches.append(touched.count)
    assert 0 < touches[0] == touches[1]


@pytest.mark.parametrize("frames", sample([200, 256], emulator=[200]))
def test_a_batch_is_right_whatever_its_padding_holds(frames, device, poison):
    """With 256 frames the cache fills its slab."""
    model = whisper(frames).to(device)
    ours = compiled(model)
    for batch in (3, 4):
        inputs = {"input_features": randn(batch, 8, frames, device=device)}
        with gaudi_compile.record() as report:
            got = generate(ours, inputs, 4)
        assert_same_generation(got, generate(model, inputs, 4))
    assert report.to_dict()["programs"] == 0
    assert report.to_dict()["decode_loop"]["steps"] >= 3


@opt_in
def test_a_cross_attention_cache_that_the_caller_replaces_is_read(device):
    model = whisper(FRAMES).to(device)
    inputs = {"input_features": randn(3, 8, FRAMES, device=device)}
    ids, logits = torch.ones(3, 2, dtype=torch.int64, device=device), []
    for each in (model, compiled(model)):
        with torch.no_grad():
            first = each(**inputs, decoder_input_ids=ids)
            cache = first.past_key_values
            (layer,) = cache.cross_attention_cache.layers
            layer.keys, _ = layer.keys.flip(0), layer.values.mul_(2)
            encoded = (first.encoder_last_hidden_state,)
            step = each(
                encoder_outputs=encoded, decoder_input_ids=ids[:, :1], past_key_values=cache
            )
        logits.append(step.logits)
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)


@opt_in
@pytest.mark.lazy
def test_steps_replay_one_graph_for_any_audio():
    model = whisper(FRAMES).to("hpu")
    ours = compiled(model, hpu_graphs=True)
    for _ in range(3):
        inputs = {"input_features": randn(3, 8, FRAMES, device="hpu")}
        with gaudi_compile.record() as report:
            got = ours.generate(**inputs, max_new_tokens=5, num_beams=2)
        assert got.tolist() == model.generate(**inputs, max_new_tokens=5, num_beams=2).tolist()
    assert report.to_dict()["hpu_graphs"]["captured"] == 0
    assert report.to_dict()["hpu_graphs"]["replayed"] >= 4


def transcriber(device):
    name = "openai/whisper-tiny"
    task = "automatic-speech-recognition"
    return transformers.pipeline(task, name, dtype=torch.float32, device=device)


@opt_in
@pytest.mark.codegen
def test_the_pipeline_gives_the_stock_text_for_short_and_long_audio():
    pipeline, speech = transcriber("cpu"), sound(SPEECH, 16000)
    greedy = {"generate_kwargs": {"num_beams": 1}}
    calls = [(speech, {}), (np.tile(speech, 3), {"return_timestamps": True, **greedy})]
    stock = [pipeline(audio, **settings) for audio, settings in calls]
    assert "walk down to the river" in stock[0]["text"]
    pipeline.model = compiled(pipeline.model)
    with gaudi_compile.record() as report:
        assert [pipeline(audio, **settings) for audio, settings in calls] == stock
    assert_all_fused(report.to_dict())


@opt_in
@pytest.mark.emulator
def test_the_pipeline_runs_nothing_heavy_op_by_op():
    pipeline, speech = transcriber("hpu"), sound(SPEECH, 16000)
    settings = {"generate_kwargs": {"num_beams": 1, "language": "en"}}
    stock = pipeline(speech[:50000], **settings)
    pipeline.model.compile(backend="gaudi")
    pipeline(speech[:30000], **settings)
    with emulator.count() as counts:
        assert pipeline(speech[:50000], **settings) == stock
    assert (heavy_ops(counts), counts.recipes_compiled) == ([], 0)


@opt_in
def test_a_language_model_that_runs_its_audio_tower_itself(device):
    widths = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
    config = transformers.Qwen2AudioConfig(
        audio_config={**widths, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 24},
        text_config={**zoo.GQA, "vocab_size": 256, "eos_token_id": None},
        audio_token_index=255,
    )
    model = reinitialise(transformers.Qwen2AudioForConditionalGeneration(config)).to(device)
    ours = compiled(model)
    for frames in (40, 32):
        ids = torch.tensor([[5, *[255] * (frames // 4), 9]], device=device)
        mask = (torch.arange(48, device=device) < frames).long()[None]
        sound = {"input_features": randn(1, 8, 48, device=device), "feature_attention_mask": mask}
        with gaudi_compile.record() as report:
            got = generate(ours, {"input_ids": ids, **sound}, 3)
        assert_same_generation(got, generate(model, {"input_ids": ids, **sound}, 3))
    assert report.to_dict()["programs"] == 0
    assert "runs its tower itself" in report.to_dict()["glue"]["model"]
