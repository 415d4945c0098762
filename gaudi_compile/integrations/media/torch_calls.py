"""What a call of a torch function means to a chain of steps that have been put off."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gaudi_compile.compat import fakes
from gaudi_compile.integrations.media.steps import Function, Step

_QUERIES = {"size", "dim", "numel", "is_floating_point", "__len__", "ndimension"}
_ATTRIBUTES = {"shape", "dtype", "device", "ndim", "requires_grad", "layout", "is_nested"}
_PRODUCTS = {
    "linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d",
    "scaled_dot_product_attention", "softmax", "attention",
}  # fmt: skip
# None of these takes a size, if its numbers are small enough to be axes.
_SIZELESS = {
    "add", "sub", "mul", "div", "neg", "sum", "mean", "to", "type", "type_as", "float", "cat",
    "contiguous", "squeeze", "unsqueeze", "flatten", "transpose", "permute", "__getitem__",
}  # fmt: skip
_AUGMENTED = {f"__i{name}__" for name in "add sub mul truediv floordiv mod pow and or xor".split()}  # noqa: SIM905


def _name(function: Function) -> str:
    return getattr(function, "__name__", "")


def reads_no_values(function: Function) -> bool:
    if _name(function) == "__get__":
        return _name(getattr(function, "__self__", function)) in _ATTRIBUTES
    return _name(function) in _QUERIES


def is_product(function: Function) -> bool:
    return _name(function) in _PRODUCTS


def may_write(function: Function, kwargs: Mapping[str, object]) -> bool:
    """Also to an input of the chain, which must first be read."""
    name = _name(function).partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_asked = kwargs.get("out") is not None or bool(kwargs.get("inplace"))
    return is_in_place or is_asked or name in (*_AUGMENTED, "__setitem__", "__set__")


def takes_no_size(step: Step) -> bool:
    """A size would be a constant of the graph, and so give each image a graph of its own."""
    is_index = _name(step.function) == "__getitem__"
    bounds = [n for x in step.leaves if isinstance(x, slice) for n in (x.start, x.stop, x.step)]
    numbers = [x for x in step.leaves if isinstance(x, int)]
    return (
        _name(step.function) in _SIZELESS
        and step.is_plain
        and all(n is None or (isinstance(n, int) and abs(n) <= 1) for n in bounds)
        and all(n in (-1, 0) if is_index else abs(n) <= 4 for n in numbers)
        and (_name(step.function) != "cat" or len(step.tensors) <= 2)
        and "out" not in step.arguments(step.leaves)[1]
    )


def on_one_device(step: Step) -> Step:
    """An index may be on the host, and a program's inputs may not."""
    if _name(step.function) != "__getitem__":
        return step
    device = step.tensors[0].device
    moved = [
        x.to(device) if isinstance(x, Tensor) and x.device != device else x for x in step.leaves
    ]
    return replace(step, leaves=moved)


def for_fakes(function: Function, args: Sequence[object]) -> Sequence[object]:
    """With no weights, torch would ignore the values of a mask that selects from a result."""
    if _name(function) == "__getitem__" and fakes.is_fake(args[0]):
        mask = args[1]
        if isinstance(mask, Tensor) and mask.dtype == torch.bool and not fakes.is_fake(mask):
            return args[0], mask.nonzero(as_tuple=True)
    return args


def changes_nothing(function: Function, args: Sequence[object]) -> bool:
    """Whether it is a reshape to the shape that the tensor has."""
    x, *sizes = args
    if _name(function) not in ("view", "reshape") or not isinstance(x, Tensor):
        return False
    pairs = zip(sizes, x.shape, strict=False)
    return len(sizes) == x.ndim and all(type(new) is int and new in (-1, old) for new, old in pairs)
