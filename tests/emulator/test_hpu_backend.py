import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from gaudi_compile import emulator
from gaudi_compile.emulator import faults

import zoo

pytestmark = pytest.mark.emulator


def hand_over(function, *inputs, **options):
    graph, mode = make_fx(function, tracing_mode="fake")(*inputs), FakeTensorMode()
    fakes = [mode.from_tensor(x) for x in inputs]
    options = {"keep_input_mutations": True, "force_static_compile": True, **options}
    return torch._dynamo.lookup_backend("hpu_backend")(graph, fakes, options=options)


def test_a_static_graph_is_one_recipe_that_writes_in_place():
    def append(cache, position, new):
        return (cache.index_copy_(0, position, new).sum(),)

    cache = torch.zeros(4, device="hpu")
    inputs = cache, torch.tensor([2], device="hpu"), torch.ones(1, device="hpu")
    address = cache.data_ptr()
    with emulator.count() as counts:
        program = hand_over(append, *inputs)
        program(*inputs)
        (total,) = program(*inputs)
    assert (cache.tolist(), total.item(), cache.data_ptr()) == ([0, 0, 1, 0], 1, address)
    assert (counts.recipes_compiled, counts.recipes_run, counts.host_syncs) == (1, 2, 0)
    assert not counts.left_recipe and not counts.eager_ops


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("permute", lambda x, i: i[None].permute(1, 0)),
        ("index", lambda x, i: x[:, i]),
        ("index_put", lambda x, i: torch.ops.aten.index_put(x, [None, i], x)),
        ("add", lambda x, i: x + math.nan),
        ("_to_copy", lambda x, i: x.cpu().to("hpu")),
    ],
)
def test_ops_that_leave_the_recipe_split_it(name, step):
    def function(x, i):
        return (step(x * 2, i) * 2,)

    inputs = torch.ones(2, 2, device="hpu"), torch.tensor([1, 0], device="hpu")
    program = hand_over(function, *inputs)
    with emulator.count() as counts:
        program(*inputs)
    assert (counts.left_recipe, counts.recipes_run) == ([name], 2)
    assert counts.syncs_in_recipes == (name == "_to_copy")
    with pytest.raises(RuntimeError, match="cannot join a recipe"):
        hand_over(function, *inputs, use_eager_fallback=False)


def test_symbolic_sizes_are_rejected_only_when_forced_static():
    x = torch.ones(3, device="hpu")
    settings = {"backend": "hpu_backend", "dynamic": True}
    assert torch.compile(lambda x: x + 1, **settings)(x).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="symbolic sizes"):
        torch.compile(lambda x: x + 2, **settings, options={"force_static_compile": True})(x)


def test_an_unknown_option_raises():
    with pytest.raises(AttributeError, match="no option 'hpu_graphs'"):
        hand_over(lambda x: (x + 1,), torch.ones(1, device="hpu"), hpu_graphs=True)


def test_a_planted_backend_failure():
    with faults.failing_backend("out of memory"), pytest.raises(RuntimeError, match="out of mem"):
        hand_over(lambda x: (x + 1,), torch.ones(1, device="hpu"))


def test_backward_is_a_recipe_too():
    x = torch.ones(3, device="hpu", requires_grad=True)
    with emulator.count() as counts:
        torch.compile(lambda x: (x * x).sum(), backend="hpu_backend")(x).backward()
    assert (x.grad.tolist(), counts.recipes_run) == ([2, 2, 2], 2)


@torch.no_grad()
def test_a_stock_model_compiles_to_one_recipe():
    model = zoo.tiny("llama", num_hidden_layers=1).to("hpu")
    ids = torch.arange(12, device="hpu").view(2, 6)
    with emulator.count() as counts:
        logits = torch.compile(model, backend="hpu_backend", dynamic=False)(ids).logits
    torch.testing.assert_close(logits, model(ids).logits)
    assert (counts.recipes_run, counts.left_recipe) == (1, [])
