"""Fake tensors, which have a shape, a dtype and a device but no memory. They have no public API."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from gaudi_compile.compat.distributed import is_dtensor, local, with_shard
from gaudi_compile.compat.trees import tree_leaves

# What code raises on fake tensors if it needs their values.
NEEDS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)


def materialize(module: torch.nn.Module, device: torch.device) -> None:
    """Replace a module's meta tensors by fake ones on ``device``. Tied weights stay tied."""
    fakes: dict[torch.Tensor, Any] = {}
    with FakeTensorMode(allow_non_fake_inputs=True):
        for tensor in [*module.parameters(), *module.buffers()]:
            sizes, strides = local(tensor).shape, local(tensor).stride()
            fake = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=device)
            fake = with_shard(tensor, fake) if is_dtensor(tensor) else fake
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            fakes[tensor] = torch.nn.Parameter(fake, requires_grad=False) if is_parameter else fake
    for part in module.modules():
        for table in (part._parameters, part._buffers):
            table.update({name: fakes[old] for name, old in table.items() if old is not None})


def mode_of(values: Any) -> AbstractContextManager[Any]:
    """The fake mode of ``values``, in which new tensors are fake too; a no-op if none is fake."""
    return next((v.fake_mode for v in values if isinstance(v, FakeTensor)), nullcontext())


class _AnyGroupedMatmul(torch.overrides.TorchFunctionMode):
    """torch's rule for its shape refuses all dtypes but bfloat16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith("grouped_mm") and args[0].ndim < args[1].ndim:
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        return func(*args, **kwargs or {})


@contextmanager
def pretending(model: torch.nn.Module, mode: Any = None) -> Iterator[None]:
    """Nothing is computed inside, and any fake that a module stores there is taken out again."""
    tables = [table for part in model.modules() for table in (vars(part), part._buffers)]
    before = list(map(dict, tables))
    weights = [local(weight) for weight in model.parameters()]
    if mode is None:
        is_fake_model = are_in_use(weights)
        mode = mode_of(weights) if is_fake_model else FakeTensorMode(allow_non_fake_inputs=True)
    try:
        with mode, _AnyGroupedMatmul():
            yield
    finally:
        for table, old in zip(tables, before, strict=True):
            for name, value in list(table.items()):
                if value is not old.get(name) and any(map(is_fake, tree_leaves(value))):
                    table.update({name: old[name]}) if name in old else table.pop(name)


def are_in_use(values: Iterable[object] = ()) -> bool:
    """Whether a fake mode is on, or any of ``values`` is fake."""
    return active_fake_mode() is not None or any(isinstance(v, FakeTensor) for v in values)


def suspended(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, made to run as if no fake mode were on."""
    return unset_fake_temporarily()(function)


def like(tensor: torch.Tensor, others: Iterable[object]) -> torch.Tensor:
    """A fake of ``tensor``, in the mode of any fake among ``others``, or else in one for all."""
    found = (other.fake_mode for other in others if isinstance(other, FakeTensor))
    return (next(found, None) or _spare_mode()).from_tensor(tensor)


@functools.cache
def _spare_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)
