"""The buckets of serving: by tokens, requests and blocks."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gaudi_compile.compiler.buckets import (
    batch_ladder,
    has_default_lengths,
    length_ladder,
    power_below,
    round_up,
)
from gaudi_compile.compiler.step_bytes import FIXED_BYTES
from gaudi_compile.options import Options

LEAST = 2  # Dynamo would trace a size of 1 apart
MOST_TOKENS = 2048  # in a prefill on a card
MOVES = (8, 64)  # blocks that are copied at once
_CACHED_TOKENS = (256, 1024, 4096)  # before a prefill; past these, two rungs for each doubling
_BLOCKS_PER_ROW = 32  # on the CPU, in the smallest bucket
# The share that one rung of blocks adds to a decode step's bytes. Scores and half-filled blocks add
# a fifth to the cache's bytes. Rungs get finer as the cache grows, so that both stay near 1/8.
_COARSEST, _FINEST, _CACHE_OVERHEAD = 1 / 8, 1 / 80, 0.21


def blocks_for(tokens: int, page: int) -> int:
    return -(-tokens // page)


def rungs(ladder: Callable[[int], int], low: int, high: int) -> Iterator[int]:
    """The buckets of all sizes from ``low`` to ``high``."""
    while low <= high:
        yield (low := ladder(low))
        low += 1


def cached_blocks(count: int, page: int) -> int:
    """The bucket of the blocks that a prefill reads."""
    small = [max(blocks_for(tokens, page), LEAST) for tokens in _CACHED_TOKENS]
    if count <= small[-1]:
        return small[bisect.bisect_left(small, count)]
    return round_up(count, max(power_below(count - 1) // 2, 1))


@dataclass(frozen=True)
class Ladders:
    """On a card, padded blocks are read, and rows and short prompts cost little beside the weights.
    On the CPU it is the other way round."""

    options: Options
    is_card: bool
    page: int
    windows: Sequence[int | None]  # of each kind of layer
    capacities: Sequence[int]
    weight_bytes: int
    block_bytes: int  # over all layers

    @property
    def _few_tokens(self) -> int:
        """These cost about as much as reading the weights once more."""
        return 128 if self.is_card else 32

    def tokens(self, count: int) -> int:
        if not has_default_lengths(self.options):
            return max(length_ladder(self.options)(count), LEAST)
        return max(2 * power_below(count - 1), self._few_tokens)

    @property
    def most_tokens(self) -> int:
        """In one prefill. Its requests are masked from each other, which costs their square."""
        wanted = MOST_TOKENS if self.is_card else MOST_TOKENS // 2
        return self.tokens(min(wanted, max(self.options.buckets or [wanted])))

    def next_tokens(self, waiting: int) -> int:
        """How many to run now: a full bucket and then the rest, if that is less padding."""
        if waiting >= self.most_tokens:
            return self.most_tokens
        below = max((n for n in rungs(self.tokens, 1, waiting) if n <= waiting), default=0)
        in_two = below + self.tokens(waiting - below) + self._few_tokens
        return below if below and in_two < self.tokens(waiting) else waiting

    def logits(self, tokens: int) -> int:
        """How many prompts may end in a prefill of this bucket."""
        return max(tokens // 32, 4)

    def cached(self, blocks: int) -> int:
        return cached_blocks(blocks, self.page)

    def cached_by_kind(self, bucket: int) -> list[int]:
        """A sliding layer has no more to read than its window."""
        return [
            min(bucket, self.cached(blocks_for(window, self.page))) if window else bucket
            for window in self.windows
        ]

    def rows(self, count: int) -> int:
        if self.options.batch_buckets:
            return max(batch_ladder(self.options)(count), LEAST)
        if self.is_card:
            return max(2 * power_below(count - 1), 32) if count <= 128 else round_up(count, 64)
        return 4 if count <= 4 else round_up(count, max(power_below(count - 1) // 4, 8))

    def blocks(self, count: int, rows: int, in_order: bool) -> int:
        """Of all that a decode step's requests have."""
        rung = 4 if self.is_card else rows * _BLOCKS_PER_ROW
        weights = (self.weight_bytes + FIXED_BYTES) / self.block_bytes
        while rung < count:
            spent = _CACHE_OVERHEAD * rung / (weights + rung) if in_order else 0
            step = min(int((weights + rung) * max(_COARSEST - spent, _FINEST)), rung)
            rung += max(step, 4) if self.is_card else 3 * rung
        return rung

    def blocks_by_kind(self, bucket: int, rows: int, in_order: Sequence[bool]) -> list[int]:
        """The sizes of all kinds follow from one bucket, so that they add no programs."""
        found = []
        for window, capacity, is_direct in zip(
            self.windows, self.capacities, in_order, strict=True
        ):
            size = min(bucket, rows * blocks_for(window, self.page)) if window else bucket
            found.append(max(min(size, capacity), LEAST) if is_direct else size)
        return found
