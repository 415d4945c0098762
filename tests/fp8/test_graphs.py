"""Measuring and quantizing, on small modules and on the zoo."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gaudi_compile
from gaudi_compile.quant.tensor import Fp8Tensor

import instruments
import zoo
from helpers import (
    assert_close,
    assert_same_generation,
    batch,
    compiled,
    generate,
    one_layer,
    opt_in,
    randn,
    sample,
)

PER_CHANNEL = "act_maxabs_pow2_weights_pcs_maxabs_pow2"


@pytest.fixture
def config(tmp_path, device):
    """Both targets use the range of the chip under test, or of Gaudi 2 where there is none."""
    chip = "GAUDI2" if device == "cpu" else torch.hpu.get_device_name()

    def make(mode, **settings):
        path = str(tmp_path / "stats")
        return {"mode": mode, "dump_stats_path": path, "device_for_scales": chip, **settings}

    return make


def measurements(config):
    (path,) = gaudi_compile.save_measurements()
    assert str(path) == config("MEASURE")["dump_stats_path"] + "_hooks_maxabs.json"
    return json.loads(path.read_text())["Nodes"]


def error(ours, stock):
    ours, stock = ours.float().cpu(), stock.float().cpu()
    return float((ours - stock).norm() / stock.norm())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


@torch.no_grad()
def run(module, x, quant_config, **options):
    with gaudi_compile.record() as report:
        y = compiled(module, quant_config=quant_config, **options)(x)
    return y, report.to_dict()


def measured_block(config, device):
    block, x = Block().to(device), randn(3, 5, 32, device=device)
    run(block, x, config("MEASURE"))
    gaudi_compile.save_measurements()
    return block, x


def test_measurements_are_those_of_the_real_rows(config, device, poison):
    block, x = Block().to(device), randn(3, 5, 32, device=device) * 0.01
    with torch.no_grad():
        hidden = F.silu(block.gate(x)) * block.up(x)
        y, _ = run(block, x, config("MEASURE"))
        assert_close(y, block(x), 1e-5)
    torch.compiler.reset()
    nodes = measurements(config)
    assert sorted(nodes) == ["down", "gate", "up"]
    assert nodes["gate"]["inputs"] == [[[pytest.approx(x.abs().max().item())]]]
    assert nodes["down"]["inputs"] == [[[pytest.approx(hidden.abs().max().item(), rel=1e-4)]]]
    assert nodes["up"]["params"]["weight"] == [[pytest.approx(block.up.weight.abs().max().item())]]


def test_a_linear_layer_rounds_exactly_as_the_scales_say(config, device):
    layer, x = nn.Sequential(nn.Linear(32, 16)).to(device), randn(2, 5, 32, device=device) * 300
    y, report = run(layer, x, config("QUANTIZE", scale_method="unit_scale"))
    limit = 448 if config("")["device_for_scales"] == "GAUDI3" else 240

    def fp8(tensor):
        return tensor.detach().cpu().clamp(-limit, limit).to(torch.float8_e4m3fn).float()

    assert report["graphs"][0]["rewrites"] == {"fp8_linear": 1}
    assert_close(y.cpu(), F.linear(fp8(x), fp8(layer[0].weight), layer[0].bias.detach().cpu()))


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_method": "maxabs_hw"},
        {"scale_method": "maxabs_arbitrary"},
        {"scale_method": "act_maxabs_hw_weights_pcs_opt_pow2"},
        {"scale_method": "maxabs_pcs_pow2", "dynamic_quantization": True},
        {"scale_method": "maxabs_pow2", "dynamic_quantization": True},
    ],
    ids=str,
)
def test_scale_methods_stay_close_and_leave_the_weights_alone(config, device, settings, poison):
    block, x = measured_block(config, device)
    before = copy.deepcopy(block.state_dict())
    y, report = run(block, x, config("QUANTIZE", **settings))
    assert report["graphs"][0]["rewrites"] == {"fp8_linear": 3}
    assert report["graphs"][0]["bucketed"]
    assert 0.005 < error(y, block(x).detach()) < 0.1
    assert_close(block.state_dict(), before, 0)


@pytest.mark.codegen
def test_the_cpu_kernels_round_as_the_plain_bodies_do(tmp_path, monkeypatch):
    model, inputs = zoo.tiny("mixtral", num_hidden_layers=1), batch([9, 6])
    settings = {"mode": "QUANTIZE", "scale_method": "unit_scale"}
    with torch.no_grad():
        ours = compiled(model, quant_config=settings)(**inputs).logits[0]
        torch.compiler.reset()
        instruments.plain_cpu(monkeypatch.setattr)
        plain = compiled(model, quant_config=settings)(**inputs).logits[0]
        stock = model(**inputs).logits[0]
    assert error(ours, plain) < error(plain, stock) / 10


def test_blocked_layers_are_listed_and_idle_entries_warn(config, device):
    block, x = measured_block(config, device)
    with pytest.warns(gaudi_compile.GaudiCompileWarning, match="blocklist name 'lm_head'"):
        _, report = run(block, x, config("QUANTIZE", blocklist={"names": ["^d.wn$", "lm_head"]}))
    (graph,) = report["graphs"]
    assert graph["rewrites"] == {"fp8_linear": 2}
    assert [(item["module"], item["reason"]) for item in graph["high_precision"]] == [
        ("down", "The blocklist name '^d.wn$' matches it.")
    ]


def test_measurements_of_another_model_are_an_error_unless_ignored(config, device):
    _, x = measured_block(config, device)
    other = nn.Sequential(nn.Linear(32, 8)).to(device)
    with pytest.raises(gaudi_compile.ConfigError, match=r"stats_hooks_maxabs.json.*'0'"):
        run(other, x, config("QUANTIZE"))
    y, report = run(other, x, config("QUANTIZE", ignore_modules_wo_measures=True))
    assert report["graphs"][0]["high_precision"][0]["reason"] == "It has no measurements."
    assert_close(y, other(x).detach(), 1e-5)


def test_an_input_far_beyond_the_measured_range_saturates(config, device):
    block, x = measured_block(config, device)
    for scaled in (x * 100, x * 0):
        assert run(block, scaled, config("QUANTIZE"))[0].isfinite().all()


@torch.no_grad()
def test_weights_are_quantized_once_and_again_when_they_change(config, device, monkeypatch):
    block, x = measured_block(config, device)
    names, quantize = [], gaudi_compile.quant.weights.quantize_weight

    def counted(*args, name):
        names.append(name)
        return quantize(*args, name=name)

    monkeypatch.setattr(gaudi_compile.quant.weights, "quantize_weight", counted)
    model = compiled(block, quant_config=config("QUANTIZE"), bucket_size=4)
    model(x), model(x), model(x[:, :3].clone())
    assert sorted(names) == ["down", "gate", "up"]
    for change in (lambda w: w.neg_(), lambda w: w.data.neg_()):
        change(block.down.weight)
        assert error(model(x), block(x)) < 0.1
    assert names[3:] == ["down", "down"]


@torch.no_grad()
def test_released_weights_serve_the_compiled_model_only(config, device):
    block, x = measured_block(config, device)
    model = compiled(block, quant_config=config("QUANTIZE"), release_weights=True)
    first = model(x)
    assert block.up.weight.qdata.dtype == torch.float8_e4m3fn
    assert_close(model(x), first, 0)
    with pytest.raises(gaudi_compile.GaudiCompileError, match="release_weights"):
        block(x)


def test_the_environment_variable_does_what_the_option_does(tmp_path, monkeypatch):
    path = tmp_path / "quant.json"
    path.write_text('{"mode": "QUANTIZE", "scale_method": "unit_scale"}')
    block, x = Block(), randn(2, 3, 32)
    assert run(block, x, None)[1]["graphs"][0]["rewrites"] == {}
    monkeypatch.setenv("QUANT_CONFIG", str(path))
    _, report = run(block, x, None)
    assert report["graphs"][0]["rewrites"] == {"fp8_linear": 3}


def test_conv1d_layers_are_quantized_per_output_channel(config, device):
    model, inputs = zoo.tiny("gpt2", n_layer=1).to(device), batch([7, 7], device)
    settings = config("QUANTIZE", scale_method="maxabs_pcs_pow2", dynamic_quantization=True)
    with torch.no_grad(), gaudi_compile.record() as report:
        ours = compiled(model, quant_config=settings)(**inputs).logits
    (graph,) = report.to_dict()["graphs"]
    assert graph["rewrites"]["fp8_linear"] == 5
    assert {item["pattern"] for item in graph["high_precision"]} == {"attention", "kv"}
    assert error(ours, model(**inputs).logits.detach()) < 0.2


# Per layer: linear layers, and whether decode's attention is fp8 too.
FAMILIES = {
    "gemma": (7, True),
    "mixtral": (4, True),
    "deepseek_v3": (8, False),
    "gpt_oss": (4, True),
}


@pytest.mark.parametrize("family", sample(FAMILIES, emulator=["gemma"]))
def test_a_model_measures_quantizes_and_generates(family, config, device):
    model, inputs = zoo.tiny(family, num_hidden_layers=2).to(device), batch([13, 9, 12], device)
    with torch.no_grad():
        compiled(model, quant_config=config("MEASURE"))(**batch([30, 30, 30, 30], device, seed=1))
    nodes = measurements(config)
    assert len(nodes["model.layers.0.self_attn.fused_scaled_dot_product_attention"]["inputs"]) == 3
    assert "model.layers.1.self_attn.k_cache" in nodes

    options = {
        "quant_config": config("QUANTIZE", blocklist={"names": ["lm_head"]}),
        "bucket_size": 16,
    }
    with gaudi_compile.record() as report:
        ours = generate(compiled(model, **options), inputs, 6)
    prefill, decode = (graph["rewrites"] for graph in report.to_dict()["graphs"])
    linears, decode_is_fp8 = FAMILIES[family]
    assert prefill["fp8_linear"] == 2 * linears
    assert prefill["fp8_attention"] == prefill["attention"] == 2
    assert decode.get("fp8_attention", 0) == 2 * decode_is_fp8
    assert prefill["fp8_kv"] == decode["fp8_kv"] == 4
    assert prefill.get("fp8_moe", 0) == zoo.BLOCKS[family].moe
    assert not report.to_dict()["failed_self_checks"]
    assert report.to_dict()["decode_loop"]["steps"] == 5
    keys = ours.past_key_values.layers[1].keys
    assert isinstance(keys, Fp8Tensor) and keys.shape[2] == 18 and keys.dtype == torch.float32

    # Later steps, which read the fp8 cache, are no worse than the prompt's, which do not. The
    # yardstick is the CPU target with the same range, on the same tokens, and with no cache.
    whole = ours.sequences[:, :-1].cpu(), F.pad(inputs["attention_mask"].cpu(), (0, 5), value=1)
    positions = (whole[1].cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        stock = model.cpu()(*whole, position_ids=positions).logits[:, 12:]
        on_cpu = compiled(model, **options)(*whole, position_ids=positions).logits[:, 12:]
    ours = torch.stack(ours.logits, 1)

    def typical(a, b):  # the median, since rounding may change one token's choice of experts
        return ((a.cpu() - b).norm(dim=-1) / b.norm(dim=-1)).median()

    # One flipped rounding flips others, so two right implementations are not identical: they are
    # closer to each other than either is to the unquantized model.
    cost_of_fp8 = typical(on_cpu, stock)
    assert 0.02 < cost_of_fp8 < 0.35
    assert typical(ours, on_cpu) < 2 / 3 * cost_of_fp8
    assert typical(ours, stock) < 1.25 * cost_of_fp8


@opt_in
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("method", ["unit_scale", "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw"])
def test_the_decode_loop_leaves_an_fp8_cache_as_the_stock_loop_does(family, method, config, device):
    model, inputs = one_layer(device, family), batch([11, 9], device)
    settings = config("QUANTIZE", scale_method=method, dynamic_quantization="pcs" in method)
    results = []
    for is_on in (False, True):
        fast = compiled(model, quant_config=settings, bucket_size=16, decode_loop=is_on)
        with gaudi_compile.record() as report:
            results.append(generate(fast, inputs, 12))
    assert report.to_dict()["decode_loop"]["steps"] == 11
    assert_same_generation(*results)
    stock, ours = (result.past_key_values.layers[0].keys for result in results)
    assert type(ours) is type(stock) and ours.tolist() == stock.tolist()


@pytest.mark.parametrize("requantize", sample([False, True], emulator=[False]))
def test_a_block_fp8_checkpoint_runs(requantize, write_fp8_checkpoint, tmp_path, config, device):
    source = zoo.tiny("deepseek_v3", num_hidden_layers=1)
    folder = write_fp8_checkpoint(source, tmp_path, scales=(16, 16))
    model = gaudi_compile.from_pretrained(folder).to(device)
    inputs, options = batch([9, 9], device), {}
    with torch.no_grad():
        stock = type(source).from_pretrained(folder / "expanded")(**batch([9, 9])).logits[:, -1]
        if requantize:
            compiled(model, quant_config=config("MEASURE"))(**inputs)
            gaudi_compile.save_measurements()
            options = {"quant_config": config("QUANTIZE", scale_method=PER_CHANNEL)}
    with gaudi_compile.record() as report:
        ours = generate(compiled(model, **options), inputs, 3)
    for graph in report.to_dict()["graphs"]:
        assert graph["bucketed"]
        assert graph["rewrites"]["fp8_moe"] == 1
        assert graph["rewrites"].get("fp8_kv", 0) == 2 * requantize
    assert not report.to_dict()["warnings"]
    assert report.to_dict()["decode_loop"]["steps"] == 2
    assert isinstance(model.model.layers[0].self_attn.o_proj.weight, Fp8Tensor)
    # Gaudi's block-wise MoE kernel works in bf16.
    assert error(ours.logits[0], stock) < (0.3 if requantize else 1e-4 if device == "cpu" else 0.02)
