"""One call of a plan, and the bucket that it runs in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from gaudi_compile.ir.sizes import SizeValues
from gaudi_compile.report import events
from gaudi_compile.runtime import requests, states
from gaudi_compile.runtime.owners import Owner
from gaudi_compile.runtime.signature import Shapes
from gaudi_compile.runtime.slabs import OpenSlabs
from gaudi_compile.targets.driver import SizedRun
from gaudi_compile.targets.launcher import Access, Lease


@dataclass(frozen=True)
class Bucket:
    name: str
    run: SizedRun
    true_sizes: Callable[..., list[int]]  # from the symbols' values to the program's last input
    shapes: Shapes
    access: Sequence[Access]
    after_first_run: list[Callable[[], None]]
    is_one_program: bool = True


@dataclass
class Call:
    """A call that has changed nothing yet."""

    tensors: list[Tensor]  # the arguments, the constants and what fp8 adds
    known: SizeValues  # the sizes that do not depend on the bucket
    symbol_values: list[int]
    atoms: list[int]
    opened: list[OpenSlabs]
    key: tuple[int, ...]  # the rounded atoms
    owner: Owner | None
    request: requests.Request
    volume: Callable[[Sequence[int]], int]
    bucket: Bucket = field(init=False)
    recurrent: states.OpenStates | None = None
    cross_caches: dict[int, Lease] = field(default_factory=dict)  # by their places as inputs
    rows: int | None = None  # of each part, if the batch is split; the bucket is then a part's
    part_bytes: int = 0  # of a part's own slabs

    def take(self, bucket: Bucket) -> None:
        self.bucket = bucket
        sized = self.request.sized
        volumes = (sized.true, sized.padded) if sized else map(self.volume, (self.atoms, self.key))
        events.bucket_ran(bucket.name, *volumes)
