"""Keeps fp8 values that a chip cannot hold from reaching it: it would read them as NaN."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.distributed import local
from gaudi_compile.compat.fakes import is_fake
from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.ops.fp8_casts import FP8
from gaudi_compile.quant.scales import FP8_MAX
from gaudi_compile.quant.tensor import CHIP_OF, Fp8Tensor, stamp

_checked = CACHES.add("fp8 ranges", WeakIdKeyDictionary())  # the stamp of each weight


def check_packed(args: Sequence[object], chip: str) -> None:
    for held in args:
        if isinstance(held, Fp8Tensor) and held.fp8_max > FP8_MAX[chip]:
            raise GaudiCompileError(
                f"a tensor holds fp8 values up to {held.fp8_max:g}, and {chip} only up to "
                f"{FP8_MAX[chip]:g}; load it with gaudi_compile.from_pretrained, or on the CPU "
                'and move it with .to("hpu")'
            )


def places_of_raw_weights(args: Sequence[object]) -> list[int]:
    """Of those in fp8 that another loader has put on a card."""
    return [
        place
        for place, arg in enumerate(args)
        if isinstance(arg, torch.nn.Parameter) and arg.dtype == FP8 and arg.device.type in CHIP_OF
    ]


def check_raw(weight: object) -> None:
    """Its bytes are read on the host, once. They rise with the values that they stand for."""
    shard = local(weight)
    chip = CHIP_OF[shard.device.type]()
    if FP8_MAX.get(chip, 0) == torch.finfo(FP8).max or is_fake(shard) or not shard.numel():
        return
    if _checked.get(shard) != stamp(shard):
        peak = (shard.detach().cpu().view(torch.uint8) & 0x7F).max().view(FP8).item()
        if peak > FP8_MAX.get(chip, peak):
            raise GaudiCompileError(
                f"a weight of shape {tuple(shard.shape)} holds fp8 values up to {peak:g}, and "
                f"{chip} reads those above {FP8_MAX[chip]:g} as NaN; load the checkpoint with "
                "gaudi_compile.from_pretrained, which converts them"
            )
        _checked[shard] = stamp(shard)
