"""How a compiled program is started, and where its KV slabs come from."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from gaudi_compile.compat.tensors import storage_users
from gaudi_compile.errors import ConfigError
from gaudi_compile.ir import Spec
from gaudi_compile.options import Options

Run = Callable[[list[Tensor]], list[Tensor]]

_SOLE_USER = storage_users(torch.empty(1, device="cpu"))


class Access(enum.Enum):
    """How a program uses an input. A launcher that replays a recording must know."""

    FIXED = enum.auto()  # used where it lies: a weight, or a written tensor that is never padded
    SLAB = enum.auto()
    READ = enum.auto()  # has other values, and perhaps another address, at each call
    UPDATED = enum.auto()  # as READ, and the program writes to it


class SameInputs(list[Tensor]):
    """Inputs that are passed again and again, with no tensor replaced or repointed in between."""

    ids: tuple[int, ...] = ()  # a launcher's note of those that stay in place


@dataclass(eq=False)
class Lease:
    """One cache's hold on a slab."""

    slab: Tensor
    is_reused: bool = False
    shown: list[bool] = field(default_factory=list)  # not empty once a caller may have seen a view
    views: list[weakref.ref[Tensor]] = field(default_factory=list)  # that a caller may still hold


class Launcher:
    """Calls each program directly. A target may have a subclass that records and replays."""

    reuses_slabs = False

    def launch(
        self, program: Run, graph: fx.Graph, access: Sequence[Access], is_decode: bool
    ) -> Run:
        """``program`` was compiled from ``graph``."""
        return program

    def slabs(self, wanted: Sequence[tuple[int, Spec]]) -> list[Lease]:
        """A slab for the cache of each of these numbers. It may hold anything."""
        return [Lease(like.empty()) for _, like in wanted]

    def views_of(self, lease: Lease) -> int:
        """How many of the caller's tensors share a slab's storage."""
        return storage_users(lease.slab) - _SOLE_USER


def direct_launcher(options: Options, where: str) -> Launcher:
    """For a target with no HPU graphs, which ``where`` names."""
    if options.hpu_graphs:
        raise ConfigError(
            f"hpu_graphs={options.hpu_graphs!r} needs a Gaudi in lazy mode, and this is {where}. "
            "In the default mode each step is compiled into a recipe, which does the same job: "
            "leave the option out. For HPU graphs, set PT_HPU_LAZY_MODE=1 before torch is imported"
        )
    return Launcher()
