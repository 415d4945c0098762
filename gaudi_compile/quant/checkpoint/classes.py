"""Chooses the class into which a checkpoint is loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gaudi_compile.errors import ConfigError


def auto_class(settings: Mapping[str, Any]) -> Any:
    """The causal language model, unless the config names a class that does something else."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    name = str(next(iter(settings.get("architectures") or ()), ""))
    named: Any = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(named, "__mro__", ()):
        return transformers.AutoModelForCausalLM
    has_own_code = "AutoModelForCausalLM" in (settings.get("auto_map") or ())
    has_causal_class = settings.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_bare_decoder = name.endswith("Model") and not hasattr(named.config_class, "is_decoder")
    writes_text = (named.can_generate() or is_bare_decoder) and not settings.get(
        "is_encoder_decoder"
    )
    is_causal = has_own_code or (has_causal_class and writes_text)
    return transformers.AutoModelForCausalLM if is_causal else named


def for_config(wanted: Any, config: Any) -> tuple[Any, Any]:
    """The class that an auto class stands for, and the part of the config that it takes."""
    if (mapping := getattr(wanted, "_model_mapping", None)) is not None:  # it has no public name
        if type(config) not in mapping:
            raise ConfigError(f"{wanted.__name__} has no class for {config.model_type!r}")
        wanted = mapping[type(config)]
        wanted = wanted[0] if isinstance(wanted, tuple | list) else wanted
    return wanted, config if isinstance(config, wanted.config_class) else config.get_text_config()
