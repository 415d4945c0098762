"""The scans' bodies work on all chunks at once. They must agree with their own one-token steps."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gaudi_compile.ops import DeltaRule, SelectiveScan, SsdScan
from gaudi_compile.ops.examples import Numbers

BY_TOKEN = {
    DeltaRule: ("q", "k", "v", "g", "beta"),
    SsdScan: ("x", "dt", "b", "c"),
    SelectiveScan: ("x", "dt", "b", "c"),
}
CALLS = [
    call
    for op, names in BY_TOKEN.items()
    for call in op.examples(Numbers())
    if getattr(call, names[0]).shape[1] > 1
]


def with_tokens(call, change):
    return replace(call, **{name: change(getattr(call, name)) for name in BY_TOKEN[type(call)]})


def check(call):
    outs, state = [], call.state
    for at in range(call.arguments[0].shape[1]):
        step = with_tokens(call, lambda x, at=at: x[:, at : at + 1])
        out, state = replace(step, state=state).body()
        outs.append(out)
    torch.testing.assert_close(call.body(), [torch.cat(outs, 1), state], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("call", CALLS)
def test_chunks_agree_with_steps(call):
    check(call)


@pytest.mark.parametrize("call", CALLS)
def test_strong_decays_overflow_nothing(call):
    name = "g" if isinstance(call, DeltaRule) else "a"
    check(replace(call, **{name: getattr(call, name) * 300}))


def test_equal_keys_are_inverted_exactly():
    """They fill the triangular matrix with ones, on which a series for the inverse diverges."""
    call = CALLS[0]
    keys = call.k[:, :1].expand(call.k.shape)
    check(replace(call, k=keys, g=call.g * 0, beta=torch.ones_like(call.beta)))


@pytest.mark.parametrize("call", [CALLS[1], CALLS[2], CALLS[4]])
def test_each_doubling_of_the_prompt_adds_as_many_ops(call):
    def ops(length):
        long = with_tokens(call, lambda x: x[:, :1].expand(-1, length, *x.shape[2:]))
        body = make_fx(lambda *given: type(call)(*given).body(), tracing_mode="fake")
        return len(body(*long.arguments).graph.nodes)

    short, longer, longest = ops(512), ops(1024), ops(8192)
    assert longest - longer == 3 * (longer - short)
