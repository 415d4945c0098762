"""The roles of the inputs and outputs that fp8 and derived weights add. See ``bindings.py``.

Scales are inputs and not constants, so that layers stay identical and compile once.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from gaudi_compile.ir.roles import Returned, Role

Half = Literal["data", "scale"]
HALVES: tuple[Half, Half] = ("data", "scale")


@dataclass(frozen=True)
class _LikeAWeight(Role):
    @property
    def is_weight(self) -> bool:
        return True


@dataclass(frozen=True)
class Scale(_LikeAWeight):
    values: float | tuple[float, ...]
    device: torch.device


@dataclass(frozen=True)
class WeightCopy:
    """Which fp8 copy of which argument."""

    argument: int
    module: str
    transposed: bool
    scale_method: str | None  # with none it is no copy: the argument is held that way
    is_only: bool  # its module's only weight, whose largest magnitude a measurement file gives


@dataclass(frozen=True)
class QuantizedWeight(_LikeAWeight):
    copy: WeightCopy
    half: Half

    @property
    def is_a_copy(self) -> bool:
        return self.half == "data" and self.copy.scale_method is not None


@dataclass(frozen=True)
class StoredWeight(_LikeAWeight):
    """Of an argument that is itself packed, as a checkpoint's weights are."""

    argument: int
    part: str
    transposed: bool  # a part of the argument's transpose


@dataclass(frozen=True)
class Transposed(_LikeAWeight):
    """A contiguous copy of a weight, with its last two axes swapped."""

    argument: int


@dataclass(frozen=True)
class Expanded(Role):
    """The values of an argument that is held in fp8: a cache that other settings filled."""

    argument: int


@dataclass(frozen=True)
class QuantizedPast(Role):
    """The fp8 rows of a cache entry. One that was made in some other way is cast."""

    argument: int
    scale: Scale
    limit: float


@dataclass(frozen=True, kw_only=True)
class Fp8Entry(Returned):
    """A cache entry that holds fp8, and reports ``dtype`` to the caller."""

    scale: Scale
    dtype: torch.dtype
    limit: float


@dataclass(frozen=True)
class Observation(Role):
    """An output that is the largest magnitude seen at one place, for the measurements."""

    number: int
    module: str
    field: str
    position: int
    weights: tuple[int, ...] = ()  # the arguments that are the module's weights
