"""fp8: what it costs in perplexity, and what it gains in memory and decode speed."""

import pydoc_data.topics
import tempfile
from pathlib import Path
from typing import Any

import fp8_llama_cpp
import machine
import measure
import subjects
import torch
from measure import Case, Result, Settings, figure, generate
from subjects import GRANITE, SMOLLM2
from torch import Tensor
from transformers import AutoTokenizer

import gaudi_compile
from gaudi_compile.backend import gaudi
from gaudi_compile.caches import CACHES
from gaudi_compile.quant.methods import SCALE_METHODS
from gaudi_compile.quant.tensor import Fp8Tensor

PER_CHANNEL = "act_maxabs_pow2_weights_pcs_maxabs_pow2"
WINDOW, WINDOWS = 256, 8


def texts(name: str, settings: Settings) -> list[Tensor]:
    """Two stretches of Python's language reference, which every Python installation carries: one
    to measure on and one to score."""
    tokenizer, topics = AutoTokenizer.from_pretrained(name), pydoc_data.topics.topics
    parts = [topics["execmodel"] + topics["assignment"], topics["types"]]
    tokens = [torch.tensor(tokenizer(" ".join(text.split())).input_ids) for text in parts]
    return [ids[: WINDOW * WINDOWS].view(-1, 1, WINDOW).to(settings.device) for ids in tokens]


def _config(folder: str, mode: str, **settings: Any) -> dict[str, Any]:
    common = {"dump_stats_path": f"{folder}/stats", "blocklist": {"names": ["lm_head"]}}
    return {"mode": mode, "device_for_scales": "GAUDI2", **common, **settings}


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    losses = [model(input_ids=ids, labels=ids).loss for ids in windows]
    return torch.stack(losses).mean().exp().item()


class _Reconfigurable:
    """Our backend, with a config that can change without Dynamo tracing the model again."""

    def __init__(self) -> None:
        self.config: dict[str, Any] = {}
        self.graphs: dict[str, Any] = {}

    def __call__(self, module: torch.fx.GraphModule, example_inputs: Any) -> Any:
        def run(*args: Any) -> Any:
            if repr(self.config) not in self.graphs:
                graph = gaudi(module, example_inputs, options={"quant_config": self.config})
                self.graphs = {repr(self.config): graph}
            return self.graphs[repr(self.config)](*args)

        return run


def accuracy(name: str, methods: list[str], settings: Settings) -> Result:
    model = subjects.pretrained(name, torch.float32, settings)
    for_measuring, for_scoring = texts(name, settings)
    stock, backend = perplexity(model, for_scoring), _Reconfigurable()
    compiled = torch.compile(model, backend=backend)
    figures, rewrites = [figure("fp32 perplexity", stock)], {}
    with tempfile.TemporaryDirectory() as folder:
        backend.config = _config(folder, "MEASURE")
        perplexity(compiled, for_measuring)
        gaudi_compile.save_measurements()
        for method in methods:
            backend.config = _config(folder, "QUANTIZE", scale_method=method)
            backend.config["dynamic_quantization"] = SCALE_METHODS[method].per_token
            with gaudi_compile.record() as report:
                ours = perplexity(compiled, for_scoring)
            rewrites[method] = report.to_dict()["graphs"][0]["rewrites"]
            goal = 1.12 if (name, method) == (SMOLLM2, PER_CHANNEL) else None
            figures.append(figure(f"{method}, over fp32", ours / stock, at_most=goal))
            print(f"  {method}: {ours / stock:.3f}", flush=True)
            CACHES.clear("fp8 copies")
    title = f"fp8 perplexity, {name.split('/')[1]}"
    return {"title": title, "figures": figures, "rewrites": rewrites}


def _bytes(tensors: Any) -> int:
    parts = [p for t in tensors for p in ([t.qdata, t.scale] if isinstance(t, Fp8Tensor) else [t])]
    return sum(
        {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in parts}.values()
    )


def memory(settings: Settings) -> Result:
    """The storage behind each quantized weight and each cache entry, scales included."""
    model = subjects.pretrained(SMOLLM2, torch.bfloat16, settings)
    ids = subjects.prompt(model, 1, settings.size(120))

    def cache_bytes(options: dict[str, Any]) -> int:
        with torch.no_grad():
            cache = measure.ours(model, options)(input_ids=ids).past_key_values
        return _bytes(t for layer in cache.layers for t in (layer.keys, layer.values))

    before = {name: weight.nbytes for name, weight in model.named_parameters()}
    bf16_cache = cache_bytes({})
    config = _config(".", "QUANTIZE", scale_method="unit_scale")
    fp8_cache = cache_bytes({"quant_config": config, "release_weights": True})
    released = {n: w for n, w in model.named_parameters() if isinstance(w, Fp8Tensor)}
    share = _bytes(released.values()) / sum(before[name] for name in released)
    figures = [
        figure("weights released", len(released)),
        figure("their bytes over bf16's", share, at_most=0.55),
        figure("KV cache bytes over bf16's", fp8_cache / bf16_cache, at_most=0.55),
    ]
    return {"title": "fp8 memory, SmolLM2-135M", "figures": figures}


def speed(settings: Settings) -> Result:
    """Every matrix is fp8 here, ``lm_head`` too, as in llama.cpp's Q8_0."""
    model = subjects.pretrained(SMOLLM2, torch.bfloat16, settings)
    ids, new = subjects.prompt(model, 1, settings.size(128)), settings.size(64)
    with tempfile.TemporaryDirectory() as folder:
        only_linear = {"blocklist": {"types": ["KVCache", "ModuleFusedSDPA"]}}
        measuring = measure.ours(model, {"quant_config": _config(folder, "MEASURE", blocklist={})})
        generate(measuring, ids, 1)
        gaudi_compile.save_measurements()
        configs = {
            "bf16": None,
            "fp8 linear layers": _config(
                folder, "QUANTIZE", scale_method=PER_CHANNEL, **only_linear
            ),
            "fp8 throughout": _config(folder, "QUANTIZE", scale_method=PER_CHANNEL, blocklist={}),
        }
        models = {name: measure.ours(model, {"quant_config": c}) for name, c in configs.items()}
        contenders = {n: lambda m=m: generate(m, ids, new) for n, m in models.items()}
        speeds = {
            n: measure.summary(r) for n, r in measure.take_turns(contenders, settings).items()
        }
        peer = fp8_llama_cpp.step_ms(model, Path(folder), ids.shape[1], new)
    step = {name: result["step_ms"] for name, result in speeds.items()}
    limit_ms = 1e3 * subjects.weight_bytes(model, 1) / 2 / machine.read_bandwidth(settings)
    figures = [figure(f"{name}: decode step, ms", ms) for name, ms in step.items()]
    for name in list(configs)[1:]:
        figures.append(
            figure(f"{name}: decode over our bf16", step["bf16"] / step[name], at_least=1.4)
        )
        figures.append(figure(f"{name}: share of the memory limit", limit_ms / step[name]))
        if peer:
            figures.append(
                figure(f"{name}: decode over llama.cpp Q8_0", peer / step[name], at_least=1.2)
            )
    if peer:
        figures.append(figure("llama.cpp Q8_0: decode step, ms", peer))
    return {"title": "fp8 decode, SmolLM2-135M at batch 1", "figures": figures}


CASES: dict[str, Case] = {
    "fp8-speed": speed,
    "fp8-memory": memory,
    "fp8-accuracy-smollm2": lambda settings: accuracy(SMOLLM2, list(SCALE_METHODS), settings),
    "fp8-accuracy-granite": lambda settings: accuracy(
        GRANITE, ["maxabs_hw", PER_CHANNEL], settings
    ),
}
