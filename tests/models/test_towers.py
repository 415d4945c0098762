"""Vision-language models, end to end, against the uncompiled model."""

import copy

import pytest
import torch
import towers
import transformers
from towers import request, tiny

import gaudi_compile
from gaudi_compile.integrations.media.inputs import picture

from helpers import (
    assert_close,
    assert_same_generation,
    compiled,
    generate,
    heavy_ops,
    needs_transformers,
    opt_in,
    sample,
    watching,
)

pytestmark = needs_transformers("5.27", "generate does not run the tower by itself")

MOST_GRAPHS = 6
ONE, OTHER = [[(6, 10)]], [[(12, 4)]]
MIXED, OTHER_MIXED = [[(4, 6), (8, 4)], [], [(4, 4)]], [[], [(4, 4), (6, 4)], [(4, 10)], []]
ROOMY = {"bucket_size": 128}


def check(model, ours, inputs, steps=3, **settings):
    """Gives the report, and what the emulator counted if it is the device."""
    stock = generate(model, inputs, steps, **settings)
    with gaudi_compile.record() as report, watching(model.device) as counts:
        got = generate(ours, inputs, steps, **settings)
    assert_same_generation(got, stock)
    return report.to_dict(), counts


def assert_whole(report):
    for graph in report["graphs"]:
        assert (graph["refusals"], graph["graph_break"], graph["bucketed"]) == ([], None, True)
    assert [text for text in report["warnings"] if "has none for a scan" not in text] == []


def assert_nothing_built(report, counts):
    assert (report["graphs"], report["programs"]) == ([], 0), report["buckets"]
    assert counts is None or (counts.recipes_compiled, heavy_ops(counts)) == (0, [])


def attentions(report):
    return [count for graph in report["graphs"] if (count := graph["rewrites"].get("attention"))]


@pytest.mark.parametrize("kind", sample(towers.TYPES, cpu=["mistral3"], emulator=["qwen2_5_vl"]))
def test_another_image_and_prompt_take_the_same_programs(kind, device):
    model = tiny(kind).to(device)
    ours = compiled(model, **ROOMY)
    report, _ = check(model, ours, request(model, ONE))
    assert_whole(report)
    assert len(report["graphs"]) <= MOST_GRAPHS
    text = model.config.text_config
    layers = getattr(text, "layer_types", None) or [""] * text.num_hidden_layers
    in_text = len(layers) - layers.count("linear_attention")
    assert attentions(report) == [2, in_text, in_text]
    assert report["decode_loop"]["stock_loop"] == []
    assert_nothing_built(*check(model, ours, request(model, OTHER, text=6, seed=1)))


@pytest.mark.parametrize("kind", sample(towers.TYPES, cpu=["qwen3_vl"]))
def test_a_batch_mixes_rows_with_several_images_and_with_none(kind, device, poison):
    model = tiny(kind).to(device)
    ours = compiled(model, **ROOMY)
    report, _ = check(model, ours, request(model, MIXED))
    assert_whole(report)
    assert len(report["graphs"]) <= MOST_GRAPHS
    assert_nothing_built(*check(model, ours, request(model, OTHER_MIXED, text=5, seed=1)))


@pytest.mark.parametrize("kind", sample(["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma4"]))
def test_videos_of_any_length_go_with_images(kind, device):
    model = tiny(kind).to(device)
    ours = compiled(model, **ROOMY)
    report, _ = check(model, ours, request(model, [[(3, 4, 4), (4, 6)]]))
    assert_whole(report)
    assert_nothing_built(*check(model, ours, request(model, [[(4, 4, 6), (8, 4)]], seed=1)))


@pytest.mark.parametrize("kind", sample(towers.TYPES))
def test_a_call_of_the_model_itself_is_compiled_too(kind, device):
    model = tiny(kind).to(device)
    ours = compiled(model, **ROOMY)
    for rows, is_first in ((ONE, True), (OTHER, False)):
        inputs = request(model, rows)
        with torch.no_grad(), gaudi_compile.record() as report:
            got = ours(**inputs)
        with torch.no_grad():
            stock = model(**inputs)
        assert got.keys() == stock.keys()
        assert_close(got.logits, stock.logits)
        assert_whole(report.to_dict())
        assert bool(report.to_dict()["programs"]) == is_first


@opt_in
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "llava"])
@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 2}, {"prefill_chunk_size": 8}, {"cache_implementation": "static"}],
    ids=lambda settings: next(iter(settings)),
)
def test_other_ways_to_generate_are_stock(kind, settings):
    model = tiny(kind)
    check(model, compiled(model), request(model, ONE), disable_compile=True, **settings)


@opt_in
def test_compiling_in_place_does_the_same(device):
    model = tiny("qwen3_vl").to(device)
    ours = copy.deepcopy(model)
    ours.compile(backend="gaudi", options=ROOMY)
    assert_whole(check(model, ours, request(model, ONE))[0])
    assert_nothing_built(*check(model, ours, request(model, OTHER, seed=1)))
    assert ours.config.to_dict() == model.config.to_dict()
    assert ours.config.vision_config._attn_implementation == "sdpa"


@opt_in
def test_many_patches_are_attended_in_bands(device, poison):
    model = tiny("qwen2_5_vl").to(device)
    ours = compiled(model)
    report, _ = check(model, ours, request(model, [[(30, 32)]]))
    assert any("segments" in name for name in report["buckets"]), report["buckets"]
    assert_nothing_built(*check(model, ours, request(model, [[(38, 26)]], seed=1)))


@opt_in
@pytest.mark.codegen
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "gemma3"])
def test_generated_code_gives_the_same(kind):
    model = tiny(kind)
    assert_whole(check(model, compiled(model), request(model, MIXED))[0])


@pytest.mark.parametrize("kind", sample(["qwen2_5_vl", "gemma4", "mistral3"]))
def test_bfloat16_is_as_near_to_float32_as_stock_is(kind, device):
    model = tiny(kind).to(device)
    inputs = request(model, MIXED)
    truth = generate(model, inputs, 1).logits[0]
    model = model.bfloat16()
    inputs = {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}
    stock, ours = (generate(m, inputs, 1).logits[0] - truth for m in (model, compiled(model)))
    assert ours.norm() <= 2 * stock.norm()


@opt_in
def test_too_few_image_tokens_give_the_models_own_error(device):
    model = tiny("qwen3_vl").to(device)
    ours, inputs = compiled(model, **ROOMY), request(model, ONE)
    wrong = {**inputs, "input_ids": inputs["input_ids"].clone()}
    wrong["input_ids"][0, 5] = 9
    for each in (model, ours):
        with torch.no_grad(), pytest.raises(ValueError, match="tokens: 14, features: 15"):
            each(**wrong)
    check(model, ours, inputs)


@opt_in
def test_a_hook_in_the_tower_sees_real_values_and_is_reported():
    model, seen = tiny("llava"), []
    layer = model.model.vision_tower.encoder.layers[0]
    layer.register_forward_hook(lambda module, args, result: seen.append(result.clone()))
    report, _ = check(model, compiled(model), request(model, ONE))
    assert len(seen) == 2
    assert_close(*seen)
    assert "hook" in report["glue"]["model.vision_tower.encoder.layers.0"]


def second_turn(model, inputs):
    cache = model(**request(model, OTHER, seed=1)).past_key_values
    return model(**inputs | {"attention_mask": None}, past_key_values=cache).logits


def with_own_features(model, inputs):
    made = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
    return model(**inputs | {"pixel_values": None}, mm_encoder_outputs={"image": made}).logits


def under_a_hook(model, inputs):
    with getattr(model, "_orig_mod", model).register_forward_hook(lambda *_: None):
        return model(**inputs).logits


def as_a_tuple(model, inputs):
    return model(**inputs, return_dict=False, use_cache=False)


def with_a_keyword_for_the_tower(model, inputs):
    larger = {"pixel_values": torch.ones(1, 3, 13, 13)}
    return model(**inputs | larger, interpolate_pos_encoding=True).logits


def caught_in_the_tower(model, inputs):
    def catch(module, args):
        raise StopIteration(args[0])

    layer = model.model.vision_tower.encoder.layers[1]
    with layer.register_forward_pre_hook(catch), pytest.raises(StopIteration) as caught:
        model(**inputs)
    return caught.value.args


@opt_in
@pytest.mark.parametrize(
    ("kind", "use"),
    [
        *(("qwen3_vl", use) for use in (second_turn, with_own_features, under_a_hook, as_a_tuple)),
        *(("llava", use) for use in (with_a_keyword_for_the_tower, caught_in_the_tower)),
    ],
)
def test_other_direct_calls_are_stock(kind, use):
    model = tiny(kind)
    inputs = request(model, ONE)
    with torch.no_grad():
        assert_close(use(compiled(model, **ROOMY), inputs), use(model, inputs))


@opt_in
def test_a_tower_that_is_changed_between_calls_is_right():
    model = tiny("llava")
    ours, inputs = compiled(model), request(model, ONE)
    check(model, ours, inputs)
    projector = model.model.multi_modal_projector
    projector.linear_1, projector.linear_2 = torch.nn.Linear(32, 20), torch.nn.Linear(20, 64)
    check(model, ours, inputs)


@opt_in
def test_the_towers_hidden_states_are_stock():
    model = tiny("qwen3_vl")
    inputs = request(model, MIXED)
    given = inputs["pixel_values"], inputs["image_grid_thw"]
    with torch.no_grad():
        stock = model.get_image_features(*given, output_hidden_states=True)
        with gaudi_compile.record() as report:
            ours = compiled(model).get_image_features(*given, output_hidden_states=True)
    assert_close(dict(ours), dict(stock))
    assert attentions(report.to_dict()) == [2]


@pytest.mark.parametrize("kind", sample(["qwen3_vl", "llava"]))
def test_warm_up_covers_images(kind, device):
    model = tiny(kind).to(device)
    ours = compiled(model, **ROOMY)
    with pytest.warns(match="reads shapes from the config"):
        gaudi_compile.warmup(ours, prompt_lengths=[64], max_new_tokens=4, images=[(16, 16), []])
    for rows in (OTHER, [[]]):
        report, _ = check(model, ours, request(model, rows))
        assert (report["graphs"], report["programs"], report["warnings"]) == ([], 0, [])


@opt_in
def test_warm_up_covers_audio():
    model = towers.whisper(100)
    ours = compiled(model)
    features = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    gaudi_compile.warmup(ours, [4], [8], 4, audio=[0.5], processor=features)
    report, _ = check(model, ours, {"input_features": torch.randn(3, 8, 100)})
    assert (report["graphs"], report["programs"]) == ([], 0)
    with pytest.raises(gaudi_compile.ConfigError, match="takes 1 seconds of audio at a time"):
        gaudi_compile.warmup(ours, audio=[5], processor=features)


@pytest.mark.parametrize("blocked", sample([True, False]))
def test_fp8_can_leave_the_tower_out(blocked, device, tmp_path):
    model = tiny("qwen3_vl").to(device)
    inputs = request(model, MIXED)
    config = {"dump_stats_path": f"{tmp_path}/m", "blocklist": {"names": ["visual"] * blocked}}
    generate(compiled(model, quant_config={**config, "mode": "MEASURE"}), inputs, 2)
    gaudi_compile.save_measurements()
    ours = compiled(model, quant_config={**config, "mode": "QUANTIZE"})
    with gaudi_compile.record() as report:
        got = generate(ours, inputs, 1).logits[0]
    tower, text = (graph["rewrites"] for graph in report.to_dict()["graphs"])
    assert ("fp8_linear" in tower, "fp8_linear" in text) == (not blocked, True)
    assert torch.cosine_similarity(got, generate(model, inputs, 1).logits[0]).min() > 0.9


@opt_in
def test_the_pipeline_is_compiled(device):
    model = tiny("llava").to(device)
    pipeline = transformers.pipeline(
        "image-text-to-text", model, processor=towers.llava_processor()
    )
    given = {"images": picture((20, 30)), "text": "w3 <image> w4", "max_new_tokens": 4}
    stock = pipeline(**given)
    pipeline.model = compiled(model)
    with gaudi_compile.record() as report:
        assert pipeline(**given) == stock
    assert_whole(report.to_dict())
    assert attentions(report.to_dict()) == [2, 2, 2]
