"""Makes batch and length axes symbolic in Dynamo's very first trace.

Left alone, Dynamo traces with concrete sizes and again for each axis that then changes, and a
trace of a 30-layer model takes 10 to 20 seconds. A wrong guess here is harmless: the axis is
specialised by a guard, or padded when it need not be.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from gaudi_compile.compat.frames import tracing_for_us

# transformers' sliding-window caches count their tokens in these Python ints.
_COUNTERS = (".cumulative_length", ".cumulative_length_int", "_varies_in_n']")
_STATED = re.compile(r"_varies_in_(\w*)'\]$")


def name_with(axes: Collection[int | None], name: str) -> str:
    """A name for an argument that says which of its axes vary. A number has the axis ``None``."""
    return (
        f"{name}_varies_in_{''.join(sorted('n' if axis is None else str(axis) for axis in axes))}"
    )


def _varying_axes(tensor: torch.Tensor, name: str) -> tuple[int, ...]:
    if stated := _STATED.search(name):
        return tuple(map(int, stated[1]))
    if tensor.ndim == 3 and name.endswith("['position_ids']"):  # [axes, batch, length]
        return (1, 2)
    if tensor.ndim == 2 and tensor.is_floating_point() and name.endswith("_ids']"):
        return (0,)  # a position on several axes for each token
    is_mask = tensor.dtype == torch.bool or "mask" in name
    if tensor.ndim == 4:  # [batch, heads, length, width], or a mask [batch, heads, queries, keys]
        return (0, 2, 3) if is_mask else (0, 2)
    if tensor.ndim == 3 or (tensor.ndim == 2 and (is_mask or not tensor.is_floating_point())):
        return (0, 1)
    return (0,) if tensor.ndim == 5 and name.endswith("pixel_values']") else ()


def install() -> None:
    from torch._dynamo.variables import builder

    choose = builder._automatic_dynamic
    is_dynamic_source = builder.is_dynamic_source
    symbolise = ShapeEnv._create_symbolic_sizes_strides_storage_offset

    @functools.wraps(choose)
    def choose_axes(tensor: Any, tx: Any, source: Any, static: bool, *args: Any, **kw: Any) -> Any:
        context: Any = choose(tensor, tx, source, static, *args, **kw)
        if tracing_for_us() and not static:
            marked_static = getattr(tensor, "_dynamo_static_indices", ())
            for axis in _varying_axes(tensor, source.name):
                if axis not in marked_static and context.dynamic_sizes[axis] != DimDynamic.UNBACKED:
                    context.dynamic_sizes[axis] = DimDynamic.DYNAMIC
            if tensor.ndim == 4 and tensor.is_floating_point() and not _STATED.search(source.name):
                # In a view of a KV slab this stride follows the slab's capacity.
                context.dynamic_strides[1] = DimDynamic.DYNAMIC
        return context

    @functools.wraps(is_dynamic_source)
    def is_dynamic(name: str, *args: Any, **kwargs: Any) -> bool:
        if tracing_for_us() and name.endswith(_COUNTERS):
            return True
        return is_dynamic_source(name, *args, **kwargs)

    @functools.wraps(symbolise)
    def without_offset(
        env: Any, sizes: Any, strides: Any, offset: Any, *args: Any, **kw: Any
    ) -> Any:
        # A sliding window's view starts anywhere in its slab, and offset 0 would get its own graph.
        is_window = tracing_for_us() and len(sizes) == 4 and isinstance(offset, int)
        return symbolise(env, sizes, strides, 0 if is_window else offset, *args, **kw)

    ShapeEnv._create_symbolic_sizes_strides_storage_offset = without_offset  # type: ignore
    builder._automatic_dynamic = choose_axes  # type: ignore[assignment]
    builder.is_dynamic_source = is_dynamic  # type: ignore[assignment]
