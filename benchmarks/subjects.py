"""The models and prompts that are measured, and the bytes that a decode step must read."""

from typing import Any

import torch
from measure import Settings
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 256}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}


def _ready(model: Any, settings: Settings) -> Any:
    model.generation_config.eos_token_id = None  # every run makes the same number of tokens
    return model.eval().to(settings.device)


def random_model(family: str, dtype: torch.dtype, settings: Settings, **sizes: Any) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{**sizes, **(_TINY if settings.tiny else {})})
    return _ready(AutoModelForCausalLM.from_config(config, dtype=dtype), settings)


def pretrained(name: str, dtype: torch.dtype, settings: Settings) -> Any:
    if settings.tiny:
        return random_model("granitemoe" if name == GRANITE else "llama", dtype, settings)
    return _ready(AutoModelForCausalLM.from_pretrained(name, dtype=dtype), settings)


def prompt(model: Any, batch: int, length: int) -> Tensor:
    rng = torch.Generator().manual_seed(0)
    ids = torch.randint(100, model.config.vocab_size, (batch, length), generator=rng)
    return ids.to(model.device)


def weight_bytes(model: Any, batch: int) -> float:
    """Of a table that is only looked up, nothing; of experts, those expected to be chosen."""
    config, head, total = model.config, model.get_output_embeddings().weight, 0.0
    for weight in model.parameters():
        if weight.ndim == 3:
            total += weight.nbytes * (1 - (1 - config.num_experts_per_tok / len(weight)) ** batch)
        elif weight is head or weight is not model.get_input_embeddings().weight:
            total += weight.nbytes
    return total


def cache_bytes(model: Any, batch: int, length: float) -> float:
    config = model.config
    width = config.num_key_value_heads * config.hidden_size // config.num_attention_heads
    return float(2 * config.num_hidden_layers * batch * length * width * model.dtype.itemsize)
