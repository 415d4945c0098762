"""A sample of the decompositions and padding rules. benchmarks/opinfo.py tries them all."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gaudi_compile
from gaudi_compile import emulator
from gaudi_compile.passes.spellings import SPELLINGS

from helpers import randn, reasons

pytestmark = pytest.mark.filterwarnings("ignore::gaudi_compile.errors.GaudiCompileWarning")


# Each takes [batch, length, 4].
def decomposed(x):
    y = x.flip(1)
    return (
        F.cosine_similarity(x, y, 1),
        F.mse_loss(x, y),
        F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        F.layer_norm(x.mT, x.shape[1:2]),
        x.aminmax(dim=1),
        torch.hstack([x, y]),
    )


def reductions(x):
    classes = x.argmin(1)
    return (
        x.argmax(),
        torch.var_mean(x, (0, 1)),
        x.median(1),
        (x > 0).logsumexp(1),
        (x > 0).to(torch.uint8).log_softmax(1, dtype=torch.float32),
        F.cross_entropy(x, classes, label_smoothing=0.1),
        x[:, :, :0].sum(1),
    )


def windows(x):
    x = x.mT
    return (
        F.conv1d(x, x.new_ones(2, 4, 3), padding="same"),
        F.max_pool2d(x, 2, return_indices=True),
        F.avg_pool1d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.adaptive_avg_pool1d(x, 3),
        F.interpolate(x, scale_factor=1.7, mode="linear"),
        F.pad(x, (2, 1), mode="reflect"),
        F.group_norm(x, 2),
    )


def moves(x):
    rows, order = x.flatten(0, 1), x.argsort(1)
    return (
        x.mT.reshape(x.shape),
        rows.sort(0),
        rows[1:],
        x.roll(3),
        x.masked_scatter(x[..., :1] > 0, rows),
        x.scatter_add(1, order[:, 1:, :2], x),
    )


def sizes_as_scalars(x):
    n = x.shape[1]
    whole = (x * 9).long()
    return (
        whole.clip(0, n - 1),
        torch.clamp(x * 9, max=n),
        x.add(x, alpha=n),
        F.hardtanh(x * 9, -n, n),
        x / math.sqrt(n),
        whole * (1 / n),
    )


def run(function, shapes, device):
    compiled = gaudi_compile.compile(function, bucket_size=16, batch_buckets=[6])
    with torch.no_grad(), gaudi_compile.record() as report:
        for sizes in shapes:
            x = randn(*sizes, 4, device=device)
            torch.testing.assert_close(compiled(x), function(x), atol=1e-4, rtol=1e-4)
    return compiled, report.to_dict()


@pytest.mark.parametrize("function", [decomposed, reductions, windows, moves, sizes_as_scalars])
def test_one_program_serves_several_sizes(device, poison, function):
    compiled, report = run(function, [(3, 7), (5, 8)], device)
    # torch 2.11 traces a pooling once for odd sizes and once for even ones.
    traces = 2 if function is windows and torch.__version__ < "2.12" else 1
    found = [(graph["refusals"], graph["bucketed"]) for graph in report["graphs"]]
    assert (found, report["programs"]) == ([([], True)] * traces, 1)
    if device == "hpu":
        x = randn(4, 6, 4, device=device)
        with torch.no_grad(), emulator.count() as counts:
            compiled(x)
        assert counts.recipes_run and not counts.recipes_compiled


@pytest.mark.parametrize("branches", [False, True])
def test_a_decomposition_is_used_only_if_it_holds_for_every_size(monkeypatch, poison, branches):
    def second_smallest(a):
        is_short = branches and a["self"].shape[1] < 8
        rows = a["self"][:, :7] if is_short else a["self"]
        return [part.select(1, 1) for part in rows.sort(1)]

    monkeypatch.setitem(SPELLINGS, torch.ops.aten.kthvalue, second_smallest)
    _, report = run(lambda x: x.kthvalue(2, 1), [(3, 7), (3, 15)], "cpu")
    assert [graph["bucketed"] for graph in report["graphs"]] == [not branches]


def test_a_size_that_is_broadcast_while_it_is_one(device, poison):
    _, report = run(lambda x: x + x[:, ::8], [(3, 7), (3, 5)], device)
    assert [reasons(graph, "padding") for graph in report["graphs"]] == [[]]


def test_a_decomposed_op_shares_storage_as_it_did():
    def function(x):
        copy, (view, _) = torch.vstack([x]), torch.broadcast_tensors(x, x[:1])
        copy.add_(1)
        view.mul_(2)
        return copy

    x, original = (torch.ones(3, 5, 4) for _ in range(2))
    with torch.no_grad():
        torch.testing.assert_close(gaudi_compile.compile(function)(x), function(original))
    torch.testing.assert_close(x, original)


def test_the_opinfo_command_judges_entries_and_resumes(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "opinfo.py"
    out = tmp_path / "results.json"
    run = {"torch": torch.__version__, "target": "cpu", "dtypes": ["float32"], "samples": 1}
    earlier = {"outcome": "wrong", "samples": 1, "calls": 0}
    done = {"abs": {**earlier, "outcome": "bucketed"}, "argmax": earlier}
    out.write_text(json.dumps({"run": {**run, "seed": 0}, "entries": done}))
    flags = ["--retry", "--only", "abs", "argmax", "logdet", "rand_like", "--samples", "1"]
    flags += ["--dtypes", "float32", "--out", out, "--details", tmp_path]
    ended = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True)
    entries = json.loads(out.read_text())["entries"]
    assert entries.pop("abs") == done["abs"]
    assert {name: entry["outcome"] for name, entry in entries.items()} == {
        "argmax": "bucketed",
        "logdet": "not bucketed",
        "rand_like": "random",
    }, ended.stderr
    assert "bucketed: 2 of 3 that can be judged" in ended.stdout
    assert ended.returncode == 1  # under 85%
