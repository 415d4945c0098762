"""Run by test_installation.py in a process of its own, since the mode is fixed at install."""

import pytest
import torch
from transformers.utils import is_torch_hpu_available

from gaudi_compile import emulator


def check_the_machine():
    from habana_frameworks.torch.utils.internal import is_lazy

    assert is_lazy() and is_torch_hpu_available()
    assert "hpu_backend" not in torch._dynamo.list_backends()
    assert torch.hpu.get_device_name() == "GAUDI3"
    x = torch.tensor([900.0], device="hpu")
    x8, _ = torch.ops.hpu.cast_to_fp8_v2(x, None, False, False, torch.float8_e4m3fn)
    assert x8.float().item() == 448


def check_dynamo_and_backward():
    x = torch.ones(2, device="hpu", requires_grad=True)
    torch.compile(lambda x: (x * 3).sum(), backend="eager")(x).backward()
    assert x.grad.tolist() == [3, 3]


def check_replay_uses_the_recorded_addresses_and_host_values():
    x, cache = torch.ones(1, 1, 2, device="hpu"), torch.zeros(3, 1, 2, device="hpu")
    position, gamma = torch.tensor([0], device="hpu"), torch.ones(2, device="hpu")
    factor, calls, graph = torch.tensor(2.0), [], torch.hpu.HPUGraph()
    with emulator.count() as counts:
        with torch.inference_mode(), torch.hpu.graph(graph):
            calls.append(1)
            normed = torch.ops.hpu.rms_norm(x, gamma, 0.0)[0]
            out = cache.index_copy_(0, position, normed * factor).sum(0).add_(1)
        x.neg_()
        position.fill_(2)
        factor.fill_(100)  # a host value was sent at capture
        gamma = gamma * 100  # and this is a new address
        graph.replay()
    assert cache[:, 0, 0].tolist() == [2, 0, -2]
    assert (out.tolist(), calls) == ([[1, 1]], [1])
    assert (counts.captures, counts.replays, counts.fused["rms_norm"]) == (1, 1, 2)
    assert counts.eager_ops == {"neg_": 1, "fill_": 1, "mul": 1}
    graph.reset()
    with pytest.raises(RuntimeError, match="no finished capture"):
        graph.replay()


def check_misuse_raises():
    x = torch.ones(2, device="hpu")
    for wait in (x.cpu, x.nonzero, x[0].item, torch.hpu.synchronize):
        graph = torch.hpu.HPUGraph()
        with pytest.raises(RuntimeError, match="during HPUGraph capture"), torch.hpu.graph(graph):
            wait()
        with pytest.raises(RuntimeError, match="no finished capture"):
            graph.replay()
    with torch.hpu.graph(torch.hpu.HPUGraph()), pytest.raises(RuntimeError, match="only one"):
        torch.hpu.HPUGraph().capture_begin()
    graph.capture_begin()
    with torch.hpu.stream(torch.hpu.Stream()), pytest.raises(RuntimeError, match="stream"):
        graph.capture_end()


if __name__ == "__main__":
    assert not is_torch_hpu_available()
    torch.ones(1, requires_grad=True).sum().backward()
    emulator.install("gaudi3", lazy=True)
    check_the_machine()
    check_dynamo_and_backward()
    check_replay_uses_the_recorded_addresses_and_host_values()
    check_misuse_raises()
