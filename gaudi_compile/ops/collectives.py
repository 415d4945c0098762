"""Collectives, each with its wait. ``group`` is a process group's name, and ``size`` its size."""

import torch
from torch import Tensor

from gaudi_compile.compat.distributed import collectives
from gaudi_compile.ops.library import define


@define(lambda x, *_: x.new_empty(x.shape))
def all_reduce(x: Tensor, reduction: str, group: str) -> Tensor:
    return collectives.wait_tensor(collectives.all_reduce(x.contiguous(), reduction, group))


def _gathered(x: Tensor, axis: int, size: int, group: str) -> Tensor:
    return x.new_empty([*x.shape[:axis], size * x.shape[axis], *x.shape[axis + 1 :]])


@define(_gathered)
def all_gather(x: Tensor, axis: int, size: int, group: str) -> Tensor:
    """Every rank's ``x``, in the order of the ranks, joined along ``axis``."""
    rows = collectives.wait_tensor(collectives.all_gather_into_tensor(x.contiguous(), size, group))
    return torch.cat(rows.chunk(size), axis) if axis else rows
