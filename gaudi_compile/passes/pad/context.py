"""What a padding rule works with. Rules are plain PyTorch, traced on tensors of bucket sizes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gaudi_compile.compat.operators import (
    schema_of,
)
from gaudi_compile.errors import Unsupported
from gaudi_compile.ir import Size, aten, shape
from gaudi_compile.ir.axes import Axes
from gaudi_compile.ir.nodes import (
    op_name,
    op_of,
)
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.ops import BODIES

Rule = Callable[["PadContext", fx.Node, dict[str, Any]], Any]
RULES: dict[Any, Rule] = {}


def rule(names: str, namespace: object = aten) -> Callable[[Rule], Rule]:
    """Register a rule, which takes the context, the node and the node's named arguments."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys((getattr(namespace, name) for name in names.split()), function))
        return function

    return register


def no_rule(node: fx.Node, what: str = "") -> Unsupported:
    return Unsupported(f"there is no padding rule for {op_name(node)}{what and ' ' + what}")


class Interleaved(Unsupported):
    """Raised by a rule that needs an axis's real entries first, if padding lies between them."""


def lowest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return False
    return (
        -highest(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).min
    )


def highest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return True
    if dtype.is_floating_point and dtype.itemsize == 1 and dtype != torch.float8_e5m2:
        return torch.finfo(dtype).max  # it has no infinity
    return math.inf if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max


def widened(x: Tensor) -> Tensor:
    """``x`` in the dtype in which eager kernels accumulate it."""
    is_narrow = x.is_floating_point() and x.dtype.itemsize < 4
    return x.to(torch.float32) if is_narrow else x


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """``vector``, shaped to broadcast along one axis."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))


def _in_other_digits(position: Tensor, old: Sequence[Any], new: Sequence[Any]) -> Tensor:
    """Convert a flat index into an array with inner sizes ``old`` to one for sizes ``new``."""
    if not old:
        return position
    outer = position // old[-1]
    return _in_other_digits(outer, old[:-1], new[:-1]) * new[-1] + (position - outer * old[-1])


class PadContext:
    def __init__(self, axes: Axes, buckets: Mapping[Size, int], true_sizes: Tensor) -> None:
        self.axes, self.buckets, self.true_sizes = axes, buckets, true_sizes
        self.tensors: dict[fx.Node, Any] = {}
        self.values: dict[Size, int] = {}  # the place of each in `true_sizes`
        self._valid: dict[Size, Tensor] = {}
        self._read: dict[Size, Tensor] = {}
        self.runs_bodies = False  # of the fused ops, so that autograd can look inside

    def start(self, tensors: dict[fx.Node, Tensor], true_sizes: Tensor) -> None:
        """Go on in another trace, which has none of the earlier tensors."""
        self.tensors, self.true_sizes, self._valid, self._read = tensors, true_sizes, {}, {}

    def __getitem__(self, argument: Any) -> Any:
        """A node's physical tensor; any other argument as it is."""
        return fx.map_arg(argument, self.tensors.__getitem__)

    def run(self, node: fx.Node, /, **replaced: Any) -> Any:
        """Call the node's op on physical tensors, with some named arguments replaced."""
        args, kwargs = list(self[node.args]), dict(self[node.kwargs])
        for index, argument in enumerate(schema_of(node.target).arguments if replaced else ()):
            if argument.name in replaced and index < len(args):
                args[index] = replaced[argument.name]
            elif argument.name in replaced:
                kwargs[argument.name] = replaced[argument.name]
        found: list[Any] = []
        fx.node.map_aggregate((args, kwargs), found.append)
        if any(map(is_symbolic, found)):
            raise no_rule(node, "with a size as an argument")
        body = BODIES.get(node.target) if self.runs_bodies else None
        return (body or op_of(node))(*args, **kwargs)

    def physical(self, size: Size) -> int:
        return math.prod(self.buckets[f] if is_symbolic(f) else f for f in self.axes.factors(size))

    def physical_shape(self, sizes: Iterable[Size]) -> list[int]:
        return [self.physical(size) for size in sizes]

    def is_padded(self, node: fx.Node, axis: int) -> bool:
        return bool(shape(node)) and self.axes.is_padded(shape(node)[axis])

    def need_real_first(self, node: fx.Node, *sizes: Size) -> None:
        if not all(map(self.axes.real_entries_lead, sizes)):
            raise Interleaved(*no_rule(node, "along an axis that merges padded axes").args)

    def without_factors(self, sizes: Sequence[Size]) -> PadContext:
        """A context with no tensors yet, in which each of ``sizes`` has its real entries first."""
        other = copy.copy(self)
        other.axes = self.axes.without_factors(sizes)
        other.buckets = {**self.buckets, **{size: self.physical(size) for size in sizes}}
        other.tensors, other._valid = {}, {}
        return other

    def _inner_sizes(self, sizes: Sequence[Size], device: torch.device) -> tuple[Any, Any]:
        """The true and the physical sizes of the factors that decide where padding lies."""
        inner = self.axes.layout(sizes)[1:]
        if not any(map(self.axes.is_padded, inner)):
            return [], []
        true = [self.value(f, device).clamp(min=1) if is_symbolic(f) else f for f in inner]
        return true, self.physical_shape(inner)

    def physical_position(self, position: Tensor, sizes: Sequence[Size]) -> Tensor:
        """Where an entry of a flattened tensor of logical shape ``sizes`` lies when padded."""
        true, physical = self._inner_sizes(sizes, position.device)
        return _in_other_digits(position, true, physical)

    def logical_position(self, position: Tensor, sizes: Sequence[Size]) -> Tensor:
        """The inverse of ``physical_position``. For padding it gives anything."""
        true, physical = self._inner_sizes(sizes, position.device)
        return _in_other_digits(position, physical, true)

    def value(self, size: Size, device: torch.device | None = None) -> Any:
        """A size's true value: an int if it is constant, or else a 0-dim tensor."""
        if not is_symbolic(size):
            return size
        if size not in self.values:
            if len(self.values) == len(self.true_sizes):
                raise Unsupported(f"it uses more than {len(self.values)} different sizes as values")
            self.values[size] = len(self.values)
        if size not in self._read:
            self._read[size] = self.true_sizes[self.values[size]]
        value = self._read[size]
        return value if device in (None, value.device) else value.to(device)

    def arange(self, count: int, device: torch.device | None = None) -> Tensor:
        return torch.arange(count, device=device or self.true_sizes.device)

    def valid(self, size: Size) -> Tensor:
        """For each physical entry of an axis, whether it is real."""
        if size not in self._valid:
            first, *rest = (
                self.arange(self.physical(factor)) < self.value(factor)
                for factor in self.axes.factors(size)
            )
            for inner in rest:
                first = (first.unsqueeze(1) & inner).reshape(-1)
            self._valid[size] = first
        return self._valid[size]

    def fill(
        self, x: Tensor, sizes: Sequence[Size], value: Size, axes: Iterable[int] | None = None
    ) -> Tensor:
        """Put ``value`` in the padding along some or all axes. ``sizes`` is the logical shape."""
        keep = None
        for axis in range(x.ndim) if axes is None or x.ndim == 0 else axes:
            if self.axes.is_padded(sizes[axis]):
                valid = self.valid(sizes[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
                keep = valid if keep is None else keep & valid
        if keep is None:
            return x
        keep = keep if keep.device == x.device else keep.to(x.device)
        if x.dtype == torch.bool and value is False:
            return x & keep
        return torch.where(keep, x, value if isinstance(value, Tensor) else self.scalar(value, x))

    def scalar(self, value: Any, like: Tensor) -> Tensor:
        """A number or a size, as a 0-dim tensor with the dtype and device of ``like``."""
        if is_symbolic(value):
            return self.value(value, like.device).to(like.dtype)
        return torch.full((), value, dtype=like.dtype, device=like.device)

    def filled(self, node: fx.Node, value: Any, axes: Iterable[int] | None = None) -> Tensor:
        return self.fill(self[node], shape(node), value, axes)

    def fit(self, x: Tensor, axis: int, length: int) -> Tensor:
        """Cut an axis to ``length``, or extend it with zeros."""
        if length <= x.shape[axis]:
            return x if length == x.shape[axis] else x.narrow(axis, 0, length)
        extra = list(x.shape)
        extra[axis] = length - x.shape[axis]
        return torch.cat([x, x.new_zeros(extra)], axis)

    def fit_to(self, x: Tensor, sizes: Sequence[Size]) -> Tensor:
        """Cut or extend every axis to the physical shape of ``sizes``."""
        for axis, length in enumerate(self.physical_shape(sizes)):
            x = self.fit(x, axis, length)
        return x

    def take(self, x: Tensor, axis: int, index: Tensor) -> Tensor:
        """Entries along an axis. An index that stands for padding may be out of range."""
        if x.shape[axis] == 0:
            return self.fit(x, axis, len(index))
        index = index if index.device == x.device else index.to(x.device)
        return x.index_select(axis, index.clamp(0, x.shape[axis] - 1))
