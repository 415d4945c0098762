"""A convolution that cuts a picture into patches needs only the patches, and not its size."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeGuard, cast

from torch import Tensor, nn

from gaudi_compile.compat.module_hooks import hooks_run_by
from gaudi_compile.integrations.media.forecast import (
    Forecast,
    Place,
    Unforeseeable,
    pictures_in,
    sizes_of,
)
from gaudi_compile.integrations.media.steps import Step


def _is_cutter(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and module.kernel_size == module.stride
        and module.padding in ("valid", (0, 0))
        and module.dilation == (1, 1)
    )


def has_cutter(module: nn.Module) -> bool:
    return any(map(_is_cutter, module.modules()))


def cuts(module: nn.Module, x: Tensor) -> TypeGuard[nn.Conv2d]:
    is_plain = x.ndim == 4 and not hooks_run_by(module)
    return is_plain and _is_cutter(module) and x.shape[2:] != module.kernel_size


def on_rows(module: nn.Conv2d, rows: Tensor) -> tuple[Tensor, dict[str, list[object]]]:
    """A step's function, for one patch in each row."""
    return module(rows.unflatten(1, (-1, *module.kernel_size))).flatten(1), {}


def convolve(module: nn.Conv2d, x: Tensor, call: Callable[[Tensor], object]) -> Tensor:
    """``call`` does what ``on_rows`` does."""
    height, width = module.kernel_size
    grid = x.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
    made = cast(Tensor, call(grid.flatten(3).flatten(0, 2)))
    return made.reshape(*grid.shape[:3], -1).permute(0, 3, 1, 2).contiguous()


def require_one_size(step: Step, likely: set[Place]) -> None:
    """A module that takes pictures of any size is glue, down to its convolution."""
    sizes = sizes_of(step)
    sides = {(at, axis) for at in pictures_in(step) for axis in (2, 3)}
    forecast = Forecast.of(step, likely | sides)
    if forecast.holds_for({at: size * 2 if at in sides else size for at, size in sizes.items()}):
        raise Unforeseeable("it takes pictures of any size")
