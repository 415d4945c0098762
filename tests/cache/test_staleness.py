"""One thing changes at a time, and what was stored must not be served for it.

A reset stands for a new process: it leaves Dynamo no graph, and us no plan or program.
"""

import importlib
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from stored import outcomes, reasons, restart
from torch import nn

import gaudi_compile
from gaudi_compile.emulator import faults
from gaudi_compile.targets.hpu import self_check

import zoo
from helpers import assert_close, batch, compiled, one_layer, opt_in, randn

SOURCE = """
import os
import torch
import torch.nn.functional as F
from torch import nn

OFFSET = 1.0

def helper(x, scale=2.0):
    return x * scale + OFFSET

@torch.compiler.assume_constant_result
def constant():
    return OUTSIDE[0]

OUTSIDE = [3.0]

class Block(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.config = nn.Linear(4, 4), {"shift": 0.5}
        self.other = nn.Linear(4, 4)
        self.linear.register_forward_hook(lambda _, __, y: y + 1)

    def inner(self, x):
        return F.silu(x).cos() * self.gain

    def forward(self, x):
        x = x * float(os.environ.get("BLOCK_FACTOR", "1")) + constant()
        x = x + float(os.getenv("BLOCK_SHIFT", "0")) + (self.linear is self.other)
        return helper(self.inner(self.linear(x))) + self.config["shift"]
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "user_blocks.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("user_blocks")
    del sys.modules["user_blocks"]


def edited(old, new):
    def edit(library, model, patch):
        with open(library.__file__, "w") as file:
            file.write(SOURCE.replace(old, new))
        model.__class__ = importlib.reload(library).Block

    return edit


def a_hook_for_all(library, model, patch):
    def hook(module, args, result):
        return result * 2 if isinstance(module, nn.Linear) else None

    patch.setitem(nn.modules.module._global_forward_hooks, -1, hook)


CHANGES = {
    "a config value": lambda lib, m, patch: m.config.update(shift=2.0),
    "a hook": lambda lib, m, patch: m.linear.register_forward_hook(lambda _, __, y: -y),
    "a pre-hook": lambda lib, m, patch: m.linear.register_forward_pre_hook(lambda _, x: -x[0]),
    "a global hook": a_hook_for_all,
    "a function": lambda lib, m, patch: patch.setattr(lib, "helper", lambda x: x),
    "a default": lambda lib, m, patch: patch.setattr(lib.helper, "__defaults__", (5.0,)),
    "a global": lambda lib, m, patch: patch.setattr(lib, "OFFSET", 7.0),
    "a method": lambda lib, m, patch: patch.setattr(lib.Block, "inner", lambda _, x: x),
    "an own method": lambda lib, m, patch: setattr(m, "inner", torch.sin),
    "a class's value": lambda lib, m, patch: patch.setattr(lib.Block, "gain", 3.0),
    "torch's layer": lambda lib, m, patch: patch.setattr(nn.Linear, "forward", lambda _, x: x),
    "torch's function": lambda lib, m, patch: patch.setattr(F, "silu", torch.tanh),
    "a tensor's method": lambda lib, m, patch: patch.setattr(torch.Tensor, "cos", lambda x: -x),
    "the environment": lambda lib, m, patch: patch.setitem(os.environ, "BLOCK_FACTOR", "3"),
    "getenv": lambda lib, m, patch: patch.setitem(os.environ, "BLOCK_SHIFT", "3"),
    "sharing": lambda lib, m, patch: setattr(m, "other", m.linear),
    "a changed hook": lambda lib, m, patch: m.linear._forward_hooks.update(
        dict.fromkeys(m.linear._forward_hooks, lambda _, __, y: y)
    ),
    "a constant result": lambda lib, m, patch: patch.setattr(lib, "OUTSIDE", [4.0]),
    "an edited method": edited(".cos()", ".sin()"),
    "an edited number": edited("scale=2.0", "scale=3.0"),
    "a module": lambda lib, m, patch: setattr(m, "linear", nn.Linear(4, 4, bias=False)),
    "a dtype": lambda lib, m, patch: m.double(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_change_is_a_miss(change, library, tmp_path, monkeypatch):
    model = library.Block()

    def run():
        restart()
        x = randn(3, 5, 4).to(model.linear.weight.dtype)
        with gaudi_compile.record() as report:
            return compiled(model, cache_dir=tmp_path / "cache")(x), model(x), report

    before, _, _ = run()
    assert outcomes(run()[2]) == {"trace": ["hit"], "plan": ["hit"], "program": ["hit"]}
    CHANGES[change](library, model, monkeypatch)
    ours, stock, report = run()
    assert ours.dtype != before.dtype or not torch.allclose(stock, before)
    assert_close(ours, stock)
    assert "hit" not in outcomes(report)["trace"]
    assert all(reasons(report, "miss"))


def with_adapter(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model).eval()


def with_other_eps(model):
    model.model.norm.variance_epsilon = 0.5
    return model


@opt_in
@pytest.mark.parametrize(
    "change",
    [
        with_adapter,
        with_other_eps,
        lambda model: model.double(),
        lambda model: zoo.tiny("llama", num_hidden_layers=1, hidden_act="gelu"),
        lambda model: model.model.norm.register_forward_hook(lambda _, __, y: -y) and model,
    ],
)
@torch.no_grad()
def test_a_changed_language_model_is_a_miss(change, tmp_path):
    model, inputs = one_layer(), batch([7, 4])
    compiled(model, cache_dir=tmp_path)(**inputs)
    restart()
    model = change(model)
    with gaudi_compile.record() as report:
        assert_close(compiled(model, cache_dir=tmp_path)(**inputs).logits, model(**inputs).logits)
    assert outcomes(report)["trace"] == ["miss"]


@torch.no_grad()
def test_other_weights_are_a_hit_and_guards_still_watch_a_loaded_trace(tmp_path):
    x = randn(3, 5, 4)
    compiled(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), cache_dir=tmp_path)(x)
    restart()
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    ours = compiled(model, cache_dir=tmp_path)
    with gaudi_compile.record() as report:
        assert_close(ours(x), model(x))
    assert outcomes(report)["trace"] == ["hit"]
    model[1] = nn.Tanh()
    assert_close(ours(x), model(x))


@torch.no_grad()
def test_options_and_measurements_are_part_of_the_key(tmp_path):
    model, x, stats = nn.Sequential(nn.Linear(32, 32)), randn(3, 5, 32), str(tmp_path / "stats")

    def run(mode, given, **options):
        restart()
        config = {"mode": mode, "dump_stats_path": stats}
        with gaudi_compile.record() as report:
            return compiled(model, quant_config=config, **options)(given), report

    for scale in (1, 300):
        run("MEASURE", x * scale)
        gaudi_compile.save_measurements()
        ours, report = run("QUANTIZE", x * scale, cache_dir=tmp_path / "cache")
        assert torch.equal(ours, run("QUANTIZE", x * scale)[0])
    assert reasons(report, "miss")[0] == "the file of measurements has changed"
    _, report = run("QUANTIZE", x, cache_dir=tmp_path / "cache", bucket_size=8)
    assert outcomes(report) == {"trace": ["hit"], "plan": ["miss"], "program": ["miss"]}


class Opaque:
    pass


MARK = Opaque()


@torch.compiler.allow_in_graph
def hidden(x):
    return x + 1


def by_identity(x, mark=MARK):
    return x.sin() if id(mark) else x


def over_an_iterator(x, steps):
    for step in steps:
        x = x + step
    return x


def with_a_break(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x


@pytest.mark.parametrize(
    ("function", "more", "reason"),
    [
        (lambda x: hidden(x), lambda: (), "calls hidden, which Dynamo does not look into"),
        (by_identity, lambda: [MARK], "a Opaque, which may hold anything"),
        (over_an_iterator, lambda: [iter((1, 2))], "a guard of the kind TUPLE_ITERATOR_LEN"),
        (lambda x, m: x * len(str(m)), lambda: [nn.Dropout()], "it makes text of"),
        (with_a_break, lambda: (), "it ends at a graph break"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_trace_that_cannot_be_audited_is_not_stored(function, more, reason, tmp_path):
    x = randn(3, 5)
    with gaudi_compile.record() as report:
        ours = gaudi_compile.compile(function, cache_dir=tmp_path)(x, *more())
    assert_close(ours, function(x, *more()))
    assert reason in " ".join(reasons(report, "not stored"))
    assert reason in str(report)
    assert not list(tmp_path.glob("trace-*"))


@torch.no_grad()
def test_a_function_that_torch_has_made_is_stored(tmp_path):
    for wanted in ("miss", "hit"):
        restart()
        with gaudi_compile.record() as report:
            compiled(nn.Sequential(nn.MaxPool2d(2)), cache_dir=tmp_path)(randn(2, 3, 8, 8))
        assert outcomes(report)["trace"] == [wanted]


def test_a_call_that_a_loaded_trace_cannot_serve_is_right_and_is_traced_again(tmp_path):
    def add_into(x, y):
        x += 1
        return x * y

    gaudi_compile.compile(add_into, cache_dir=tmp_path)(torch.ones(3, 5), torch.ones(3, 5))
    restart()
    ours, x = gaudi_compile.compile(add_into, cache_dir=tmp_path), torch.ones(3, 5)
    with pytest.warns(gaudi_compile.GaudiCompileWarning, match="one call runs op by op"):
        assert ours(x, x.detach()).unique().tolist() == [4]
    with gaudi_compile.record() as report:
        assert ours(x, torch.ones(3, 5)).unique().tolist() == [3]
    assert outcomes(report)["trace"] == ["miss"]


@pytest.mark.emulator
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_kernel_that_now_fails_its_check_is_not_loaded(tmp_path, monkeypatch):
    q = randn(2, 2, 9, 16, device="hpu")

    def attend(q):
        return nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)

    def run():
        restart()
        monkeypatch.setattr(self_check, "results", {})
        with gaudi_compile.record() as report:
            assert_close(gaudi_compile.compile(attend, cache_dir=tmp_path)(q), attend(q))
        return outcomes(report)["code"]

    assert [run(), run()] == [["miss"], ["hit"]]
    with faults.wrong_attention_scale():
        assert run() == ["miss"]
