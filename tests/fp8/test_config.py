import json
from pathlib import Path

import pytest

from gaudi_compile.errors import ConfigError, GaudiCompileWarning
from gaudi_compile.quant.config import load_config
from gaudi_compile.quant.selection import Selector

SAMPLE = Path(__file__).parent / "data" / "quant.json"


def test_reads_a_typical_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(SAMPLE)
    assert (config.mode, config.scale_method) == ("quantize", "maxabs_pow2")
    assert config.blocklist.names == ("lm_head", r"layers\.0\.mlp")
    assert config.ignore_modules_wo_measures and config.needs_measurements
    assert config.dump_stats_path == str(tmp_path / "hqt_output" / "measure")
    assert {config} == {load_config(json.loads(SAMPLE.read_text()))}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_untidy_files_read_like_clean_ones(tmp_path, encoding):
    text = SAMPLE.read_text().replace("\n", "\r\n").replace("true", '"True"')
    text = text.replace("maxabs_pow2", "MaxAbs_POW2").replace("blocklist", "BlackList")
    (tmp_path / "q.json").write_bytes(text.encode(encoding))
    assert load_config(tmp_path / "q.json") == load_config(SAMPLE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "SHAPE"}, "mode = 'SHAPE' is not implemented"),
        ({"mode": "mesure"}, "did you mean 'measure'"),
        ({"observer": "maxabs_per_channel"}, "observer .* not implemented"),
        ({"fp8_config": "E5M2"}, "fp8_config .* not implemented"),
        ({"scale_method": {"default": {}}}, "scale_method.default.weight must be an object"),
        ({"fake_quant": "True"}, "fake_quant .* not implemented"),
        ({"calibration_sample_interval": -1}, "calibration_sample_interval = -1 is no count"),
        ({"scale_params": {"input_backoff": 1}}, "scale_params is not implemented"),
        ({"blocklst": {"names": ["a"]}}, "did you mean 'blocklist'"),
        ({"blocklist": ["lm_head"]}, "blocklist must look like"),
        ({"blocklist": {"name": ["a"]}}, "blocklist has the unknown key 'name'"),
        ({"whitelist": {"names": ["*.mlp"]}}, r"whitelist.names: '\*.mlp' is not a regular"),
        ({"blocklist": {"names": [""]}}, "blocklist.names: '' is not a string of"),
        ({"blocklist": {"names": ["lm_head\0"]}}, "blocklist.names: .* control character"),
        ({"dump_stats_path": 3}, "dump_stats_path"),
        ({"mode": "measure", "MODE": "quantize"}, "'mode' is given twice"),
        ({"dynamic_quantization": True}, "'maxabs_hw' does not work with dynamic"),
        ({"dynamic_quantization": True, "mode": "measure"}, "needs no measurements"),
        ({"scale_method": "maxabs_pcs_pow2"}, "needs dynamic_quantization"),
        ({"Mode": "DynamicRange", "Nodes": {}}, "not a config"),
    ],
)
def test_errors_name_the_file_and_the_setting(tmp_path, settings, message):
    (tmp_path / "q.json").write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match=rf"q\.json: .*{message}"):
        load_config(tmp_path / "q.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"mode": ', "cut short"),
        ("[]", "expected a JSON object"),
        ('{"a":' + "[" * 20 + "]" * 20 + "}", "16 levels"),
        ("[" * 100_000, "16 levels"),
        (" " * (1 << 20) + "{}", "1 MiB"),
        (None, "cannot be read"),
    ],
    ids=["short", "list", "deep", "very deep", "large", "missing"],
)
def test_unreadable_files(tmp_path, text, message):
    if text is not None:
        (tmp_path / "q.json").write_text(text)
    with pytest.raises(ConfigError, match=rf"q\.json: .*{message}"):
        load_config(tmp_path / "q.json")


def test_a_probable_slip_is_a_warning():
    with pytest.warns(GaudiCompileWarning, match="did you mean 'scale_method'"):
        assert load_config({"scale_metod": "unit_scale", "note": 1}).scale_method == "maxabs_hw"


def test_dynamic_and_constant_scales_need_no_measurements():
    assert not load_config({"scale_method": "unit_scale"}).needs_measurements
    dynamic = {"scale_method": "maxabs_pcs_pow2", "dynamic_quantization": "TRUE"}
    assert not load_config(dynamic).needs_measurements


def test_selection_by_name_and_type():
    allow = {"types": ["Linear"], "names": ["^model.*experts$"]}
    select = Selector(load_config({"allowlist": allow, "blocklist": {"names": ["head", "typo"]}}))
    assert select.module("model.mlp.up_proj", "Linear")
    assert select.module("_orig_mod.model.mlp.experts", ["Experts"])
    assert select.module("lm_head", "Linear").reason == "The blocklist name 'head' matches it."
    assert "allowlist" in select.module("h.0.c_fc", "Conv1D").reason
    assert select.unmatched() == ["blocklist name 'typo'"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [True, True, True]),
        ({"blocklist": {"names": ["fused_scaled_dot_product_attention"]}}, [False, True, True]),
        ({"blocklist": {"names": ["matmul_av", r"0\.attn\.k_cache"]}}, [False, False, True]),
        ({"blocklist": {"types": ["KVCache"]}}, [True, False, False]),
        ({"allowlist": {"types": ["Matmul"]}}, [True, False, False]),
        ({"allowlist": {"types": ["ModuleFusedSDPA"], "names": ["v_cache"]}}, [True, False, True]),
        ({"allowlist": {"names": ["matmul_qk"]}}, [False, False, False]),
    ],
)
def test_parts_of_attention(settings, expected):
    select, block = Selector(load_config(settings)), "layers.0.attn"
    caches = [select.part(block, "k_cache"), select.part(block, "v_cache")]
    assert list(map(bool, [select.attention(block), *caches])) == expected
    assert select.unmatched() == []
