"""Tells what a step will give without running it, or that it needs the values of a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gaudi_compile.compat import fakes
from gaudi_compile.compat.forecasts import Forecaster
from gaudi_compile.compat.tensors import version
from gaudi_compile.compat.trees import KeyPath, TreeSpec, tree_flatten_with_path, tree_unflatten
from gaudi_compile.integrations.media.steps import Step
from gaudi_compile.ir import Spec
from gaudi_compile.ir.arithmetic import evaluator
from gaudi_compile.ir.symbols import to_size
from gaudi_compile.ops import gaudi

Place = tuple[int, int | None]  # a leaf of a step's arguments, and an axis of it
_MOST_COUNTS = 2
_NO_MODULE = nn.Module()


class Unforeseeable(Exception):
    """The step must run as plain Python. The message says why."""


def sizes_of(step: Step) -> dict[Place, int]:
    found: dict[Place, int] = {}
    for at, leaf in enumerate(step.leaves):
        if isinstance(leaf, Tensor):
            found.update(((at, axis), size) for axis, size in enumerate(leaf.shape))
        elif isinstance(leaf, int) and step.is_count(leaf):
            found[at, None] = leaf
    return found


def likely_to_vary(step: Step) -> set[Place]:
    """Leading axes, lengths, and the axes that are as long as a length. Never a width."""
    tensors = [x for x in step.tensors if not isinstance(x, nn.Parameter)]
    lengths = {len(x) for x in tensors if x.ndim == 2 or (x.ndim == 1 and len(x) > 16)}
    lengths |= {x.shape[1] for x in tensors if x.ndim == 3 and x.shape[1] > min(len(x), 16)}
    lengths |= {x.shape[1] for x in tensors if x.ndim == 5 and len(x) == 1}  # a list of patches
    lengths |= {x.shape[1] for x in tensors if x.ndim == 2 and not x.is_floating_point()} - {
        2,
        3,
        4,
    }
    if step.function in (gaudi.attention, F.scaled_dot_product_attention):
        lengths |= {x.shape[-2] for x in tensors if x.ndim > 2}
    slides, pictures = _slides(step), pictures_in(step)
    found = set()
    for (at, axis), size in sizes_of(step).items():
        x = step.leaves[at]
        if isinstance(x, Tensor) and axis:
            may_be_mask = x.ndim > 2 and x.shape[-2] == size
            is_width = axis == x.ndim - 1 and x.is_floating_point() and not may_be_mask
            is_likely = (slides or (size in lengths and not is_width)) and at not in pictures
        else:
            is_likely = True
        if is_likely and not isinstance(x, nn.Parameter):
            found.add((at, axis))
    return found


def _slides(step: Step) -> bool:
    """Whether it convolves sound. The frames are then on any axis, and weights fix the others."""
    if step.module is None:
        return step.function is torch.conv1d
    parts = list(step.module.modules())
    has_one_channel = any(isinstance(x, nn.Conv2d) and x.in_channels == 1 for x in parts)
    return has_one_channel or any(isinstance(x, nn.Conv1d | nn.AvgPool1d) for x in parts)


def pictures_in(step: Step) -> list[int]:
    """The leaves that are ``[images, colours, height, width]``."""
    parts = () if step.module is None else step.module.modules()
    if step.function is not torch.conv2d and not any(isinstance(x, nn.Conv2d) for x in parts):
        return []
    tensors = ((at, x) for at, x in enumerate(step.leaves) if isinstance(x, Tensor))
    return [
        at for at, x in tensors if x.ndim == 4 and x.is_floating_point() and 1 < x.shape[1] <= 4
    ]


@dataclass(frozen=True)
class Forecast:
    likely: set[Place]  # to vary in later calls
    varying: Sequence[Place]  # those of them that are not 0 or 1 here
    exact: Sequence[Place]  # those of them that no padded graph can take
    fixed: dict[Place, int]
    test: Callable[[Sequence[int]], bool]
    tree: TreeSpec
    leaves: Sequence[object]  # of the result, with a Spec for each tensor
    keys: Sequence[KeyPath]  # of its tensors
    result_sizes: Callable[..., list[int]]
    writes: bool  # to an argument

    @classmethod
    def of(cls, step: Step, likely: set[Place]) -> Forecast:
        """Counts are taken as constants if the code cannot take them as symbols."""
        if sum(map(step.is_count, step.leaves)) > _MOST_COUNTS:
            raise Unforeseeable("it takes the sizes of its pictures")
        try:
            return _run(step, likely)
        except Unforeseeable as reason:
            axes = {place for place in likely if place[1] is not None}
            if axes == likely or isinstance(reason.__cause__, fakes.NEEDS_VALUES):
                raise
            return _run(step, axes)

    def holds_for(self, sizes: dict[Place, int]) -> bool:
        return self.fixed.items() <= sizes.items() and self.test([sizes[p] for p in self.varying])

    def blanks(
        self, sizes: dict[Place, int], weights: list[nn.Parameter]
    ) -> tuple[object, list[Tensor]]:
        """The result and its tensors, which have their shapes but no values yet."""
        numbers = iter(self.result_sizes(*(sizes[place] for place in self.varying)))

        def blank(like: Spec) -> Tensor:
            shape = list(itertools.islice(numbers, len(like.shape)))
            dtype, device = like.dtype, like.device
            if dtype.is_floating_point and fakes.are_in_use(weights):  # its values never come
                with fakes.mode_of(weights):
                    return torch.empty(shape, dtype=dtype, device=device)
            return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)

        leaves = [blank(x) if isinstance(x, Spec) else x for x in self.leaves]
        return tree_unflatten(leaves, self.tree), [x for x in leaves if isinstance(x, Tensor)]


def _run(step: Step, likely: set[Place]) -> Forecast:
    sizes = sizes_of(step)
    varying = [place for place in sizes if place in likely and sizes[place] > 1]
    forecaster = Forecaster([sizes[place] for place in varying])
    known = {**sizes, **dict(zip(varying, forecaster.sizes, strict=True))}

    def stand_in(at: int, x: object) -> object:
        if not isinstance(x, Tensor) or isinstance(x, nn.Parameter):
            return known.get((at, None), x)
        shape = [known[at, axis] for axis in range(x.ndim)]
        return torch.empty(shape, dtype=x.dtype, device=x.device)

    try:
        with torch.inference_mode(False), torch.no_grad():
            with forecaster.running(_NO_MODULE if step.module is None else step.module):
                given = list(itertools.starmap(stand_in, enumerate(step.leaves)))
                args, kwargs = step.arguments(given)
                first = () if step.module is None else (step.module,)
                found, tree = tree_flatten_with_path(step.function(*first, *args, **kwargs))
            leaves = [_described(leaf) for _, leaf in found]
    except Exception as error:  # it then runs as it is, and any error of its own comes again
        is_read = isinstance(error, fakes.NEEDS_VALUES)
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        reason = "it reads a tensor's values" if is_read else f"it cannot be traced ({cause})"
        raise Unforeseeable(reason) from error
    fractional = forecaster.in_fractions()
    made = [size for like in leaves if isinstance(like, Spec) for size in like.shape]
    return Forecast(
        likely,
        varying,
        [place for place, x in zip(varying, forecaster.symbols, strict=True) if x in fractional],
        {place: size for place, size in sizes.items() if place not in varying},
        forecaster.test(),
        tree,
        leaves,
        [keys for keys, leaf in found if isinstance(leaf, Tensor)],
        evaluator(forecaster.symbols, made),
        any(isinstance(x, Tensor) and fakes.is_fake(x) and version(x) for x in given),
    )


def _described(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return Spec(tuple(map(to_size, leaf.shape)), leaf.dtype, leaf.device)
    if leaf is None or isinstance(leaf, int | float | str):
        return leaf
    raise TypeError(f"it returns a {type(leaf).__name__}")
