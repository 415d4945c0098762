import pytest
import torch

from helpers import check_function, randn, reasons


def inputs(device):
    return randn(3, 2, 5, 8, device=device), randn(3, 2, 1, 8, device=device)


@pytest.mark.parametrize(
    "function",
    [
        lambda past, new: torch.cat([past, new], -2),
        lambda past, new: torch.cat([past, new], 2)[:, :, -3:],
        lambda past, new: torch.cat([past.new_empty(0), new], -2),
    ],
    ids=["whole", "window", "empty"],
)
def test_a_returned_cat_is_an_append(device, poison, function):
    graph = check_function(function, *inputs(device))
    assert (graph["rewrites"], graph["refusals"], graph["bucketed"]) == ({"kv_append": 1}, [], True)


@pytest.mark.parametrize(
    ("expected", "function"),
    [
        (["the past is changed before it is appended to"], lambda p, n: torch.cat([p * 2, n], 2)),
        (["it joins more than a past and a new part"], lambda p, n: torch.cat([p, n, n], 2)),
        ([], lambda p, n: torch.cat([p, n], 2).sum(2)),
    ],
)
def test_other_cats_are_left(device, poison, expected, function):
    graph = check_function(function, *inputs(device))
    assert (graph["rewrites"], reasons(graph, "kv_append")) == ({}, expected)


def test_keys_that_are_also_the_values_get_a_tensor_each(device):
    def function(new):
        return [torch.cat([new.new_empty(0), new], 2) for _ in "kv"]

    graph = check_function(function, inputs(device)[1])
    assert "returned more than once" in reasons(graph, "kv_append")[0]


def test_an_append_that_is_stored_in_an_input_stays_a_cat(device):
    def function(new, store):
        return store.copy_(torch.cat([new.new_empty(0), new], 2)).sum()

    new = inputs(device)[1]
    assert check_function(function, new, torch.zeros_like(new))["bucketed"]
