"""Made-up requests that between them reach every graph and bucket of some traffic.

Dynamo traces apart the sizes 1 and 2, the sizes around a sliding window, and calls with and without
padding, since ``generate`` drops a mask of all ones.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gaudi_compile.compiler.bucketing import Ladders, Rounding, Warmed, turn_ladders
from gaudi_compile.compiler.buckets import batch_ladder, length_ladder, prompt_ladder
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations import traffic
from gaudi_compile.options import MAX_SIZE, Options
from gaudi_compile.runtime.plan_buckets import MOST_BUCKETS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_FIRST_STEPS = 4


@dataclass(frozen=True)
class Request:
    batch: int
    length: int
    is_padded: bool
    new_tokens: int
    cached: int = 0  # of its tokens, by an earlier turn
    is_for_decode: bool = False  # its prompt only fills the cache


def batches_for(options: Options, batches: Iterable[int]) -> list[int]:
    """Batch 1 is never padded. Past 8, the default bucket of a batch depends on the model."""
    rounded = {
        n: batch_ladder(options)(n) if options.batch_buckets or n <= 8 else n for n in batches
    }
    return list({(size == 1, bucket): size for size, bucket in rounded.items()}.values())


def bottom(ladder: Rounding, top: int) -> int:
    """The shortest length in a bucket."""
    return bisect.bisect_left(range(top), top, lo=1, key=ladder)


def rungs(ladder: Rounding, low: int, high: int) -> Iterator[int]:
    """The longest length of each bucket in this range."""
    while low <= high:
        yield (low := min(max(ladder(low), low), high))
        low += 1


def _special(config: PreTrainedConfig) -> set[int]:
    return {1, 2, 3} | {w + d for w in traffic.windows(config) for d in range(-3, 3) if w + d > 0}


def walks(
    options: Options,
    config: PreTrainedConfig,
    batches: Iterable[int],
    lengths: Iterable[int],
    new_tokens: int,
) -> list[Request]:
    """For a cache that cannot be filled at a stroke: a step for each length that it can grow to."""
    ladder, longest = length_ladder(options), traffic.positions(config) or MAX_SIZE * 2
    sizes, requests = batches_for(options, batches), []
    for batch, is_padded in itertools.product(sizes, (False, True)):
        for top in sorted(set(map(prompt_ladder(options), lengths))):
            low, top = max(bottom(ladder, ladder(top)), 1 + is_padded), min(top, longest - 1)
            if low == longest:  # its bucket holds no other length, and has room for no step
                requests.append(Request(batch, low, is_padded, 1))
            starts = {low, top} | {length for length in _special(config) if low <= length <= top}
            for length in sorted(start for start in starts if is_padded < start < longest):
                steps = top - low + new_tokens if length == low else min(new_tokens, _FIRST_STEPS)
                requests.append(Request(batch, length, is_padded, min(steps, longest - length)))
    _check_count(ladder, len(sizes), requests)
    return requests


def _check_count(ladder: Rounding, batch_buckets: int, requests: Sequence[Request]) -> None:
    """Programs past the limit would push out those that were built first."""
    visited: set[int] = set()
    for start, steps in {(request.length, request.new_tokens) for request in requests}:
        bucket = start - 1
        while bucket < start + steps - 1:
            visited.add(bucket := ladder(bucket + 1))
            if len(visited) * batch_buckets > MOST_BUCKETS:
                raise ConfigError(
                    f"these sizes need more than the {MOST_BUCKETS} programs that a graph keeps; "
                    "use fewer, larger buckets"
                )


@dataclass(frozen=True)
class Strokes:
    """The requests for one batch, each of which starts at the length that it is for."""

    options: Options
    config: PreTrainedConfig
    warmed: Warmed
    prompts: Sequence[range]  # the lengths to cover
    new_tokens: int
    like: Request

    @property
    def _decoded(self) -> list[range]:
        """The lengths of the cache after a decode step."""
        end = self.warmed.final_length
        if self.warmed.context:
            return [range(self.prompts[0].start + 1, self.warmed.context)]
        return [range(x.start + 1, min(x.stop + self.new_tokens - 1, end)) for x in self.prompts]

    def first(self) -> list[Request]:
        """These show the ladders, which depend on the model."""
        ends = [self.prompts[-1][-1], *(x[-1] for x in self._decoded[-1:] if x)]
        return [self._prefill(ends[0]), *map(self._decode, ends[1:])]

    def prefills(self, ladders: Iterable[Ladders]) -> list[Request]:
        return list(map(self._prefill, self._edges(self._roundings(ladders), self.prompts)))

    def decodes(self, ladders: Iterable[Ladders]) -> list[Request]:
        roundings: list[Rounding] = [*self._roundings(ladders), length_ladder(self.options)]
        return list(map(self._decode, self._edges(roundings, self._decoded)))

    def _prefill(self, length: int) -> Request:
        return replace(self.like, length=length)

    def _decode(self, total: int) -> Request:
        """Some buckets end a step before their rung."""
        length = max(total - 2, self.prompts[0].start)
        return replace(self.like, length=length, new_tokens=total - length + 1, is_for_decode=True)

    def _roundings(self, ladders: Iterable[Ladders]) -> Iterator[Rounding]:
        for each in ladders:
            reserved = 0 if traffic.windows(self.config) else each.reserved
            yield each.length
            yield lambda n, each=each, least=reserved: each.capacity(max(n, least))  # type: ignore[misc]

    def _edges(self, roundings: Iterable[Rounding], spans: Sequence[range]) -> list[int]:
        found = {n for n in _special(self.config) if any(n in span for span in spans)}
        for ladder, span in itertools.product(roundings, spans):
            found.update(rungs(ladder, span.start, span.stop - 1))
        return sorted(found)

    def turns(self) -> list[Request]:
        """Prompts that continue from a kept cache."""
        least, most = self.prompts[0].start, self.warmed.context - 1
        pairs = self._pairs(lambda pasts: pasts, self.prompts[-1][-1], least, most)
        return [replace(self.like, length=past + new, cached=past) for past, new in pairs]

    def chunks(self, size: int) -> list[Request]:
        """Prompts whose last chunk is each kind of chunk."""
        most = self.prompts[-1][-1]
        pairs = self._pairs(lambda _: range(size, most, size), size, size, most)
        return [replace(self.like, length=past + new) for past, new in pairs]

    def _pairs(
        self, allowed: Callable[[set[int]], Iterable[int]], most_new: int, least: int, most: int
    ) -> list[tuple[int, int]]:
        """Lengths of a cache and of what is added to it: one for each way in which they round."""
        prompts, context = turn_ladders(self.options, self.warmed)
        windows, special = traffic.windows(self.config), _special(self.config)
        totals = {n + d for n in rungs(context, 1, most) for d in (-1, 0, 1)} | special
        news = {n + d for n in rungs(prompts, 1, most_new) for d in (0, 1)} | special
        news |= {total - window + d for total in totals for window in windows for d in (0, 1)}

        def kind(past: int, new: int) -> Hashable:
            sizes = (past, new, past + new)
            sides = [min(max(n - window, -2), 1) for window in windows for n in sizes]
            held = [context(min(past, w - 1) + new + d) for w in windows for d in (0, 1)]
            return min(past, 2), min(new, 2), prompts(new), context(past + new), *sides, *held

        found = {
            kind(past, new): (past, new)
            for new in sorted(n for n in news if 0 < n <= most_new)
            for past in sorted(allowed(special | {total - new for total in totals}))
            if least <= past <= most - new
        }
        return list(found.values())
