"""Buckets bound what is compiled, and users never see the padding."""

import itertools

import pytest
import torch

import gaudi_compile

import zoo
from helpers import (
    assert_all_fused,
    assert_close,
    batch,
    by_default_on,
    check_generation,
    compiled,
    generate,
    one_layer,
    opt_in,
)


@by_default_on("cpu")
def test_three_graphs_and_five_programs_serve_a_range_of_requests(device):
    model = zoo.tiny("llama").to(device)
    options = {"bucket_size": 32, "batch_buckets": [4]}
    with gaudi_compile.record() as first:
        for lengths in ([5, 3], [29, 5, 17], [12, 9, 6, 5]):
            check_generation(model, batch(lengths, device), 20, options)
    assert_all_fused(first.to_dict(), attention=2, kv_append=4)
    assert len(first.to_dict()["graphs"]) <= 3
    assert first.to_dict()["programs"] <= 5
    for lengths in ([13, 5], [28, 27, 5, 6], [16, 7, 8]):
        again = check_generation(model, batch(lengths, device, seed=1), 20, options)
        assert (again["graphs"], again["programs"]) == ([], 0)


@by_default_on("cpu")
def test_exact_bucket_boundaries_add_no_graph(device):
    model, options = one_layer(device), {"bucket_size": 8}
    assert len(check_generation(model, batch([5, 3], device), 3, options)["graphs"]) == 2
    for length in (7, 8, 9, 16):
        assert check_generation(model, batch([length, 3], device), 3, options)["graphs"] == []


@by_default_on("cpu")
@pytest.mark.parametrize(("options", "slabs"), [({}, 3), ({"max_length": 40}, 1)])
@torch.no_grad()
def test_the_cache_keeps_its_address_within_a_bucket(device, options, slabs):
    model = compiled(one_layer(device), bucket_size=16, **options)
    ids = batch([40, 40], device)["input_ids"]
    cache = model(ids[:, :5]).past_key_values
    seen = [cache.layers[0].keys]  # kept alive, so that no address is handed out twice
    for length in range(6, 41):
        model(ids[:, length - 1 : length], past_key_values=cache)
        seen.append(cache.layers[0].keys)
        assert seen[-1].shape == (2, 2, length, 16)
    assert len({keys.data_ptr() for keys in seen}) == slabs


@by_default_on("emulator")
def test_a_sliding_window_bounds_memory(device):
    model = compiled(one_layer(device, "mistral"), bucket_size=16)
    layer = generate(model, batch([40, 30], device), 24).past_key_values.layers[0]
    row_bytes = layer.keys[:, :, 0].numel() * layer.keys.element_size()
    assert layer.keys.untyped_storage().nbytes() <= (zoo.WINDOW + 16) * row_bytes


@opt_in
@torch.no_grad()
def test_a_row_depends_on_neither_padding_nor_neighbours(device):
    model = one_layer(device)
    ours, inputs = compiled(model, bucket_size=16), batch([3, 9, 6], device)
    alone = model(inputs["input_ids"][:1, -3:]).logits[0]
    with gaudi_compile.record() as report:
        for rows, filler in itertools.product((1, 2, 3), (0, 77)):
            ids, mask = inputs["input_ids"][:rows], inputs["attention_mask"][:rows]
            logits = ours(ids.masked_fill(mask == 0, filler), attention_mask=mask).logits
            assert logits.shape == (rows, 9, zoo.VOCAB_SIZE)
            assert_close(logits[0, -3:], alone)
    assert_all_fused(report.to_dict(), attention=1)


@opt_in
def test_max_length_that_is_no_multiple_of_the_step_cuts_nothing(device):
    model, options = one_layer(device), {"max_length": 50, "bucket_size": 16}
    with gaudi_compile.record() as report:
        for length in (1, 16, 17, 48, 49, 50, 51):
            check_generation(model, batch([length], device), 2, options)
        check_generation(model, batch([49], device), 20, options)
    assert_all_fused(report.to_dict(), attention=1)


@opt_in
def test_requests_leave_no_trace_on_each_other(device):
    model, options = one_layer(device), {"bucket_size": 16}
    a, b = batch([14, 6], device), batch([5, 2], device, seed=1)
    first = generate(compiled(model, **options), a, 4)
    kept = [*first.logits, first.past_key_values.layers[0].keys]
    copies = [tensor.clone() for tensor in kept]
    for inputs, steps in ((b, 4), (a, 4), (a, 40)):
        assert check_generation(model, inputs, steps, options)["reused_graphs"]
    assert all(map(torch.equal, kept, copies))


@opt_in
def test_routing_causes_no_recompile(device):
    model = one_layer(device, "mixtral")
    idle = batch([6, 4], device)
    idle["input_ids"].fill_(5)  # one token throughout leaves most experts idle
    assert_all_fused(check_generation(model, idle, 3), moe=1)
    for seed in range(3):
        again = check_generation(model, batch([6, 4], device, seed), 3)
        assert (again["graphs"], again["programs"]) == ([], 0)


@opt_in
def test_no_recompile_storm(device):
    families = ("llama", "qwen2", "gemma")
    models = [zoo.tiny(family, num_hidden_layers=12).to(device) for family in families]

    def sweep():
        with gaudi_compile.record() as report:
            for model, length in itertools.product(models, range(4, 24)):
                inputs = batch([length] + [3] * (length % 4), device)
                generate(compiled(model, bucket_size=32, batch_buckets=[4]), inputs, 30)
        return report.to_dict()

    first, second = sweep(), sweep()
    assert_all_fused(first, attention=12)
    assert first["warnings"] == []
    # Each model: a batch of 1 or of 4, for one prefill bucket and two decode buckets.
    assert first["programs"] <= 3 * 2 * 3
    assert (second["graphs"], second["programs"]) == ([], 0)
