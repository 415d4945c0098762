"""Writes a small model in each published layout, with none of the product's code.

``write(model, folder, name)`` also puts a plain checkpoint of the same values in ``expanded``.
"""

import functools
import json
import re

import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
INPUT_SCALE, KEY_SCALE, VALUE_SCALE, QUERY_SCALE = 0.03125, 0.0625, 0.046875, 0.125


def words(codes, order=range(8)):
    """Eight codes of the last axis in each int32; nibble n holds code ``order[n]``."""
    eights = codes.long().unflatten(-1, (-1, 8))
    total = sum(eights[..., source] << 4 * nibble for nibble, source in enumerate(order))
    return total.int()


def _int4(weight, size, symmetric, ordered=False, dtype=torch.float16):
    """Codes, scales, zeros, each input's group, and the values."""
    width = weight.shape[1]
    group = torch.arange(width) // size
    if ordered:
        group = group[torch.randperm(width)]
    parts = [weight.float()[:, group == number] for number in range(int(group.max()) + 1)]
    low, high = (torch.stack([f(part, 1) for part in parts], 1) for f in (torch.amin, torch.amax))
    scale = (torch.maximum(-low, high) / 7 if symmetric else (high - low) / 14).to(dtype)
    zeros = torch.full_like(low, 8) if symmetric else (-low / scale).round().clamp(1, 15)
    codes = ((weight / scale[:, group]).round() + zeros[:, group]).clamp(0, 15)
    return codes, scale, zeros, group.int(), (codes - zeros[:, group]) * scale[:, group].float()


def gptq(key, weight, size=32, ordered=False, offset=1):
    codes, scale, zeros, group, values = _int4(weight, size, False, ordered)
    parts = {"qweight": words(codes).T, "qzeros": words(zeros.T - offset), "scales": scale.T}
    return _beside(key, {**parts, "g_idx": group}), values


def awq(key, weight):
    codes, scale, zeros, _, values = _int4(weight, 32, False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    parts = {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scale.T}
    return _beside(key, parts), values


def w4a16(key, weight, symmetric=True):
    codes, scale, zeros, _, values = _int4(weight, 32, symmetric, dtype=torch.bfloat16)
    parts = {"weight_packed": words(codes), "weight_scale": scale}
    parts |= {"weight_shape": torch.tensor(weight.shape)}
    return _beside(
        key, parts if symmetric else parts | {"weight_zero_point": words(zeros.T).T}
    ), values


def _mxfp4(weight):
    blocks = weight.float().unflatten(-1, (-1, 32))
    exponent = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((blocks / 2**exponent)[..., None] - E2M1).abs().argmin(-1)
    pairs = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return pairs, (exponent[..., 0] + 127).to(torch.uint8), (E2M1[codes] * 2**exponent).flatten(-2)


def gpt_oss(key, weight):
    pairs, scales, values = _mxfp4(weight.mT)
    return {f"{key}_blocks": pairs, f"{key}_scales": scales}, values.mT


def compressed_mxfp4(key, weight):
    pairs, scales, values = _mxfp4(weight)
    return {f"{key}_packed": pairs.flatten(1), f"{key}_scale": scales}, values


def fp8(key, weight, per_channel, static=False, cache=None, single=(1,)):
    peak = weight.float().abs().amax(1 if per_channel else (0, 1), keepdim=True)
    data = (weight / (peak / 448)).clamp(-448, 448).to(FP8)
    parts = {
        "weight": data,
        "weight_scale": peak / 448 if per_channel else (peak / 448).view(single),
    }
    parts |= {"input_scale": torch.full(single, INPUT_SCALE)} if static else {}
    parts = _beside(key, parts)
    for name, scale in (cache or {}).items() if ".k_proj." in key else ():
        parts[key.replace("k_proj.weight", name)] = torch.full(single, scale)
    return parts, data.float() * (peak / 448)


def _beside(key, parts):
    return {key.removesuffix("weight") + name: part for name, part in parts.items()}


def _compressed(form, weights, inputs=None, **others):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {**group, "input_activations": inputs}},
        "ignore": ["lm_head", "re:.*gate$"],
        **others,
    }


_FP8 = {"num_bits": 8, "type": "float"}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
_FP4 = {**_INT4, "type": "float", "scale_dtype": "torch.uint8"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
_STATIC = {**_FP8, "strategy": "tensor", "dynamic": False}
_CACHE = {"k_scale": KEY_SCALE, "v_scale": VALUE_SCALE}
_MODELOPT = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
_modelopt = functools.partial(
    fp8, per_channel=False, static=True, single=(),
    cache={"k_proj.k_scale": KEY_SCALE, "v_proj.v_scale": VALUE_SCALE},
)  # fmt: skip
FORMATS = {
    "gptq": (gptq, _GPTQ),
    "gptq_ordered": (functools.partial(gptq, ordered=True), {**_GPTQ, "desc_act": True}),
    "gptq_v2_ragged": (
        functools.partial(gptq, size=40, offset=0),
        {**_GPTQ, "group_size": 40, "checkpoint_format": "gptq_v2"},
    ),
    "gptq_by_channel": (functools.partial(gptq, size=1024), {**_GPTQ, "group_size": -1}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
    "w4a16": (w4a16, _compressed("pack-quantized", _INT4)),
    "w4a16_zeros": (
        functools.partial(w4a16, symmetric=False),
        _compressed("pack-quantized", {**_INT4, "symmetric": False}),
    ),
    "compressed_mxfp4": (compressed_mxfp4, _compressed("mxfp4-pack-quantized", _FP4)),
    "mxfp4": (gpt_oss, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
    "fp8_dynamic": (
        functools.partial(fp8, per_channel=True),
        _compressed(
            "float-quantized",
            {**_FP8, "strategy": "channel"},
            {**_FP8, "strategy": "token", "dynamic": True},
        ),
    ),
    "fp8_static": (
        functools.partial(fp8, per_channel=False, static=True),
        _compressed("float-quantized", _STATIC, _STATIC),
    ),
    "fp8_attention": (
        functools.partial(fp8, per_channel=True, cache={**_CACHE, "q_scale": QUERY_SCALE}),
        _compressed("float-quantized", {**_FP8, "strategy": "channel"}, kv_cache_scheme=_STATIC),
    ),
    "modelopt": (_modelopt, {"quant_method": "modelopt", **_MODELOPT}),
    "modelopt_beside": (_modelopt, {"producer": {"name": "modelopt"}, "quantization": _MODELOPT}),
}


def _is_packed(key, tensor, name):
    if name == "mxfp4":
        return tensor.ndim == 3
    return tensor.ndim == 2 and re.search(r"(proj|\.w[123]|c_attn|c_fc)\.weight$", key)


def write(model, folder, name, edit=None, **settings):
    """``edit`` may change the dict of tensors, and ``settings`` change the quantization config."""
    pack, config = FORMATS[name]
    model.save_pretrained(folder / "expanded")
    tensors, expanded = {}, {}
    torch.manual_seed(0)
    for key, tensor in load_file(folder / "expanded/model.safetensors").items():
        parts, values = {key: tensor}, tensor
        if _is_packed(key, tensor, name):
            is_turned = ".c_" in key  # GPT-2's layers are packed as the linear ones they stand for
            parts, values = pack(key, tensor.T if is_turned else tensor)
            values = values.T if is_turned else values
        tensors |= {key: part.contiguous().clone() for key, part in parts.items()}
        expanded[key] = values.to(tensor.dtype).contiguous().clone()
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "expanded/model.safetensors").unlink()
    save_file(expanded, folder / "expanded/model.safetensors", {"format": "pt"})
    plain = json.loads((folder / "expanded/config.json").read_text())
    if name == "modelopt_beside":
        (folder / "hf_quant_config.json").write_text(json.dumps(config | settings))
    else:
        plain["quantization_config"] = config | settings
    (folder / "config.json").write_text(json.dumps(plain))
    return folder
