import json

import pytest
import torch
from safetensors.torch import save_file


@pytest.fixture(autouse=True)
def _alone(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)


def _published_tensors(model):
    """The model's tensors as they are published, with three matrices for each expert."""
    for key, tensor in model.state_dict().items():
        prefix, _, leaf = key.rpartition(".")
        if tensor.ndim != 3:
            yield key, tensor
            continue
        names = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert, matrix in enumerate(tensor):
            for name, part in zip(names, matrix.chunk(len(names)), strict=True):
                yield f"{prefix}.{expert}.{name}.weight", part


def _quantize(weight, rows, columns):
    """Return the fp8 data, the scales and the values that they stand for."""
    weight = weight.float()
    data, restored = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty(-(-weight.shape[0] // rows), -(-weight.shape[1] // columns))
    for i in range(scales.shape[0]):
        for j in range(scales.shape[1]):
            at = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
            scales[i, j] = weight[at].abs().max() / 448
            data[at] = (weight[at] / scales[i, j]).clamp(-448, 448).to(data.dtype)
            restored[at] = data[at].float() * scales[i, j]
    return data, scales, restored


@pytest.fixture(scope="session")
def write_fp8_checkpoint():
    """``write(model, folder, scales, keep, edit)`` saves a model in DeepSeek-R1's layout.

    ``scales`` is a block size, "channel" or "tensor". Projections whose names contain one of
    ``keep`` stay as they are. ``edit`` may change the dict of tensors before it is saved.
    A checkpoint of the same values without fp8 goes to ``folder / "expanded"``.
    """

    def write(model, folder, scales=(128, 128), keep=(), edit=None):
        tensors, expanded = {}, {}
        for key, tensor in _published_tensors(model):
            tensors[key] = expanded[key] = tensor.clone()
            if tensor.ndim == 2 and "proj" in key and not any(part in key for part in keep):
                named = {"channel": (1, tensor.shape[1]), "tensor": tensor.shape}
                tensors[key], scale, restored = _quantize(tensor, *named.get(scales, scales))
                tensors[f"{key}_scale_inv"] = scale.squeeze() if scales == "tensor" else scale
                expanded[key] = restored.to(tensor.dtype)
        if edit:
            edit(tensors)

        model.config.save_pretrained(folder / "expanded")
        save_file(expanded, folder / "expanded" / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "expanded" / "config.json").read_text())
        config["quantization_config"] = {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "weight_block_size": None if isinstance(scales, str) else scales,
        }
        (folder / "config.json").write_text(json.dumps(config))
        # Alternating shards part most weights from their scales.
        shards = {
            key: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(tensors)
        }
        for shard in set(shards.values()):
            held = {key: tensors[key] for key in tensors if shards[key] == shard}
            save_file(held, folder / shard, {"format": "pt"})
        index = {"metadata": {}, "weight_map": shards}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder

    return write
