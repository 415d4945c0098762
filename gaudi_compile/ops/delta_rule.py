"""The gated delta rule, with a decay for each head or, as in KDA, for each channel of the keys."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_compile.ops import chunks
from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import FusedOp, T, define, same_sizes, with_gradient_of_body


@with_gradient_of_body
@define("delta_rule", returns="Tensor[]")
class DeltaRule(FusedOp[T]):
    """For each token: ``S *= exp(g)``, ``S += outer(k, beta * (v - k @ S))``, and ``q @ S``.

    q and k are ``[B, T, H, K]``, v is ``[B, T, H, V]``, g ``[B, T, H, 1 or K]`` and beta
    ``[B, T, H, 1]``. It gives the outputs, and the last state ``[B, H, K, V]``. All are float32.
    """

    q: T
    k: T
    v: T
    g: T
    beta: T
    state: T | None

    def body(self: DeltaRule[Tensor]) -> list[Tensor]:
        state = self.v.new_zeros(self._state_shape) if self.state is None else self.state
        return self._step(state) if self.q.shape[1] == 1 else self._in_chunks(state)

    @property
    def _state_shape(self: DeltaRule[Tensor]) -> tuple[int, ...]:
        return self.v.shape[0], *self.k.shape[2:], self.v.shape[3]

    def _step(self: DeltaRule[Tensor], state: Tensor) -> list[Tensor]:
        """One product with the old state serves both the key and the query."""
        q, k, v, g, beta = (x.transpose(1, 2) for x in self.arguments[:5])
        decay = g.exp()
        known, seen = ((torch.cat([k, q], 2) * decay) @ state).chunk(2, 2)
        new = beta * (v - known)
        out = seen + (q * k).sum(-1, keepdim=True) * new
        return [out.transpose(1, 2).contiguous(), (decay.mT * state + k.mT * new).contiguous()]

    def _in_chunks(self: DeltaRule[Tensor], state: Tensor) -> list[Tensor]:
        """Each chunk is an affine map of the state before it."""
        batch, length, _, width = self.k.shape
        size = chunks.chunk_size(length)
        q, k, v, g, beta = (chunks.in_chunks(x, size) for x in self.arguments[:5])
        total = g.cumsum(2)
        among_keys, of_queries = _decayed_products(q, k, total)
        solved = _inverse(beta * among_keys)
        values, keys = solved @ (beta * v), solved @ (beta * k * total.exp())
        at_end = total[:, :, -1:]
        kept = (k * (at_end - total).exp()).mT
        factors = _identity(width, k) * at_end.exp() - kept @ keys
        first = state.reshape(-1, 1, *state.shape[2:])
        before, last = chunks.states_before(torch.matmul, factors, kept @ values, first)
        out = (q * total.exp()) @ before + of_queries @ (values - keys @ before)
        return [chunks.from_chunks(out, batch, length), last.reshape(state.shape)]

    def empty_result(self: DeltaRule[Tensor]) -> list[Tensor]:
        for x in (self.q, self.k, self.g, self.beta):
            same_sizes(x.shape[:3], self.v.shape[:3])
        if self.state is not None:
            same_sizes(self.state.shape, self._state_shape)
        return [self.v.new_empty(self.v.shape), self.v.new_empty(self._state_shape)]

    @staticmethod
    def examples(draw: Numbers) -> Iterator[DeltaRule[Tensor]]:
        for length, decays in itertools.product((1, 150), (1, 8)):
            q, k = (F.normalize(draw(2, length, 3, 8), dim=-1) for _ in range(2))
            gates = -draw(2, length, 3, decays).abs() / 20, draw(2, length, 3, 1).sigmoid()
            state = draw(2, 3, 8, 5) if length == 1 or decays == 1 else None
            yield DeltaRule(q, k, draw(2, length, 3, 5), *gates, state)


def _identity(size: int, like: Tensor) -> Tensor:
    place = torch.arange(size, device=like.device)
    return (place[:, None] == place).to(like.dtype)


def _halves(like: Tensor) -> Iterator[tuple[int, Tensor]]:
    """For blocks of 2, 4, ... tokens: half their size, and where a later half meets the earlier.

    Together these cover all that lies below the diagonal, once.
    """
    size = like.shape[-2]
    place = torch.arange(size, device=like.device, dtype=torch.int32)
    for half in (1 << level for level in range(size.bit_length() - 1)):
        part, block = place // half, place // (2 * half)
        yield half, (block[:, None] == block) & (part[:, None] > part)


def _inverse(lower: Tensor) -> Tensor:
    """Of the identity plus what is below ``lower``'s diagonal. It is exact: Gaudi has no solver.

    The inverse of ``[[A, 0], [C, B]]`` has ``-inv(B) @ C @ inv(A)`` in the place of C.
    """
    inverse = _identity(lower.shape[-1], lower)
    for half, meets in _halves(lower):
        corners = torch.where(meets, lower, 0.0)
        inverse = inverse - (corners if half == 1 else inverse @ corners @ inverse)
    return inverse


def _decayed_products(q: Tensor, k: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """Each key's and each query's product with the keys up to its own, as those have decayed.

    A decay for each channel must be inside the product. It is split at a token between the two,
    so that neither factor exceeds 1.
    """
    if total.shape[-1] == 1:
        decays = chunks.pair_decays(total)
        return k @ k.mT * decays, q @ k.mT * decays
    among_keys = of_queries = _identity(q.shape[-2], q) * (q * k).sum(-1, keepdim=True)
    for half, meets in _halves(q):
        blocks = total.reshape(len(total), -1, 2 * half, total.shape[-1])
        earlier, later = (blocks - blocks[:, :, half - 1 : half]).chunk(2, 2)
        decay = torch.cat([-earlier, later], 2).exp().reshape(total.shape)
        keys = k * decay
        among_keys = torch.where(meets, keys @ keys.mT, among_keys)
        of_queries = torch.where(meets, (q * decay) @ keys.mT, of_queries)
    return among_keys, of_queries
