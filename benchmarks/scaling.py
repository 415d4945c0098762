"""How the time of a decode step depends on the cache: its allocation, its window, its length."""

import functools
from collections.abc import Mapping

import measure
import subjects
import torch
from measure import EAGER, OURS, Case, Contender, Result, Run, Settings, figure, generate
from subjects import SMOLLM2
from transformers import StaticCache


def _step_ratio(
    contenders: Mapping[str, Contender], settings: Settings, name: str, **goal: float
) -> tuple[Result, list[Run]]:
    """The first contender's step time over the second's, and the last run of each."""
    runs = measure.take_turns(contenders, settings)
    speeds = {label: measure.summary(turns) for label, turns in runs.items()}
    first, second = (speed["step_ms"] for speed in speeds.values())
    result = {"contenders": speeds, "figures": [figure(name, first / second, **goal)]}
    return result, [turns[-1] for turns in runs.values()]


def static_cache(settings: Settings) -> Result:
    model = subjects.pretrained(SMOLLM2, torch.float32, settings)
    compiled, new = measure.ours(model), settings.size(32)
    ids = subjects.prompt(model, 1, settings.size(128) - new)

    def run(rows: int) -> Run:
        return generate(compiled, ids, new, past_key_values=StaticCache(model.config, rows))

    contenders = {f"{n} rows": functools.partial(run, settings.size(n)) for n in (4096, 256)}
    result, runs = _step_ratio(contenders, settings, "step time, 4096 over 256 rows", at_most=1.15)
    agrees = measure.same_tokens(generate(model, ids, new), *runs)
    return {"title": "SmolLM2-135M fp32, StaticCache filled to 128", **result, "agrees": agrees}


def _two_lengths(
    model: torch.nn.Module, lengths: tuple[int, int], settings: Settings, at_most: float
) -> Result:
    compiled, new = measure.ours(model), settings.size(32)
    prompts = {f"{n} tokens": subjects.prompt(model, 1, settings.size(n)) for n in lengths}
    contenders = {n: functools.partial(generate, compiled, ids, new) for n, ids in prompts.items()}
    name = f"step time, {lengths[0]} over {lengths[1]} tokens"
    result, runs = _step_ratio(contenders, settings, name, at_most=at_most)
    stock = [generate(model, ids, new) for ids in prompts.values()]
    return {**result, "agrees": all(map(measure.same_tokens, runs, stock))}


def sliding_window(settings: Settings) -> Result:
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1024}
    window = settings.size(256)
    model = subjects.random_model(
        "mistral", torch.float32, settings, sliding_window=window, **sizes
    )
    title = "Random 4-layer Mistral fp32, window 256"
    return {"title": title, **_two_lengths(model, (2048, 256), settings, at_most=1.2)}


def long_context(settings: Settings) -> Result:
    """The goal is the growth of the bytes that a step must read."""
    model = subjects.pretrained(SMOLLM2, torch.float32, settings)
    weights = subjects.weight_bytes(model, 1)
    long, short = (weights + subjects.cache_bytes(model, 1, n) for n in (1280, 128))
    title = "SmolLM2-135M fp32, 10 times the context"
    return {"title": title, **_two_lengths(model, (1280, 128), settings, at_most=long / short)}


def latent_attention(settings: Settings) -> Result:
    """DeepSeek-V2-Lite's attention, with an MLP the size of one of its experts."""
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16}
    sizes |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    sizes |= {"v_head_dim": 128, "intermediate_size": 1408, "vocab_size": 1024}
    sizes |= {"num_hidden_layers": 2, "first_k_dense_replace": 2, "max_position_embeddings": 4096}
    model = subjects.random_model("deepseek_v2", torch.float32, settings, q_lora_rank=None, **sizes)
    ids, compiled = subjects.prompt(model, 1, settings.size(2048)), measure.ours(model)
    contenders = {
        EAGER: lambda: generate(model, ids, settings.size(16)),
        OURS: lambda: generate(compiled, ids, settings.size(16)),
    }
    result, runs = _step_ratio(contenders, settings, "step time, eager over ours", at_least=3)
    title = "Random 2-layer fp32 model with DeepSeek-V2-Lite's attention, 2048 tokens"
    return {"title": title, **result, "agrees": measure.same_tokens(*runs)}


CASES: dict[str, Case] = {
    "static-cache": static_cache,
    "sliding-window": sliding_window,
    "latent-attention": latent_attention,
    "long-context": long_context,
}
