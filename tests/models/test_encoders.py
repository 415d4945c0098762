"""The encoders and towers that ``generate`` calls by itself, and models inside other objects."""

import copy
import json

import pytest
import torch
import towers
import transformers

import gaudi_compile
from gaudi_compile import emulator
from gaudi_compile.quant import observers

from helpers import (
    assert_same_generation,
    batch,
    compiled,
    generate,
    heavy_ops,
    one_layer,
    opt_in,
)


def t5():
    config = transformers.T5Config(
        vocab_size=256,
        d_model=32,
        d_kv=16,
        d_ff=48,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config), batch([6, 3], side="right")


def whisper():
    return towers.whisper(20), {"input_features": torch.randn(2, 8, 20)}


def llava():
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**sizes, vocab_size=256, pad_token_id=0),
        image_token_index=255,
        vision_feature_layer=-1,
    )
    ids = torch.tensor([[5, 255, 255, 255, 255, 9], [7, 255, 255, 255, 255, 3]])
    inputs = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 8, 8)}
    return transformers.LlavaForConditionalGeneration(config), inputs


def in_place(model):
    model.compile(backend="gaudi")
    return model


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("build", "compile"),
    [
        (t5, compiled),
        pytest.param(t5, in_place, marks=opt_in),
        pytest.param(whisper, compiled, marks=opt_in),
        pytest.param(llava, compiled, marks=opt_in),
    ],
)
def test_generate_runs_nothing_heavy_op_by_op(build, compile):
    model, inputs = build()
    model, inputs = model.eval().to("hpu"), {name: x.to("hpu") for name, x in inputs.items()}
    with emulator.count() as counts:
        stock = generate(model, inputs, 2)
    assert heavy_ops(counts)
    ours = compile(model)
    assert_same_generation(generate(ours, inputs, 2), stock)
    with emulator.count() as counts, gaudi_compile.record() as report:
        assert_same_generation(generate(ours, inputs, 2), stock)
    assert heavy_ops(counts) == []
    assert report.to_dict()["graphs"] == []


@opt_in
@pytest.mark.parametrize("build", [t5, llava])
def test_measurements_have_the_names_of_the_whole_model(build, tmp_path):
    model, inputs = build()
    config = {"mode": "MEASURE", "dump_stats_path": f"{tmp_path}/m"}
    generate(compiled(model.eval(), quant_config=config), inputs, 1)
    gaudi_compile.save_measurements()
    files = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    (nodes,) = [file["Nodes"] for file in files if isinstance(file, dict)]
    linears = {name for name, part in model.named_modules() if isinstance(part, torch.nn.Linear)}
    assert {name for name, node in nodes.items() if "params" in node} == linears


class Adapter(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def generate(self, **inputs):
        return self.base.generate(**inputs)


@opt_in
def test_measurements_with_no_encoder_and_relative_names_still_serve(tmp_path):
    """Files with no fingerprints have only the decoder, and no adapter's prefix in their names."""
    model, inputs = t5()
    config = {"mode": "MEASURE", "dump_stats_path": f"{tmp_path}/m"}
    generate(compiled(model.eval(), quant_config=config), inputs, 1)
    (path,) = [path for path in gaudi_compile.save_measurements() if path.parent == tmp_path]
    observers.discard_measurements()
    file = json.loads(path.read_text())
    del file["GaudiCompileWeights"]
    kept = [name for name in file["Nodes"] if not name.startswith("encoder")]
    file["Nodes"] = {name: file["Nodes"][name] for name in kept}
    path.write_text(json.dumps(file))
    ours = compiled(Adapter(model), quant_config={**config, "mode": "QUANTIZE"})
    with (
        gaudi_compile.record() as report,
        pytest.warns(match="while base.encoder.* ran uncompiled"),
    ):
        generate(ours, inputs, 1)
    counts = [graph["rewrites"].get("fp8_linear", 0) for graph in report.to_dict()["graphs"]]
    assert counts == [0, 11]


@opt_in
def test_a_batch_of_mixed_adapters_is_right_and_is_traced_once(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(one_layer(), config, adapter_name="a")
    model.add_adapter("b", copy.deepcopy(config))
    model, inputs = model.eval().to(device), batch([6, 3], device)
    ours, traced = compiled(model), []
    for names in (None, ["a", "b"], ["b", "__base__"], ["a", "b"], None):
        settings = {"adapter_names": names} if names else {}
        with gaudi_compile.record() as report:
            got = generate(ours, inputs, 1, **settings)
        assert_same_generation(got, generate(model, inputs, 1, **settings))
        traced.append(len(report.to_dict()["graphs"]))
    assert traced[0] and traced[1] and traced[3:] == [0, 0]
