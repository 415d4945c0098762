"""Keeps ATen ops that would run by themselves from splitting a program's recipe."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from gaudi_compile.ir import aten, is_op, spec
from gaudi_compile.ir.nodes import operand
from gaudi_compile.passes.lower import Lowerings


def _running_best(
    beats: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int
) -> tuple[Tensor, Tensor] | None:
    """Each round looks twice as far back. As in ATen, NaN beats all and the later wins a tie."""
    if not x.ndim:
        return None
    axis, length = dim % x.ndim, x.shape[dim]
    places = torch.arange(length, device=x.device).reshape(length, *[1] * (x.ndim - 1 - axis))
    places = places.expand(x.shape)
    for reach in (1 << level for level in range(max(length - 1, 0).bit_length())):
        earlier, its_place = (
            torch.cat([each.narrow(axis, 0, reach), each.narrow(axis, 0, length - reach)], axis)
            for each in (x, places)
        )
        wins = beats(earlier, x)
        if x.is_floating_point():
            wins = wins | ((earlier != earlier) & (x == x))
        x, places = torch.where(wins, earlier, x), torch.where(wins, its_place, places)
    return x.clone(), places.clone()


def _along_one_axis(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """``x[:, rows]``, which as ``index`` runs by itself."""
    *leading, rows = indices
    if rows is None or rows.ndim != 1 or rows.dtype.itemsize < 4 or set(leading) != {None}:
        return None
    return x.index_select(len(leading), torch.where(rows < 0, rows + x.shape[len(leading)], rows))


def upload_first(module: fx.GraphModule) -> None:
    """A cache layer makes its count of tokens on the host, and sends it over in mid-graph."""
    work = [node for node in module.graph.nodes if node.op == "call_function"]
    for node in work[1:]:
        source = operand(node) if is_op(node, aten._to_copy, aten.to) else None
        is_given = source and source.op == "placeholder" and len(node.all_input_nodes) == 1
        if source and is_given and len(source.users) == 1 and spec(source).device.type == "cpu":
            work[0].prepend(node)
    module.recompile()


IN_RECIPE: Lowerings = {
    aten.index.Tensor: _along_one_axis,
    aten.cummax.default: functools.partial(_running_best, torch.gt),
    aten.cummin.default: functools.partial(_running_best, torch.lt),
}
