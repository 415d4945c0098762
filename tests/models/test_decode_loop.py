"""``generate`` with each steady step as one program, against the stock loop."""

import copy
import math

import numpy as np
import pytest
import torch
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    DynamicCache,
    TemperatureLogitsWarper,
    TextIteratorStreamer,
)

import gaudi_compile
from gaudi_compile import emulator
from gaudi_compile.compiler.program import Program
from gaudi_compile.options import Options
from gaudi_compile.targets import target_for
from gaudi_compile.targets.launcher import Launcher

import zoo
from helpers import (
    assert_close,
    assert_same_generation,
    batch,
    by_default_on,
    compiled,
    generate,
    one_layer,
    opt_in,
)

on_a_card = pytest.mark.parametrize(
    "mode", [pytest.param(mode, marks=getattr(pytest.mark, mode)) for mode in ("emulator", "lazy")]
)
PUBLISHED = {
    "do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01,
    "repetition_penalty": 1.3, "min_new_tokens": 4, "suppress_tokens": [7, 8],
    "eos_token_id": [3, 4, 5], "pad_token_id": 0,
}  # fmt: skip


def recorded(model, inputs, steps, seed=0, **settings):
    torch.manual_seed(seed)
    with gaudi_compile.record() as report:
        result = generate(model, inputs, steps, output_scores=True, **settings)
    return result, report.to_dict(), torch.get_rng_state()


def cache_of(result):
    return result.get("cache") or result["past_key_values"]


def assert_same_results(ours, stock):
    assert type(ours) is type(stock) and ours.keys() == stock.keys()
    assert_same_generation(ours, stock)
    assert_close(torch.stack(ours.scores), torch.stack(stock.scores))
    for our, their in zip(cache_of(ours).layers, cache_of(stock).layers, strict=True):
        assert our.get_seq_length() == their.get_seq_length()
        assert_close((our.keys, our.values), (their.keys, their.values))


def check(model, fast, inputs, steps, stock=None, **settings):
    """``stock`` is what to compare with, if not the model. Returns the report."""
    theirs, _, state = recorded(model if stock is None else stock, inputs, steps, **settings)
    ours, report, our_state = recorded(fast, inputs, steps, **settings)
    assert_same_results(ours, theirs)
    assert torch.equal(our_state, state)
    return report


def test_published_settings_give_the_stock_tokens_and_new_numbers_compile_nothing(poison):
    model, inputs = one_layer(), batch([5, 9, 3])
    fast = compiled(model, bucket_size=32)
    loop = check(model, fast, inputs, 12, **PUBLISHED)["decode_loop"]
    assert loop == {"steps": 11, "checked_steps": 2, "stock_loop": []}  # one at the minimum length
    others = {
        "temperature": 1.0,
        "top_p": np.float64(0.5),
        "repetition_penalty": 2.0,
        "min_new_tokens": 7,
    }
    report = check(model, fast, batch([4, 6, 6, 2]), 12, seed=5, **PUBLISHED | others)
    assert (report["programs"], report["graphs"], report["decode_loop"]["steps"]) == (0, [], 11)


@opt_in
@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 2},
        {"forced_eos_token_id": 9, "begin_suppress_tokens": [1], "renormalize_logits": True},
        {"do_sample": True, "typical_p": 0.8, "epsilon_cutoff": 0.001, "num_return_sequences": 2},
        {"do_sample": True, "eta_cutoff": 0.001, "remove_invalid_values": True},
        {"exponential_decay_length_penalty": (3, 1.5), "eos_token_id": 3, "pad_token_id": 0},
        {"bad_words_ids": [[5, 6]], "max_time": 1000.0},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_other_settings_give_the_stock_results_by_either_loop(settings):
    model = one_layer()
    loop = check(model, compiled(model), batch([5, 3]), 10, **settings)["decode_loop"]
    assert loop["steps"] or loop["stock_loop"]


def stop_token(model, inputs, step, **settings):
    """A token that the one row makes at this step for the first time."""
    new = recorded(model, inputs, step + 1, **settings)[0].sequences[0, -step - 1 :].tolist()
    assert new[-1] not in new[:-1]
    return new[-1]


@on_a_card
def test_a_step_past_the_end_leaves_no_trace_in_a_window_or_the_random_state(mode):
    model, inputs = one_layer("hpu", "mistral"), batch([12], "hpu")
    fast, slow = compiled(model), compiled(model, decode_loop=False)
    settings = {"do_sample": True, "temperature": 5.0, "top_k": 0, "pad_token_id": 0}
    settings["eos_token_id"] = stop_token(slow, inputs, 5, **settings)
    # Dynamo's trace holds the old entries that it saw, which costs this request a checked step.
    first = recorded(fast, inputs, 20, **settings)[0]
    report = check(model, fast, inputs, 20, stock=slow, **settings)
    assert report["decode_loop"] == {"steps": 6, "checked_steps": 1, "stock_loop": []}

    more = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences)}
    ours = generate(fast, more, 3, past_key_values=cache_of(first))
    assert_same_generation(ours, generate(model, more, 3))


@opt_in
@on_a_card
def test_no_step_runs_ahead_past_the_last_learned_position(mode):
    model, inputs = zoo.tiny("gpt2", n_layer=1, n_positions=16).to("hpu"), batch([13], "hpu")
    check(model, compiled(model), inputs, 20, eos_token_id=stop_token(model, inputs, 3))


def test_a_draw_is_taken_back_unless_another_has_followed_it(device):
    driver = target_for({torch.device(device)}, Options()).driver()
    first, second, third = torch.empty(3, 64, device=device)
    driver.draw(first)()
    take_back = driver.draw(second)
    driver.draw(third)
    take_back()
    assert first.tolist() == second.tolist()
    driver.draw(first)
    assert first.tolist() not in (second.tolist(), third.tolist())


@opt_in
def test_an_encoder_decoder_takes_the_loop_after_a_size_that_cannot_be_traced():
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
    model = BartForConditionalGeneration(BartConfig(vocab_size=zoo.VOCAB_SIZE, **sizes)).eval()
    fast, inputs = compiled(model), batch([5, 3], side="right")
    for settings, expected in (({}, (7, 0)), ({"no_repeat_ngram_size": 3}, (5, 1))):
        ours, report, _ = recorded(fast, inputs, 8, min_new_tokens=8, **settings)
        assert_same_generation(ours, generate(model, inputs, 8, min_new_tokens=8, **settings))
        loop = report["decode_loop"]
        assert (loop["steps"], len(loop["stock_loop"])) == expected


@on_a_card
def test_a_steady_step_is_one_launch_and_three_small_ops(mode):
    model, inputs = one_layer("hpu"), batch([5, 9, 3], "hpu")
    fast, settings = compiled(model, bucket_size=64), {**PUBLISHED, "min_new_tokens": 50}

    def counted(steps):
        with emulator.count() as counts:
            fast.generate(**inputs, max_new_tokens=steps, **settings)
        return counts

    counted(4), counted(4)
    short, long = counted(10), counted(30)
    assert long.replays + long.recipes_run - short.replays - short.recipes_run == 20
    assert long.eager_ops.total() - short.eager_ops.total() == 3 * 20
    assert long.recipes_compiled <= 1  # in lazy mode, for joining the prompt and the new tokens
    assert (long.left_recipe, long.on_host, long.captures) == ([], {}, 0)


@on_a_card
def test_each_step_is_launched_before_the_last_is_read_and_the_first_token_comes_at_once(mode):
    launches = []

    class Words:
        def decode(self, tokens, **_):
            launches.append(counts.replays + counts.recipes_run)
            return "".join(f"{token} " for token in tokens)

    model, inputs = one_layer("hpu"), batch([5], "hpu")
    fast = compiled(model, regional=False)
    stock = fast.generate(**inputs, max_new_tokens=6)
    streamer = TextIteratorStreamer(Words(), skip_prompt=True)
    with emulator.count() as counts:
        fast.generate(**inputs, max_new_tokens=6, streamer=streamer)
    assert list(map(int, "".join(streamer).split())) == stock[0, 5:].tolist()
    assert launches[:6] == [1, 3, 4, 5, 6, 6]


class Meddler:
    """A streamer that changes the model when it gets its fifth token."""

    def __init__(self, model, change):
        self.model, self.change, self.tokens = model, change, []

    def put(self, tokens):
        self.tokens.append(tokens.tolist())
        if len(self.tokens) == 6:
            self.change(self.model)

    def end(self):
        self.tokens.append("end")


def replace_a_weight(model):
    norm = model.model.norm
    norm.weight = torch.nn.Parameter(-norm.weight.detach())


@pytest.mark.parametrize(
    "change",
    [
        replace_a_weight,
        pytest.param(lambda m: m.model.norm.register_forward_hook(lambda *a: -a[2]), marks=opt_in),
        pytest.param(lambda m: m.model.rotary_emb.inv_freq.mul_(3), marks=opt_in),
        lambda m: setattr(m.model.layers[0].self_attn, "scaling", 9.0),
    ],
)
@by_default_on("cpu")
def test_a_streamer_of_the_callers_may_change_the_model(device, change):
    stock, inputs = one_layer(device), batch([5], device)
    model = copy.deepcopy(stock)
    theirs, mine = Meddler(stock, change), Meddler(model, change)
    ours, report, _ = recorded(compiled(model), inputs, 10, streamer=mine)
    assert_same_results(ours, recorded(stock, inputs, 10, streamer=theirs)[0])
    assert mine.tokens == theirs.tokens
    assert report["decode_loop"] == {"steps": 9, "checked_steps": 9, "stock_loop": []}


@opt_in
def test_a_streamer_of_the_callers_may_change_a_processor():
    def run(model):
        warper = TemperatureLogitsWarper(1.0)
        streamer = Meddler(warper, lambda warper: setattr(warper, "temperature", 0.5))
        return recorded(model, batch([5]), 10, streamer=streamer, logits_processor=[warper])[0]

    model = one_layer()
    assert_same_results(run(compiled(model)), run(model))


def test_what_the_loop_cannot_take_runs_as_stock_and_the_report_says_why():
    model, inputs = one_layer(), batch([5, 3])
    fast, calls = compiled(model), []

    def why(fast=fast, **settings):
        stock = generate(model, inputs, 4, **settings)
        with gaudi_compile.record() as report:
            assert_same_generation(generate(fast, inputs, 4, **settings), stock)
        (reason,) = report.to_dict()["decode_loop"]["stock_loop"]
        assert f"stock decode loop: {reason}" in str(report)
        return reason

    assert "beam search" in why(num_beams=2)
    assert "caller's own callback" in why(logits_processor=[lambda ids, scores: -scores])
    assert "cannot be traced" in why(bad_words_ids=[[5]])
    assert "decode_loop is off" in why(compiled(model, decode_loop=False))
    with model.register_forward_pre_hook(lambda *_: calls.append("root")):
        assert "forward hook" in why()
    assert len(calls) == 8
    with model.model.norm.register_forward_pre_hook(lambda *_: setattr(model, "seen", [])):
        assert "each call of the model changes" in why()


@opt_in
@pytest.mark.parametrize("is_put_back", [False, True])
def test_a_dict_that_a_step_changes_needs_the_stock_loop_unless_it_is_put_back(is_put_back):
    def swap(module, args):
        old, module.notes["last"] = module.notes["last"], args[0] + 1
        if is_put_back:
            module.notes["last"] = old

    model = one_layer()
    model.model.norm.notes = {"last": torch.zeros(1)}
    model.model.norm.register_forward_pre_hook(swap)
    loop = check(model, compiled(model), batch([5, 3]), 4)["decode_loop"]
    assert (loop["steps"] == 3) == (not loop["stock_loop"]) == is_put_back


def test_an_uncompiled_model_keeps_the_stock_loop():
    model = one_layer()
    compiled(model)
    assert recorded(model, batch([5]), 3)[1]["decode_loop"]["steps"] == 0


@by_default_on("emulator")
def test_probabilities_that_are_nan_raise_as_they_do_in_stock(device):
    model, inputs = one_layer(device), batch([5], device)
    first = int(recorded(compiled(model), inputs, 1, do_sample=True)[0].sequences[0, -1])
    table = model.get_input_embeddings().weight
    for token in (first, int(inputs["input_ids"][0, 0])):  # in a steady step, and in the prefill
        table.data[token] = math.nan
        with pytest.raises(RuntimeError, match="probability tensor contains"):
            recorded(compiled(model), inputs, 4, do_sample=True)


def test_an_interrupted_request_leaves_the_callers_cache_whole(monkeypatch):
    model, inputs, cache = one_layer(), batch([5]), DynamicCache()
    streamer = TextIteratorStreamer(None)
    tokens = []

    def put(self, new):
        tokens.extend(new.flatten().tolist())
        if len(tokens) == 9:
            raise KeyboardInterrupt

    monkeypatch.setattr(TextIteratorStreamer, "put", put)
    with pytest.raises(KeyboardInterrupt):
        generate(compiled(model), inputs, 10, past_key_values=cache, streamer=streamer)
    assert_close(cache.layers[0].keys, cache_of(generate(model, inputs, 4)).layers[0].keys)


@by_default_on("cpu")
def test_beam_search_allocates_its_slabs_once(device, monkeypatch):
    model, inputs, asked = one_layer(device), batch([5, 3], device), []
    slabs = Launcher.slabs
    monkeypatch.setattr(Launcher, "slabs", lambda *args: asked.append(1) or slabs(*args))
    ours = generate(compiled(model), inputs, 8, num_beams=3)
    stock = generate(model, inputs, 8, num_beams=3)
    assert_same_generation(ours, stock)
    assert_close(cache_of(ours).layers[0].keys, cache_of(stock).layers[0].keys)
    assert len(asked) == 1


@opt_in
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_each_family_across_buckets_and_windows(family):
    model = zoo.tiny(family)
    loop = check(model, compiled(model, bucket_size=16), batch([4, 3]), 30)["decode_loop"]
    assert loop["steps"] == 29 or "its own prepare_inputs" in loop["stock_loop"][0]


@opt_in
def test_after_warm_up_other_settings_take_the_stock_loop_and_compile_nothing():
    model, inputs = one_layer(), batch([4])
    fast = compiled(model, bucket_size=8)
    gaudi_compile.warmup(
        fast, [1], [8], 2, do_sample=True, output_scores=True, return_dict_in_generate=True
    )
    covered = check(model, fast, inputs, 3, do_sample=True, temperature=0.3)
    other = check(model, fast, inputs, 3, do_sample=True, top_p=0.5)
    assert (covered["programs"], covered["decode_loop"]["steps"], other["programs"]) == (0, 2, 0)
    assert "warm-up did not cover" in other["decode_loop"]["stock_loop"][0]


@pytest.mark.codegen
def test_on_the_cpu_a_steady_step_runs_no_python_between_its_kernels(monkeypatch):
    model, inputs, calls = one_layer(family="mixtral"), batch([5, 3]), []
    run = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *args: calls.append(1) or run(*args))
    settings = {**PUBLISHED, "min_new_tokens": 12}
    report = check(model, compiled(model), inputs, 12, **settings)
    # The prefill, the checked step and the one that is recorded.
    assert (report["decode_loop"]["steps"], len(calls)) == (11, 3)


@opt_in
@pytest.mark.filterwarnings("ignore:.*true sizes")
def test_a_step_with_an_op_at_its_true_sizes_takes_the_stock_loop():
    def scale_by_the_length(module, args, kwargs, output):
        length = -kwargs["attention_mask"].float().cumsum(1).neg().kthvalue(1, 1).values
        output.last_hidden_state = output.last_hidden_state * length[:, None, None]

    model = one_layer()
    model.model.register_forward_hook(scale_by_the_length, with_kwargs=True)
    report = check(model, compiled(model), batch([5, 3]), 10)
    assert "no padding rule for kthvalue" in report["decode_loop"]["stock_loop"][0]
