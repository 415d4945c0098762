"""The flags of optimum-habana's ``run_generation.py`` that have no parameter in ``generate``."""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand

_FUSED = "attention is always fused"
_PROMPTS = "pass the text with --prompt"

# Accepted with a notice. A name that ends in "=" takes a value.
IGNORED = {
    "--use_kv_cache": "the KV cache is always used",
    "--trim_logits": "transformers already computes only the last position's logits",
    "--torch_compile": "the model is always compiled",
    "--force_static_compile": "programs always have static shapes",
    "--cache_size_limit=": "the backend lifts Dynamo's limit itself",
    "--clear_hpu_graphs_cache": "--max_graphs bounds the HPU graphs that are kept",
    "--flash_attention_recompute": "the fused attention always recomputes",
    "--flash_attention_causal_mask": "causal mode is used wherever the mask is provably causal",
    "--attn_softmax_bf16": f"{_FUSED}; --softmax_mode sets its precision",
    "--sdp_on_bf16": f"{_FUSED}; --softmax_mode sets its precision",
    "--use_flex_attention": _FUSED,
    "--attn_batch_split=": "the prefill batch is not split",
}

# Errors, since the result would not be what was asked for.
UNSUPPORTED = {
    "--peft_model=": "merge the adapter into the model first",
    "--assistant_model=": "call model.generate(assistant_model=...) from Python",
    "--penalty_alpha=": "transformers no longer has contrastive search",
    "--force_words=": "transformers no longer has constrained beam search",
    "--dataset_name=": _PROMPTS,
    "--column_name=": _PROMPTS,
    "--dataset_max_samples=": _PROMPTS,
    "--simulate_dyn_prompt=": _PROMPTS,
    "--book_source": _PROMPTS,
    "--disk_offload": "the model must fit on the device",
    "--profiling_steps=": "use torch.profiler from Python",
    "--profiling_warmup_steps=": "use torch.profiler from Python",
}

_LISTS = ("--prompt", "--bad_words")  # argparse lets several values follow one flag


class OptimumCommand(TyperCommand):
    """Hands the flags above, without their values, to the hidden ``--optimum_flag``."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _translate(args))


def _translate(args: list[str]) -> list[str]:
    known = IGNORED.keys() | UNSUPPORTED.keys()
    result: list[str] = []
    last = ""  # the flag to which a value would belong
    for word in args:
        if word.startswith("--") and " " not in word.partition("=")[0]:
            name, equals, _ = word.partition("=")
            key = next((key for key in (name, f"{name}=") if key in known), None)
            last = "" if equals else key or name
            if key or last not in _LISTS:
                result.append(f"--optimum_flag={key}" if key else word)
        elif last in _LISTS:
            result += [last, word]
        elif not last.endswith("="):
            result.append(word)
    return result
