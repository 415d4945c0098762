"""Reuses KV slabs, so that an HPU graph finds them at the addresses that it recorded.

The pool holds slabs weakly. A slab that no cache uses lives only as long as a graph that recorded
it, so ``max_graphs`` bounds the pool too.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.compat.tensors import storage_users
from gaudi_compile.ir import Spec

_lock = threading.RLock()
_slabs: dict[Any, list[tuple[weakref.ref[Tensor], int]]] = defaultdict(list)  # with users when idle
held_by_graphs: Counter[int] = Counter()  # users of a slab's storage that are recordings, by id


def acquire(number: int, like: Spec) -> tuple[Tensor, Tensor]:
    """A zeroed slab for a graph's cache ``number``, and an alias that keeps it taken."""
    with _lock:
        entries = _slabs[number, like]
        entries[:] = [entry for entry in entries if entry[0]() is not None]
        for reference, idle in entries:
            slab = reference()
            if slab is not None and storage_users(slab) == idle + held_by_graphs[id(slab)]:
                return slab.zero_(), slab.detach()
        slab = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        entries.append((weakref.ref(slab), storage_users(slab)))
        return slab, slab.detach()
