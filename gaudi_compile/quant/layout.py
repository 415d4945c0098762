"""Which scale covers which fp8 values, and how to keep that so when the values are rearranged.

Scales are stored in one of two forms:

- ``block is None``: one for each index of the leading axes. 0-dim is per tensor, ``[out]`` per
  channel, and ``[E]`` or ``[E, out]`` the same for stacked experts.
- ``block = (rows, columns)``: ``[..., ceil(out / rows), ceil(in / columns)]``; the last block
  along an axis may be short.

Both are cases of a ``Grid``, on which the rearrangements are written.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gaudi_compile.ops.fp8_casts import Block


def block_scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def check(data: torch.Tensor, scale: torch.Tensor, block: Block | None) -> None:
    if data.dtype != torch.float8_e4m3fn or scale.dtype != torch.float32:
        raise ValueError(
            f"expected float8_e4m3fn data and a float32 scale, not {data.dtype} and {scale.dtype}"
        )
    if block is None and scale.ndim == 0:
        return
    expected = data.shape[: scale.ndim] if block is None else block_scale_shape(data.shape, block)
    if tuple(scale.shape) != tuple(expected):
        raise ValueError(
            f"a scale of shape {tuple(scale.shape)} does not fit data of shape "
            f"{tuple(data.shape)} with block={block}"
        )


class Grid(NamedTuple):
    """Values with scales on the same axes; along axis ``d`` a scale covers ``steps[d]`` values."""

    data: torch.Tensor
    scale: torch.Tensor
    steps: tuple[int, ...]

    @classmethod
    def of(cls, data: torch.Tensor, scale: torch.Tensor, block: Block | None) -> Grid:
        if block is not None:
            return cls(data, scale, (1,) * (data.ndim - 2) + block)
        covered = tuple(data.shape[scale.ndim :])
        padded = scale.reshape(*scale.shape, *[1] * len(covered))
        return cls(data, padded, (1,) * scale.ndim + covered)

    def stored(self) -> tuple[torch.Tensor, torch.Tensor, Block | None]:
        """The data, scale and block in the simplest stored form."""
        varying = self.scale.ndim
        while varying and self.scale.shape[varying - 1] == 1:
            varying -= 1
        blocked = varying == self.data.ndim >= 2
        grid = self
        for axis in range(varying - 2 if blocked else varying):
            grid = grid._refine(axis, 1)
        if blocked:
            return self.data, grid.scale, (self.steps[-2], self.steps[-1])
        return self.data, grid.scale.reshape(grid.scale.shape[:varying]), None

    def transpose(self, first: int, second: int) -> Grid:
        steps = list(self.steps)
        steps[first], steps[second] = steps[second], steps[first]
        data, scale = self.data.transpose(first, second), self.scale.transpose(first, second)
        return Grid(data, scale, tuple(steps))

    def narrow(self, axis: int, start: int, length: int) -> Grid:
        """A range that starts inside a block gets smaller blocks, which repeat the scales."""
        step = self.steps[axis]
        if start // step == (start + length - 1) // step:  # all within one block
            scale, step = self.scale.narrow(axis, start // step, 1), max(step, length)
        else:
            step = math.gcd(step, start)
            scale = self._refine(axis, step).scale.narrow(axis, start // step, -(-length // step))
        return Grid(self.data.narrow(axis, start, length), scale, self._steps_with(axis, step))

    def scale_at(self, steps: Sequence[int]) -> torch.Tensor:
        """The scales for other steps, within each of which the values must share one."""
        grid = self
        for axis, step in enumerate(steps):
            grid = grid._refine(axis, step)
        return grid.scale.clone()

    def _refine(self, axis: int, step: int) -> Grid:
        if step == self.steps[axis]:
            return self
        starts = torch.arange(0, self.data.shape[axis], step, device=self.scale.device)
        scale = self.scale.index_select(axis, starts // self.steps[axis])
        return Grid(self.data, scale, self._steps_with(axis, step))

    def _steps_with(self, axis: int, step: int) -> tuple[int, ...]:
        return (*self.steps[:axis], step, *self.steps[axis + 1 :])

    @staticmethod
    def cat(grids: Sequence[Grid], axis: int) -> Grid:
        """Join along ``axis``. Blocks shrink until none straddles a seam, so no value changes."""
        data = torch.cat([grid.data for grid in grids], axis)
        for dim in range(data.ndim):
            seams = [grid.data.shape[dim] for grid in grids[:-1]] if dim == axis else []
            steps = [grid.steps[dim] for grid in grids if grid.scale.shape[dim] > 1]
            if dim == axis and grids[-1].scale.shape[dim] == 1:
                steps.append(grids[-1].data.shape[dim])
            step = math.gcd(*seams, *steps) or data.shape[dim]
            grids = [grid._refine(dim, step) for grid in grids]
        return Grid(data, torch.cat([grid.scale for grid in grids], axis), grids[0].steps)

    def unsqueeze(self, axis: int) -> Grid:
        steps = (*self.steps[:axis], 1, *self.steps[axis:])
        return Grid(self.data.unsqueeze(axis), self.scale.unsqueeze(axis), steps)
