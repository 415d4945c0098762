"""Each kind of layer is traced once, and layers that only look alike are kept apart."""

import pytest
import torch
from torch import nn
from trainees import check_step, labelled

from gaudi_compile.compat import tracing

import zoo
from helpers import assert_close, batch, check_generation, compiled, randn, sample


@pytest.mark.parametrize(
    "job", sample(["generate", "train"], cpu=["generate", "train"], emulator=["generate"])
)
def test_more_layers_need_no_more_traces(job, device, monkeypatch):
    sizes, make_fx = [], tracing.make_fx

    def counted(*args, **kwargs):
        def run(*inputs):
            module = make_fx(*args, **kwargs)(*inputs)
            sizes.append(len(module.graph.nodes))
            return module

        return run

    def traced_nodes(layers):
        torch.compiler.reset()
        sizes.clear()
        model = zoo.tiny("llama", num_hidden_layers=layers).to(device)
        if job == "train":
            check_step(model.train(), labelled([7, 4], device), use_cache=False)
        else:
            check_generation(model, batch([7, 4], device), 2)
        return sum(sizes)

    monkeypatch.setattr(tracing, "make_fx", counted)
    few = traced_nodes(3)
    assert traced_nodes(5) < 1.1 * few


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.linear = number, nn.Linear(4, 4)

    def forward(self, x, total, other):
        total += x.mean(1)
        rows = torch.cat([other, x], 1).sum(1, keepdim=True)
        return self.linear(x) * self.number + total[:, None] + rows * torch.tensor([1, 2, 3, 4.0])


class Stack(nn.Module):
    def __init__(self, numbers):
        super().__init__()
        self.layers = nn.ModuleList(map(Layer, numbers))

    def forward(self, x, total, others):
        states = []
        for layer, other in zip(self.layers, others, strict=True):
            states.append(x := layer(x, total, other).tanh())
        return states, total, states[1][:, 1:]


@pytest.mark.parametrize("numbers", [[2, 2, 2, 2], [2, 3, 2, 3], [1, 1.0, True, 1]], ids=str)
@torch.no_grad()
def test_layers_keep_their_own_numbers_sizes_and_writes(numbers, poison):
    model = Stack(numbers)
    ours = compiled(model)
    for lengths in ([5, 5, 5, 5], [3, 9, 40, 6]):
        x, total, others = randn(3, 7, 4), randn(3, 4), [randn(3, n, 4) for n in lengths]
        assert_close(ours(x, total.clone(), others), model(x, total, others))
