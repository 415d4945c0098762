"""What a padding rule works with. Rules are plain PyTorch, traced on tensors of bucket sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from gaudi_compile.errors import Unsupported
from gaudi_compile.ir import Size, aten, shape
from gaudi_compile.ir.nodes import op_name
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.passes.pad.axes import Axes

Rule = Callable[["Context", Any, dict[str, Any]], Any]
RULES: dict[Any, Rule] = {}


def rule(names: str, namespace: Any = aten) -> Callable[[Rule], Rule]:
    """Register a rule, which takes the context, the node and the node's named arguments."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys((getattr(namespace, name) for name in names.split()), function))
        return function

    return register


def no_rule(node: fx.Node, what: str = "") -> Unsupported:
    return Unsupported(f"there is no padding rule for {op_name(node)}{what and ' ' + what}")


def lowest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return False
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return True
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


class Context:
    def __init__(self, axes: Axes, buckets: Mapping[Size, int], true_sizes: Tensor) -> None:
        self.axes, self.buckets, self.true_sizes = axes, buckets, true_sizes
        self.tensors: dict[fx.Node, Any] = {}
        self.values: dict[Size, Tensor] = {}  # in the order of `true_sizes`
        self._valid: dict[Size, Tensor] = {}

    def __getitem__(self, argument: Any) -> Any:
        """A node's physical tensor; any other argument as it is."""
        return fx.map_arg(argument, self.tensors.__getitem__)

    def run(self, node: Any, /, **replaced: Any) -> Any:
        """Call the node's op on physical tensors, with some named arguments replaced."""
        args, kwargs = list(self[node.args]), dict(self[node.kwargs])
        for index, argument in enumerate(node.target._schema.arguments if replaced else ()):
            if argument.name in replaced and index < len(args):
                args[index] = replaced[argument.name]
            elif argument.name in replaced:
                kwargs[argument.name] = replaced[argument.name]
        found: list[Any] = []
        fx.node.map_aggregate((args, kwargs), found.append)
        if any(map(is_symbolic, found)):
            raise no_rule(node, "with a size as an argument")
        return node.target(*args, **kwargs)

    def physical(self, size: Size) -> int:
        return math.prod(self.buckets[f] if is_symbolic(f) else f for f in self.axes.factors(size))

    def physical_shape(self, sizes: Iterable[Size]) -> list[int]:
        return [self.physical(size) for size in sizes]

    def is_padded(self, node: Any, axis: int) -> bool:
        return bool(shape(node)) and self.axes.is_padded(shape(node)[axis])

    def need_real_first(self, node: fx.Node, *sizes: Size) -> None:
        if not all(map(self.axes.real_entries_lead, sizes)):
            raise no_rule(node, "along an axis that merges padded axes")

    def value(self, size: Size, device: torch.device | None = None) -> Any:
        """A size's true value: an int if it is constant, or else a 0-dim tensor."""
        if not is_symbolic(size):
            return size
        if size not in self.values:
            if len(self.values) == len(self.true_sizes):
                raise Unsupported(f"it uses more than {len(self.values)} different sizes as values")
            self.values[size] = self.true_sizes[len(self.values)]
        value = self.values[size]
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

    def fill(self, x: Tensor, sizes: Any, value: Any, axes: Iterable[int] | None = None) -> Tensor:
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
        return torch.where(keep, x, torch.full((), value, dtype=x.dtype, device=x.device))

    def filled(self, node: Any, value: Any, axes: Iterable[int] | None = None) -> Tensor:
        return self.fill(self[node], shape(node), value, axes)

    def fit(self, x: Tensor, axis: int, length: int) -> Tensor:
        """Cut an axis to ``length``, or extend it with zeros."""
        if length <= x.shape[axis]:
            return x if length == x.shape[axis] else x.narrow(axis, 0, length)
        extra = list(x.shape)
        extra[axis] = length - x.shape[axis]
        return torch.cat([x, x.new_zeros(extra)], axis)

    def take(self, x: Tensor, axis: int, index: Tensor) -> Tensor:
        """Entries along an axis. An index that stands for padding may be out of range."""
        return x.index_select(axis, index.clamp(0, x.shape[axis] - 1))
