"""Packed checkpoints, compiled, against the models that they expand to."""

import contextlib

import pytest
import torch
from torch.nn import Parameter
from trainees import labelled, step, with_lora

import gaudi_compile
from gaudi_compile import GaudiCompileError, emulator
from gaudi_compile.emulator import machine, ops

import published
from helpers import (
    assert_all_fused,
    assert_close,
    assert_same_generation,
    batch,
    compiled,
    generate,
    one_layer,
    opt_in,
    sample,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*gets no Gaudi kernel")
FOUR_BITS = [name for name in published.FORMATS if "fp8" not in name and "modelopt" not in name]


def load(folder, name, device, dtype=torch.float32, family="mixtral"):
    """The packed model, and the expanded one in fp32."""
    model = one_layer(family="gpt_oss" if name == "mxfp4" else family, intermediate_size=96)
    published.write(model, folder, name)
    ours = gaudi_compile.from_pretrained(folder, dtype=dtype)
    return ours.to(device), gaudi_compile.from_pretrained(folder / "expanded").to(device)


def counted(device):
    return emulator.count() if device == "hpu" else contextlib.nullcontext()


@torch.no_grad()
def logits(model, device, rows=1, length=12):
    """Of a prompt and of one step after it."""
    ids = batch([length] * rows, device)["input_ids"]
    first = model(ids[:, :-1])
    cache = next(value for key, value in first.items() if key != "logits")
    name = "cache" if "cache" in first else "past_key_values"
    return torch.cat([first.logits, model(ids[:, -1:], **{name: cache}).logits], 1).float(), cache


def error(model, exact, device, **sizes):
    """The median, since rounding may change a token's experts."""
    ours, theirs = (logits(each, device, **sizes)[0] for each in (model, exact))
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median().item()


@pytest.mark.parametrize("name", sample(FOUR_BITS, cpu=["gptq_ordered"], emulator=["awq"]))
def test_four_bits_give_the_expanded_models_tokens(name, device, tmp_path, request):
    if device == "cpu":
        request.getfixturevalue("poison")
    model, expanded = load(tmp_path, name, device)
    inputs = batch([9], device)
    with gaudi_compile.record() as report, counted(device) as counts:
        ours = generate(compiled(model, bucket_size=16), inputs, 4)
    assert_same_generation(ours, generate(expanded, inputs, 4))
    assert_all_fused(report.to_dict(), packed_moe=1, unpack=0 if name == "mxfp4" else 4)
    assert report.to_dict()["decode_loop"]["steps"]
    if counts:
        assert set(counts.left_recipe) <= {"_to_copy"}  # a sliding cache's count of its tokens
        assert bool(counts.fused["convert_from_uint4"]) == ("mxfp4" not in name)


@opt_in
@pytest.mark.codegen
@pytest.mark.parametrize("name", ["gptq_ordered", "mxfp4"])
def test_generated_code(name, tmp_path):
    model, expanded = load(tmp_path, name, "cpu")
    inputs = batch([9])
    assert_same_generation(generate(compiled(model), inputs, 4), generate(expanded, inputs, 4))


@pytest.mark.lazy
@pytest.mark.parametrize(
    "name", ["mxfp4", *(pytest.param(n, marks=opt_in) for n in ("awq", "modelopt"))]
)
def test_lazy_mode(name, tmp_path):
    model, expanded = load(tmp_path, name, "hpu", torch.bfloat16)
    assert error(compiled(model), expanded, "hpu") < (0.1 if name == "modelopt" else 0.02)


@pytest.fixture
def release_1_24_2(monkeypatch):
    name = "mixture_of_experts.int4_fused_weights"
    if name in ops.schemas():
        yield
        return
    newer = machine.current()._replace(release="1.24.2")
    monkeypatch.setattr(machine, "current", lambda: newer)
    ops.define(ops.schemas()[name])
    torch.ops.hpu_emulator.serve(name)
    yield
    ops.undefine(name)
    vars(torch.ops.hpu.mixture_of_experts).pop("int4_fused_weights", None)


def overloads_that_ran(monkeypatch):
    """Each call's arguments, apart from those of a self-check, which has 10 tokens."""
    calls, kernel = [], ops.KERNELS["mixture_of_experts"]

    def run(call):
        calls.extend([call] * (len(call.hidden_states) != 10))
        return kernel.run(call)

    monkeypatch.setitem(ops.KERNELS, "mixture_of_experts", kernel._replace(run=run))
    return calls


@pytest.mark.emulator
@pytest.mark.usefixtures("release_1_24_2")
@pytest.mark.parametrize(
    "name", sample(["mxfp4", "compressed_mxfp4", "w4a16", "gptq"], emulator=["mxfp4", "w4a16"])
)
def test_experts_reach_the_kernel_packed(name, tmp_path, monkeypatch):
    model, expanded = load(tmp_path, name, "hpu", torch.bfloat16)
    calls = overloads_that_ran(monkeypatch)
    assert error(compiled(model), expanded, "hpu") < 0.02
    assert [call.w3[0].dtype for call in calls] == [
        torch.uint8 if "mx" in name else torch.int32
    ] * 2


@opt_in
@pytest.mark.emulator
def test_experts_with_an_activation_order_are_refused_by_the_kernel(tmp_path, release_1_24_2):
    model, expanded = load(tmp_path, "gptq_ordered", "hpu", torch.bfloat16)
    with gaudi_compile.record() as report:
        assert error(compiled(model), expanded, "hpu") < 0.02
    (left,) = report.to_dict()["graphs"][1]["without_kernel"]
    assert "takes no activation order" in left["reason"]


@pytest.mark.emulator
def test_channel_scales_reach_the_fp8_kernels_with_no_config(tmp_path, monkeypatch):
    model, expanded = load(tmp_path, "fp8_dynamic", "hpu", torch.bfloat16)
    calls, fast = overloads_that_ran(monkeypatch), compiled(model)
    assert error(fast, expanded, "hpu", rows=4, length=40) < 0.08
    assert [call.w3[0].dtype for call in calls] == [published.FP8] * 2
    with emulator.count() as counts:
        logits(fast, "hpu", rows=4, length=40)
    assert counts.fused["fp8_gemm_v2"] == 2 * 4


@pytest.mark.parametrize(
    "name", sample(["modelopt_beside", "fp8_static"], ["modelopt_beside"], ["modelopt_beside"])
)
def test_a_checkpoints_own_scales_are_used(name, device, tmp_path):
    model, expanded = load(tmp_path, name, device)
    fast, has_cache = compiled(model), name == "modelopt_beside"
    with gaudi_compile.record() as report, counted(device) as counts:
        assert 1e-3 < error(fast, expanded, device) < 0.1
    assert_all_fused(report.to_dict(), fp8_linear=4, fp8_moe=1, fp8_kv=2 * has_cache)
    factor = 1 if model.model.layers[0].self_attn.q_proj.weight.fp8_max == 448 else 2
    if has_cache:
        layer = logits(fast, device)[1].layers[0]
        scales = [entry.scale.item() / factor for entry in (layer.keys, layer.values)]
        assert scales == [published.KEY_SCALE, published.VALUE_SCALE]
        (left,) = report.to_dict()["graphs"][0]["high_precision"]
        assert "no scale for its queries" in left["reason"]
    if counts:
        assert not counts.device_scales["fp8_gemm_v2"]


@opt_in
def test_an_input_scale_that_is_too_small_clips(device, tmp_path):
    def edit(tensors):
        tensors["model.layers.0.mlp.down_proj.input_scale"] /= 2**14

    published.write(one_layer(), tmp_path, "fp8_static", edit)
    model, expanded = (gaudi_compile.from_pretrained(f) for f in (tmp_path, tmp_path / "expanded"))
    assert error(compiled(model.to(device)), expanded.to(device), device) > 0.2


@opt_in
def test_attention_is_in_fp8_if_queries_have_a_scale(device, tmp_path):
    model, expanded = load(tmp_path, "fp8_attention", device, family="llama")
    with gaudi_compile.record() as report:
        assert error(compiled(model), expanded, device) < 0.1
        generate(compiled(model), batch([7, 3], device), 3)
    assert_all_fused(report.to_dict(), fp8_linear=0, fp8_kv=2, fp8_attention=1)


@opt_in
def test_a_config_leaves_four_bits_alone(device, tmp_path):
    model, expanded = load(tmp_path, "awq", device)
    config = {"scale_method": "unit_scale", "blocklist": {"names": ["lm_head"]}}
    with gaudi_compile.record() as report:
        assert error(compiled(model, quant_config=config), expanded, device) < 0.1
    assert_all_fused(report.to_dict(), fp8_linear=0, fp8_kv=2, packed_moe=1, unpack=4)


@pytest.mark.emulator
@torch.no_grad()
def test_another_loaders_values_beyond_a_gaudi2s_range_are_an_error():
    def layer(peak):
        linear = torch.nn.Linear(8, 8, bias=False)
        linear.weight = Parameter(torch.full((8, 8), peak).to(published.FP8).to("hpu"), False)
        return linear

    @gaudi_compile.compile
    def run(layer, x):
        return x @ layer.weight.to(x.dtype)

    x = torch.ones(2, 8, device="hpu")
    assert run(layer(-240.0), x).cpu().unique().tolist() == [-8 * 240]
    if machine.current().chip == "gaudi2":
        with pytest.raises(GaudiCompileError, match=r"up to 256.*gaudi_compile\.from_pretrained"):
            run(layer(-256.0), x)


@pytest.mark.parametrize("name", sample(published.FORMATS, cpu=["modelopt"], emulator=["awq"]))
def test_lora_trains_over_packed_weights(name, device, tmp_path):
    model, expanded = (
        (torch.manual_seed(0), with_lora(each.train(), target_modules=["q_proj", "o_proj"]))[1]
        for each in load(tmp_path, name, device)
    )
    inputs, saved = labelled([9, 5], device), []
    with (
        gaudi_compile.record() as report,
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        ours = step(compiled(model), inputs)
    assert_close(ours, step(expanded, inputs))
    assert_all_fused(report.to_dict())
    down = model.get_parameter("base_model.model.model.layers.0.mlp.experts.down_proj")
    assert not [
        x
        for x in saved
        if (x.numel(), x.dtype) == (down.numel(), down.dtype)
        and x.ndim == 3
        and len(x) == len(down)
    ]
