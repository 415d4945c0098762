"""KV slabs: the storage behind the views that a cache object holds.

A slab is appended to in place only through the one view that ends at its tip. A cache that was
forked, cropped, reordered, repointed or built by hand is copied to a new slab. So no step changes
an earlier entry, although successive entries share their rows.
"""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.tensors import storage_id, untracked_views
from gaudi_compile.compiler.bucketing import Ladders
from gaudi_compile.ir import Spec
from gaudi_compile.ir.plan import CacheGroup
from gaudi_compile.runtime import memory
from gaudi_compile.targets.launcher import Launcher, Lease


class _Tip(weakref.ref):
    """Says that a view ends at its slab's tip. It lives as long as the view, or until claimed."""

    __slots__ = ("key", "layout", "lease", "offset")
    key: int
    lease: Lease
    offset: int
    layout: tuple[object, ...]  # of the view, which `.data = ` or `transpose_` can change


def layout_in(view: Tensor, slab: Tensor) -> tuple[object, ...]:
    """With no address or id of a storage, which in lazy mode changes as a tensor is computed."""
    return storage_id(view) == storage_id(slab), view.storage_offset(), view.shape, view.stride()


# By the view's id: an attribute on the view would follow it into copies and saved files.
_tips: dict[int, _Tip] = CACHES.add("tips", {})


def _forget(tip: _Tip) -> None:
    _tips.pop(tip.key, None)


def _is_intact(tip: _Tip | None, view: Tensor | None) -> bool:
    """A tip outlives its view if a Ctrl-C lands in ``_forget``, and the id is then reused."""
    if view is None or tip is None:
        return False
    return tip.layout == layout_in(view, tip.lease.slab) and tip() is view


def _take_tip(view: Tensor | None) -> _Tip | None:
    tip = _tips.pop(id(view), None)
    return tip if _is_intact(tip, view) else None


@dataclass
class Lengths:
    """A group's sizes in one call."""

    batch: int
    past: int
    total: int
    dropped: int


class OpenSlabs:
    """One group's slabs for the length of one call, with room for the new rows."""

    def __init__(
        self,
        group: CacheGroup,
        sizes: Lengths,
        batch_bucket: int,
        ladders: Ladders,
        launcher: Launcher,
        is_hidden: bool,
    ) -> None:
        """``is_hidden`` says that no caller sees the cache's entries."""
        self.group, self.sizes, self.batch_bucket = group, sizes, batch_bucket
        self._ladders, self._launcher, self._is_hidden = ladders, launcher, is_hidden
        # A full window needs a spare row, or every step would have to move it to the front.
        self.capacity = self._capacity(sizes.total + bool(sizes.dropped and sizes.past))
        self.offset = 0
        self._leases: list[Lease] = []
        self._is_alone = self._has_moved = False

    @property
    def slabs(self) -> list[Tensor]:
        return [lease.slab for lease in self._leases]

    def specs(self, capacity: int) -> list[Spec]:
        likes = (role.like for role in self.group.slabs)
        return [
            like.like((self.batch_bucket, like.shape[1], capacity, like.shape[3])) for like in likes
        ]

    @property
    def next_capacity(self) -> int:
        """What the step after this one needs."""
        return self._capacity(self.sizes.total - self.sizes.dropped + 1 + bool(self.sizes.dropped))

    def earlier_capacity(self, prompt: int, steps: int) -> int:
        """Of the slabs that these replace in a generation of these lengths; 0 if there are none."""
        if self.sizes.dropped:  # a full window moves to the front of a new slab
            return self.capacity * (steps >= self.capacity - self.sizes.total)
        rows = bisect.bisect_left(range(self.capacity), self.capacity, lo=1, key=self._capacity)
        return self._capacity(rows - 1) if rows > prompt else 0

    def fill(self, pasts: Sequence[Tensor | None]) -> None:
        """Take the slabs that hold the call's caches, or else copy those into new ones."""
        self._leases = self._claim(pasts) or self._copy(pasts, self._launcher)

    def can_follow(self, last: OpenSlabs) -> bool:
        """Whether this call can take the slabs of the call before it, which was never closed."""
        offset, sizes = last.offset + last.sizes.dropped, self.sizes
        if last.must_move or sizes.past != last.sizes.total - last.sizes.dropped:
            return False
        if (self.batch_bucket, self.capacity) != (last.batch_bucket, last.capacity):
            return False
        if offset and (self.group.offset == 0 or (not last._is_alone and last._is_seen())):
            return False
        return offset + sizes.total <= self.capacity

    def follow(self, last: OpenSlabs) -> None:
        self.offset, self._leases = last.offset + last.sizes.dropped, last._leases
        self._is_alone = last._is_alone or self.offset > 0

    def _is_seen(self, leases: Sequence[Lease] = ()) -> bool:
        """A step clears the row before the offset, which an older entry may still show."""
        return any(x.shown and self._launcher.views_of(x) > 1 for x in leases or self._leases)

    @property
    def must_move(self) -> bool:
        """Whether the next step could not use these slabs.

        Moving at once frees a long prompt's rows behind a window, and no view ever fills its slab,
        which would cost a Dynamo graph. A step clears only one dropped row.
        """
        is_full = self.offset + self.sizes.total == self.capacity and not self.group.is_cross
        return (
            self._has_moved
            or self.next_capacity != self.capacity
            or is_full
            or self.sizes.dropped > 1
        )

    def fill_for_kept_rows(self) -> None:
        """Take empty slabs for just the rows that the caller gets back, to be copied in."""
        self.capacity = self.next_capacity
        self._leases = self._copy([None] * len(self.group.slabs), self._launcher)

    def _capacity(self, rows: int) -> int:
        if self.group.is_cross:
            return self._ladders.source(self.sizes.total)
        reserved = self._ladders.reserved if self.group.dropped == 0 else 0
        return self._ladders.capacity(max(rows, reserved))

    def _claim(self, pasts: Sequence[Tensor | None]) -> list[Lease] | None:
        tips = [tip for tip in map(_take_tip, pasts) if tip is not None]
        if len(tips) < len(pasts):
            return None
        offset, leases = tips[0].offset, [tip.lease for tip in tips]
        wanted = (self.batch_bucket, self.capacity)
        if any(tip.offset != offset or tip.lease.slab.shape[::2] != wanted for tip in tips):
            return None
        if offset + self.sizes.total > self.capacity or (offset and self.group.offset == 0):
            return None
        if offset and self._is_seen(leases):
            return None
        self.offset = offset
        return leases

    def _copy(self, sources: Sequence[Tensor | None], launcher: Launcher) -> list[Lease]:
        likes = self.specs(self.capacity)
        memory.check_slabs(likes)
        # A slab made in inference mode could not be written to outside it.
        with torch.inference_mode(False), torch.no_grad():
            numbers = (role.number for role in self.group.slabs)
            leases = launcher.slabs(list(zip(numbers, likes, strict=True)))
            for lease, source in zip(leases, sources, strict=True):
                if source is not None and lease.is_reused:
                    source = source.clone()  # it may be a cropped view of that very slab
                lease.slab.zero_()
                if source is not None:
                    lease.slab[: source.shape[0], :, : source.shape[2]] = source
        return leases

    def _views(self, start: int, length: int) -> list[Tensor]:
        batch, views = self.sizes.batch, []
        with untracked_views():
            for slab in self.slabs:
                _, heads, _, width = slab.shape
                sizes = (batch, heads, length, width)
                views.append(slab.as_strided(sizes, slab.stride(), start * width))
        return views

    def close(self) -> list[Tensor]:
        """What the caller gets back, after the program has written the new rows."""
        sizes = self.sizes
        start, kept = self.offset + sizes.dropped, sizes.total - sizes.dropped
        views = self._views(start, kept)
        if self.must_move:
            self.capacity, start, self._has_moved = self.next_capacity, 0, True
            self._leases = self._copy(views, Launcher())
            views = self._views(0, kept)
            if self._launcher.reuses_slabs:  # the next step takes a pooled one, once that is free
                return views
        return self._as_tips(views, start)

    def close_kept_rows(self) -> list[Tensor]:
        return self._as_tips(self._views(0, self.sizes.total - self.sizes.dropped), 0)

    def _as_tips(self, views: list[Tensor], offset: int) -> list[Tensor]:
        for view, lease in zip(views, self._leases, strict=True):
            tip = _tips[id(view)] = _Tip(view, _forget)
            tip.key, tip.lease, tip.offset = id(view), lease, offset
            tip.layout = layout_in(view, lease.slab)
            if not self._is_hidden:
                lease.shown[:] = [True]
                lease.views = [
                    *(seen for seen in lease.views if seen() is not None),
                    weakref.ref(view),
                ]
        return views


def holding(
    caches: Mapping[int, Tensor], sizes: Mapping[int, Sequence[int]], launcher: Launcher
) -> dict[int, Lease]:
    """The slabs of caches that are only read. One that is not in a slab of its size is copied."""
    leases = {}
    for at, cache in caches.items():
        tip = _tips.get(id(cache))
        if (
            tip
            and _is_intact(tip, cache)
            and not tip.offset
            and [*tip.lease.slab.shape] == sizes[at]
        ):
            leases[at] = tip.lease
    others = {
        at: Spec.of(cache).like(sizes[at]) for at, cache in caches.items() if at not in leases
    }
    with torch.inference_mode(False), torch.no_grad():
        for at, lease in zip(others, launcher.slabs(list(others.items())), strict=True):
            lease.slab.zero_()[tuple(map(slice, caches[at].shape))] = caches[at]
            leases[at] = lease
    return leases


def reorder(entries: Sequence[Tensor], order: Tensor, spares: dict[Spec, Tensor]) -> bool:
    """Put the batches of cache entries in ``order``, within their slabs. Says whether it could.

    No caller may hold an earlier entry. ``spares`` keeps a buffer from one step to the next.
    """
    tips = [_tips.get(id(entry)) for entry in entries]
    slabs = [
        tip.lease.slab
        for tip, entry in zip(tips, entries, strict=True)
        if _is_intact(tip, entry) and tip
    ]
    if len(slabs) < len(entries) or any(len(entry) != len(order) for entry in entries):
        return False
    for slab, entry in zip(slabs, entries, strict=True):
        # A card would compile for each length, so there the whole capacity moves.
        rows = entry if slab.is_cpu else slab[: len(order)]
        reorder_rows(rows, order, spares, slab.numel())
    return True


def reorder_rows(rows: Tensor, order: Tensor, spares: dict[Spec, Tensor], most: int) -> None:
    """``most`` is how many entries ``rows`` may have at a later step."""
    like = Spec.of(rows).like((most,))
    if like not in spares:
        spares[like] = like.empty()
    spare = spares[like][: rows.numel()].view(rows.shape)
    rows.copy_(torch.index_select(rows, 0, order, out=spare))
