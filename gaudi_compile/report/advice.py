"""Refusals folded across layers and graphs, each with what the user can do about it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

_AS_IT_IS = "The result is right, and the rest of the model is optimised; leave strict off."
_DEFAULT_CACHE = "Let generate make its default cache: leave out cache_implementation."
_SDPA = 'Load the model with attn_implementation="sdpa".'
_FEW_LENGTHS = "Pad inputs to a few lengths, as a tokenizer's pad_to_multiple_of does."
_ONE_DTYPE = "Load the whole model in one dtype, such as dtype=torch.bfloat16."

# A pattern, words of the reason, what to do with a stock model, and what to do in one's own code.
# The first entry that fits applies.
_ADVICE = (
    ("", "reentrant", "Checkpoint with use_reentrant=False.", ""),
    ("", "dropout", "Call model.eval().", "pass dropout_p=0"),
    ("", "gradients are enabled", "If you do not train it, call it under torch.no_grad().", ""),
    ("", "requires gradients", "Call model.disable_input_require_grads().", ""),
    ("", "running statistics", "Call model.eval().", ""),
    ("", "are rounded from", _ONE_DTYPE, "remove the cast"),
    ("", "differ in dtype", _ONE_DTYPE, ""),
    ("", "takes float32 and bfloat16", "Load the model with dtype=torch.bfloat16.", ""),
    ("", "takes bfloat16 only", "Load the model with dtype=torch.bfloat16.", ""),
    ("moe", "need release", "The result is right; upgrade Intel's software for the kernel.", ""),
    ("", "are on the CPU", 'Move the whole model and its inputs to "hpu".', ""),
    ("", "failed: ", "Run gaudi-compile doctor, and attach its file to a bug report.", ""),
    ("", "the kernel ", "The result is right; only this op is slower.", ""),
    ("attention", "are also", "Leave out output_attentions=True.", "do not reuse the weights"),
    ("attention", "does not hide", _SDPA, "mask with -inf or torch.finfo(dtype).min"),
    ("attention", "not a constant", _SDPA, "use a Python number here, not a tensor"),
    ("attention", "soft cap", _AS_IT_IS, "cap the scores once, before the mask is applied"),
    ("attention", "", _SDPA, "call SDPA, or write softmax(q @ k.mT * scale + mask, -1) @ v"),
    ("moe", "activation", _AS_IT_IS, "use only elementwise steps between the projections"),
    ("moe", "", 'Load the model with experts_implementation="grouped_mm".', ""),
    ("rms_norm", "", _AS_IT_IS, "call F.rms_norm over the last axis, with a Python number as eps"),
    ("rope", "", _AS_IT_IS, "write x * cos + rotate_half(x) * sin, with tables as wide as x"),
    ("short_conv", "", _AS_IT_IS, "keep only the first results, one for each token"),
    ("kv_append", "", _DEFAULT_CACHE, "return torch.cat([past, new], -2), with past as it came"),
    ("trim", "", _DEFAULT_CACHE, "write the cache with index_copy_, and pass it to attention"),
    ("absorb", "", "The result is right, but long contexts decode slowly; keep them short.", ""),
    ("padding", "each size", _FEW_LENGTHS, "do not loop over a size"),
    ("padding", "exact size", "Pass buffers of the same size at each call.", ""),
    ("graph", "input of type", "Load plain weights, or packed ones with our from_pretrained.", ""),
    ("graph", "shares its storage", "Pass a clone() of the input that is written.", ""),
    ("graph", "Python float", "Keep that setting fixed.", "pass it as a tensor"),
    ("graph", "other sets of sizes", _FEW_LENGTHS, ""),
    ("", "", _AS_IT_IS, "move this step out of the compiled code"),
)  # fmt: skip


def advice(pattern: str, reason: str) -> str:
    stock, own = next(row[2:] for row in _ADVICE if row[0] in ("", pattern) and row[1] in reason)
    return f"{stock} In your own code: {own[:1].upper()}{own[1:]}." if own else stock


def fold_refusals(graphs: Iterable[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """``key`` names a list of refusals in the graphs of ``Report.to_dict()``."""
    modules: dict[tuple[str, ...], set[str]] = {}
    for refusal in (refusal for graph in graphs for refusal in graph[key]):
        folded = re.sub(r"\.\d+(?=\.|$)", ".*", refusal["module"])
        kind = refusal["pattern"], folded, refusal["source"], refusal["reason"]
        modules.setdefault(kind, set()).add(refusal["module"])
    return [
        {
            "pattern": pattern,
            "module": folded if len(names) > 1 else min(names),
            "modules": len(names),
            "source": source,
            "reason": reason,
            "advice": advice(pattern, reason),
        }
        for (pattern, folded, source, reason), names in modules.items()
    ]
