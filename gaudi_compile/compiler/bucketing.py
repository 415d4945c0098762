"""Chooses the buckets of one call of a plan.

Explicit options are followed as they are. Otherwise steps are chosen so that padding adds little to
the bytes of a decode step: coarse where the weights dominate, and fine where the cache does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gaudi_compile.compiler.buckets import (
    batch_ladder,
    has_default_lengths,
    image_ladder,
    length_ladder,
    power_below,
    prompt_ladder,
    round_up,
    training_ladder,
)
from gaudi_compile.compiler.step_bytes import FIXED_BYTES, StepBytes
from gaudi_compile.ir import Size, facts, shape
from gaudi_compile.ir.arithmetic import evaluator
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.nodes import specs
from gaudi_compile.ir.plan import Plan
from gaudi_compile.ir.roles import CrossCache
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.ops import Attention
from gaudi_compile.options import Options
from gaudi_compile.passes.pad.segments import band_for

Rounding = Callable[[int], int]

# One rung adds at most this share to a decode step's bytes, and half of it on average.
_LENGTH_SHARE, _BATCH_SHARE = 1 / 8, 1 / 16
_FINEST_LENGTH, _FINEST_BATCH = 32, 4
_TYPICAL_CONTEXT = 2048  # a batch's bucket must not change as its cache grows
_TIGHT, USABLE = 0.85, 0.99  # shares of the device's memory
_BULK = 16  # rows
# Tokens times the bytes of the weights, that are too little work to be worth another program.
_FREE_WORK, _FREE_WORK_ON_A_CARD = 2**32, 2**37
# Attention over so many rows costs a turn little beside its weights.
_SHORT_CONTEXT = 1024
_SHORT_MASK = 2**15  # entries, of a few bytes each
_KINDS = ("batch", "length", "cache")
_IN_A_TOWER = (("batch", "images"), ("length", "patches"))


@dataclass(frozen=True)
class Warmed:
    """The traffic that a model was warmed up for. A smaller request takes the same programs."""

    batches: tuple[int, ...]
    prompts: tuple[int, ...]
    final_length: int
    context: int = 0  # the longest cache of a chat or a chunked prompt; 0 if there are none

    def joined(self, other: Warmed) -> Warmed:
        batches, prompts = {*self.batches, *other.batches}, {*self.prompts, *other.prompts}
        longest = max(self.final_length, other.final_length)
        context = max(self.context, other.context)
        return Warmed(
            tuple(sorted(batches)),
            tuple(sorted(prompts)),
            longest,
            context and max(context, longest),
        )


@dataclass(frozen=True)
class Ladders:
    batch: Rounding
    length: Rounding
    capacity: Rounding  # of a slab
    reserved: int  # the rows to allocate at once for a cache that keeps all of them
    source: Rounding  # of a cross-attention cache, on which a prefill and its steps must agree
    free_tokens: int = 0  # if not 0, a large batch has finer lengths, down to so many tokens a rung
    context: Rounding | None = None  # of a turn's lengths, other than that of its new tokens


class Bucketing:
    """A bucket is known by its key: the rounded value of each of the plan's atoms."""

    def __init__(self, plan: Plan, options: Options, memory: int | None) -> None:
        self._plan, self._options, self._memory = plan, options, memory
        self.bytes = StepBytes.of(plan, options.release_weights)
        self.coarse_lengths, self._coarse_batches = length_ladder(options), batch_ladder(options)
        self._kinds = list(map(self.kind, plan.axes.atoms))
        # For each atom: the groups whose whole length it is.
        self._groups = [
            [index for index, group in enumerate(plan.groups) if group.total == atom]
            for atom in plan.axes.atoms
        ]
        crossed = [node for node in inputs(plan.graph) if isinstance(facts.role(node), CrossCache)]
        sources = {shape(node)[2] for node in crossed}
        sources |= {group.total for group in plan.groups if group.is_cross}
        self._has_sources = bool(sources)
        self._sources = [at for at, atom in enumerate(plan.axes.atoms) if atom in sources]
        self._followers = self._find_followers()
        places = {atom: at for at, atom in enumerate(plan.axes.atoms)}
        self._ties = {places[atom]: tie for atom, tie in plan.ties.items()}
        self._segments = {places[atom]: total for atom, total in plan.segments.items()}
        self._ladders: dict[tuple[int, int, Warmed | None], Ladders] = {}
        own = [group for group in plan.groups if not group.is_cross]
        is_turn = any(group.past != 0 for group in own) and not self._has_sources
        self.stage = "decode" if plan.is_decode else "turn" if is_turn else "prefill"
        queries = {shape(node)[2] for node in Attention.find(plan.graph)}
        self._is_query = [atom in queries for atom in plan.axes.atoms]
        # When every window is full, the one length that still grows is that of the caller's mask.
        slides = plan.is_decode and own and all(group.dropped != 0 for group in plan.groups)
        self._masks = [
            at
            for at, atom in enumerate(plan.axes.atoms if slides and not self._has_sources else ())
            if self._kinds[at] == "length" and not self._groups[at] and not _is_read(atom, plan)
        ]

    def _find_followers(self) -> dict[int, tuple[int, Callable[[int], list[int]]]]:
        """The lengths that follow from another, as ``n + 3`` does from ``n``: which, and how."""
        atoms, found = self._plan.axes.atoms, {}
        for at, atom in enumerate(atoms):
            leader, *others = atom.free_symbols
            is_derived = self._kinds[at] == "length" and atom != leader and not self._groups[at]
            if is_derived and not others and leader in atoms:
                found[at] = atoms.index(leader), evaluator([leader], [atom])
        return found

    def kind(self, size: Size) -> str:
        """One of ``_KINDS``. A capacity or an extent is "cache", and is a bucket already."""
        if not self._plan.axes.is_padded(size):
            return "cache"
        return "batch" if size.free_symbols <= self._plan.batch_symbols else "length"

    def round(self, size: Size, value: int, ladders: Ladders) -> int:
        kind = self.kind(size)
        return (
            value
            if kind == "cache"
            else (ladders.batch if kind == "batch" else ladders.length)(value)
        )

    def key(
        self, atoms: Sequence[int], ladders: Ladders, capacities: Sequence[int]
    ) -> tuple[int, ...]:
        """No length is rounded past the slab that it is read from.

        A length that follows from another is sized for that one's bucket, and so adds no programs.
        """
        key = []
        for at, (size, kind) in enumerate(zip(atoms, self._kinds, strict=True)):
            if at in self._masks:
                size = _in_steps_of(8, max(_SHORT_MASK, 32 * max(capacities)), size)
            elif kind == "length":
                slabs = [capacities[group] for group in self._groups[at]] or sorted(capacities)[-1:]
                ladder = ladders.length if self._is_query[at] else ladders.context or ladders.length
                size = min([ladder(size), *[rows for rows in slabs if rows >= size]])
            key.append(ladders.batch(size) if kind == "batch" else size)
        if ladders.free_tokens:
            self._refine(key, atoms, ladders.free_tokens)
        for at in self._sources:
            key[at] = ladders.source(atoms[at])
        for at, (leader, value_at) in self._followers.items():
            (most,) = value_at(key[leader])
            if most >= atoms[at]:
                key[at] = most if most > key[leader] else min(ladders.length(most), key[leader])
        for at, (size, more) in self._ties.items():
            most = self._size(size, key) + more
            key[at] = most if most >= atoms[at] else key[at]
        for at, total in self._segments.items():
            key[at] = band_for(atoms[at], self._size(total, atoms), self._size(total, key))
        return tuple(key)

    def _refine(self, key: list[int], atoms: Sequence[int], free_tokens: int) -> None:
        """With no cache, a large batch costs in proportion to its length."""
        rows = math.prod(n for n, kind in zip(key, self._kinds, strict=True) if kind == "batch")
        for at, kind in enumerate(self._kinds if rows >= _BULK else ()):
            if kind == "length":
                step = power_below(max((atoms[at] - 1) // 8, free_tokens // rows, 2))
                key[at] = min(key[at], round_up(max(atoms[at], 1), step))

    def _size(self, size: Size, values: Sequence[int]) -> int:
        """Given the atoms or a key."""
        atoms, factors = self._plan.axes.atoms, self._plan.axes.factors(size)
        return math.prod(values[atoms.index(f)] if is_symbolic(f) else f for f in factors)

    def volume(self, sizes: Sequence[int]) -> int:
        """Of the atoms or of a key. The two together give the share of padding."""
        derived = (self._followers, self._ties, self._segments, self._masks)
        own = [at for at in range(len(sizes)) if not any(at in each for each in derived)]
        if self._plan.is_tower:  # its other lengths are those of merged patches
            own = list({self._kinds[at]: at for at in reversed(own)}.values())
        return math.prod(sizes[at] for at in own)

    def name(self, key: Sequence[int]) -> str:
        """Such as "decode: batch 4, length 128, cache 128"."""
        unnamed = {*self._ties, *self._segments, *self._masks}
        own = [at for at in range(len(key)) if at not in unnamed]
        sizes = dict.fromkeys((self._kinds[at], key[at]) for at in own)
        if self._plan.is_tower:
            parts = [
                f"{name} {n}" for wanted, name in _IN_A_TOWER for kind, n in sizes if kind == wanted
            ]
            parts += [f"segments {key[at]}" for at in self._segments if key[at]]
            return f"tower: {', '.join(dict.fromkeys(parts)) or 'fixed sizes'}"
        parts = [f"{kind} {n}" for wanted in _KINDS for kind, n in sizes if kind == wanted]
        stage = "decode" if self._plan.is_decode else "training" if self._plan.joint else "forward"
        return f"{stage}: {', '.join(parts) or 'fixed sizes'}"

    def for_beams(self, ladders: Ladders, beams: int) -> Ladders:
        """A padded beam would read a whole cross-attention cache, so only requests are rounded."""
        if not self._has_sources:
            return ladders
        return replace(ladders, batch=lambda rows: ladders.batch(-(-rows // beams)) * beams)

    def ladders(self, batch: int, final_length: int, warmed: Warmed | None) -> Ladders:
        """``batch`` is that of the caches, and ``final_length`` is 0 if it is not known."""
        if self._plan.is_tower:
            patches = prompt_ladder(self._options)
            return Ladders(image_ladder(self._options), patches, self.coarse_lengths, 0, patches)
        if self._plan.joint:
            lengths = training_ladder(self._options)
            return Ladders(image_ladder(self._options), lengths, lengths, 0, lengths)
        key = (batch, final_length, warmed)
        if key not in self._ladders:
            if len(self._ladders) > 4096:
                self._ladders.clear()
            chosen = _choose(self.bytes, self._options, self._memory, self._plan.is_decode, *key)
            if warmed and warmed.context and self.stage == "turn":
                chosen = _for_turns(chosen, self._options, warmed)
            self._ladders[key] = chosen
        return self._ladders[key]


def _is_read(length: Size, plan: Plan) -> bool:
    """Whether any tensor of floats has this length, other than a mask."""
    likes = (like for node in plan.graph.nodes for like in specs(node))
    return any(length in x.shape[:-1] and x.dtype.is_floating_point for x in likes)


def _in_steps_of(factor: int, first: int, size: int) -> int:
    return first if size <= first else _in_steps_of(factor, first * factor, size)


def turn_ladders(options: Options, warmed: Warmed) -> tuple[Rounding, Rounding]:
    """For a turn's new tokens, and for its context. Each pair is a program, so both are sparse."""
    fine, coarse = prompt_ladder(options), length_ladder(options)

    def new_tokens(size: int) -> int:
        covering = [n for n in warmed.prompts if n >= size]
        return min([*covering, coarse(_in_steps_of(2, 1, size))]) if covering else fine(size)

    def context(size: int) -> int:
        most = coarse(warmed.context + 1)
        return (
            min(coarse(_in_steps_of(4, _SHORT_CONTEXT, size)), most)
            if size <= most
            else coarse(size)
        )

    return new_tokens, context


def _for_turns(ladders: Ladders, options: Options, warmed: Warmed) -> Ladders:
    new_tokens, context = turn_ladders(options, warmed)
    most = ladders.capacity(warmed.context + 1)

    def capacity(rows: int) -> int:
        is_reserved = rows == ladders.reserved or rows > most
        return ladders.capacity(rows) if is_reserved else min(context(rows), most)

    return replace(ladders, length=new_tokens, context=context, capacity=capacity)


def _choose(
    cost: StepBytes,
    options: Options,
    memory: int | None,
    is_decode: bool,
    batch: int,
    final_length: int,
    warmed: Warmed | None,
) -> Ladders:
    coarse_batches, coarse = batch_ladder(options), length_ladder(options)
    prompts = _as_warmed(prompt_ladder(options), coarse, warmed.prompts if warmed else ())
    if warmed and warmed.context and has_default_lengths(options):
        prompts, _ = turn_ladders(options, warmed)
    stated = options.max_length + 1 if options.max_length else 0
    if not cost.per_token and not cost.per_row:
        is_free = cost.dense and has_default_lengths(options) and not warmed
        work = _FREE_WORK_ON_A_CARD if memory else _FREE_WORK
        free_tokens = max(work // cost.dense, 1) if is_free else 0
        return Ladders(coarse_batches, prompts, coarse, stated, prompts, free_tokens)
    final_length = max(final_length, warmed.final_length if warmed else 0)

    def batches(fine: Rounding) -> Rounding:
        if options.batch_buckets:
            return coarse_batches
        return _as_warmed(fine, coarse_batches, warmed.batches if warmed else ())

    def slab_bytes(rows: int, length: int) -> int:
        return rows * (length * cost.per_token + cost.per_row)

    batch_of = batches(lambda n: min(coarse_batches(n), round_up(max(n, 1), _batch_step(cost, n))))
    if not cost.per_token:
        return Ladders(batch_of, prompts, coarse, stated, prompts)
    if not has_default_lengths(options):
        return Ladders(batch_of, coarse, coarse, stated, coarse)
    step = functools.partial(_length_step, cost, batch_of(batch))

    def capacity(rows: int) -> int:
        return min(coarse(rows), round_up(max(rows, 1), step(rows)))

    wanted = stated or final_length
    grow: Rounding = capacity
    if memory and cost.resident + slab_bytes(batch_of(batch), capacity(wanted)) > _TIGHT * memory:
        exact_batch = batches(lambda n: max(n, 1))
        # Padding could be what does not fit.
        if cost.resident + slab_bytes(exact_batch(batch), wanted) <= USABLE * memory:
            batch_of, grow = exact_batch, lambda rows: round_up(max(rows, 1), _FINEST_LENGTH)
        else:
            wanted = stated  # the request may end early enough
    elif not memory and slab_bytes(batch_of(batch), wanted) > max(cost.resident, FIXED_BYTES):
        wanted = stated  # other programs share this memory

    def attended(rows: int) -> int:
        return round_up(max(rows, 1), step(rows)) if rows <= wanted else grow(rows)

    return Ladders(batch_of, attended if is_decode else prompts, grow, wanted, prompts)


def _length_step(cost: StepBytes, batch: int, length: int) -> int:
    column = batch * cost.per_token
    total = cost.apart_from_cache(batch) + column * power_below(length - 1)
    return max(power_below(_LENGTH_SHARE * total / column), _FINEST_LENGTH)


def _batch_step(cost: StepBytes, batch: int) -> int:
    row, below = _TYPICAL_CONTEXT * cost.per_token + 2 * cost.per_row, power_below(batch - 1)
    total = cost.apart_from_cache(below) + row * below
    return max(power_below(_BATCH_SHARE * total / row), _FINEST_BATCH)


def _as_warmed(fine: Rounding, coarse: Rounding, sizes: Sequence[int]) -> Rounding:
    """Warm-up for one size covers the smaller ones in its bucket of the coarse ladder."""

    def rounded(size: int) -> int:
        covering = (n for n in map(fine, sizes) if size <= n <= coarse(size))
        return min(covering, default=fine(size))

    return rounded if sizes else fine
