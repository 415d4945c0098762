"""Writes the samples. Install the libraries with ``pip install --no-deps``."""

import importlib
import importlib.util
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

HERE, CONFIGS = Path(__file__).parent, {}
OUT, IN, GROUP = 32, 128, 32


def module(name):
    """Without running the packages above it, which import all that the library depends on."""
    parts = name.split(".")
    for end in range(1 + name.startswith("modelopt"), len(parts)):
        spec = importlib.util.find_spec(".".join(parts[:end]))
        sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    return importlib.import_module(name)


def save(name, config, expanded, **tensors):
    named = {f"layer.{key}": x.contiguous() for key, x in tensors.items() if x is not None}
    save_file({**named, "expanded": expanded.contiguous()}, HERE / f"{name}.safetensors")
    CONFIGS[name] = config


def on_the_grid(groups):
    scales, zeros = (
        (torch.rand(OUT, IN // GROUP) / 50 + 0.01).half(),
        torch.randint(1, 16, (OUT, 4)),
    )
    layer = torch.nn.Linear(IN, OUT, bias=False, dtype=torch.float16)
    layer.weight.data = (torch.randint(16, (OUT, IN)) - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


torch.manual_seed(0)
runs = torch.arange(IN) // GROUP
for name, groups in (("gptq", runs), ("gptq_ordered", runs[torch.randperm(IN)])):
    packed = module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        4, GROUP, IN, OUT, False
    )
    packed.pack(*on_the_grid(groups), groups.int())
    config = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": GROUP,
        "desc_act": groups is not runs,
    }
    save(name, config, packed(torch.eye(IN).half()).T, **packed.state_dict())

layer, scales, zeros = on_the_grid(runs)
packed = module("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
    layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
)
unpack = module("awq.utils.packing_utils").dequantize_gemm
config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
save(
    "awq",
    config,
    unpack(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).T,
    **packed.state_dict(),
)

fp8 = module("modelopt.torch.quantization.qtensor.fp8_tensor").FP8QTensor
for name, algorithm, sizes, blocks in (
    ("modelopt", "FP8", (OUT, IN), None),
    ("modelopt_blocks", "FP8_PB_WO", (256, 128), {-1: 128, -2: 128}),
):
    held, scale = fp8.quantize(torch.randn(sizes), block_sizes=blocks)
    expanded = held.dequantize(scale=scale, block_sizes=blocks).half()
    config = {"quant_method": "modelopt", "quant_algo": algorithm}
    save(name, config, expanded, weight=held._quantized_data, weight_scale=scale)
(HERE / "configs.json").write_text(json.dumps(CONFIGS, indent=1) + "\n")
