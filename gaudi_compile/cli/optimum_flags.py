"""The flags of optimum-habana's ``run_generation.py`` that have no parameter in ``generate``."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from typer.core import TyperCommand

from gaudi_compile.cli.flags import Backend

_FUSED = "attention is always fused"
_PROMPTS = "pass the text with --prompt"
_DYNAMO = "the backend sets Dynamo up itself"
_PROFILER = "use torch.profiler from Python"
_PACKED = "the checkpoint's own config says how it is packed"
_QUANTIZE = "use gaudi-compile quantize, and pass its folder as the model"

# Accepted with a notice. A name that ends in "=" takes a value.
IGNORED = {
    "--use_kv_cache": "the KV cache is always used",
    "--trim_logits": "transformers already computes only the last position's logits",
    "--torch_compile": "the model is always compiled",
    "--force_static_compile": "programs always have static shapes",
    "--cache_size_limit=": "the backend lifts Dynamo's limit itself",
    "--dynamo_specialize_float": _DYNAMO,
    "--dynamo_allow_unspec_int_on_nn_module": _DYNAMO,
    "--reduce_recompile": "prompts of any length in a bucket share their programs",
    "--clear_hpu_graphs_cache": "--max_graphs bounds the HPU graphs that are kept",
    "--flash_attention_recompute": "the fused attention always recomputes",
    "--flash_attention_causal_mask": "causal mode is used wherever the mask is provably causal",
    "--attn_softmax_bf16": f"{_FUSED}; --softmax_mode sets its precision",
    "--sdp_on_bf16": f"{_FUSED}; --softmax_mode sets its precision",
    "--use_flex_attention": _FUSED,
    "--attn_implementation=": _FUSED,
    "--attn_batch_split=": "a prefill is split only if it would not fit",
    "--local_rank=": "torchrun's variables give the rank",
    "--verbose_workers": "only the first rank prints, but for errors",
    "--input_embeds": "the prompts' ids give the same text",
    "--disk_offload": "under an fp8 config, weights are converted one at a time as they load",
    "--const_serialization_path=": "weights are never constants of a recipe",
    "--csp=": "weights are never constants of a recipe",
    "--load_quantized_model_with_autogptq": _PACKED,
    "--load_quantized_model_with_autoawq": _PACKED,
    "--load_quantized_model_with_inc": _PACKED,
    "--saved_model_path=": "nothing is saved",
    "--pt2e_quant_dtype=": "pt2e is not used",
    "--run_partial_dataset": "there is no data set",
    "--profiling_steps=": _PROFILER,
    "--profiling_warmup_steps=": _PROFILER,
    "--profiling_record_shapes": _PROFILER,
}

# Errors, since the result would not be what was asked for.
UNSUPPORTED = {
    "--penalty_alpha=": "transformers no longer has contrastive search",
    "--force_words=": "transformers no longer has constrained beam search",
    "--dataset_name=": _PROMPTS,
    "--column_name=": _PROMPTS,
    "--dataset_max_samples=": _PROMPTS,
    "--simulate_dyn_prompt=": _PROMPTS,
    "--book_source": _PROMPTS,
    "--save_quantized_model_with_inc": _QUANTIZE,
    "--local_quantized_inc_model_path=": _QUANTIZE,
    "--pt2e_save": _QUANTIZE,
    "--pt2e_path=": _QUANTIZE,
}

_LISTS = ("--prompt", "--bad_words")  # argparse lets several values follow one flag
_FAST_SOFTMAX = "--flash_attention_fast_softmax"  # which may be followed by true or false
_YES = ("true", "t", "yes", "y", "on", "1")
_NO = ("false", "f", "no", "n", "off", "0")
# A line for run_generation.py knew nothing of these, so they make no abbreviation ambiguous.
_ONLY_OURS = {"--ranks", "--json", "--debug", "--optimum_flag", "--no-regional", "--no-decode_loop"}
_ONLY_OURS |= {f"--{name}" for name in vars(Backend())} - {"--bucket_size"}


class OptimumCommand(TyperCommand):
    """Hands the flags above, without their values, to the hidden ``--optimum_flag``."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        names = {name for p in self.get_params(ctx) for name in (*p.opts, *p.secondary_opts)}
        names |= {key.rstrip("=") for key in (*IGNORED, *UNSUPPORTED)}
        whole = []
        for word in args:
            name, equals, value = word.partition("=")
            meant = _meant_by(name, names) if _is_flag(word) else [name]
            if len(meant) > 1:
                ctx.fail(f"{name} is ambiguous: it could be {' or '.join(meant)}")
            whole.append(meant[0] + equals + value)
        return super().parse_args(ctx, _translate(whole))


def _is_flag(word: str) -> bool:
    return word.startswith("--") and word != "--" and " " not in word.partition("=")[0]


def _meant_by(start: str, names: Collection[str]) -> list[str]:
    """As with argparse, a flag may be cut short."""
    start = "--local_rank" if start == "--local-rank" else start  # as torch's launcher spells it
    found = [start] if start in names else sorted(n for n in names if n.startswith(start))
    return [name for name in found if name not in _ONLY_OURS] or found or [start]


def _translate(args: list[str]) -> list[str]:
    known = IGNORED.keys() | UNSUPPORTED.keys()
    result: list[str] = []
    last = ""  # the flag to which a value would belong
    for word in args:
        if _is_flag(word):
            name, equals, value = word.partition("=")
            key = next((key for key in (name, f"{name}=") if key in known), None)
            last = "" if equals else key or name
            if name == _FAST_SOFTMAX and value.lower() in _YES + _NO:
                result.append(_fast_softmax(value))
            elif key or last not in _LISTS:
                result.append(f"--optimum_flag={key}" if key else word)
        elif last in _LISTS:
            result += [last, word]
        elif last == _FAST_SOFTMAX and word.lower() in _YES + _NO:
            result[-1], last = _fast_softmax(word), ""
        elif not last.endswith("="):
            result.append(word)
    return result


def _fast_softmax(value: str) -> str:
    return _FAST_SOFTMAX if value.lower() in _YES else _FAST_SOFTMAX.replace("--", "--no-")
