import dataclasses
from pathlib import Path

import pytest

import gaudi_compile
from gaudi_compile.cli.flags import Backend
from gaudi_compile.options import Options

GENERATE = "generate --model_name_or_path M"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("explain missing.py:f", "no file missing.py"),
        ("explain blocks.py", "name the function"),
        ("explain blocks.py:absent", "no function 'absent'"),
        ("explain blocks.py:raises", "KeyError: 'no such thing'"),
        ("explain blocks.py:returns_nothing", "must return (callable, inputs)"),
        ("explain blocks.py:clean --no-weights", "needs a model with a config"),
        ("explain ./[red]nowhere", "./[red]nowhere is not a folder"),
        ("explain .", "has no config.json"),
        ("explain M --batch_size 0", "--batch_size must be"),
        ("explain M --buckets 8,x", "--buckets takes sizes"),
        ("explain M --quant_config none.json", "none.json"),
        ("verify M --max_new_tokens -3", "--max_new_tokens must be"),
        ("dump M", "--out DIR"),
        ("dump M --out blocks.py/out", "cannot write a dump"),
        ("doctor --out blocks.py", "not a doctor's report"),
        (f"{GENERATE} --n_iterations 0", "--n_iterations must be"),
        ("generate --model_name_or_path a.py:f --device cpu --prompt a", "need a tokenizer"),
        (f"{GENERATE} --device hpu", "needs a Gaudi card"),
        (f"{GENERATE} --dataset_name a", "--dataset_name is not supported"),
        (f"{GENERATE} --parallel_strategy pp", "is none, tp or ep"),
        (f"{GENERATE} --force_words a b", "--force_words is not supported"),
    ],
)
def test_one_clear_line(cli, command, words):
    result = cli(*command.split(), status=2)
    (line,) = result.output.splitlines()
    assert line.startswith("error: ")
    assert words in line


def test_debug_gives_the_traceback(cli):
    with pytest.raises(KeyError):
        cli("explain", "blocks.py:raises", "--debug")


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("You are trying to access a gated repo.\nMake sure", "it is gated"),
        ("a/b is not a local folder and is not a valid model identifier\nIf", "no public model"),
    ],
)
def test_the_hubs_refusals(cli, monkeypatch, message, words):
    def refuse(*args, **kwargs):
        raise OSError(message)

    monkeypatch.setattr(gaudi_compile, "from_pretrained", refuse)
    assert words in cli("explain", "a/b", status=2).stderr.splitlines()[-1]


def test_remote_code_does_not_run_unasked(cli):
    Path("custom").mkdir()
    Path("custom/code.py").write_text("open('ran', 'w')")
    Path("custom/config.json").write_text(
        '{"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}'
    )
    assert "only with --trust_remote_code" in cli("explain", "custom", status=2).stderr
    assert not Path("ran").exists()


def test_a_pickled_checkpoint_is_not_read(cli, llama):
    Path("old").mkdir()
    Path("old/config.json").write_text((llama / "config.json").read_text())
    Path("old/pytorch_model.bin").touch()
    assert "model.safetensors" in cli("explain", "old", status=2).stderr


def test_someone_elses_page_stops_a_dump_before_it_starts(cli):
    Path("index.html").write_text("mine")
    assert "was not written by a dump" in cli("dump", "M", "--out", ".", status=2).stderr
    assert Path("index.html").read_text() == "mine"


def test_every_option_is_a_flag():
    assert set(vars(Backend())) == {field.name for field in dataclasses.fields(Options)}
    given = Backend(buckets="8,16", hpu_graphs="false", regional=False).options()
    assert given == {"buckets": [8, 16], "hpu_graphs": False, "regional": False}
