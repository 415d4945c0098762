import gc
import random
import re
import warnings

import pytest
import torch

import gaudi_compile
from gaudi_compile.compiler import program
from gaudi_compile.options import Options
from gaudi_compile.targets.hpu.chip import is_lazy
from gaudi_compile.tools.warmup.requests import walks

import zoo
from helpers import (
    assert_same_generation,
    batch,
    compiled,
    generate,
    one_layer,
    opt_in,
    sample,
    watching,
)


def test_warm_up_covers_its_buckets_has_no_side_effects_and_names_a_miss(capsys):
    stock = zoo.tiny("llama", num_hidden_layers=1)
    stock_copy = zoo.tiny("llama", num_hidden_layers=1)
    stock.compile(backend="gaudi", options={"bucket_size": 8})
    state = torch.get_rng_state()
    gaudi_compile.warmup(
        stock, batch_sizes=[1, 3], prompt_lengths=[5], max_new_tokens=6, chats=False
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert "batch sizes [1, 3], prompts in the buckets [8]" in capsys.readouterr().err

    with warnings.catch_warnings(), gaudi_compile.record() as report:
        warnings.simplefilter("error", gaudi_compile.GaudiCompileWarning)
        for lengths in ([1], [2], [8], [1, 1, 1], [2, 1, 2], [8, 8, 8, 8], [8, 3, 5]):
            inputs = batch(lengths)
            assert_same_generation(generate(stock, inputs, 6), generate(stock_copy, inputs, 6))
    assert (report.to_dict()["graphs"], report.to_dict()["programs"]) == ([], 0)

    with pytest.warns(gaudi_compile.GaudiCompileWarning, match="warm-up.*length 16") as caught:
        for _ in range(2):
            generate(stock, batch([12]), 1)
    assert len(caught) == 1


def chat(model, stock, rows, turns, longest, most_new, **settings):
    """Turns of random lengths, which start afresh when the context is full."""
    rng, ids, cache = random.Random(0), None, None
    for turn in range(turns):
        new = rng.choice([1, 2, rng.randint(1, longest // 4), rng.randint(1, longest)])
        steps = rng.randint(1, most_new)
        if ids is None or ids.shape[1] + new + steps > longest + most_new or settings:
            ids, cache = torch.ones(rows, 0, dtype=torch.int64, device=stock.device), None
            is_padded = new > 1 and rng.random() < 0.5
        ids = torch.cat([ids, torch.randint(3, 200, (rows, new)).to(ids.device)], 1)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs["attention_mask"][0, 0] = not is_padded
        made = generate(model, inputs, steps, past_key_values=cache, **settings)
        if turn % 20 == 0 and not settings.get("do_sample"):
            assert_same_generation(made, generate(stock, inputs, steps, **settings))
        ids, cache = made.sequences, made.past_key_values


CHATS = {
    "llama": ("llama", 1, {}, {}),
    "explicit buckets": ("llama", 2, {"bucket_size": 16}, {}),
    "a window": ("mistral", 2, {}, {}),
    "a window and none": ("gemma2", 1, {"bucket_size": 32}, {}),
    "chunks": ("llama", 1, {}, {"prefill_chunk_size": 24}),
    "sampled": ("gpt2", 1, {}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2}),
}


@pytest.mark.parametrize("case", sample(CHATS, emulator=["llama"]))
def test_after_warm_up_200_chat_turns_compile_nothing(case, device, capsys):
    family, rows, options, settings = CHATS[case]
    layers = 2 if family == "gemma2" else 1
    stock = zoo.tiny(family, num_hidden_layers=layers, max_position_embeddings=512).to(device)
    model = compiled(stock, **options)
    with gaudi_compile.record() as report:
        gaudi_compile.warmup(model, [rows], [64], 6, **settings)
    built = report.to_dict()["programs"]
    planned = re.search(r"up to (\d+) programs to build, in about 0:", capsys.readouterr().err)
    assert built <= int(planned[1]) <= 1.5 * built
    with gaudi_compile.record() as report:
        chat(model, stock, rows, 200, 64, 6, **settings)
    assert (report.to_dict()["graphs"], report.to_dict()["programs"]) == ([], 0)


def test_warm_up_runs_no_program_twice_and_takes_no_step_that_it_can_skip(device, monkeypatch):
    # The self-check launches each form of attention once in a process: let another model cause it.
    other = one_layer(device, max_position_embeddings=4096, intermediate_size=40)
    gaudi_compile.warmup(compiled(other), [1], [32], 40, chats=False)
    model, runs = compiled(one_layer(device, max_position_embeddings=4096)), []
    run = program.Program.__call__
    monkeypatch.setattr(program.Program, "__call__", lambda *a: runs.append(a[0]) or run(*a))
    with gaudi_compile.record() as report, watching(device) as counts:
        gaudi_compile.warmup(model, [1], [32], 900, chats=False)
    assert len(runs) == len(set(runs)) == report.to_dict()["programs"]
    assert report.to_dict()["decode_loop"]["steps"] < 100
    if counts and not is_lazy():
        assert counts.fused["sdpa_recomp_fwd"] == 0
    with gaudi_compile.record() as report, watching(device) as counts:
        generate(model, batch([30], device), 3)
    assert report.to_dict()["programs"] == 0
    assert counts is None or is_lazy() or counts.recipes_compiled == 0


@pytest.mark.filterwarnings("ignore")
def test_what_a_model_keeps_from_its_first_call_is_true():
    class Lazy(torch.nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(x.shape[-1]).cos()
            return x * self.table

    stock, other = one_layer(), one_layer()
    stock.model.norm, other.model.norm = Lazy(), Lazy()
    model = compiled(stock)
    gaudi_compile.warmup(model, [1], [1], 1)
    assert_same_generation(generate(model, batch([1]), 1), generate(other, batch([1]), 1))


def test_past_a_window_decode_needs_no_further_programs():
    stock = zoo.tiny("mistral", num_hidden_layers=1, max_position_embeddings=512)
    model, inputs = compiled(stock, bucket_size=8), batch([12, 9])
    generate(model, inputs, 3)
    with gaudi_compile.record() as report:
        assert_same_generation(generate(model, inputs, 60), generate(stock, inputs, 60))
    assert report.to_dict()["programs"] == 0


@opt_in
def test_warm_up_measures_nothing(tmp_path):
    config = {"mode": "MEASURE", "dump_stats_path": str(tmp_path / "stats")}
    model = compiled(zoo.tiny("gpt2", n_layer=1), quant_config=config, buckets=[2, 4])
    gaudi_compile.warmup(model, prompt_lengths=[4], max_new_tokens=1)
    assert not [path for path in gaudi_compile.save_measurements() if tmp_path in path.parents]


def test_the_plan_visits_a_window_and_stays_within_the_positions():
    config = zoo.tiny("mistral", max_position_embeddings=40).config
    requests = walks(Options(bucket_size=32), config, [3, 4], [20], 100)
    assert {request.batch for request in requests} == {4}
    assert {7, 8, 9, 32} <= {request.length for request in requests}
    assert max(request.length + request.new_tokens for request in requests) == 40


def test_more_buckets_than_a_graph_keeps_are_refused_before_any_is_built():
    config = zoo.tiny("llama", max_position_embeddings=2**24).config
    assert walks(Options(bucket_size=128), config, [1], [128], 1023 * 128)
    for options, batches in [(Options(bucket_size=1), [1]), (Options(bucket_size=128), [1, 2])]:
        with pytest.raises(gaudi_compile.ConfigError, match="more than the 1024 programs"):
            walks(options, config, batches, [128], 1023 * 128)


@torch.no_grad()
def test_dropping_a_program_is_not_silent(monkeypatch):
    monkeypatch.setattr("gaudi_compile.runtime.plan_buckets.MOST_BUCKETS", 1)
    function = gaudi_compile.compile(lambda x: x.sum(1), bucket_size=4)
    function(torch.ones(2, 3, 1))
    with pytest.warns(gaudi_compile.GaudiCompileWarning, match="the oldest is dropped"):
        assert function(torch.ones(2, 5, 1)).tolist() == [[5], [5]]


def test_bad_arguments_are_named():
    model = zoo.tiny("gpt2", n_layer=1)
    for other in (model, torch.compile(model, backend="eager")):
        with pytest.raises(gaudi_compile.ConfigError, match='compiled with backend="gaudi"'):
            gaudi_compile.warmup(other)
    with pytest.raises(gaudi_compile.ConfigError, match="prompt_lengths"):
        gaudi_compile.warmup(compiled(model), prompt_lengths=[0])


@torch.no_grad()
def test_the_report_gives_each_buckets_padding_and_a_deleted_model_frees_its_programs():
    model = compiled(torch.nn.Sequential(torch.nn.Linear(4, 4)), bucket_size=8)
    with gaudi_compile.record() as report:
        model(torch.ones(3, 4, 4)), model(torch.ones(4, 5, 4))
    assert report.to_dict()["buckets"] == {
        "forward: batch 4, length 8": {"calls": 2, "padding": 0.5}
    }
    assert len(program._programs) == 1
    del model
    gc.collect()
    gc.collect()
    assert not program._programs


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lengths_beyond_the_positions_are_refused(family):
    model = compiled(zoo.tiny(family, num_hidden_layers=1))
    limit = model.config.max_position_embeddings
    with pytest.raises(gaudi_compile.ConfigError, match=f"{limit + 1} tokens.* {limit} positions"):
        gaudi_compile.warmup(model, prompt_lengths=[8, limit + 1])


def test_a_prompt_as_long_as_the_positions_is_warmed(capsys):
    model = compiled(zoo.tiny("gpt2", n_layer=1, max_position_embeddings=9), bucket_size=8)
    gaudi_compile.warmup(model, prompt_lengths=[9], max_new_tokens=4)
    assert "stops at the model's 9 positions" in capsys.readouterr().err
    with gaudi_compile.record() as report:
        generate(model, batch([9]), 1)
    assert (report.to_dict()["graphs"], report.to_dict()["programs"]) == ([], 0)


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch_sizes": [1, 2**24], "prompt_lengths": [2**16]},
        {"batch_sizes": [2**14], "max_new_tokens": 2**24},
        {"num_beams": 2**24, "prompt_lengths": [2**16]},
    ],
    ids=str,
)
def test_sizes_that_cannot_fit_are_refused_before_any_is_built(sizes):
    model = compiled(zoo.tiny("llama", num_hidden_layers=1, max_position_embeddings=2**24))
    refused = pytest.raises(gaudi_compile.ConfigError, match="GB of memory")
    with gaudi_compile.record() as report, refused:
        gaudi_compile.warmup(model, **sizes)
    assert report.to_dict()["graphs"] == []


@opt_in
def test_a_second_warm_up_leaves_the_first_ones_traffic_warm():
    model = compiled(zoo.tiny("llama", num_hidden_layers=1))
    gaudi_compile.warmup(model, [1], [8], 3)
    gaudi_compile.warmup(model, [1], [130], 3)
    with gaudi_compile.record() as report:
        generate(model, batch([9]), 3)
    assert report.to_dict()["programs"] == 0
