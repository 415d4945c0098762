"""Mamba's scans. For each token: ``S = S * exp(dt * a) + outer(dt * x, b)``, and ``S @ c``.

Each gives the outputs, shaped as x, and the last state. All tensors are float32.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from gaudi_compile.ops import chunks
from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import FusedOp, T, define, same_sizes, with_gradient_of_body

_RUN = 8  # tokens that the selective scan takes one by one, and for which it holds one state


@with_gradient_of_body
@define("ssd_scan", returns="Tensor[]")
class SsdScan(FusedOp[T]):
    """Mamba-2's, with one decay for each head, which makes a chunk a few matmuls.

    x is ``[B, T, H, P]``, dt ``[B, T, H, 1]`` and a ``[H, 1]``. b and c are ``[B, T, G, N]``, for G
    groups of heads, and the state is ``[B, H, P, N]``.
    """

    x: T
    dt: T
    a: T
    b: T
    c: T
    state: T | None

    def body(self: SsdScan[Tensor]) -> list[Tensor]:
        batch, length, heads, _ = self.x.shape
        state = self.x.new_zeros(self._state_shape) if self.state is None else self.state
        b, c = (
            each.unsqueeze(3).expand(-1, -1, -1, heads // each.shape[2], -1).flatten(2, 3)
            for each in (self.b, self.c)
        )
        given = self.x * self.dt, self.a * self.dt, b, c
        if length == 1:
            x, g, b, c = (each.transpose(1, 2) for each in given)
            state = state * g.exp() + x.mT * b
            return [(state * c).sum(-1).unsqueeze(1).contiguous(), state.contiguous()]
        x, g, b, c = (chunks.in_chunks(each, chunks.chunk_size(length)) for each in given)
        total = g.cumsum(2)
        at_end, first = total[:, :, -1:], state.reshape(-1, 1, *state.shape[2:])
        terms = (x * (at_end - total).exp()).mT @ b
        before, last = chunks.states_before(torch.mul, at_end.exp(), terms, first)
        out = (c @ b.mT * chunks.pair_decays(total)) @ x + c @ before.mT * total.exp()
        return [chunks.from_chunks(out, batch, length), last.reshape(state.shape).contiguous()]

    @property
    def _state_shape(self: SsdScan[Tensor]) -> tuple[int, ...]:
        return self.x.shape[0], *self.x.shape[2:], self.b.shape[3]

    def empty_result(self: SsdScan[Tensor]) -> list[Tensor]:
        return _empty(self, self._state_shape)

    @staticmethod
    def examples(draw: Numbers) -> Iterator[SsdScan[Tensor]]:
        for length, state in ((1, draw(2, 4, 5, 6)), (150, draw(2, 4, 5, 6)), (7, None)):
            rates = draw(2, length, 4, 1).abs() / 8, -draw(4, 1).abs()
            b, c = draw(2, length, 2, 6), draw(2, length, 2, 6)
            yield SsdScan(draw(2, length, 4, 5), *rates, b, c, state)


@with_gradient_of_body
@define("selective_scan", returns="Tensor[]")
class SelectiveScan(FusedOp[T]):
    """Mamba's, with a decay for each entry of the state.

    x and dt are ``[B, T, D]``, a is ``[D, N]``, b and c ``[B, T, N]`` and the state ``[B, D, N]``.
    """

    x: T
    dt: T
    a: T
    b: T
    c: T
    state: T | None

    def body(self: SelectiveScan[Tensor]) -> list[Tensor]:
        """Each run of tokens is taken twice: from zero, and then from the state before it."""
        batch, length, _ = self.x.shape
        state = self.x.new_zeros(self._state_shape) if self.state is None else self.state
        given = self.x * self.dt, self.dt, self.b, self.c
        if length == 1:
            x, dt, b, c = given
            state = state * (dt.mT * self.a).exp() + x.mT * b
            return [(state * c).sum(-1).unsqueeze(1).contiguous(), state.contiguous()]
        size, a = chunks.chunk_size(length, _RUN), self.a.mT  # the long axis is last, for vectors
        x, dt, b, c = (chunks.in_chunks(each.unsqueeze(2), size) for each in given)

        def run(first: Tensor | float) -> Iterator[Tensor]:
            last = first
            for x_t, dt_t, b_t in zip(x.split(1, 2), dt.split(1, 2), b.split(1, 2), strict=True):
                last = after = (dt_t * a).exp() * last + b_t.mT * x_t
                yield after

        *_, terms = run(0.0)
        factors = (dt.sum(2, keepdim=True) * a).exp()
        before, last = chunks.states_before(torch.mul, factors, terms, state.mT.unsqueeze(1))
        outs = [(s * c_t.mT).sum(2) for s, c_t in zip(run(before), c.split(1, 2), strict=True)]
        out = chunks.from_chunks(torch.stack(outs, 2), batch, length)
        return [out.squeeze(2), last.squeeze(1).mT.contiguous()]

    @property
    def _state_shape(self: SelectiveScan[Tensor]) -> tuple[int, ...]:
        return self.x.shape[0], *self.a.shape

    def empty_result(self: SelectiveScan[Tensor]) -> list[Tensor]:
        return _empty(self, self._state_shape)

    @staticmethod
    def examples(draw: Numbers) -> Iterator[SelectiveScan[Tensor]]:
        for length, state in ((1, draw(2, 5, 6)), (43, draw(2, 5, 6)), (7, None)):
            rates = draw(2, length, 5).abs() / 8, -draw(5, 6).abs()
            b, c = draw(2, length, 6), draw(2, length, 6)
            yield SelectiveScan(draw(2, length, 5), *rates, b, c, state)


def _empty(
    call: SsdScan[Tensor] | SelectiveScan[Tensor], state_shape: tuple[int, ...]
) -> list[Tensor]:
    for each in (call.dt, call.b, call.c):
        same_sizes(each.shape[:2], call.x.shape[:2])
    if call.state is not None:
        same_sizes(call.state.shape, state_shape)
    return [call.x.new_empty(call.x.shape), call.x.new_empty(state_shape)]
