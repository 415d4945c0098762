import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gaudi_compile.distributed.rank import Rank
from gaudi_compile.errors import ConfigError, GaudiCompileWarning
from gaudi_compile.quant.config import load_config
from gaudi_compile.quant.measurements import (
    Node,
    load_measurements,
    measurement_path,
    read_measurements,
    write_measurements,
)
from gaudi_compile.quant.observers import observe, paused, save_measurements

DATA = Path(__file__).parent / "data"
NODES = {"up": Node((3.5,), (), {"weight": 0.25}), "experts": Node((2.0,), (0.0, 1.0, 4.0))}


@pytest.fixture
def config(tmp_path):
    return load_config({"mode": "MEASURE", "dump_stats_path": tmp_path / "out" / "m"})


def become(monkeypatch, rank, world_size):
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(world_size))


def write_ranks(config, world_size, outputs=()):
    for rank in (Rank(index, world_size) for index in range(world_size)):
        nodes = {"down": Node((rank.rank + 1.0,), outputs)}
        write_measurements(measurement_path(config, rank), nodes, rank)


def test_reads_inc_style_files():
    found = read_measurements(DATA / "inc_style_hooks_maxabs.json")
    assert found.amax("model.layers.0.mlp.up_proj", "params", "weight") == 0.25
    assert found.nodes["model.layers.0.mlp.down_proj"] == Node((40.0,), (7.0,))
    assert found.attention("model.layers.0.self_attn") == (9.0, 12.0, 1.5, 0.5)
    assert found.attention("model.layers.1.self_attn") == (5.0, 6.0, 2.5, 1.0)
    assert not found.has_attention("model.layers.2.self_attn")
    with pytest.raises(ConfigError, match=r"maxabs\.json: no measurements for 'h.0.c_fc'"):
        found.amax("h.0.c_fc")
    with pytest.raises(ConfigError, match=r"up_proj' has no outputs\[3\]"):
        found.amax("model.layers.0.mlp.up_proj", "outputs", 3)


def test_a_version_1_file_may_name_an_adapters_modules_as_dynamo_does():
    found = read_measurements(DATA / "adapter_hooks_maxabs.json")
    name = "base_model.model.model.layers.0.self_attn.q_proj.base_layer"
    assert found.amax(name) == pytest.approx(4.0304503)
    assert list(found.nodes) == list(found.weights) == [name]


def test_observations_become_a_version_1_file(config):
    with torch.inference_mode():
        observe(config, "_orig_mod.up", "inputs", 0, torch.tensor(1.0))
        observe(config, "up", "inputs", 0, torch.tensor(2.0))
    reused = torch.tensor(3.5, dtype=torch.bfloat16)
    observe(config, "up", "inputs", 0, reused)
    observe(config, "up", "params", "weight", reused.fill_(0.25))
    observe(config, "experts", "inputs", 0, torch.tensor(2.0))
    observe(config, "experts", "outputs", 1, torch.tensor([1.0, 0.0]))
    torch.compiler.reset()
    observe(config, "experts", "outputs", 1, torch.tensor([0.5, 4.0]))
    with paused():
        observe(config, "up", "inputs", 0, torch.tensor(99.0))
    [path] = save_measurements()
    sample = DATA / "version_1_hooks_maxabs.json"
    assert json.loads(path.read_text()) == json.loads(sample.read_text())
    assert load_measurements(config).nodes == read_measurements(sample).nodes == NODES
    assert set(os.listdir(path.parent)) == {"m_hooks_maxabs.json", "m_hooks_maxabs_mod_list.json"}


def test_observing_never_reads_the_device(config):
    for _ in range(2):
        observe(config, "up", "inputs", 0, torch.empty((), device="meta"))  # has no value to read
    assert not measurement_path(config, None).exists()


def test_a_module_that_saw_nan_is_left_out(config):
    for name, amax in [("bad", float("nan")), ("bad", 1.0), ("good", 1.0)]:
        observe(config, name, "inputs", 0, torch.tensor(amax))
    with pytest.warns(GaudiCompileWarning, match="NaN or infinity: bad"):
        save_measurements()
    assert list(load_measurements(config).nodes) == ["good"]


def test_an_unusable_folder_fails_at_the_first_observation(config, tmp_path):
    (tmp_path / "out").write_text("")
    with pytest.raises(ConfigError, match="dump_stats_path: cannot write"):
        observe(config, "up", "inputs", 0, torch.tensor(1.0))


def test_saves_at_exit_under_the_rank_that_measured(config):
    script = f"""
import os, torch
from gaudi_compile.quant import config, observers
settings = config.load_config({{"dump_stats_path": {config.dump_stats_path!r}}})
os.environ.update(LOCAL_RANK="1", WORLD_SIZE="2")
observers.observe(settings, "up", "inputs", 0, torch.tensor(2.0))
del os.environ["LOCAL_RANK"]
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=DATA.parents[2])
    assert read_measurements(f"{config.dump_stats_path}_hooks_maxabs_1_2.json").amax("up") == 2.0


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    write_measurements(tmp_path / "m.json", NODES)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ConfigError, match=r"m\.json: cannot be written"):
        write_measurements(tmp_path / "m.json", {})
    assert read_measurements(tmp_path / "m.json").nodes == NODES
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"Nodes": {"up": {"inputs": [[[NaN]]]}}}', r"'up': inputs\[0\] is nan"),
        ('{"Nodes": {"up": {"inputs": [[[1e39]]]}}}', "'up'.* not a finite"),
        ('{"Nodes": {"up": {"params": {"weight": [[-1]]}}}}', "'up'.*weight.* negative"),
        ('{"Nodes": {"up": {"inputs": [[[]]]}}}', "'up'.* not a number"),
        ('{"Nodes": {"up": {}}}', "'up'.*'inputs' is missing"),
        ('{"Nodes": {"up": {"inputs": [[[1', "cut short"),
        ('{"Mode": "Scale", "Nodes": {}}', "Mode is 'Scale'"),
        ('{"GaudiCompileFormat": 2, "Nodes": {}}', "upgrade"),
        ("{}", "'Nodes' is missing"),
    ],
)
def test_errors_name_the_file_and_the_module(tmp_path, text, message):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(ConfigError, match=rf"m\.json: .*{message}"):
        read_measurements(tmp_path / "m.json")


def test_missing_files_and_pickles(config):
    with pytest.raises(ConfigError, match=r"m_hooks_maxabs\.json: not found; measure"):
        load_measurements(config)
    pickle = measurement_path(config, None).with_suffix(".npz")
    pickle.parent.mkdir()
    pickle.write_bytes(b"PK")
    with pytest.raises(ConfigError, match="pickle"):
        load_measurements(config)


@pytest.mark.parametrize(
    ("measured", "running", "expected"),
    [(4, (1, 4), 2.0), (4, (0, 2), 2.0), (4, (1, 2), 4.0), (4, None, 4.0), (1, None, 1.0)],
)
def test_ranks_merge_where_that_is_exact(config, monkeypatch, measured, running, expected):
    write_ranks(config, measured)
    if running:
        become(monkeypatch, *running)
    assert load_measurements(config).amax("down") == expected


def test_other_merges_are_refused(config, monkeypatch):
    write_ranks(config, 2, outputs=(1.0, 2.0, 3.0))
    with pytest.raises(ConfigError, match="which experts of 'down'"):
        load_measurements(config)
    measurement_path(config, Rank(1, 2)).unlink()
    with pytest.raises(ConfigError, match=r"_1_2\.json: cannot be read"):
        load_measurements(config)
    become(monkeypatch, 0, 4)
    with pytest.raises(ConfigError, match=r"from 2 rank.*measure again with 4"):
        load_measurements(config)
