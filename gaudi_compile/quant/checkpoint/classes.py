"""Chooses the class into which a checkpoint is loaded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from gaudi_compile.errors import ConfigError


def named_class(settings: Mapping[str, Any]) -> Any:
    """The one that the config names, if transformers has it."""
    import transformers

    named = getattr(transformers, str(next(iter(settings.get("architectures") or ()), "")), None)
    return named if transformers.PreTrainedModel in getattr(named, "__mro__", ()) else None


def config_reader(settings: Mapping[str, Any]) -> Callable[..., Any]:
    """A checkpoint may have its own type and a class that transformers has, as Kimi-K2 does."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if settings.get("model_type") in CONFIG_MAPPING:
        return functools.partial(AutoConfig.from_pretrained, trust_remote_code=False)
    if named := named_class(settings):
        return named.config_class.from_pretrained
    raise ConfigError(
        f"transformers has no class for {settings.get('model_type')!r}, and packed weights load "
        "only into its own classes, not into code that comes with a checkpoint"
    )


def auto_class(settings: Mapping[str, Any]) -> Any:
    """The causal language model, unless the config names a class that does something else."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    named = named_class(settings)
    if named is None:
        return transformers.AutoModelForCausalLM
    has_own_code = "AutoModelForCausalLM" in (settings.get("auto_map") or ())
    has_causal_class = named.config_class.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_bare_decoder = named.__name__.endswith("Model") and not hasattr(
        named.config_class, "is_decoder"
    )
    writes_text = (named.can_generate() or is_bare_decoder) and not settings.get(
        "is_encoder_decoder"
    )
    is_causal = has_own_code or (has_causal_class and writes_text)
    return transformers.AutoModelForCausalLM if is_causal else named


def whole_class(config: Any) -> Any:
    """One that has all the model's towers, where ``auto_class`` may give its text part alone."""
    import transformers

    kinds = ("ImageTextToText", "SpeechSeq2Seq", "Seq2SeqLM", "CausalLM")
    autos = (getattr(transformers, f"AutoModelFor{kind}") for kind in kinds)
    fitting = (auto for auto in autos if type(config) in auto._model_mapping)
    return named_class(vars(config)) or next(fitting, transformers.AutoModel)


def for_config(wanted: Any, config: Any) -> tuple[Any, Any]:
    """The class that an auto class stands for, and the part of the config that it takes."""
    if (mapping := getattr(wanted, "_model_mapping", None)) is not None:  # it has no public name
        if type(config) not in mapping:
            raise ConfigError(f"{wanted.__name__} has no class for {config.model_type!r}")
        wanted = mapping[type(config)]
        wanted = wanted[0] if isinstance(wanted, tuple | list) else wanted
    return wanted, config if isinstance(config, wanted.config_class) else config.get_text_config()
