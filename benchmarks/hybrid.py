"""A warm ``generate`` of a hybrid model, against stock eager. Its weights are random."""

import functools

import measure
import subjects
import torch
from measure import EAGER, OURS, Case, Result, Settings, figure, generate

# Qwen3.5-0.8B's layers, with a sixth of its 24 layers and of its vocabulary.
SIZES = {
    "hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "head_dim": 256,
    "num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 16,
    "num_hidden_layers": 4, "vocab_size": 248320 // 6, "tie_word_embeddings": True,
}  # fmt: skip


def throughput(name: str, dtype: torch.dtype, settings: Settings) -> Result:
    sizes = {
        **SIZES,
        "layer_types": ["linear_attention", "full_attention"] if settings.tiny else None,
    }
    model = subjects.random_model("qwen3_5_text", dtype, settings, **sizes)
    ids, new = subjects.prompt(model, 1, settings.size(512)), settings.size(64)
    compiled = measure.ours(model)
    contenders = {
        EAGER: lambda: generate(model, ids, new),
        OURS: lambda: generate(compiled, ids, new),
    }
    runs = measure.take_turns(contenders, settings)
    eager, ours = (measure.summary(runs[each]) for each in (EAGER, OURS))
    speed = ours["tokens_per_s"] / eager["tokens_per_s"]
    return {
        "title": f"Qwen3.5's layers in {name}, 1 x {ids.shape[1]}/{new}",
        "figures": [
            figure("tokens/s over stock eager's", speed, at_least=2),
            figure("prefill time, eager over ours", eager["prefill_ms"] / ours["prefill_ms"]),
            figure("step time, eager over ours", eager["step_ms"] / ours["step_ms"]),
        ],
        **measure.agreement(model, ids, runs),
    }


CASES: dict[str, Case] = {
    f"hybrid-{name}": functools.partial(throughput, name, dtype)
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
}
