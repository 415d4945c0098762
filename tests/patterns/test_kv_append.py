import pytest
import torch

import gaudi_compile

from helpers import attend, check_function, randn, reasons


def inputs(device):
    return randn(3, 2, 5, 8, device=device), randn(3, 2, 1, 8, device=device)


def check(join, device, keep=lambda cache: cache, read=attend):
    def function(past, new):
        cache = join(past, new)
        return keep(cache), read(cache)

    return check_function(function, *inputs(device))


def append(past, new):
    return torch.cat([past, new], -2)


@pytest.mark.parametrize(
    ("join", "keep"),
    [
        (append, lambda cache: cache),
        (append, lambda cache: cache[:, :, -3:]),
        (lambda past, new: append(past.new_empty(0), new), lambda cache: cache),
    ],
    ids=["whole", "window", "empty"],
)
def test_a_returned_cat_that_attention_reads_is_an_append(device, poison, join, keep):
    graph = check(join, device, keep)
    assert graph["rewrites"] == {"attention": 1, "kv_append": 1}
    assert (graph["refusals"], graph["bucketed"]) == ([], True)


def test_the_attention_need_not_be_fused(device, poison):
    def with_weights(cache):
        weights = (cache.new_ones(1, 8) @ cache.mT).softmax(-1)
        return weights @ cache, weights

    assert check(append, device, read=with_weights)["rewrites"] == {"kv_append": 1}


@pytest.mark.parametrize(
    ("reason", "join"),
    [
        ("the past is changed before it is appended to", lambda p, n: append(p * 2, n)),
        ("it joins more than a past and a new part", lambda p, n: torch.cat([p, n, n], 2)),
    ],
)
def test_other_cats_are_refused(device, poison, reason, join):
    graph = check(join, device)
    assert (graph["rewrites"], reasons(graph, "kv_append")) == ({"attention": 1}, [reason])


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        (lambda cache: cache.sum(2), attend),
        (lambda cache: cache, lambda cache: cache.sum(2)),
        (lambda cache: cache, lambda cache: cache.mT @ cache),
    ],
    ids=["not returned", "summed", "a product with no softmax"],
)
def test_a_cat_that_is_no_cache_is_no_near_miss(device, poison, keep, read):
    graph = check(append, device, keep, read)
    assert ("kv_append" in graph["rewrites"], graph["refusals"]) == (False, [])


def test_a_cache_whose_heads_vary_is_refused(device):
    past, new = inputs(device)
    for tensor in (past, new):
        torch._dynamo.mark_dynamic(tensor, 1)

    def function(past, new):
        cache = append(past, new)
        return cache, attend(cache)

    graph = check_function(function, past, new)
    assert reasons(graph, "kv_append") == ["its heads or their size vary"]


def test_keys_that_are_also_the_values_get_a_tensor_each(device):
    def function(new):
        k, v = (append(new.new_empty(0), new) for _ in "kv")
        return k, v, attend(k)

    graph = check_function(function, inputs(device)[1])
    assert (graph["rewrites"]["kv_append"], graph["refusals"]) == (2, [])
    with torch.no_grad():
        k, v, _ = gaudi_compile.compile(function)(inputs(device)[1])
    assert k.untyped_storage().data_ptr() != v.untyped_storage().data_ptr()


def test_an_append_that_is_stored_in_an_input_stays_a_cat(device):
    def function(new, store):
        return attend(store.copy_(append(new.new_empty(0), new)))

    new = inputs(device)[1]
    graph = check_function(function, new, torch.zeros_like(new))
    assert (graph["rewrites"], graph["refusals"], graph["bucketed"]) == ({"attention": 1}, [], True)
