"""Runs a step's requests: their prompts in a few prefills, and all the others in one decode."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gaudi_compile.compat.module_calls import CompiledModel, Path, own_copy
from gaudi_compile.compat.tensors import with_varying_rows
from gaudi_compile.integrations.serving import traced
from gaudi_compile.integrations.serving.ladders import MOVES, Ladders, blocks_for, rungs
from gaudi_compile.integrations.serving.places import Integers, Places
from gaudi_compile.integrations.serving.traced import (
    BLOCK,
    FILLED,
    ID,
    KEY_OF,
    NEVER,
    NOBODY,
    OWNER,
    POSITION,
    REQUEST,
    SLOT,
    Pools,
)
from gaudi_compile.runtime import requests
from gaudi_compile.runtime.requests import Request, Sized


@dataclass(frozen=True)
class Run:
    """Tokens of one request that follow each other."""

    number: int | None  # by which the caller wants the logits after the last of them
    ids: Sequence[int]
    past: int
    blocks: Sequence[Sequence[int]]  # all that the request has, for each kind of layer


@dataclass(frozen=True)
class Computed:
    """The first rows of the tensors are those of ``runs``."""

    runs: list[Run]
    logits: Tensor
    greedy: Tensor


class Engine:
    def __init__(
        self,
        model: CompiledModel,
        path: Path,
        pools: Pools,
        ladders: Ladders,
        device: torch.device,
    ) -> None:
        self._model, self._path, self.pools, self.ladders = model, path, pools, ladders
        self._device = device
        self.places = [Places(capacity) for capacity in ladders.capacities]
        config = ladders.options.quant_config
        # Asked here, since a trace that reads a signature loses a guard, and cannot be stored.
        part: Any = model.root.get_submodule(".".join(path))
        self._can_cut = part._supports_logits_to_keep()
        # A prefill's padding repeats a real token, so it adds nothing to what is measured.
        self._only_prefills = config is not None and config.mode == "measure"

    def step(self, runs: Sequence[Run]) -> Iterator[Computed]:
        decoded = 0 if self._only_prefills else 1  # the tokens of a run that is decoded
        if singles := [run for run in runs if len(run.ids) == decoded]:
            yield self._decode(singles)
        waiting = deque(run for run in runs if len(run.ids) > decoded)
        while waiting:
            yield self._prefill(*self._pack(waiting))

    def _count(self, kind: int, length: int) -> int:
        """The blocks that a request of this length fills, in one kind of layer."""
        return blocks_for(min(length, self.ladders.windows[kind] or NEVER), self.pools.page)

    def _counts(self, length: int) -> Integers:
        return np.array([self._count(kind, length) for kind in range(len(self.places))])

    def _pack(self, waiting: deque[Run]) -> tuple[list[Run], int, int]:
        """Takes the next prefill's runs. Gives them, with its buckets of tokens and blocks."""
        ladders, taken = self.ladders, list[Run]()
        wanted = room = ladders.next_tokens(sum(len(run.ids) for run in waiting))
        ends, cached, bucket = ladders.logits(ladders.tokens(wanted)), self._counts(0), 0
        while waiting and room and ends:
            own = self._counts(waiting[0].past)
            larger = max(bucket, ladders.cached(int(own.max())))
            if (cached + own > ladders.cached_by_kind(larger)).any():
                break
            run, cached, bucket = waiting.popleft(), cached + own, larger
            if len(run.ids) > room:
                waiting.appendleft(replace(run, ids=run.ids[room:], past=run.past + room))
                run = replace(run, number=None, ids=run.ids[:room])
            taken.append(run)
            room, ends = room - len(run.ids), ends - (run.number is not None)
        tokens = ladders.tokens(wanted - room)
        fits = sum(run.number is not None for run in taken) <= ladders.logits(tokens)
        return taken, tokens if fits else ladders.tokens(wanted), bucket

    def _tokens(self, runs: Sequence[Run], size: int) -> Integers:
        """The table of a step's tokens. Padding repeats the last, but is no key and is not kept."""
        lengths, page = np.array([len(run.ids) for run in runs]), self.pools.page
        request, starts = np.repeat(np.arange(len(runs)), lengths), np.cumsum(lengths) - lengths
        pasts = np.array([run.past for run in runs])
        position = np.arange(len(request)) + (pasts - starts)[request]
        table = np.empty((size, SLOT + len(self.places)), np.int64)
        real, padding = table[: len(request)], table[len(request) :]
        real[:, ID] = [token for run in runs for token in run.ids]
        real[:, POSITION], real[:, REQUEST], real[:, KEY_OF] = position, request, request
        padding[:], padding[:, KEY_OF] = real[-1], NOBODY
        for kind, (places, window) in enumerate(
            zip(self.places, self.ladders.windows, strict=True)
        ):
            table[:, SLOT + kind] = places.spare * page + np.arange(size) % page
            if not runs[0].blocks:
                continue  # a rehearsal
            # A sliding layer's slots are a ring, which keeps the last tokens of a run.
            index, offset = np.divmod(position % (window or NEVER), page)
            blocks = [
                runs[r].blocks[kind][i]
                for r, i in zip(request.tolist(), index.tolist(), strict=True)
            ]
            is_kept = position + (window or NEVER) >= (pasts + lengths)[request]
            real[is_kept, SLOT + kind] = (places.of(blocks) * page + offset)[is_kept]
        return table

    def _listed(
        self, runs: Sequence[Run], kind: int, lengths: Sequence[int]
    ) -> tuple[Integers, Integers, Integers]:
        """For each block of requests of these lengths: its place, its run, and its first slot."""
        page = self.pools.page
        counts = [self._count(kind, length) if runs[0].blocks else 0 for length in lengths]
        blocks = [b for run, n in zip(runs, counts, strict=True) if n for b in run.blocks[kind][:n]]
        owners = np.repeat(np.arange(len(runs)), counts)
        first = (np.arange(len(blocks)) - (np.cumsum(counts) - counts)[owners]) * page
        return self.places[kind].of(blocks), owners, first

    def _prefill(self, runs: list[Run], tokens: int, bucket: int) -> Computed:
        page, pasts, tables = self.pools.page, np.array([run.past for run in runs]), []
        lengths = np.array([len(run.ids) for run in runs])
        for kind, size in enumerate(self.ladders.cached_by_kind(bucket)):
            places, owners, first = self._listed(runs, kind, pasts.tolist())
            window, last = self.ladders.windows[kind] or NEVER, pasts[owners, None] - 1
            # A run that laps its window's ring overwrites keys that it needs: set them aside.
            is_lapped = (pasts + lengths > window)[owners]
            aside = self.places[kind].spare + 1 + np.arange(is_lapped.sum())
            self.copy(kind, np.stack([places[is_lapped], aside], 1))
            places[is_lapped] = aside
            slots = first[:, None] + np.arange(page)
            table = np.full((size, FILLED + page), NEVER)
            table[:, BLOCK], table[:, OWNER] = self.places[kind].spare, NOBODY
            # They lie next to the new tokens, so that a kernel skips more.
            real = table[size - len(places) :]
            real[:, BLOCK], real[:, OWNER] = places, owners
            is_filled = (slots <= last) & (slots < window)
            real[:, FILLED:] = np.where(is_filled, last - (last - slots) % window, NEVER)
            tables.append(self._sent(table))
        ends = np.cumsum(lengths) - 1
        ending = [at for at, run in enumerate(runs) if run.number is not None]
        kept = np.zeros(self.ladders.logits(tokens), np.int64)
        kept[: len(ending)] = ends[ending]
        sized = Sized(
            f"prefill: tokens {tokens}, cached blocks {bucket}", int(ends[-1]) + 1, tokens
        )
        given = self._sent(self._tokens(runs, tokens)), tables, self._sent(kept)
        return Computed([runs[at] for at in ending], *self._call(traced.prefill, sized, *given))

    def _decode(self, runs: list[Run]) -> Computed:
        lengths, rows = [run.past + 1 for run in runs], self.ladders.rows(len(runs))
        live = [self._listed(runs, kind, lengths)[0] for kind in range(len(self.places))]
        in_order = self.ladders.is_card and all(len(np.unique(x)) == len(x) for x in live)
        bucket = self.ladders.blocks(max(map(len, live)), rows, in_order)
        return self._decode_in(runs, rows, bucket, in_order)

    def _decode_in(self, runs: list[Run], rows: int, bucket: int, in_order: bool) -> Computed:
        """A block has one place in the pool's order, so requests that share one gather theirs."""
        ladders, lengths = self.ladders, np.array([run.past + 1 for run in runs])
        direct = [in_order or (ladders.is_card and bool(window)) for window in ladders.windows]
        tables, read = [], 0
        for kind, size in enumerate(ladders.blocks_by_kind(bucket, rows, direct)):
            places, owners, first = self._listed(runs, kind, lengths.tolist())
            if direct[kind] and len(moves := self.places[kind].bring_below(size, places)):
                self.copy(kind, moves)
                places, _, _ = self._listed(runs, kind, lengths.tolist())
            table = np.tile([self.places[kind].spare, NOBODY, 0], (size, 1))
            filled = np.minimum(lengths[owners], ladders.windows[kind] or NEVER) - first
            entries = np.stack([places, owners, np.minimum(filled, self.pools.page)], 1)
            table[places if direct[kind] else slice(len(places))] = entries
            tables.append(self._sent(table))
            read = max(read, len(places))
        name = f"decode: requests {rows}, {'' if in_order else 'gathered '}blocks {bucket}"
        sized = Sized(name, read, bucket) if ladders.is_card else Sized(name, len(runs), rows)
        given = self._sent(self._tokens(runs, rows)), tables, direct, bool(ladders.options.verify)
        return Computed(runs, *self._call(traced.decode, sized, *given))

    def copy(self, kind: int, moves: Integers) -> None:
        """From each place of the first column to that of the second."""
        page = self.pools.page
        pools = [pool for own, *pair in self.pools.layers.values() if own == kind for pool in pair]
        for start in range(0, len(moves), MOVES[-1]):
            some = moves[start : start + MOVES[-1]]
            table = np.full((next(n for n in MOVES if n >= len(some)), 2), self.places[kind].spare)
            table[: len(some)] = some
            slots = ((column[:, None] * page + np.arange(page)).ravel() for column in table.T)
            sources, targets = map(self._sent, slots)
            for pool in pools:
                pool.copy(sources, targets)

    def _sent(self, table: Integers) -> Tensor:
        return with_varying_rows(torch.from_numpy(table).to(self._device))

    def _call(
        self, step: Callable[..., Any], sized: Sized, *given: object
    ) -> tuple[Tensor, Tensor]:
        own = own_copy(step, f"{step.__name__} in pages of {self.pools.page}, {self.pools.windows}")
        with requests.stating(Request(sized=sized)):
            return self._model.run(
                own, self._model.root, self._path, self.pools, self._can_cut, *given
            )

    def rehearsals(
        self, most_requests: int, longest: int, most_tokens: int, may_share: bool
    ) -> Iterator[Callable[[], Computed | None]]:
        """A call for each program that such traffic can need. They write only to spare blocks."""
        ladders, runs = self.ladders, [Run(0, [0], 0, [])]
        most_blocks = min(int(self._counts(longest).max()), max(ladders.capacities))
        for tokens in rungs(ladders.tokens, 1, min(most_tokens, ladders.most_tokens)):
            for bucket in rungs(ladders.cached, 1, most_blocks):
                yield functools.partial(self._prefill, runs, tokens, bucket)
        modes = [True, False][: 1 + may_share] if ladders.is_card else [False]
        least = 1
        for rows in rungs(ladders.rows, 1, 0 if self._only_prefills else most_requests):
            for in_order in modes:
                # The scheduler gives a step no more tokens to read than the pool has slots.
                room = max(ladders.capacities) + (0 if in_order else 2 * rows)
                most = min(min(rows, most_requests) * most_blocks, room)
                ladder = functools.partial(ladders.blocks, rows=rows, in_order=in_order)
                for bucket in rungs(ladder, least, most):
                    yield functools.partial(self._decode_in, runs, rows, bucket, in_order)
            least = rows + 1
        for kind, places in enumerate(self.places if ladders.is_card else ()):
            for count in MOVES:
                yield functools.partial(self.copy, kind, np.full((count, 2), places.spare))
