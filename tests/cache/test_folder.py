"""The folder of ``cache_dir``: what it saves, who may write to it, and what may befall it."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from stored import outcomes, reasons, restart
from torch._dynamo.utils import counters

import gaudi_compile
from gaudi_compile.compiler.disk import folder
from gaudi_compile.passes import pipeline, stages

import zoo
from helpers import assert_close, batch, compiled, generate, opt_in, randn, sample

FP8 = {"quant_config": {"mode": "QUANTIZE", "scale_method": "unit_scale"}}
MODELS = {
    "llama": ("llama", {}, {}),
    "fp8 experts": ("mixtral", FP8, {}),
    "a window": ("mistral", {"bucket_size": 8}, {}),
    "a static cache": ("llama", {}, {"cache_implementation": "static", "disable_compile": True}),
    "sampled": ("gpt2", {}, {"do_sample": True}),
}


@pytest.fixture(autouse=True)
def no_recipe_cache(monkeypatch):
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "")


@pytest.mark.parametrize("case", sample(MODELS, emulator=["llama"], cpu=["fp8 experts"]))
@pytest.mark.filterwarnings("ignore")
def test_a_second_start_traces_nothing_and_gives_the_same(case, device, tmp_path, monkeypatch):
    family, options, settings = MODELS[case]
    model, inputs = zoo.tiny(family, num_hidden_layers=1).to(device), batch([9, 6], device)

    def run():
        restart()
        torch.manual_seed(0)
        with gaudi_compile.record() as report:
            made = generate(compiled(model, cache_dir=tmp_path, **options), inputs, 10, **settings)
        return torch.stack(made.logits), report.to_dict()

    (logits, first), traced = run(), counters["stats"]["unique_graphs"]
    ran, run_stage = [], pipeline.run
    monkeypatch.setattr(pipeline, "run", lambda s, *a: ran.append(s) or run_stage(s, *a))
    again, second = run()
    assert torch.equal(again, logits)
    assert counters["stats"]["unique_graphs"] == traced, second["cache"]
    assert not [s for s in ran if isinstance(s, stages.Planning) and s.groups]
    assert (second["cache"]["hits"], second["cache"]["misses"]) == (first["cache"]["misses"], 0)
    for report in (first, second):  # a fresh trace holds a window's old entry for one more step
        del report["cache"], report["decode_loop"]["checked_steps"]
    assert second == first


def odd_things(x, state):
    """A constant, odd sizes, a write, views among the results, and an op with no padding rule."""
    state += x.sum(1)
    y = x[:, ::3] * torch.tensor([1.0, -torch.inf, 2.0, 3.0], device=x.device).exp()
    return y, y[:, 1:].mT, x.to(torch.bfloat16).kthvalue(2, 1).values, x.shape[1] % 4, state


def call(cache, device="cpu", lengths=(7,), **options):
    restart()
    ours = gaudi_compile.compile(odd_things, cache_dir=cache, **options)
    with gaudi_compile.record() as report, pytest.warns(match="kthvalue|cannot keep"):
        for length in lengths:
            x, state = randn(3, length, 4, device=device), randn(3, 4, device=device)
            assert_close(ours(x, state.clone()), odd_things(x, state))
    return report


def test_a_loaded_plan_serves_further_buckets(tmp_path, device):
    call(tmp_path, device)
    found = outcomes(call(tmp_path, device, (11, 40)))
    assert found.pop("code", [])[-2:] == (["hit", "miss"] if device == "hpu" else [])
    assert found == {"trace": ["hit"], "plan": ["hit"], "program": ["hit", "miss"]}


@pytest.mark.codegen
def test_generated_code_is_kept(tmp_path, monkeypatch):
    x = randn(3, 7)
    for wanted in ("miss", "hit"):
        restart()
        with gaudi_compile.record() as report:
            assert_close(gaudi_compile.compile(lambda x: x.sin(), cache_dir=tmp_path)(x), x.sin())
        assert outcomes(report)["code"] == [wanted]
        monkeypatch.setattr("gaudi_compile.compat.backends.inductor", None)


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[:-9], lambda x: b"", lambda x: x[:-20] + bytes(20), lambda x: x[:64] + b"[1]\n"],
)
def test_a_damaged_entry_costs_a_recompile(damage, tmp_path):
    call(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    report = call(tmp_path)
    assert report.to_dict()["cache"]["hits"] == 0
    assert "damaged" in reasons(report, "miss")[0]
    assert call(tmp_path).to_dict()["cache"]["misses"] == 0


def test_an_entry_from_another_version_is_a_miss_and_is_never_unpickled(tmp_path, monkeypatch):
    versions = folder._versions()
    with monkeypatch.context() as patch:
        patch.setattr(folder, "_versions", lambda: {**versions, "the version of torch": "1.0"})
        call(tmp_path)
    monkeypatch.setattr(folder.Folder, "_try", lambda *_: pytest.fail("it was loaded"))
    assert reasons(call(tmp_path), "miss")[:2] == ["the version of torch has changed"] * 2


def test_the_size_is_bounded_and_only_our_oldest_files_go(tmp_path):
    names = ["notes.txt", "plan-0-0.entry", "plan-0-1.entry", "writing-killed.entry"]
    for age, name in enumerate(names, 1):
        (tmp_path / name).write_bytes(bytes(600_000 if "plan" in name else 10))
        os.utime(tmp_path / name, (age, age))
    call(tmp_path, cache_size_mb=1)
    assert [name for name in names if (tmp_path / name).exists()] == ["notes.txt", "plan-0-1.entry"]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 10**6


def test_a_full_disk_is_a_warning(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folder.os, "replace", refuse)
    assert "No space left on device" in reasons(call(tmp_path), "not stored")
    assert list(tmp_path.iterdir()) == []


def test_the_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("GAUDI_COMPILE_CACHE", str(made := tmp_path / "a" / "b"))
    call(None)
    assert stat.S_IMODE(made.stat().st_mode) == 0o700
    for path in made.iterdir():
        path.chmod(0o666)
    assert "other users could write" in reasons(call(None), "miss")[0]
    for mode in (0o770, 0o1777):
        made.chmod(mode)
        with pytest.raises(gaudi_compile.ConfigError, match="other users can write"):
            gaudi_compile.compile(odd_things)
    with pytest.raises(gaudi_compile.ConfigError, match="cannot make the folder"):
        gaudi_compile.compile(odd_things, cache_dir=__file__)


def test_it_is_off_unless_set(tmp_path):
    assert call(None).to_dict()["cache"] == {"hits": 0, "misses": 0, "entries": []}


@pytest.mark.emulator
def test_intels_recipes_go_into_it_unless_the_user_has_chosen(tmp_path, monkeypatch):
    def setting(**options):
        gaudi_compile.compile(odd_things, cache_dir=tmp_path, **options)
        return os.environ["PT_HPU_RECIPE_CACHE_CONFIG"].split(",")

    path, *rest = setting()
    assert (Path(path).parent, rest) == (tmp_path, ["false", "2048", "false"])
    assert setting(bucket_size=8)[0] != path == setting()[0]
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "/theirs")
    assert setting() == ["/theirs"]


PROCESS = """
import json, sys
import gaudi_compile, instruments
from helpers import batch, compiled, generate, one_layer
instruments.plain_cpu()
with gaudi_compile.record() as report:
    tokens = generate(compiled(one_layer(), cache_dir=sys.argv[1]), batch([9]), 3).sequences
print(json.dumps([tokens.tolist(), report.to_dict()["cache"]]))
"""


@pytest.mark.parametrize("writers", [1, pytest.param(3, marks=opt_in)])
def test_processes_share_it(writers, tmp_path):
    def start(seed):
        path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        variables = {**os.environ, "PYTHONPATH": path, "PYTHONHASHSEED": str(seed)}
        command = [sys.executable, "-c", PROCESS, str(tmp_path)]
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE)

    first = [json.loads(each.communicate()[0]) for each in list(map(start, range(writers)))]
    tokens, cache = json.loads(start(9).communicate()[0])
    assert all(theirs == tokens for theirs, _ in first)
    assert [x["outcome"] for x in cache["entries"] if x["kind"] != "program"] == ["hit"] * 4
    assert writers > 1 or cache["misses"] == 0


@pytest.mark.parametrize(
    ("name", "is_stored_first"),
    [("variables.nn_module.invoke_and_store_as_constant", False), ("guards.ShapeCodeParts", True)],
)
def test_a_private_name_that_has_moved_costs_only_the_trace(
    name, is_stored_first, tmp_path, monkeypatch
):
    def run():
        restart()
        with gaudi_compile.record() as report:
            found = gaudi_compile.compile(lambda x: x * 2, cache_dir=tmp_path)(torch.ones(4))
        assert found.tolist() == [2] * 4
        return report

    if is_stored_first:
        run()
    monkeypatch.delattr(f"torch._dynamo.{name}")
    with pytest.warns(gaudi_compile.GaudiCompileWarning, match="lacks a hook.*keeps no traces"):
        assert "hit" not in outcomes(run())["trace"]
