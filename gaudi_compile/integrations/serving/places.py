"""Where in their pools the blocks of one kind of layer lie.

The scheduler knows a block by a number that never changes. Its *place* may, so that a card can read
a step's blocks as the first ones of the pool, and need not gather them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Places:
    def __init__(self, capacity: int) -> None:
        self.capacity = self.spare = capacity  # padding is written to one more block, at the end
        self.reset()

    def reset(self) -> None:
        self._place, self._block = np.arange(self.capacity), np.arange(self.capacity)
        self._is_free, self.free = np.ones(self.capacity, bool), self.capacity

    def of(self, blocks: Sequence[int]) -> Integers:
        return self._place[np.asarray(blocks, np.int64)]

    def take(self, count: int) -> list[int]:
        """The free blocks in the lowest places."""
        if not count:
            return []
        places = np.flatnonzero(self._is_free)[:count]
        if len(places) < count:
            raise ValueError(f"{count} blocks are needed, and {self.free} are free")
        self._is_free[places], self.free = False, self.free - count
        return self._block[places].tolist()

    def give_back(self, blocks: Sequence[int]) -> None:
        self._is_free[self.of(blocks)] = True
        self.free += len(blocks)

    def bring_below(self, end: int, live: Integers) -> Integers:
        """Puts the blocks that are now at ``live`` in the first ``end`` places.

        Other blocks that are in use, such as cached prefixes, leave those places while there is
        room, so that new blocks need not be moved. Gives the copies, as rows of a source and a
        target. They can be made in order, any even number at once.
        """
        high = live[live >= end]
        if not len(high):
            return np.empty((0, 2), np.int64)
        is_idle = ~self._is_free[:end]
        is_idle[live[live < end]] = False
        idle, room = np.flatnonzero(is_idle), end + np.flatnonzero(self._is_free[end:])
        leaving = self._swap(idle[: len(room)], room[: len(idle)])
        holes = np.flatnonzero(self._is_free[:end])[: len(high)]
        coming = self._swap(high[: len(holes)], holes)
        exchanged = self._swap(high[len(holes) :], idle[len(room) :][: len(high) - len(holes)])
        both_ways = np.stack([exchanged, exchanged[:, ::-1]], 1).reshape(-1, 2)
        return np.concatenate([both_ways, leaving, coming])

    def _swap(self, these: Integers, those: Integers) -> Integers:
        for table in (self._block, self._is_free):
            table[these], table[those] = table[those], table[these]
        self._place[self._block[these]], self._place[self._block[those]] = these, those
        return np.stack([these, those], 1)
