"""Each published layout, through ``from_pretrained`` and ``save_pretrained``."""

import copy
import json
import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import gaudi_compile
from gaudi_compile import ConfigError, GaudiCompileWarning
from gaudi_compile.quant.checkpoint import schemes
from gaudi_compile.quant.checkpoint.contents import Contents
from gaudi_compile.quant.checkpoint.files import entries_in
from gaudi_compile.quant.wrapper import PackedTensor, bytes_held

import published
import zoo
from helpers import assert_close, batch, needs_transformers, one_layer

SAMPLES = Path(__file__).parent / "samples"
UP = "model.layers.0.mlp.up_proj"


def model_for(name, dtype=torch.float32):
    return one_layer(family="gpt_oss" if name == "mxfp4" else "mixtral", intermediate_size=96).to(
        dtype
    )


def packed(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, PackedTensor)}


def assert_same_weights(model, other, tolerance=0.0):
    assert type(model) is type(other)
    for (name, ours), theirs in zip(
        model.state_dict().items(), other.state_dict().values(), strict=True
    ):
        torch.testing.assert_close(ours * 1, theirs * 1, rtol=tolerance, atol=0, msg=name)


@pytest.mark.parametrize("name", published.FORMATS)
def test_it_stays_packed_and_is_saved_as_it_came(name, tmp_path):
    folder = published.write(model_for(name), tmp_path, name)
    model, info = gaudi_compile.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert len(packed(model)) == (2 if name == "mxfp4" else 6)
    assert_same_weights(model, AutoModelForCausalLM.from_pretrained(folder / "expanded"))
    original = load_file(folder / "model.safetensors")
    assert sum(map(bytes_held, model.parameters())) <= 1.1 * sum(map(bytes_held, original.values()))

    copy.deepcopy(model).save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    assert saved.keys() == original.keys()
    for key, tensor in original.items():
        assert saved[key].dtype == tensor.dtype, key
        assert saved[key].float().flatten().equal(tensor.float().flatten()), key
    again = gaudi_compile.from_pretrained(tmp_path / "saved")
    assert packed(again) == packed(model)
    assert_same_weights(again, model)


@pytest.mark.parametrize("name", ["gptq", "gptq_ordered", "awq", "modelopt", "modelopt_blocks"])
def test_a_layer_that_its_own_library_packed(name):
    """See samples/README.md."""
    config = json.loads((SAMPLES / "configs.json").read_text())[name]
    entries = entries_in([SAMPLES / f"{name}.safetensors"])
    expected = entries.pop("expanded").read()
    ((_, weight),) = Contents(entries, schemes.read(config, name)).tensors()
    torch.testing.assert_close(weight * 1, expected.float(), rtol=2**-10, atol=0)


@needs_transformers("5.27", "stock transformers cannot expand these")
@pytest.mark.parametrize(
    "name", ["w4a16", "w4a16_zeros", "compressed_mxfp4", "fp8_dynamic", "fp8_static", "mxfp4"]
)
def test_it_agrees_with_the_formats_own_library(name, tmp_path):
    model = model_for(name) if name == "mxfp4" else one_layer(intermediate_size=96)
    folder = published.write(model.bfloat16(), tmp_path, name)
    kind = transformers.Mxfp4Config if name == "mxfp4" else transformers.CompressedTensorsConfig
    stock = AutoModelForCausalLM.from_pretrained(folder, quantization_config=kind(dequantize=True))
    assert_same_weights(gaudi_compile.from_pretrained(folder), stock, tolerance=2**-7)


def test_gpt2s_layers_are_turned_round(tmp_path):
    folder = published.write(zoo.tiny("gpt2"), tmp_path, "gptq")
    model = gaudi_compile.from_pretrained(folder)
    assert len(packed(model)) == 8
    assert_same_weights(model, AutoModelForCausalLM.from_pretrained(folder / "expanded"))
    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    assert_same_weights(gaudi_compile.from_pretrained(tmp_path / "saved"), model)


def llava():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=1, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=one_layer().config, image_token_index=255,
        vision_feature_layer=-1,
    )  # fmt: skip
    return transformers.LlavaForConditionalGeneration(config)


@torch.no_grad()
def test_a_vision_language_model(tmp_path):
    folder = published.write(llava(), tmp_path, "awq")
    model, stock = (gaudi_compile.from_pretrained(each) for each in (folder, folder / "expanded"))
    assert type(model) is transformers.LlavaForConditionalGeneration
    assert any("vision_tower" in name for name in packed(model))
    ids, pixels = torch.tensor([[3, 255, 255, 255, 255, 4]]), torch.randn(1, 3, 8, 8)
    assert_close(*(each(ids, pixel_values=pixels).logits for each in (model, stock)))
    model.save_pretrained(tmp_path / "saved")
    assert_same_weights(gaudi_compile.from_pretrained(tmp_path / "saved"), model)


def test_the_class_is_the_checkpoints_own_or_the_one_that_is_asked_for(tmp_path):
    scorer = transformers.LlamaForSequenceClassification(one_layer().config)
    folder = published.write(scorer, tmp_path, "w4a16")
    assert type(gaudi_compile.from_pretrained(folder)) is type(scorer)
    bare = gaudi_compile.from_pretrained(folder, model_class=transformers.AutoModel)
    assert type(bare) is transformers.LlamaModel and len(packed(bare)) == 7


@pytest.mark.emulator
@pytest.mark.parametrize("name", ["expanded", "fp8_static", "gptq"])
def test_device_map(name, tmp_path):
    folder = published.write(one_layer(), tmp_path, name.replace("expanded", "awq"))
    folder = folder / name if name == "expanded" else folder
    model, ids = gaudi_compile.from_pretrained(folder, device_map="hpu"), batch([5])["input_ids"]
    assert {weight.device.type for weight in model.parameters()} == {"hpu"}
    with torch.no_grad():
        assert_close(
            model(ids.to("hpu")).logits.cpu(), gaudi_compile.from_pretrained(folder)(ids)[0]
        )


_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ("gptq", {"quant_method": "made_up_tomorrow"}, "'made_up_tomorrow'"),
        ("gptq", {"bits": 3}, "GPTQ in 3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ as 'marlin'"),
        ("awq", {"version": "gemv"}, "AWQ as 'gemv'"),
        ("modelopt", {"quant_algo": "NVFP4"}, "ModelOpt's 'NVFP4'"),
        ("modelopt_beside", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "'W4A8_AWQ'"),
        ("w4a16", {"config_groups": {"a": {"weights": _NVFP4}}}, "NVFP4"),
        ("w4a16", {"config_groups": {"a": {"weights": {"num_bits": 8, "type": "int"}}}}, "int8"),
        ("w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "with transforms"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
    ],
)
def test_an_unknown_format_is_refused_by_name(tmp_path, name, settings, named):
    with pytest.raises(ConfigError, match=f"{named} is not a format that"):
        gaudi_compile.from_pretrained(published.write(one_layer(), tmp_path, name, **settings))


def test_scales_are_never_dropped_for_want_of_a_config(tmp_path):
    published.write(one_layer(), tmp_path, "modelopt_beside")
    (tmp_path / "hf_quant_config.json").unlink()
    with pytest.raises(ConfigError, match=r"down_proj\.weight_scale, is not a format"):
        gaudi_compile.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("gptq", "qzeros", None, "qzeros is missing"),
        ("gptq", "g_idx", lambda x: x + 1, "g_idx names a group outside"),
        ("gptq", "scales", lambda x: x * torch.nan, "scales holds NaN"),
        ("gptq", "qzeros", lambda x: x[:, :-1], "qzeros has the shape"),
        ("awq", "qweight", lambda x: x.short(), "qweight is I16, and must be I32"),
        ("w4a16", "weight_shape", lambda x: x // 2, "weight_shape does not say"),
        ("w4a16_zeros", "weight_zero_point", None, "weight_zero_point is missing"),
        ("modelopt", "input_scale", lambda x: x * 0, "input_scale holds 0.0"),
        ("modelopt", "weight", lambda x: x.to(torch.float8_e5m2), "F8_E5M2"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, key, change, message):
    def edit(tensors):
        old = tensors.pop(f"{UP}.{key}")
        tensors |= {f"{UP}.{key}": change(old).contiguous()} if change else {}

    with pytest.raises(ConfigError, match=f"{UP}.*{message}"):
        gaudi_compile.from_pretrained(published.write(one_layer(), tmp_path, name, edit))


def test_a_weight_that_finds_no_place_is_an_error(tmp_path):
    folder = published.write(one_layer(), tmp_path, "awq")
    tensors = load_file(folder / "model.safetensors")
    renamed = {key.replace("up_proj", "upward"): x.clone() for key, x in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=r"no place for .*upward\.weight"):
        gaudi_compile.from_pretrained(folder)


def test_a_weight_that_its_format_cannot_follow_is_expanded_with_a_warning(tmp_path):
    def edit(tensors):  # one expert of the stack is not packed
        stem = "model.layers.0.block_sparse_moe.experts.1.w2."
        for key in [key for key in tensors if key.startswith(stem)]:
            del tensors[key]
        tensors[stem + "weight"] = torch.zeros(64, 96)

    folder = published.write(model_for("awq"), tmp_path, "awq", edit)
    with pytest.warns(GaudiCompileWarning, match=r"experts\.down_proj is expanded"):
        assert len(packed(gaudi_compile.from_pretrained(folder))) == 5


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.emulator
def test_the_card_is_never_asked_for_the_expanded_size(tmp_path):
    class Largest(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and result.device.type == "hpu":
                self.size = max(self.size, result.nbytes)
            return result

    folder = published.write(model_for("mxfp4"), tmp_path, "mxfp4")
    with Largest() as largest:
        model = gaudi_compile.from_pretrained(folder, device_map="hpu")
    assert largest.size <= max(map(bytes_held, model.parameters()))


def test_awq_that_scales_an_activation_is_refused(tmp_path):
    def edit(tensors):
        tensors["model.layers.0.mlp.act.scales"] = torch.ones(96)

    with pytest.raises(ConfigError, match=r"act\.scales .* is not a format"):
        gaudi_compile.from_pretrained(published.write(one_layer(), tmp_path, "awq", edit))


def test_scales_that_are_not_used_are_still_saved_and_parameters_are_no_scales(tmp_path):
    own, unused = "model.layers.0.altup.correct_output_scale", "model.layers.0.self_attn.k_scale"
    more = {own: torch.ones(3), unused: torch.ones(1)}
    folder = published.write(one_layer(), tmp_path, "w4a16", lambda tensors: tensors.update(more))
    model, info = gaudi_compile.from_pretrained(folder, output_loading_info=True)
    assert set(info["unexpected_keys"]) == {own}
    model.save_pretrained(tmp_path / "saved")
    assert unused in load_file(tmp_path / "saved/model.safetensors")


@torch.no_grad()
def test_an_adapters_folder_loads_onto_its_packed_base(tmp_path):
    folder = published.write(one_layer(), tmp_path, "modelopt")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "expanded"), config)
    config.base_model_name_or_path = str(folder)
    stock.save_pretrained(tmp_path / "adapter")
    model, ids = gaudi_compile.from_pretrained(tmp_path / "adapter"), batch([6])["input_ids"]
    assert len(packed(model)) == 7
    assert_close(model(ids).logits, stock(ids).logits)


@needs_transformers("5.27", "stock transformers cannot expand these")
@pytest.mark.parametrize("name", ["fp8_static", "modelopt"])
def test_a_checkpoint_that_is_partly_requantized_is_saved_whole(tmp_path, name):
    config = {"scale_method": "unit_scale", "blocklist": {"names": ["down_proj", "lm_head"]}}
    folder = published.write(one_layer(), tmp_path, name)
    model = gaudi_compile.from_pretrained(folder, quant_config=config)
    model.save_pretrained(tmp_path / "saved")
    assert packed(gaudi_compile.from_pretrained(tmp_path / "saved")) == packed(model)
    expanding = transformers.CompressedTensorsConfig(dequantize=True)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", quantization_config=expanding)
    assert_same_weights(model, stock, tolerance=1e-6)


def test_a_users_own_files_and_a_state_dict_are_left_alone(tmp_path):
    model, folder = one_layer(), tmp_path / "expanded"
    loaded = gaudi_compile.from_pretrained(published.write(model, tmp_path, "awq"))
    (folder / "quant_config.json").write_text('{"mode": "QUANTIZE"}')
    assert not packed(gaudi_compile.from_pretrained(folder))
    loaded.save_pretrained(folder)
    assert (folder / "quant_config.json").exists()
    given = {"config": model.config, "state_dict": model.state_dict(), "model_class": type(model)}
    assert_same_weights(gaudi_compile.from_pretrained(None, **given), model)


def test_a_type_that_transformers_lacks(tmp_path):
    folder = published.write(one_layer(family="qwen3_moe"), tmp_path, "fp8_dynamic")
    edit_config(folder, model_type="kimi_k9", auto_map={"AutoModelForCausalLM": "own.Model"})
    model = gaudi_compile.from_pretrained(folder, trust_remote_code=True)
    assert_same_weights(model, AutoModelForCausalLM.from_pretrained(folder / "expanded"))
    edit_config(folder, architectures=["OwnForCausalLM"])
    with pytest.raises(ConfigError, match="no class for 'kimi_k9'"):
        gaudi_compile.from_pretrained(folder, trust_remote_code=True)


def test_llama4s_experts_are_stacked_and_saved_one_by_one(tmp_path):
    expected = {}

    def edit(tensors):
        for key in [key for key in tensors if key.endswith("experts.gate_up_proj")]:
            block = key.removesuffix("gate_up_proj")
            stacks = *tensors.pop(key).chunk(2, 2), tensors.pop(f"{block}down_proj")
            for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
                for number, matrix in enumerate(stack.mT.contiguous()):
                    parts, values = published.fp8(
                        f"{block}{number}.{name}_proj.weight", matrix, True
                    )
                    tensors |= parts
                    expected[name] = values.T

    folder = published.write(zoo.tiny("llama4_text"), tmp_path, "fp8_dynamic", edit)
    model = gaudi_compile.from_pretrained(folder)
    experts = model.model.layers[-1].feed_forward.experts
    assert isinstance(experts.gate_up_proj, PackedTensor)
    assert torch.equal(experts.gate_up_proj[-1], torch.cat([expected["gate"], expected["up"]], 1))
    assert torch.equal(experts.down_proj[-1], expected["down"])
    model.save_pretrained(tmp_path / "saved")
    saved, original = (
        load_file(each / "model.safetensors") for each in (tmp_path / "saved", folder)
    )
    assert saved.keys() == original.keys()
    assert_same_weights(gaudi_compile.from_pretrained(tmp_path / "saved"), model)


def test_a_save_that_is_interrupted_in_place_keeps_the_new_files(tmp_path, monkeypatch):
    folder = published.write(one_layer(), tmp_path, "awq")
    model, replace = gaudi_compile.from_pretrained(folder), os.replace

    def failing(source, target):
        if Path(target).parent == folder:
            raise OSError("the disk is gone")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(ConfigError, match=r"move the rest of it out of .*\.partial"):
        model.save_pretrained(folder)
    assert_same_weights(gaudi_compile.from_pretrained(folder / ".partial"), model)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("survived", range(5))
def test_a_killed_save_leaves_the_old_checkpoint_or_none(tmp_path, monkeypatch, survived):
    model = gaudi_compile.from_pretrained(published.write(one_layer(), tmp_path / "new", "awq"))
    folder, moves = published.write(one_layer(intermediate_size=32), tmp_path / "old", "gptq"), []
    replace, old = os.replace, gaudi_compile.from_pretrained(folder)

    def until_killed(source, target):
        moves.append(target)
        if len(moves) > survived:
            raise Killed
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "replace", until_killed)
        patch.setattr("shutil.rmtree", lambda *args, **kwargs: None)  # a kill cleans nothing up
        model.save_pretrained(folder, max_shard_size="100KB")
    if (folder / "config.json").exists():
        assert_same_weights(gaudi_compile.from_pretrained(folder), old)
    else:
        with pytest.raises((OSError, ValueError)):
            AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(folder)
    assert_same_weights(gaudi_compile.from_pretrained(folder), model)
    assert not [*folder.glob("*-of-*"), *folder.glob(".*")]
