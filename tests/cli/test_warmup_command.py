import json

import pytest
from stored import restart
from transformers import AutoModelForCausalLM

import gaudi_compile

from helpers import assert_same_generation, batch, compiled, generate, opt_in


@opt_in
def test_a_program_of_the_users_finds_what_the_command_has_kept(cli, llama, tmp_path):
    sizes = ["--prompt_lengths", 8, "--max_new_tokens", 3, "--no-chats", "--json"]
    made = json.loads(cli("warmup", llama, "--cache_dir", tmp_path, *sizes).stdout)
    assert made["report"]["cache"]["misses"] > 0
    restart()
    stock = AutoModelForCausalLM.from_pretrained(llama)
    model = compiled(stock, cache_dir=tmp_path)
    with gaudi_compile.record() as report:
        gaudi_compile.warmup(model, [1], [8], 3, chats=False)
        assert_same_generation(generate(model, batch([7]), 3), generate(stock, batch([7]), 3))
    assert report.to_dict()["cache"]["hits"] > 0 == report.to_dict()["cache"]["misses"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "needs --cache_dir"),
        (["--cache_dir", "DIR", "--batch_sizes", "1,x"], "--batch_sizes takes sizes"),
        (["--cache_dir", "DIR", "--serving", "--do_sample"], "--serving takes no"),
    ],
)
def test_bad_flags_are_named(flags, cause, cli, llama, tmp_path):
    result = cli(
        "warmup", llama, *(tmp_path if flag == "DIR" else flag for flag in flags), status=2
    )
    assert cause in result.stderr
