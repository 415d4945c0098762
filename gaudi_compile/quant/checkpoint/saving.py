"""``save_pretrained`` for a model with packed weights, on which transformers' own would fail.

Weights from a packed checkpoint are written in its layout. Those that were converted to fp8 are
written as compressed-tensors.
"""

from __future__ import annotations

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_compile.compat.distributed import is_dtensor, local
from gaudi_compile.errors import ConfigError
from gaudi_compile.quant import jsonfile
from gaudi_compile.quant.checkpoint import files, turned
from gaudi_compile.quant.checkpoint.contents import scales_of
from gaudi_compile.quant.checkpoint.deferred import Deferred
from gaudi_compile.quant.checkpoint.files import Name
from gaudi_compile.quant.checkpoint.layouts import Stored
from gaudi_compile.quant.checkpoint.schemes import FOR_GAUDI2
from gaudi_compile.quant.checkpoint.weights import Weight, is_conv1d, weights_of
from gaudi_compile.quant.four_bit import FourBitTensor
from gaudi_compile.quant.layout import Grid
from gaudi_compile.quant.release import ReleasedWeight
from gaudi_compile.quant.scales import FP8_MAX
from gaudi_compile.quant.tensor import Fp8Tensor, Usage
from gaudi_compile.quant.wrapper import PackedTensor
from gaudi_compile.report.events import warn_once

_ORIGINS = "_gaudi_compile_origins"  # an attribute of the model, so that a copy has it too
_SHARD_SIZE = "5GB"


@dataclass(frozen=True)
class Origins:
    """What a model was loaded from."""

    weights: Mapping[str, Stored]  # by a parameter's name: a weight that it was made of
    scales: Mapping[str, Tensor]  # of activations, by their names in the files
    has_requantized: bool = False  # so the checkpoint's config no longer describes it


def remember(model: nn.Module, origins: Origins) -> None:
    setattr(model, _ORIGINS, origins)
    _wrap_save_pretrained()


@functools.cache
def _wrap_save_pretrained() -> None:
    from transformers import PreTrainedModel

    stock = PreTrainedModel.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, save_directory: Name, *args: Any, **options: Any) -> object:
        saves_an_adapter = getattr(self, "_hf_peft_config_loaded", False)
        held = (local(parameter) for parameter in self.parameters())
        is_packed = any(type(x) is not ReleasedWeight and isinstance(x, PackedTensor) for x in held)
        if saves_an_adapter or not is_packed:
            return stock(self, save_directory, *args, **options)
        _save(self, Path(save_directory), *args, **options)
        return None

    PreTrainedModel.save_pretrained = save_pretrained


def _save(
    model: Any,
    folder: Path,
    is_main_process: bool = True,
    *,
    max_shard_size: int | str = _SHARD_SIZE,
    variant: str | None = None,
    **others: object,
) -> None:
    for option in ("state_dict", "push_to_hub", "distributed_checkpoint"):
        if others.get(option):
            raise ConfigError(f"save_pretrained does not take {option} for a packed model")
    if is_main_process:
        with files.staged(folder, variant) as staging:
            write(model, staging, max_shard_size, variant)


def in_files(model: nn.Module) -> dict[str, Tensor]:
    """The state under a checkpoint's names. Each is deferred, and keyed by its parameter."""
    from transformers.core_model_loading import revert_weight_conversion

    copies = {".".join(each) for weight in weights_of(model) for each in weight.holders[1:]}
    state = {}
    for name, tensor in model.state_dict().items():
        if name not in copies:
            make = functools.partial(_in_rows, tensor)
            state[name] = Deferred(make, (name,), tensor.shape, tensor.dtype)
    return revert_weight_conversion(model, state)


def _in_rows(tensor: Tensor) -> Tensor:
    is_linear = isinstance(tensor, FourBitTensor) and tensor.ndim == 2
    on_host = tensor.cpu() if is_linear else tensor
    return on_host.in_rows() if isinstance(on_host, FourBitTensor) else on_host


def beyond_compressed_tensors(model: nn.Module) -> set[str]:
    """The parameters whose scales stock transformers would drop: it pairs those of an ``nn.Linear``
    with its weight, and those of experts if the files have a matrix for each."""
    stacks = [x for x in in_files(model).values() if isinstance(x, Deferred) and x.ndim > 2]
    others = {weight.name for weight in weights_of(model) if is_conv1d(weight.module)}
    return others | {name for stack in stacks for name in stack.keys}


def write(
    model: Any, folder: Path, max_shard_size: int | str = _SHARD_SIZE, variant: str | None = None
) -> None:
    from transformers.utils.hub import convert_file_size_to_int

    if any(map(is_dtensor, model.parameters())):
        raise ConfigError("a packed model is saved from one process: load it without sharding")
    writer = _Writer(model)
    with torch.no_grad():
        files.write_weights(
            folder, writer.tensors(), convert_file_size_to_int(max_shard_size), variant
        )
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    if described := writer.quantization_config():
        config.quantization_config = described
        if described["quant_method"] == "modelopt":  # some of its readers look only here
            side = {"producer": {"name": "modelopt"}, "quantization": described}
            jsonfile.write(folder / files.MODELOPT_CONFIG, side)
    config.save_pretrained(folder)


class _Writer:
    def __init__(self, model: nn.Module) -> None:
        origins: Origins = getattr(model, _ORIGINS, Origins({}, {}))
        self._model, self._origins = model, {} if origins.has_requantized else origins.weights
        self._scales = dict(origins.scales) if self._origins else {}
        self._weights = {weight.name: weight for weight in weights_of(model)}
        self._packed = {
            name: weight.shard
            for name, weight in self._weights.items()
            if isinstance(weight.shard, PackedTensor)
        }
        self._scheme = next((stored.scheme for stored in self._origins.values()), None)
        self._plain: list[str] = []  # the modules of the files whose matrices are not packed
        self._groups: dict[tuple[bool, bool], list[str]] = defaultdict(list)
        converted = self._packed.keys() - self._origins.keys()
        if not all(isinstance(self._packed[name], Fp8Tensor) for name in converted):
            raise ConfigError("weights in four bits are saved only as from_pretrained loaded them")
        self._expanded = converted
        if not self._scheme:
            in_blocks = {name for name in converted if getattr(self._packed[name], "block", None)}
            self._expanded = converted & (beyond_compressed_tensors(model) | in_blocks)
        if self._expanded:
            warn_once(
                f"{len(self._expanded)} weights, such as {min(self._expanded)}, are saved "
                "expanded, since other loaders would drop their scales"
            )

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in in_files(self._model).items():
            name = tensor.keys[0] if isinstance(tensor, Deferred) else ""
            values = (tensor.make() if isinstance(tensor, Deferred) else tensor).cpu()
            stored = self._origins.get(name)
            if name in self._expanded or not isinstance(values, PackedTensor):
                self._note_plain(key, self._weights.get(name))
                yield key, values.dequantize() if isinstance(values, PackedTensor) else values
            elif stored and len(stored.shape) < values.ndim:
                for each, matrix in turned.one_by_one(key, values):
                    yield from self._parts(each, name, matrix)
            else:
                yield from self._parts(key, name, values)
        yield from self._scales.items()

    def _parts(self, key: str, name: str, values: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Of one weight in the files, which is all or some of the parameter ``name``."""
        whole = self._packed[name]
        if isinstance(whole, Fp8Tensor) and whole.usage:
            number = re.search(r"\.(\d+)\.[^.]+\.weight$", key)
            expert = int(number[1]) if number and values.ndim < whole.ndim else None
            method = self._scheme.method if self._scheme else ""
            self._scales |= scales_of(key, whole.usage, expert, method)
        if stored := self._origins.get(name):
            is_turned = isinstance(values, FourBitTensor) and values.is_turned and values.ndim == 2
            stem = key.removesuffix(stored.STEM_LACKS)
            for ending, part in stored.write(values.mT if is_turned else values):
                yield stem + ending, _own(part)
        else:
            assert isinstance(whole, Fp8Tensor) and isinstance(values, Fp8Tensor)
            yield from self._compressed(key, name, whole, values)

    def _note_plain(self, key: str, weight: Weight | None) -> None:
        """Loaders differ in whether they go by the model's names or by those in the files."""
        if weight and weight.shard.ndim >= 2 and not isinstance(weight.module, nn.Embedding):
            self._plain += [key.removesuffix(".weight"), weight.module_name]

    def _compressed(
        self, key: str, name: str, whole: Fp8Tensor, values: Fp8Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        per_channel = whole.scale.ndim > whole.ndim - 2
        is_static = bool((whole.usage or Usage()).inputs)
        modules = key.removesuffix(".weight"), self._weights[name].module_name
        self._groups[per_channel, is_static] += modules
        steps = 1 if per_channel else values.shape[0], values.shape[1]
        scale = Grid.of(values.qdata, values.scale, values.block).scale_at(steps)
        yield key, values.qdata
        yield f"{key}_scale", scale if per_channel else scale.reshape(1)

    def quantization_config(self) -> dict[str, object] | None:
        """Once the tensors are written."""
        limits = {x.fp8_max for x in self._packed.values() if isinstance(x, Fp8Tensor)}
        flavor = FOR_GAUDI2 if limits == {FP8_MAX["gaudi2"]} else {}
        if self._scheme:
            return {**self._scheme.config, **flavor}
        if not self._groups:
            return None
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
        groups = {}
        by_size = sorted(self._groups.items(), key=lambda item: -len(item[1]))
        for number, ((per_channel, is_static), modules) in enumerate(by_size):
            inputs = {"strategy": "tensor"} if is_static else {"strategy": "token", "dynamic": True}
            groups[f"group_{number}"] = {
                "targets": sorted(set(modules)) if number else ["Linear"],
                "weights": {**fp8, "strategy": "channel" if per_channel else "tensor"},
                "input_activations": {**fp8, **inputs},
            }
        tied = (module for weight in self._weights.values() for module, _ in weight.holders[1:])
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": sorted({*self._plain, *tied}),
            **flavor,
        }


def _own(part: Tensor) -> Tensor:
    """safetensors refuses tensors that overlap, as the scales of two halves of a weight may."""
    return part.clone() if part.is_floating_point() and part.dtype.itemsize > 1 else part
