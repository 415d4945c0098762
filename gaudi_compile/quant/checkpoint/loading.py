"""Loads a checkpoint into the stock model classes without expanding its weights.

transformers is handed deferred tensors as a state dict, and its own code renames, stacks and shards
them. Each parameter is then read, laid out, perhaps converted to fp8, and moved to its device.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gaudi_compile.compat.patching import replaced
from gaudi_compile.distributed import shares
from gaudi_compile.errors import ConfigError
from gaudi_compile.quant import choice
from gaudi_compile.quant.checkpoint import classes, saving, schemes, turned
from gaudi_compile.quant.checkpoint.contents import Contents, packs_weights
from gaudi_compile.quant.checkpoint.converting import Converter
from gaudi_compile.quant.checkpoint.deferred import Deferred
from gaudi_compile.quant.checkpoint.files import MODELOPT_CONFIG, Name, Source, entries_in
from gaudi_compile.quant.checkpoint.schemes import Scheme
from gaudi_compile.quant.checkpoint.weights import Weight, weights_of
from gaudi_compile.quant.config import QuantConfig, load_config
from gaudi_compile.quant.settings import measurements_of
from gaudi_compile.quant.tensor import CHIP_OF, Fp8Tensor
from gaudi_compile.quant.wrapper import PackedTensor
from gaudi_compile.report.events import warn_once

_HUB_OPTIONS = (
    "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token",
)  # fmt: skip
_SIDE_CONFIGS = (MODELOPT_CONFIG, "quantize_config.json", "quant_config.json")


def from_pretrained(
    name: Name,
    *,
    model_class: type | None = None,
    quant_config: Name | Mapping[str, object] | QuantConfig | None = None,
    **kwargs: Any,
) -> Any:
    """As transformers' ``from_pretrained``, but packed weights stay packed.

    They must be in safetensors files, and always load into transformers' own class, never into
    code that comes with them.
    """
    base = _packed_base(name, kwargs)
    request = Request(base or name, model_class, {**kwargs, "revision": None} if base else kwargs)
    converter = converter_for(quant_config, present_chip())
    if converter and not request.scheme and (reason := request.why_not_ours()):
        warn_once(f"{name} is loaded whole, and is quantized only once compiled: {reason}")
        converter = None
    if kwargs.get("quantization_config") is not None or not (request.scheme or converter):
        model, info = request.load_as_stock()
    else:
        model, contents, info = request.load_deferred()
        make_weights(model, contents, converter)
    if base:
        model.load_adapter(name, adapter_kwargs=_hub_options(kwargs))
    return (model, info) if kwargs.get("output_loading_info") else model


def _hub_options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in _HUB_OPTIONS if kwargs.get(key) is not None}


def _packed_base(name: Name, kwargs: Mapping[str, Any]) -> str | None:
    """If ``name`` is only an adapter. transformers would load its base with its own loader."""
    source = Source(name, _hub_options(kwargs))
    adapter = None if source.find("config.json") else source.read_json("adapter_config.json")
    base = str((adapter or {}).get("base_model_name_or_path") or "")
    return base if base and Request(base, None, {**kwargs, "revision": None}).scheme else None


def present_chip() -> str:
    """That of this machine's card. The CPU counts as a Gaudi 3."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return CHIP_OF[found.type]() if found and found.type in CHIP_OF else "gaudi3"


def converter_for(
    given: Name | Mapping[str, object] | QuantConfig | None, chip: str
) -> Converter | None:
    source = os.environ.get(choice.VARIABLE) if given is None else given
    if not source:
        return None
    config = replace(source) if isinstance(source, QuantConfig) else load_config(source)
    if config.mode != "quantize":
        return None
    return Converter(config, chip, measurements_of(config))


def stored_scheme(source: Source, settings: Mapping[str, Any]) -> Scheme | None:
    """From the config, its text model's, or a file beside it."""
    for table in (settings, settings.get("text_config") or {}):
        for key in ("quantization_config", "compression_config"):
            if table.get(key):
                return schemes.read(table[key], f"{source.name}: {key}")
    for filename in _SIDE_CONFIGS:  # the last is also a name that people give an fp8 config
        if (side := source.read_json(filename)) and schemes.method_of(side) != schemes.UNNAMED:
            return schemes.read(side, f"{source.name}: {filename}")
    return None


def forget_scheme(config: Any) -> None:
    """Or transformers would unpack the weights itself."""
    for each in (config, config.get_text_config(decoder=True)):
        for key in vars(each).keys() & {"quantization_config", "compression_config"}:
            delattr(each, key)


class Request:
    def __init__(self, name: Name, model_class: type | None, kwargs: Mapping[str, Any]) -> None:
        from transformers import PreTrainedConfig

        self._options = {k: v for k, v in kwargs.items() if v is not None or k != "revision"}
        self._options["output_loading_info"], self.model_class = True, model_class
        hub = _hub_options(kwargs)
        self.source, self._config = Source(name, hub), kwargs.get("config") or name
        if isinstance(self._config, PreTrainedConfig):
            self.settings = self._config.to_dict()
        else:
            self.settings, _ = PreTrainedConfig.get_config_dict(self._config, **hub)
        if kwargs.get("distributed_config") and not kwargs.get("trust_remote_code"):
            _check_ranks(self._config, self.settings, kwargs["distributed_config"])
        is_placed = kwargs.get("distributed_config") or kwargs.get("device_map") is not None
        may_be_on_a_card = is_placed or torch.get_default_device().type != "cpu"
        # One that is moved there later asks that package again at each `train()`.
        if (may_be_on_a_card or hasattr(torch, "hpu")) and not kwargs.get("kernel_config"):
            self._options.setdefault("use_kernels", False)  # that package raises on an hpu model
        is_theirs = kwargs.get("quantization_config") is not None
        self.scheme = None if is_theirs else stored_scheme(self.source, self.settings)

    def why_not_ours(self) -> str | None:
        from transformers import CONFIG_MAPPING

        has_own_code = self._options.get("trust_remote_code") and self.settings.get("auto_map")
        if has_own_code or self.settings.get("model_type") not in CONFIG_MAPPING:
            return "it is not built from one of transformers' own classes"
        if not self.source.weight_files(self._options.get("variant")):
            return "it has no safetensors files"
        return None

    def load_as_stock(self) -> tuple[Any, dict[str, Any]]:
        stock: Any = self.model_class or classes.auto_class(self.settings)
        model, info = stock.from_pretrained(self.source.name, **self._options)
        if dropped := sorted(filter(packs_weights, info["unexpected_keys"])):
            schemes.refuse(f"{self.source.name}, which has tensors such as {dropped[0]},")
        return model, info

    def load_deferred(self) -> tuple[Any, Contents, dict[str, Any]]:
        """The model's matrices are still in their files, and are read at each use."""
        from transformers import GenerationConfig, PreTrainedConfig

        source, name = self.source, self.source.name
        dropped = *_HUB_OPTIONS, "config", "trust_remote_code", "code_revision", "name_or_path"
        options = {key: value for key, value in self._options.items() if key not in dropped}
        dtype, older = options.pop("dtype", None), options.pop("torch_dtype", None)
        files = source.weight_files(options.pop("variant", None))
        if not files:
            raise ConfigError(f"{name}: found neither model.safetensors nor an index of shards")
        contents = Contents(entries_in(files), self.scheme)
        if isinstance(self._config, PreTrainedConfig):
            config = copy.deepcopy(self._config)
        else:
            given = {"return_unused_kwargs": True, **source.hub}
            config, options = classes.config_reader(self.settings)(self._config, **given, **options)
            options = {key: value for key, value in options.items() if key not in dropped}
        vars(config).pop("model_type", None)  # its class's counts, where the file has another
        forget_scheme(config)
        if (dtype := dtype or older or "auto") == "auto":
            dtype = config.dtype or contents.dtype
        if options.get("device_map") in ("auto", "balanced", "balanced_low_0", "sequential"):
            # transformers would go by the expanded sizes, and a process has one card.
            options["device_map"] = torch.accelerator.current_accelerator(True) or "cpu"
        stock, config = classes.for_config(
            self.model_class or classes.auto_class(self.settings), config
        )
        if options.get("generation_config") is None and stock.can_generate():
            if source.find("generation_config.json"):
                options["generation_config"] = GenerationConfig.from_pretrained(name, **source.hub)
            else:
                options["generation_config"] = GenerationConfig.from_model_config(config)

        state = turned.state_for(stock, config, contents)
        with _without_reserving():
            model, info = stock.from_pretrained(
                None, config=config, state_dict=state, dtype=dtype, **options
            )
        unused = sorted(contents.packed.keys() & info["unexpected_keys"])
        if unused and info["missing_keys"]:
            raise ConfigError(
                f"{name}: {stock.__name__} has no place for {unused[0]}, and finds no "
                f"{min(info['missing_keys'])}; transformers cannot rename the one into the other"
            )
        model.name_or_path = model.config.name_or_path = os.fspath(name or "")
        return model, contents, info


def _without_reserving() -> AbstractContextManager[None]:
    """transformers first allocates the model's expanded size on a device, with no switch."""
    from transformers import modeling_utils

    if not hasattr(modeling_utils, "caching_allocator_warmup"):
        warn_once("transformers' caching_allocator_warmup has moved; loading may need more memory")
        return nullcontext()
    return replaced(modeling_utils, "caching_allocator_warmup", lambda *args, **kwargs: None)


def make_weights(model: nn.Module, contents: Contents, converter: Converter | None) -> None:
    """Only one weight is ever expanded, and only on the host."""
    origins, has_requantized = {}, False
    for weight in weights_of(model):
        if isinstance(deferred := weight.shard, Deferred):
            made = _made(weight, deferred, contents)
            converted = converter.convert(weight, made) if converter else made
            if converted is made and isinstance(made, PackedTensor):
                origins[weight.name] = contents.packed[deferred.keys[0]]
            is_mapped = converted is made  # and so would keep its file open
            has_requantized |= not is_mapped and isinstance(made, PackedTensor)
            if isinstance(converted, PackedTensor):
                converted = converted.laid_out(weight.is_transposed)
            else:
                converted = converted.contiguous()
            requires_grad = not isinstance(converted, PackedTensor) and deferred.requires_grad
            weight.replace(converted.to(deferred.device, copy=is_mapped), requires_grad)
            del made, converted
    saving.remember(model, saving.Origins(origins, contents.activation_scales(), has_requantized))


@torch.no_grad()
def _made(weight: Weight, deferred: Deferred, contents: Contents) -> torch.Tensor:
    made, keys = deferred.make(), deferred.keys
    if isinstance(made, Fp8Tensor):
        return made.used_as(contents.usage(keys, len(made) if made.ndim == 3 else 1))
    if not isinstance(made, PackedTensor) and not contents.packed.keys().isdisjoint(keys):
        warn_once(
            f"{weight.name} is expanded, since transformers rearranges or shards it in a way that "
            "its format cannot follow; other weights may be too",
            key="expanded at load",
        )
    return made


def _check_ranks(config: object, settings: dict[str, Any], given: object) -> None:
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    sizes = given if isinstance(given, Mapping) else vars(given)
    has_own_plan = any(isinstance(sizes.get(key), Mapping) for key in ("tp_plan", "ep_plan"))
    if has_own_plan or settings.get("model_type") not in CONFIG_MAPPING:
        return
    if not isinstance(config, PreTrainedConfig):
        config = CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings))
    shares.check(config, sizes.get("tp_size") or 1, sizes.get("ep_size") or 1)
