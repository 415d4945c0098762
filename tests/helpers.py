"""What the tests share: running a thing twice, stock and compiled, and comparing."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

import gaudi_compile
from gaudi_compile import emulator

import zoo

TOLERANCE = 1e-3
HEAVY = ("conv", "mm", "linear", "softmax", "attention", "sdpa", "embedding", "norm")

_EVERYTHING = bool(os.environ.get("GAUDI_COMPILE_TEST_MODELS"))
_SLOW = "slow: set GAUDI_COMPILE_TEST_MODELS=1, or run `make test-models`"

# Compiling takes seconds for each graph, so `make test` samples and `make test-models` runs all.
opt_in = pytest.mark.skipif(not _EVERYTHING, reason=_SLOW)


def has_transformers(version):
    return Version(transformers.__version__) >= Version(version)


def needs_transformers(version, reason):
    return pytest.mark.skipif(not has_transformers(version), reason=f"before {version}, {reason}")


def by_default_on(device):
    """Opt-in on the other of "cpu" and "emulator"."""
    other = {"cpu": "emulator", "emulator": "cpu"}[device]
    return pytest.mark.not_on(None if _EVERYTHING else other, reason=_SLOW)


def sample(values, cpu=(), emulator=()):
    """Parameters of which only those listed for a device run on it by default."""
    marks = {
        (True, True): [],
        (True, False): [by_default_on("cpu")],
        (False, True): [by_default_on("emulator")],
        (False, False): [opt_in],
    }
    return [pytest.param(value, marks=marks[value in cpu, value in emulator]) for value in values]


def batch(lengths, device="cpu", seed=0, side="left"):
    """Random prompts of the given lengths, padded to the longest."""
    width = max(lengths)
    rng = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, zoo.VOCAB_SIZE, (len(lengths), width), generator=rng)
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if side == "left" else mask).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def generate(model, inputs, steps, **settings):
    return model.generate(
        **inputs, max_new_tokens=steps, return_dict_in_generate=True, output_logits=True, **settings
    )


def compiled(model, **options):
    return torch.compile(model, backend="gaudi", options=options)


def assert_same_generation(ours, stock):
    assert ours.sequences.tolist() == stock.sequences.tolist()
    assert_close(torch.stack(ours.logits), torch.stack(stock.logits))


def assert_close(ours, stock, tolerance=TOLERANCE, equal_nan=False):
    torch.testing.assert_close(ours, stock, atol=tolerance, rtol=0, equal_nan=equal_nan)


def check_generation(model, inputs, steps, options=None, **settings):
    """Generate with both; return the report."""
    stock = generate(model, inputs, steps, **settings)
    with gaudi_compile.record() as report:
        ours = generate(compiled(model, **(options or {})), inputs, steps, **settings)
    assert_same_generation(ours, stock)
    return report.to_dict()


def check_function(function, *args, tolerance=1e-4, equal_nan=False, **options):
    """Call with both; return the report of the one graph."""
    with torch.no_grad():
        stock = function(*args)
        with gaudi_compile.record() as report:
            ours = gaudi_compile.compile(function, **options)(*args)
    assert_close(ours, stock, tolerance, equal_nan)
    (graph,) = report.to_dict()["graphs"]
    return graph


def reasons(graph, pattern):
    return [refusal["reason"] for refusal in graph["refusals"] if refusal["pattern"] == pattern]


def randn(*sizes, device="cpu", dtype=torch.float32):
    return torch.randn(sizes).to(device, dtype)


def attend(cache):
    """A ``cat`` is a cache only if attention reads it."""
    query = cache.new_ones(*cache.shape[:2], 1, cache.shape[3])
    return torch.nn.functional.scaled_dot_product_attention(query, cache, cache)


def one_layer(device="cpu", family="llama", **settings):
    """The cheapest model to compile, for tests of what happens around the layers."""
    if family == "gpt_oss":
        settings.setdefault("layer_types", ["sliding_attention"])
    return zoo.tiny(family, num_hidden_layers=1, **settings).to(device)


def assert_all_fused(report, **counts):
    """Every graph is bucketed, refuses nothing, and has these numbers of rewrites."""
    assert report["graphs"]
    for graph in report["graphs"]:
        assert graph["refusals"] == [], graph["refusals"]
        assert graph["bucketed"]
        assert {name: graph["rewrites"].get(name, 0) for name in counts} == counts, graph


def watching(device):
    """Gives the emulator's counts if it is the device, and otherwise ``None``."""
    return emulator.count() if torch.device(device).type == "hpu" else contextlib.nullcontext()


def heavy_ops(counts):
    return [op for op in counts.eager_ops if any(word in op for word in HEAVY)]


def run_python(script, **environment):
    """Run a script that can import the zoo in a new process; return what it printed."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr[-3000:]}"
    return done.stdout
