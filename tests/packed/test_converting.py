"""Loading under an fp8 config, and users' existing configs and measurements."""

import json
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM

import gaudi_compile
from gaudi_compile import ConfigError, GaudiCompileWarning
from gaudi_compile.quant import weights
from gaudi_compile.quant.config import load_config
from gaudi_compile.quant.measurements import read_measurements
from gaudi_compile.quant.tensor import Fp8Tensor

import zoo
from helpers import (
    assert_all_fused,
    assert_close,
    batch,
    by_default_on,
    compiled,
    one_layer,
    opt_in,
)

UNIT = {"scale_method": "unit_scale"}


def in_fp8(model):
    return {
        name.rsplit(".")[-2] for name, x in model.named_parameters() if isinstance(x, Fp8Tensor)
    }


def measured(model, folder, device):
    config = {"dump_stats_path": f"{folder}/stats", "scale_method": "maxabs_pow2"}
    compiled(model, quant_config={**config, "mode": "MEASURE"})(**batch([30] * 4, device))
    gaudi_compile.save_measurements()
    return config


@pytest.mark.parametrize(
    "family", ["mixtral", *(pytest.param(f, marks=opt_in) for f in ("gpt_oss", "gpt2"))]
)
@by_default_on("emulator")
@torch.no_grad()
def test_it_gives_what_quantizing_at_the_first_call_gives(family, device, tmp_path, monkeypatch):
    whole = one_layer(family=family)
    whole.save_pretrained(tmp_path)
    config, inputs = measured(whole.to(device), tmp_path, device), batch([9, 9], device)
    (tmp_path / "quant.json").write_text(json.dumps(config))
    expected = compiled(whole, quant_config=config)(**inputs).logits
    monkeypatch.setenv("QUANT_CONFIG", str(tmp_path / "quant.json"))
    model = gaudi_compile.from_pretrained(tmp_path, device_map=device)
    if family != "gpt2":  # whose head is tied, and so is still copied
        monkeypatch.setattr(
            weights, "quantize_weight", lambda *args, **kwargs: pytest.fail("a copy")
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*another model")
        assert_close(compiled(model)(**inputs).logits, expected, 1e-5)


def test_routers_tied_weights_and_blocked_modules_stay_as_they_are(tmp_path):
    one_layer(family="qwen3_moe", tie_word_embeddings=True).save_pretrained(tmp_path)
    config = {**UNIT, "blocklist": {"names": ["o_proj"]}}
    model = gaudi_compile.from_pretrained(tmp_path, quant_config=config)
    assert in_fp8(model) == {"q_proj", "k_proj", "v_proj", "experts"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not in_fp8(gaudi_compile.from_pretrained(tmp_path, quant_config={"mode": "MEASURE"}))


def test_a_checkpoint_that_we_cannot_read_in_parts_is_loaded_whole(tmp_path):
    model = one_layer()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.warns(GaudiCompileWarning, match="is loaded whole.*no safetensors"):
        assert not in_fp8(gaudi_compile.from_pretrained(tmp_path, quant_config=UNIT))


def test_what_other_loaders_would_misread_is_saved_expanded(tmp_path):
    zoo.tiny("gpt_oss").save_pretrained(tmp_path)
    model = gaudi_compile.from_pretrained(tmp_path, quant_config=UNIT)
    with pytest.warns(GaudiCompileWarning, match=r"4 weights, such as .*down_proj, are saved exp"):
        model.save_pretrained(tmp_path / "saved")
    again = gaudi_compile.from_pretrained(tmp_path / "saved")
    assert in_fp8(again) == in_fp8(model) - {"experts"}
    assert all(map(torch.equal, again.parameters(), model.parameters()))


def test_vllm_gaudis_shipped_settings():
    config = {"mode": "QUANTIZE", "observer": "maxabs", "dump_stats_path": "", **UNIT}
    assert not load_config({**config, "calibration_sample_interval": 1}).needs_measurements


def method(granularity="pts", rounding="pow2", backoff=1.0):
    weight = {"granularity": granularity, "rounding_method": rounding, "backoff": backoff}
    return {"weight": weight, "activation": {"rounding_method": "POW2", "backoff": 0.25}}


@by_default_on("cpu")
@torch.no_grad()
def test_a_scale_method_for_each_module(tmp_path, device):
    whole = zoo.tiny("llama")
    whole.save_pretrained(tmp_path)
    methods = {
        "default": method(rounding="identity", backoff=0.5),
        "layer_types": {"KVCache": method(), "NoSuchLayer": method("pcs")},
        "layers": {"1": method(rounding="scale_unit")},
        "nodes": {"model.layers.1.mlp.up_proj": method("pcs")},
    }
    config = {**measured(whole.to(device), tmp_path, device), "scale_method": methods}
    model = gaudi_compile.from_pretrained(tmp_path, quant_config=config).to(device)
    first, second = (layer.mlp for layer in model.model.layers)
    peak = whole.model.layers[0].mlp.up_proj.weight.abs().max().item()
    assert first.up_proj.weight.scale.item() == pytest.approx(
        2 * peak / first.up_proj.weight.fp8_max
    )
    assert second.down_proj.weight.scale.item() == 1 and second.up_proj.weight.scale.ndim == 1
    inputs = batch([9, 9], device)
    with gaudi_compile.record() as report:
        results = [compiled(each, quant_config=config)(**inputs).logits for each in (model, whole)]
    assert_close(*results, 1e-5)
    assert_all_fused(report.to_dict(), fp8_linear=15)
    model.save_pretrained(tmp_path / "saved")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    ours = compiled(gaudi_compile.from_pretrained(tmp_path / "saved"))
    ids = inputs["input_ids"].cpu()
    assert (stock(ids).logits - ours(ids).logits).abs().median() < 1e-3


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"nodes": {}}, "default must be an object"),
        ({"default": {"weight": {}}}, "activation must be an object"),
        ({"default": method("rows")}, "granularity = 'rows': use pts or pcs"),
        ({"default": method(backoff=0)}, "backoff = 0 is not a positive"),
        ({"default": method(), "layer": {}}, "unknown key 'layer'"),
        ({"default": {"weight": {}, "activation": {"granularity": "pcs"}}}, "needs dynamic"),
    ],
)
def test_a_bad_scale_method_is_named(methods, message):
    with pytest.raises(ConfigError, match=message):
        load_config({"scale_method": methods})


def write_nodes(folder, nodes):
    leaves = {
        name: {field: [[[peak]] for peak in peaks] for field, peaks in node.items()}
        for name, node in nodes.items()
    }
    path = folder / "old_hooks_maxabs.json"
    path.write_text(json.dumps({"Mode": "DynamicRange", "Nodes": leaves}))
    return path


@by_default_on("cpu")
@torch.no_grad()
def test_mixtral_as_optimum_habana_measured_it(tmp_path, device):
    block = {"inputs": [8.0], "outputs": [8.0] * 9}
    write_nodes(tmp_path, {"model.layers.0.block_sparse_moe": block})
    config = {"dump_stats_path": f"{tmp_path}/old", "allowlist": {"names": ["block_sparse_moe"]}}
    with gaudi_compile.record() as report:
        compiled(one_layer(device, "mixtral"), quant_config=config)(**batch([9], device))
    assert_all_fused(report.to_dict(), fp8_moe=1, fp8_linear=0)


def test_other_old_names(tmp_path):
    peaks = {
        "model.layers.0.mlp.experts.0.gate_proj": 1.0,
        "model.layers.0.mlp.experts.1.up_proj": 2.0,
        "model.layers.0.mlp.experts.1.down_proj": 3.0,
        "language_model.model.layers.1.mlp.up_proj": 4.0,
    }
    found = read_measurements(write_nodes(tmp_path, {k: {"inputs": [v]} for k, v in peaks.items()}))
    assert found.amax("model.layers.0.mlp.experts") == 2
    with pytest.warns(GaudiCompileWarning, match=r"no token reached experts \[0, 2\]"):
        assert found.hidden_peaks("model.layers.0.mlp.experts", 3) == [3, 3, 3]
    assert found.amax("model.language_model.layers.1.mlp.up_proj") == 4
    assert "model.layers.1.mlp.up_proj" not in found
