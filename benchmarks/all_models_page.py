"""Writes docs/models.md from the results of all_models.py."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import torch
import transformers

Result = dict[str, Any]
Results = dict[str, Result | None]
_OUTCOMES = {
    "complete": "Exact, fully fused and bucketed",
    "exact": "Exact, but not fully fused or not bucketed",
    "wrong": "Wrong",
    "crash": "Runs in stock, fails compiled",
    "unbuilt": "No small stock model could be built and run",
    "not run": "Not run yet",
}
_GROUPS = {"causal": "Causal", "image/": "Image", "speech/": "Speech", "seq2seq/": "Seq2seq"}
_SCANS = {"delta_rule", "ssd_scan", "selective_scan"}
_FUSED_OPS = {
    "sdpa_recomp_fwd": "attention",
    "rotary_pos_embedding": "rope",
    "mixture_of_experts": "moe",
    "causal_conv1d_update": "short_conv",
}
_COLUMNS = ["Model", "Exact", "Fused", "Bucketed", "Gaudi's kernels", "Plain ops", "Why not"]
_HEADER = f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|"
_PAGE = """\
# Models

`python benchmarks/all_models.py --real` writes this page. It ran on the [emulator](emulator.md),
with torch {torch} and transformers {transformers}. See the
[status](../README.md#status) of the HPU target.

For each causal-LM type that transformers registers, the command shrinks the default config to
one layer of each kind that it lists, and builds it with random weights and the type's default
attention. It generates 7 tokens for a left-padded batch of 3, across a bucket boundary, stock and
compiled, and then for another batch and length in the same buckets. A checkpoint whose config turns
on other features can trace to another graph.

The command runs the types that `benchmarks/results/models.json` lacks, so it can be stopped and
resumed. Delete that file to run all again, which takes some hours with `--jobs 2`.

- **Exact**: the same tokens as stock, and fp32 logits within 1e-3, in both requests.
- **Fused**: no graph break, no pattern refused, and one fused op for each attention block that the
  stock model runs. The emulator ran no matmul, convolution, softmax or attention outside a program.
  A model with no attention counts if its scan is fused.
- **Bucketed**: every graph is compiled at bucket sizes, and the emulator compiled nothing for the
  second request.
- **Gaudi's kernels** are the fused ops that become a kernel of Intel's. **Plain ops** are those for
  which Gaudi has none, and which run as ordinary ops inside the same program.

{counts}

{share}

## Causal language models

{causal}

## Models that read an image, audio or a source text

The tower or encoder is shrunk as the decoder is. Each row of a request has one image, clip or
source text. A type counts as built only if other content moves each row's stock logits by more than
0.02. It generates 4 tokens for a batch of 3, and then for a batch of 4 with other prompt lengths
and, where it takes them, other image sizes or audio lengths. With `bucket_size=512` (1024 for
deepseek_ocr2) both are in the same buckets.

The attention blocks of the tower or encoder, of the decoder and of cross-attention all count
towards **Fused**, in each of the first three steps. **Bucketed** also needs Dynamo to capture no
graph for the second request. If the emulator refuses an op of the stock model, the stock logits
come from the CPU.

A type that is in several of transformers' lists has a row in each. To run a group or one of its
types again, name it: `python benchmarks/all_models.py speech/ image/llava`.

### Image and text to text

In place of an image, evolla gets a protein and instructblipvideo gets a video.

{image}

### Speech

Two of these write speech: dia gets text, and vibevoice gets text and a voice.

{speech}

### Sequence to sequence

The audio-language models in this list get audio, and the others get text.

{seq2seq}

## Trained encoder, encoder-decoder and vision models

An encoder-decoder model runs through `generate`, which calls the encoder by itself.

{trained}
"""


def _graphs(result: Result) -> list[Result]:
    return [*result["graphs"], *result.get("new_graphs", ())]


def _unfused(result: Result) -> list[str]:
    graphs, blocks = _graphs(result), result["attention_blocks"]
    refusals = [refusal for graph in graphs for refusal in graph["refusals"]]
    reasons = [f"{r['pattern']}: {r['reason']}" for r in refusals if r["pattern"] != "padding"]
    reasons += [f"graph break: {g['graph_break']}" for g in graphs if g["graph_break"]][:1]
    if result["op_by_op"]:
        reasons.append(f"these ran op by op: {', '.join(result['op_by_op'])}")
    fused = max((graph["rewrites"].get("attention", 0) for graph in graphs), default=0)
    if "fused_blocks" in result:
        short = [
            f"{ours} of {stock} attention blocks are fused in step {step}"
            for step, (ours, stock) in enumerate(
                zip(result["fused_blocks"], blocks, strict=True), 1
            )
            if ours < stock
        ]
        return reasons or short[:1]
    if not blocks and not any(_SCANS & graph["rewrites"].keys() for graph in graphs):
        reasons.append("it has no softmax attention, and no scan that is fused")
    elif fused < blocks and not reasons:
        reasons.append(f"{fused} of {blocks} attention blocks are fused")
    return reasons


def _is_bucketed(result: Result) -> bool:
    graphs = result["graphs"]
    return bool(graphs) and all(g["bucketed"] for g in graphs) and not _compiled_again(result)


def _compiled_again(result: Result) -> bool:
    return bool(result["new_recipes"] or ("fused_blocks" in result and result["new_graphs"]))


def _kernels_and_plain(graphs: list[Result]) -> tuple[str, str]:
    """A name is in both if only some of its ops have a kernel."""
    plain = {entry["pattern"] for graph in graphs for entry in graph["without_kernel"]}
    kernels = {name.partition(".")[0] for graph in graphs for name in graph["kernels"]}
    return ", ".join(sorted({_FUSED_OPS.get(name, name) for name in kernels})), ", ".join(
        sorted(plain)
    )


def summary(result: Result) -> Result:
    """What is kept of a model's full result."""
    if "graphs" not in result:
        return {"outcome": result["outcome"], "notes": _cell(result["reason"])}
    graphs, unfused = _graphs(result), _unfused(result)
    padding = [r["reason"] for g in graphs for r in g["refusals"] if r["pattern"] == "padding"]
    notes = list(dict.fromkeys(unfused + padding))[:3]
    if _compiled_again(result) and not notes:
        notes = ["the second request was compiled for"]
    kernels, plain = _kernels_and_plain(graphs)
    if result["outcome"] == "wrong":
        notes.insert(0, f"logits differ by {result['error']:.2g}")
    return {
        "outcome": result["outcome"],
        "fused": not unfused,
        "bucketed": _is_bucketed(result),
        "graphs": len(graphs),
        "kernels": kernels,
        "plain": plain,
        "notes": "; ".join(map(_cell, notes)),
    }


def is_complete(result: Result) -> bool:
    return bool(result["outcome"] == "exact" and result["fused"] and result["bucketed"])


def _cell(text: str) -> str:
    text = re.sub(r"(/[\w.-]+)+/", "", " ".join(text.split())).replace("|", "/")
    return text if len(text) <= 140 else text[:137] + "..."


def row(name: str, result: Result | None) -> str:
    if result is None:
        return f"| {name} | | | | | | not run yet |"
    if result["outcome"] == "unbuilt":
        return f"| {name} | | | | | | no stock model: {result['notes']} |"
    if result["outcome"] == "crash":
        return f"| {name} | **fails** | | | | | {result['notes']} |"
    exact = "yes" if result["outcome"] == "exact" else "**no**"
    fused, bucketed = ("yes" if result[key] else "no" for key in ("fused", "bucketed"))
    cells = (name, exact, fused, bucketed, result["kernels"], result["plain"], result["notes"])
    return f"| {' | '.join(cells)} |"


def _count(results: Results) -> Counter[str]:
    return Counter(
        "not run" if result is None else "complete" if is_complete(result) else result["outcome"]
        for result in results.values()
    )


def _counts(groups: dict[str, Results]) -> str:
    counts = [_count(groups[group]) for group in _GROUPS]
    rows = {title: [count[key] for count in counts] for key, title in _OUTCOMES.items()}
    if not any(rows[_OUTCOMES["not run"]]):
        del rows[_OUTCOMES["not run"]]
    rows["All"] = [count.total() for count in counts]
    lines = [f"| {title} | {' | '.join(map(str, cells))} |" for title, cells in rows.items()]
    header = f"| Result | {' | '.join(_GROUPS.values())} |\n{'|---' * (1 + len(_GROUPS))}|"
    return "\n".join([header, *lines])


def _share(groups: dict[str, Results]) -> str:
    count = sum((_count(groups[group]) for group in _GROUPS if group != "causal"), Counter[str]())
    built = count.total() - count["unbuilt"] - count["not run"]
    if not built:
        return "No image, speech or seq2seq type has been compiled yet."
    return (
        f"Of the {built} image, speech and seq2seq types that ran with a small stock model,\n"
        f"{count['complete']} ({count['complete'] / built:.0%}) are exact, fused and bucketed."
    )


def render(groups: dict[str, Results]) -> str:
    tables = {
        group.rstrip("/"): "\n".join([_HEADER, *(row(*each) for each in results.items())])
        for group, results in groups.items()
    }
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    return _PAGE.format(counts=_counts(groups), share=_share(groups), **versions, **tables)
