"""Slabs for recurrent states. The caller's tensor is a view of the first rows of its slab.

Steps then update it where it lies. Any other tensor, such as a copy of a cache's, is copied to a
slab for the length of the call, or of the decode loop, and back again.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.tensors import untracked_views
from gaudi_compile.ir import Spec
from gaudi_compile.runtime import memory
from gaudi_compile.runtime.slabs import layout_in
from gaudi_compile.targets.launcher import Launcher, Lease

# For each view: its lease, and how it lay in the slab.
_views = CACHES.add("states", WeakIdKeyDictionary())


def _own_lease(state: Tensor) -> Lease | None:
    lease, layout = _views.get(state, (None, None))
    return lease if lease and layout == layout_in(state, lease.slab) else None


def _new_leases(likes: Mapping[int, Spec], launcher: Launcher) -> dict[int, Lease]:
    memory.check_states(list(likes.values()))
    with torch.inference_mode(False):  # or the slab could not be written to outside it
        return dict(zip(likes, launcher.slabs(list(likes.items())), strict=True))


def _rows(slab: Tensor, sizes: Sequence[int]) -> Tensor:
    with untracked_views():
        return slab.as_strided(sizes, slab.stride(), 0)


def hand_out(
    launcher: Launcher, is_hidden: bool, made: Mapping[int, tuple[Tensor, Sequence[int]]]
) -> dict[int, Tensor]:
    """The caller's views of the states that a program has made, given with their true sizes."""
    leases = _new_leases({n: Spec.of(x).like() for n, (x, _) in made.items()}, launcher)
    views = {}
    for number, lease in leases.items():
        padded, sizes = made[number]
        view = views[number] = _rows(lease.slab.copy_(padded), sizes)
        _views[view] = lease, layout_in(view, lease.slab)
        if not is_hidden:
            lease.shown[:], lease.views = [True], [weakref.ref(view)]
    return views


class OpenStates:
    """The slabs of one call's states, by their places among the program's inputs."""

    def __init__(
        self, states: Mapping[int, Tensor], sizes: Mapping[int, Sequence[int]], launcher: Launcher
    ) -> None:
        self.slabs: dict[int, Tensor] = {}
        for at, state in states.items():
            lease, wanted = _own_lease(state), tuple(sizes[at])
            if lease and lease.slab.shape == wanted:
                self.slabs[at] = lease.slab
            elif not launcher.reuses_slabs and _is_dense(state) and state.shape == wanted:
                self.slabs[at] = state
        self._copied = {at: state for at, state in states.items() if at not in self.slabs}
        likes = {at: Spec.of(state).like(sizes[at]) for at, state in self._copied.items()}
        self._leases = _new_leases(likes, launcher) if likes else {}
        for at, state in self._copied.items():
            self.slabs[at] = self._leases[at].slab.zero_()
            _rows(self.slabs[at], state.shape).copy_(state)

    def copy_back(self) -> None:
        for at, state in self._copied.items():
            state.copy_(_rows(self.slabs[at], state.shape))


def _is_dense(state: Tensor) -> bool:
    return state.is_contiguous() and not state.storage_offset()


def are_in_slabs(states: Sequence[Tensor]) -> bool:
    return all(map(_own_lease, states))
