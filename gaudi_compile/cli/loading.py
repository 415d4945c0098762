"""Turns MODEL into a language model, or into a user's callable and its inputs."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import gaudi_compile
from gaudi_compile.cli import sharding, terminal
from gaudi_compile.cli.flags import Loading
from gaudi_compile.compat import fakes
from gaudi_compile.compat.distributed import local
from gaudi_compile.distributed.rank import is_first_rank
from gaudi_compile.errors import ConfigError, GaudiCompileError
from gaudi_compile.integrations import experts
from gaudi_compile.quant.checkpoint import blanks, classes
from gaudi_compile.quant.checkpoint.files import Source
from gaudi_compile.quant.checkpoint.loading import Request, converter_for, forget_scheme
from gaudi_compile.quant.choice import NO_FP8
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.wrapper import PackedTensor
from gaudi_compile.targets.machine import Machine


@dataclass(frozen=True)
class Function:
    """What ``file.py:function`` returned."""

    call: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_function(name: str) -> bool:
    return bool(re.search(r"\.py(:[^/]*)?$", name)) and not os.path.isdir(name)


def load_function(name: str, how: Loading, device: torch.device) -> Function:
    if how.ranks is not None:
        raise ConfigError("--ranks needs a model with a sharding plan, not file.py:function")
    if how.bf16:
        terminal.notice("--bf16 converts nothing: file.py:function chooses its own dtype")
    stem, _, attribute = name.rpartition(".py")
    path, attribute = Path(f"{stem}.py").expanduser(), attribute.removeprefix(":")
    if not path.is_file():
        raise ConfigError(f"there is no file {path}")
    if not attribute:
        raise ConfigError(f"name the function to call, as in {path}:build")
    spec: Any = importlib.util.spec_from_file_location("gaudi_compile_user_file", path.resolve())
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # as `python file.py` does
    with device:  # so that tensors which the callable closes over are there too
        spec.loader.exec_module(module)
        if not callable(getattr(module, attribute, None)):
            raise ConfigError(f"{path} has no function {attribute!r}")
        made = getattr(module, attribute)()
    if not (isinstance(made, tuple | list) and len(made) == 2 and callable(made[0])):
        raise ConfigError(f"{name} must return (callable, inputs), not {type(made).__name__}")
    call, inputs = made
    if isinstance(call, torch.nn.Module):
        _move(call, device)

    def move(value: Any) -> Any:
        if isinstance(value, tuple | list) and type(value) in (tuple, list):
            return type(value)(map(move, value))
        return value.to(device) if isinstance(value, torch.Tensor) else value

    if isinstance(inputs, Mapping):
        return Function(call, (), {key: move(value) for key, value in inputs.items()})
    return Function(
        call, move(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}
    )


def load_config(name: str, how: Loading) -> Any:
    from transformers import AutoConfig

    with explained(name):
        return AutoConfig.from_pretrained(name, **hub_settings(how))


def load_model(
    name: str,
    how: Loading,
    device: torch.device,
    quant_config: QuantConfig | None = None,
    strategy: str = "none",
    with_towers: bool = False,
) -> Any:
    """Only safetensors files are read, since the other format is a pickle.

    With a ``quant_config`` the weights become fp8 as they are read.
    """
    ranks, settings = sharding.count(how.ranks, has_weights=True), hub_settings(how)
    if ranks > 1:
        config = load_config(name, how)
        sharding.join(ranks, config, device)
        settings["distributed_config"] = sharding.distributed_config(config, ranks, strategy)
    settings["quant_config"] = quant_config or NO_FP8
    if with_towers:
        settings["model_class"] = classes.whole_class(load_config(name, how))
    with explained(name), terminal.working(f"loading {name}"):
        model = gaudi_compile.from_pretrained(
            name, dtype=how.dtype, use_safetensors=True, **settings
        )
        if ranks == 1:
            _move(model, device)
    return model.eval()


def load_blank(
    name: str,
    how: Loading,
    machine: Machine,
    quant_config: QuantConfig | None = None,
    with_towers: bool = False,
) -> Any:
    """As ``load_model``, but from the config alone, with fake tensors."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    ranks, config = sharding.count(how.ranks, has_weights=False), load_config(name, how)
    if ranks > 1:
        sharding.join(ranks, config, machine.device)
    with explained(name), terminal.working(f"loading {name}"):
        scheme = Request(name, None, {**hub_settings(how), "config": config}).scheme
        forget_scheme(config)
        is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or how.trust_remote_code
        is_whole = with_towers or config.is_encoder_decoder or not is_causal
        kind = classes.whole_class(config) if is_whole else classes.auto_class(vars(config))
        with torch.device("meta"):
            if hasattr(kind, "from_config"):
                model = kind.from_config(
                    config, dtype=how.dtype, trust_remote_code=how.trust_remote_code
                )
            else:  # transformers has no public way to build a named class from its config
                model = kind._from_config(config, dtype=how.dtype)
        if ranks > 1:
            model = sharding.shard_on_meta(model, ranks)
    experts.lay_out(model)
    fakes.materialize(model, machine.device)
    chip = machine.target if machine.has_card else "gaudi3"
    blanks.pack(model, scheme, converter_for(quant_config or NO_FP8, chip), chip)
    return model.eval()


def with_adapter(model: Any, name: str, how: Loading) -> Any:
    """It is merged into plain weights, and runs beside packed ones."""
    if importlib.util.find_spec("peft") is None:
        raise ConfigError("--peft_model needs the peft package: pip install peft")
    from peft import PeftModel

    with explained(name, "adapter_config.json"), terminal.working(f"loading {name}"):
        hub: dict[str, Any] = {"token": how.token} if how.token else {}
        if not Source(name, hub).find("adapter_model.safetensors"):
            raise ConfigError(
                f"{name} has no adapter_model.safetensors, and a pickle is never read"
            )
        adapted = PeftModel.from_pretrained(model, name, autocast_adapter_dtype=False, **hub).eval()
    is_packed = any(isinstance(local(weight), PackedTensor) for weight in model.parameters())
    is_kept = is_packed or adapted.active_peft_config.is_prompt_learning
    return adapted if is_kept else adapted.merge_and_unload()


def _move(model: torch.nn.Module, device: torch.device) -> None:
    """Between kinds of device, ``to`` gives each holder of a tied weight a copy of its own."""
    first: dict[int, str] = {}
    named = model.named_parameters(remove_duplicate=False)
    sources = {name: first.setdefault(id(weight), name) for name, weight in named}
    model.to(device)
    for name, source in sources.items():
        if name != source:
            holder, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(holder), attribute, model.get_parameter(source))


def load_tokenizer(name: str, how: Loading) -> Any:
    from transformers import AutoTokenizer

    settings = hub_settings(how)
    settings["trust_remote_code"] |= how.trust_remote_code_tokenizer
    with explained(name):
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", **settings)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise ConfigError(f"{name} has no tokenizer files")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def hub_settings(how: Loading) -> dict[str, Any]:
    given = {"revision": how.model_revision, "token": how.token}
    return {"trust_remote_code": how.trust_remote_code, **{k: v for k, v in given.items() if v}}


@contextmanager
def explained(name: str, config: str = "config.json") -> Iterator[None]:
    """transformers and the hub explain a failure in several paragraphs."""
    from transformers.utils import logging

    if not os.path.isdir(name) and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise ConfigError(f"{name} is not a folder, a hub name or file.py:function")
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, config)):
        raise ConfigError(f"{name} has no {config}")
    if not sys.stderr.isatty() or not is_first_rank():
        logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error, GaudiCompileError):
            raise
        raise ConfigError(f"cannot load {name}: {_cause(str(error))}") from error


def _cause(message: str) -> str:
    if "gated repo" in message:
        return "it is gated; accept its licence on the hub, then set HF_TOKEN or pass --token"
    if "trust_remote_code" in message:
        return "it comes with its own Python code, which runs only with --trust_remote_code"
    if "not a valid model identifier" in message:
        return "there is no such folder, and no public model of that name on the hub"
    return next(iter(message.strip().splitlines()), "")
