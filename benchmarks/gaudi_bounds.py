"""The cost model's bounds for full-size models, with no card and no weights.

Every figure is modelled. The command fails if a decode step moves over 1.10 times the ideal bytes,
if a job that Intel has run does not fit, or if our bound is below what was reported for it.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS, PAGE = ROOT / "benchmarks/results/gaudi-bounds.json", ROOT / "docs/cost-model.md"
MOST_OVER_IDEAL = 1.10
Row = dict[str, Any]

# Where the published config differs from transformers' default for the type.
CONFIGS: dict[str, dict[str, Any]] = {
    "Llama 2 7B": {"model_type": "llama", "max_position_embeddings": 4096},
    "Llama 3.1 8B": {
        "model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8,
        "vocab_size": 128256, "max_position_embeddings": 131072,
    },
    "Mistral 7B": {"model_type": "mistral"},
    "Gemma 7B": {"model_type": "gemma"},
    # ALiBi has no table of positions, so the length may be raised from 2048.
    "MPT 7B": {
        "model_type": "mpt", "d_model": 4096, "n_heads": 32, "n_layers": 32, "vocab_size": 50432,
        "max_seq_len": 4096,
    },
    "Qwen3 30B-A3B": {
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True,
    },
    "GPT-OSS 20B": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "DeepSeek-V3": {"model_type": "deepseek_v3", "max_position_embeddings": 163840},
    "Qwen3.5 9B": {"model_type": "qwen3_5_text", "max_position_embeddings": 262144},
}  # fmt: skip
HYBRID = "Qwen3.5 9B"
RANKS = {"DeepSeek-V3": 8}
# Scales change no byte count. Intel's runs leave the output layer in bf16.
FP8 = {
    "quant_config": {
        "mode": "QUANTIZE",
        "scale_method": "unit_scale",
        "blocklist": {"names": ["lm_head"]},
    },
    "release_weights": True,
}
LENGTHS = ((128, 128), (128, 2048), (2048, 128), (2048, 2048))
# Batch and tokens/s in fp8 for each of LENGTHS: Intel's model performance pages, release 1.18.0.
INTEL = {
    ("gaudi2", "Llama 2 7B"): ((1230, 13137), (163, 4791), (94, 1449), (81, 1953)),
    ("gaudi2", "Llama 3.1 8B"): ((2429, 18201), (289, 11138), (179, 2028), (155, 5511)),
    ("gaudi2", "Mistral 7B"): ((896, 18023), (120, 11294), (120, 1427), (44, 3947)),
    ("gaudi3", "Llama 2 7B"): ((1536, 19810), (217, 6763), (153, 2029), (75, 2734)),
    ("gaudi3", "Llama 3.1 8B"): ((1536, 24310), (768, 18830), (256, 2652), (364, 7405)),
    ("gaudi3", "Mistral 7B"): ((896, 24433), (120, 13726), (120, 2085), (44, 4970)),
}


@dataclass(frozen=True)
class Job:
    """One model on one chip. Each size is a batch, two lengths, and any reported tokens/s."""

    chip: str
    model: str
    dtype: str
    sizes: tuple[tuple[int, int, int, int | None], ...]

    def __str__(self) -> str:
        return f"{self.chip} {self.model} {self.dtype}"


def jobs() -> list[Job]:
    plain = tuple((batch, n, n, None) for batch in (1, 64) for n in (128, 2048))
    others = ("Llama 2 7B", HYBRID)
    found = [Job("gaudi3", name, "bf16", plain) for name in reversed(CONFIGS) if name not in others]
    # The first size pays for the traces, so that the others' times can be compared.
    prompts = tuple((1, length, 128, None) for length in (128, 2048, 32768))
    found.append(Job("gaudi2", HYBRID, "bf16", prompts))
    for (chip, name), cells in INTEL.items():
        sizes = tuple((b, *pair, speed) for (b, speed), pair in zip(cells, LENGTHS, strict=True))
        found.append(Job(chip, name, "fp8", sizes))
    reported = (("MPT 7B", "bf16", 6019), ("Gemma 7B", "bf16", 4527), ("Gemma 7B", "fp8", 7676))
    return found + [
        Job("gaudi2", name, dtype, ((128, 128, 128, n),)) for name, dtype, n in reported
    ]


def ideal_step_bytes(model: Any, batch: int, length: int, new_tokens: int) -> float:
    """The weights that a step touches, its true cache, and its states read and written once."""
    config, weights = model.config, 0.0
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    for parameter in model.parameters():
        shard = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        if parameter is not table or table is head:
            weights += 2 * shard.numel()
    for name, parameter in model.named_parameters():
        if ".experts." in name:  # those that no token chooses, if routing is uniform
            shard = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            count = getattr(config, "n_routed_experts", None) or config.num_local_experts
            weights -= 2 * shard.numel() * (1 - config.num_experts_per_tok / count) ** batch
    if hasattr(config, "kv_lora_rank"):
        width = config.kv_lora_rank + config.qk_rope_head_dim
    else:
        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = 2 * getattr(config, "num_key_value_heads", heads) * head_size
    window = getattr(config, "sliding_window", None) or sys.maxsize
    kinds = getattr(config, "layer_types", None) or ["sliding"] * config.num_hidden_layers
    lengths = range(length + 1, length + new_tokens)
    attending = [kind for kind in kinds if kind != "linear_attention"]
    rows = sum(min(n, window) if "sliding" in kind else n for kind in attending for n in lengths)
    states = (len(kinds) - len(attending)) * _state_bytes(config) if attending != kinds else 0
    return weights + batch * (2 * width * rows / len(lengths) + 2 * states)


def _state_bytes(config: Any) -> int:
    """Of a gated delta layer: its fp32 matrices and its convolution's rows."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    rows = (2 * keys + values) * config.linear_conv_kernel_dim
    return 4 * values * config.linear_key_head_dim + 2 * rows


def run(job: Job, layers: int | None) -> list[Row]:
    """In a process of its own, since the emulator takes one over."""
    from transformers import AutoConfig

    import gaudi_compile
    from gaudi_compile.cli import bound, loading, tracing
    from gaudi_compile.cli.choose_machine import choose_machine
    from gaudi_compile.cli.flags import Loading

    machine, settings = choose_machine(job.chip), dict(CONFIGS[job.model])
    if layers:
        settings["n_layers" if "n_layers" in settings else "num_hidden_layers"] = layers
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**settings).save_pretrained(folder)
        how = Loading(bf16=True, ranks=RANKS.get(job.model))
        model = loading.load_blank(folder, how, machine)
    rows, options = [], FP8 if job.dtype == "fp8" else {}
    for batch, length, new_tokens, reported in job.sizes:
        start = time.perf_counter()
        with tracing.inspecting(str(job)), gaudi_compile.record() as report:
            found = bound.bound(model, options, machine.figures, batch, length, new_tokens)
        row = {**vars(job), "sizes": f"{batch} x {length}/{new_tokens}", "reported": reported}
        row |= {"bound": found, "warnings": report.to_dict()["warnings"]}
        row["seconds_to_lower"] = time.perf_counter() - start
        if reported is None:
            row["ideal_bytes"] = ideal_step_bytes(model, batch, length, new_tokens)
        rows.append(row)
    return rows


def over_ideal(row: Row) -> float:
    return row["bound"]["step"]["bytes"] / row["ideal_bytes"]


def holds(row: Row) -> bool:
    if row["reported"] is None:
        return round(over_ideal(row), 2) >= 1 and over_ideal(row) <= MOST_OVER_IDEAL
    return row["bound"]["memory"]["fits"] and row["bound"]["tokens_per_second"] > row["reported"]


def tables(rows: list[Row]) -> dict[str, str]:
    def table(header: list[str], lines: list[list[str]]) -> str:
        return "".join(
            f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines]
        )

    ratios: dict[str, dict[str, str]] = {}
    speeds, hybrid = [], []
    for row in rows:
        found, memory = row["bound"], row["bound"]["memory"]
        if row["model"] == HYBRID:
            hybrid.append(
                [row["sizes"], f"{over_ideal(row):.3f}", f"{row['seconds_to_lower']:.0f}"]
            )
            continue
        if row["reported"] is None:
            ratios.setdefault(row["model"], {})[row["sizes"]] = f"{over_ideal(row):.3f}"
            continue
        used = sum(memory[f"{name}_bytes"] for name in ("weight", "kv", "activation"))
        figures = [f"{row['reported']:,}", f"{found['tokens_per_second']:,.0f}"]
        figures += [f"{used / memory['device_bytes']:.0%}", str(found["prefill"]["parts"])]
        speeds.append([row["chip"], f"{row['model']} {row['dtype']}", row["sizes"], *figures])
    sizes = list(next(iter(ratios.values()), ()))
    header = [
        "Chip",
        "Model",
        "Batch x in/out",
        "Reported tokens/s",
        "Our bound",
        "Memory",
        "Prefill parts",
    ]
    return {
        "bytes": table(
            ["Model", *sizes], [[name, *cells.values()] for name, cells in ratios.items()]
        ),
        "hybrid": table(["Batch x in/out", "Step bytes over the ideal", "Lowering, s"], hybrid),
        "speeds": table(header, speeds),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='a pattern for jobs, such as "gaudi3 Llama"')
    parser.add_argument("--jobs", type=int, default=2, help="processes at a time (default: 2)")
    parser.add_argument("--layers", type=int, help="try the benchmark itself; nothing is saved")
    args = parser.parse_args()
    chosen = [job for job in jobs() if re.search(args.only, str(job))]
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() and not args.layers else {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, context, max_tasks_per_child=1) as pool:
        for job, rows in zip(
            chosen, pool.map(run, chosen, [args.layers] * len(chosen)), strict=True
        ):
            saved[str(job)] = rows
            print(*(text for text in tables(rows).values() if text.count("\n") > 2), flush=True)
            if not args.layers:
                RESULTS.write_text(json.dumps(saved, indent=1) + "\n")
    rows = [row for job in jobs() for row in saved.get(str(job), ())]
    if not args.layers:
        page = PAGE.read_text()
        for name, text in tables(rows).items():
            page = re.sub(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\2", page)
        PAGE.write_text(page)
    for row in (row for row in rows if not holds(row)):
        print(f"Short of its goal: {row['chip']} {row['model']}, {row['sizes']}", file=sys.stderr)
    return not all(map(holds, rows))


if __name__ == "__main__":
    sys.exit(main())
