"""Attention, spelt out or as ``scaled_dot_product_attention``.

    scores  = q @ k^T, then what scores.py reads
    weights = softmax(scores)   or, with sinks,   softmax(cat([scores, sinks]))[..., :-1]
    result  = weights @ v

Keys and values that are repeated for grouped heads are taken from before the repeat.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from gaudi_compile.ir import Builder, aten, is_op, shape, spec
from gaudi_compile.ir.nodes import arguments, op_name
from gaudi_compile.ir.spec import product
from gaudi_compile.ops import gaudi
from gaudi_compile.patterns.base import (
    is_cast,
    last_axis_slice,
    outside_user,
    require,
    uncast,
    unshaped,
)
from gaudi_compile.patterns.causal import is_causal
from gaudi_compile.patterns.scores import (
    Term,
    emit_mask,
    path_to_product,
    read_scores,
    without_stabiliser,
)


@dataclass(frozen=True)
class Attention:
    root: fx.Node
    q: fx.Node
    k: fx.Node
    v: fx.Node
    sizes: tuple[Any, ...]  # of the scores: [batch, heads, queries, keys]
    scale: float
    k_is_transposed: bool = False
    terms: list[Term] = field(default_factory=list)
    causal: bool = False
    softcap: float | None = None
    sinks: fx.Node | None = None

    def emit(self, b: Builder) -> fx.Node:
        dtype = torch.promote_types(spec(self.q).dtype, spec(self.v).dtype)
        q = self._per_head(b, self.q, may_be_grouped=False)
        k = self._per_head(b, b.transpose(self.k) if self.k_is_transposed else self.k)
        v = self._per_head(b, self.v)
        if shape(_ungrouped(b, k))[1] == shape(_ungrouped(b, v))[1]:
            k, v = _ungrouped(b, k), _ungrouped(b, v)
        elif shape(k)[1] != shape(v)[1]:
            k, v = (b.repeat_each(x, 1, self.sizes[1] // shape(x)[1]) for x in (k, v))

        mask, causal = emit_mask(b, self.terms, self.sizes, dtype), self.causal
        if mask is not None and self.sizes[2] == self.sizes[3] and is_causal(mask):
            mask, causal = None, True
        sinks = self.sinks and b.reshape(self.sinks, self.sizes[1:2])
        q, k, v = (b.cast(x, dtype) for x in (q, k, v))
        args = (q, k, v, mask, float(self.scale), causal, self.softcap, sinks)
        like = spec(q).like((*self.sizes[:3], shape(v)[-1]))
        result = b.call(gaudi.attention.default, *args, like=like)
        return b.reshape(b.cast(result, spec(self.root).dtype), shape(self.root))

    def _per_head(self, b: Builder, x: fx.Node, may_be_grouped: bool = True) -> fx.Node:
        """``x`` as ``[batch, heads, length, width]``."""
        batch, heads = self.sizes[:2]
        if len(shape(x)) != 4 and product(shape(x)[:-2]) != 1:
            return b.reshape(x, (batch, heads, *shape(x)[-2:]))
        x = b.reshape(x, (*(shape(x)[:2] if len(shape(x)) == 4 else (1, 1)), *shape(x)[-2:]))
        return b.expand(x, (batch, shape(x)[1] if may_be_grouped else heads, *shape(x)[2:]))


def _ungrouped(b: Builder, x: Any) -> fx.Node:
    """Undo ``x[:, :, None].expand(B, Hkv, G, S, D).reshape(B, Hkv * G, S, D)``."""
    batch, _, *tail = shape(x)
    spread = unshaped(x)
    if is_op(spread, aten.expand):
        source = shape(spread.args[0])
        if len(source) == 4 and spread is x and source == (batch, 1, *tail):
            return spread.args[0]
        is_5d = (
            len(source) == 5 and shape(spread)[:2] + shape(spread)[3:] == source[:2] + source[3:]
        )
        if is_5d and (source[0], *source[2:]) == (batch, 1, *tail):
            return b.reshape(spread.args[0], (batch, source[1], *tail))
    return x


def match(node: Any) -> Attention | None:
    if is_op(node, aten.scaled_dot_product_attention):
        return _sdpa(node)
    return _spelt_out(node) if is_op(node, aten.softmax) else None


def _four_axes(sizes: tuple[Any, ...], *operands: fx.Node) -> tuple[Any, ...]:
    require(2 <= len(sizes) <= 4, f"the scores have {len(sizes)} axes, not 2 to 4")
    four = (*(*sizes[:-2], 1, 1)[:2], *sizes[-2:])
    require(isinstance(four[1], int), "the number of heads varies")
    for operand in operands:
        require(len(shape(operand)) >= 2, "q, k or v is a vector")
        require(isinstance(shape(operand)[-1], int), "the head size varies")
        leading = product(shape(operand)[:-2])
        fits = len(shape(operand)) == 4 == len(sizes) or leading in (1, product(four[:2]))
        require(fits, "q, k and v are batched in different ways")
        require(len(shape(operand)) < 4 or len(sizes) == 4, "q, k and v differ in rank")
    return four


def _sdpa(node: Any) -> Attention:
    a = arguments(node)
    q, k, v, mask = a["query"], a["key"], a["value"], a["attn_mask"]
    require(a["dropout_p"] == 0, "dropout is applied to the attention weights")
    require(len({len(shape(x)) for x in (q, k, v)}) == 1, "q, k and v differ in rank")
    full = (*shape(node)[:-1], shape(k)[-2])
    sizes = _four_axes(full, q, k, v)
    terms = []
    if mask is not None and spec(mask).dtype == torch.bool:
        terms = [Term("keep", mask, -torch.inf, full)]
    elif mask is not None:
        terms = [Term("add", mask, None, full)]
    scale = shape(q)[-1] ** -0.5 if a["scale"] is None else a["scale"]
    return Attention(node, q, k, v, sizes, scale, terms=terms, causal=a["is_causal"])


def _spelt_out(softmax: Any) -> Attention | None:
    logits, inner = without_stabiliser(uncast(softmax.args[0]))
    inner += _casts_into(softmax)
    sinks = None
    if is_op(logits, aten.cat) and len(logits.args[0]) == 2 and shape(logits.args[0][1])[-1] == 1:
        inner.append(logits)
        logits, sinks = logits.args[0]
    path = path_to_product(logits)
    weights = _path_to_values(softmax)
    if path is None or weights is None:
        return None
    require(softmax.args[1] == len(shape(softmax)) - 1, "the softmax is not over the keys")
    scores = read_scores(path)
    *steps, root = weights
    for step in steps:
        _check_weights_step(step, shape(logits), has_sinks=sinks is not None)
    require(shape(root.args[0])[-2:] == shape(logits)[-2:], "the weights are reshaped across keys")
    other_use = outside_user([*path, *inner, softmax, *steps], root)
    require(not other_use, f"the attention weights or scores are also {other_use}")

    (q, k), v = scores.product.args, root.args[1]
    require(len(shape(k)) >= 2, "q, k or v is a vector")
    require(isinstance(shape(k)[-2], int), "the head size varies")
    shapes = [shape(node) for node in (*path, *steps[-1:]) if shape(node)[-1] == shape(logits)[-1]]
    widest = max([*shapes, (*shape(root)[:-1], shape(logits)[-1])], key=len)
    require(
        all(s == widest or (len(s) < 4 and product(s) == product(widest)) for s in shapes),
        "the scores change their batch or heads on the way",
    )
    sizes = _four_axes(widest, q, v)
    require(product(shape(k)[:-2]) in (1, product(sizes[:2])) or len(shape(k)) == 4,
            "q, k and v are batched in different ways")  # fmt: skip
    return Attention(
        root, q, k, v, sizes, scores.scale, True, scores.terms, False, scores.softcap,
        sinks and _per_head_sinks(sinks, sizes),
    )  # fmt: skip


def _casts_into(node: Any) -> list[fx.Node]:
    return [node.args[0], *_casts_into(node.args[0])] if is_cast(node.args[0]) else []


def _path_to_values(node: Any, depth: int = 8) -> list[Any] | None:
    """The nodes after ``node`` up to the matmul that takes it on the left."""
    for user in node.users:
        if is_op(user, aten.matmul) and user.args[0] is node:
            return [user]
    for user in node.users if depth else ():
        if user.op == "call_function" and not is_op(user, aten.linear, aten.matmul, aten.topk):
            same_rows = hasattr(spec(user), "shape") and shape(user)[-2:-1] == shape(node)[-2:-1]
            if same_rows and (rest := _path_to_values(user, depth - 1)):
                return [user, *rest]
    return None


def _check_weights_step(step: Any, sizes: tuple[Any, ...], has_sinks: bool) -> None:
    require(not is_op(step, aten.dropout), "dropout is applied to the attention weights")
    cut = last_axis_slice(step)
    drops_sinks = has_sinks and cut is not None and cut[1:] == (0, sizes[-1], 1)
    regroups = is_op(step, aten.reshape) and shape(step)[-2:] == sizes[-2:]
    require(
        is_cast(step) or drops_sinks or regroups,
        f"{op_name(step)} is applied to the attention weights",
    )


def _per_head_sinks(column: Any, sizes: tuple[Any, ...]) -> fx.Node:
    column = uncast(column)
    source = column.args[0] if is_op(column, aten.expand) else column
    require(
        shape(source) == (1, sizes[1], 1, 1), "the extra score column is not one value per head"
    )
    return source
