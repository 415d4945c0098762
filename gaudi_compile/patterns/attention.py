"""Attention, spelt out or as ``scaled_dot_product_attention``.

    scores  = q @ k^T, then what scores.py reads
    result  = softmax(scores) @ v,   or one of the spellings in sinks.py

Keys and values that are repeated for grouped heads are taken from before the repeat.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from gaudi_compile import ops
from gaudi_compile.ir import Builder, Size, aten, is_op, shape, spec
from gaudi_compile.ir.nodes import (
    arguments,
    op_name,
    operand,
    operand_list,
)
from gaudi_compile.ir.spec import is_symbolic, product
from gaudi_compile.patterns import sinks as sink_patterns
from gaudi_compile.patterns.base import (
    holds,
    is_cast,
    last_axis_slice,
    number,
    outside_user,
    require,
    require_precision,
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
    sizes: tuple[Size, ...]  # of the scores: [batch, heads, queries, keys]
    scale: float
    product: fx.Node | None = None  # q @ k if it is spelt out, and then k is transposed
    terms: list[Term] = field(default_factory=list)
    causal: bool = False
    softcap: float | None = None
    sinks: fx.Node | None = None
    replaces_below: float | None = None
    dropout: float = 0.0

    def emit(self, b: Builder) -> fx.Node:
        dtype = torch.promote_types(spec(self.q).dtype, spec(self.v).dtype)
        scores = shape(self.product or self.root)
        q = self._four_axes(b, self.q, scores)
        q = b.cast(b.expand(q, (*self.sizes[:2], *shape(q)[2:])), dtype)
        k, v = (b.cast(x, dtype) for x in self._keys_and_values(b, scores))

        mask = emit_mask(b, self.terms, dtype, lambda t: self._four_axes(b, t.tensor, t.like.shape))
        causal = self.causal
        if mask is not None and self.sizes[2] == self.sizes[3] and is_causal(mask):
            mask, causal = None, True
        sinks = self.sinks
        if sinks and product(shape(sinks)) == self.sizes[1]:
            sinks = b.reshape(sinks, self.sizes[1:2])
        scoring = (mask, float(self.scale), causal, self.softcap, sinks)
        fused = ops.Attention(
            q, k, v, *scoring, replaces_below=self.replaces_below, dropout=self.dropout
        )
        if is_symbolic(self.sizes[1]):  # kernels take a fixed number of heads
            q, k, v = (_heads_into_batch(b, x, self.sizes) for x in (q, k, v))
            fused = replace(fused, q=q, k=k, v=v)
        result = fused.emit(b, spec(q).like((*shape(q)[:3], shape(v)[-1])))
        return b.reshape(b.cast(result, spec(self.root).dtype), shape(self.root))

    def _keys_and_values(self, b: Builder, scores: tuple[Size, ...]) -> list[fx.Node]:
        """k and v with four axes, taken from before any repeat for grouped heads.

        Casts, such as autocast's, are made again once the repeat of the heads is undone.
        """
        (k, k_casts), (v, v_casts) = _before_casts(self.k), _before_casts(self.v)
        if self.product:
            k, earlier = _before_casts(b.transpose(k))
            k_casts = earlier + k_casts
        both = [self._four_axes(b, k, scores), self._four_axes(b, v, shape(self.root))]
        both = [b.expand(x, (self.sizes[0], *shape(x)[1:])) for x in both]
        if len({shape(_ungrouped(b, x))[1] for x in both}) == 1:
            both = [_ungrouped(b, x) for x in both]
        k, v = (
            functools.reduce(b.cast, casts, x)
            for x, casts in zip(both, (k_casts, v_casts), strict=True)
        )
        if shape(k)[1] == shape(v)[1]:
            return [k, v]
        return [b.repeat_each(x, 1, self.sizes[1] // shape(x)[1]) for x in (k, v)]

    def _four_axes(self, b: Builder, x: fx.Node, result: tuple[Size, ...]) -> fx.Node:
        """Reshape ``x`` to ``[batch, heads, rows, columns]``. Batch or heads may still be 1.

        ``result`` is the shape of the result of the step that ``x`` is an operand of.
        """
        x = b.with_rank(x, len(result))
        *leading, rows, columns = shape(x)
        if len(result) == 4:
            return x
        if product(leading) == 1:
            return b.reshape(x, (1, 1, rows, columns))
        if leading[0] == self.sizes[1]:  # heads, whatever the batch is
            return b.with_rank(x, 4)
        return b.reshape(x, (*self.sizes[:2], rows, columns))


def _heads_into_batch(b: Builder, x: fx.Node, sizes: tuple[Size, ...]) -> fx.Node:
    tail = shape(x)[2:]
    return b.reshape(b.expand(x, (*sizes[:2], *tail)), (product(sizes[:2]), 1, *tail))


def _before_casts(x: fx.Node) -> tuple[fx.Node, list[torch.dtype]]:
    """What ``x`` was cast from, short of fp8, and the types that it went through."""
    if not is_cast(x) or spec(x.args[0]).dtype.itemsize == 1:
        return x, []
    source, casts = _before_casts(operand(x))
    return source, [*casts, spec(x).dtype]


def _ungrouped(b: Builder, x: fx.Node) -> fx.Node:
    """Undo ``x[:, :, None].expand(B, Hkv, G, S, D).reshape(B, Hkv * G, S, D)``."""
    batch, _, *tail = shape(x)
    spread = unshaped(x)
    if is_op(spread, aten.expand):
        source = shape(spread.args[0])
        if len(source) == 4 and spread is x and source == (batch, 1, *tail):
            return operand(spread)
        is_5d = (
            len(source) == 5 and shape(spread)[:2] + shape(spread)[3:] == source[:2] + source[3:]
        )
        if is_5d and (source[0], *source[2:]) == (batch, 1, *tail):
            return b.reshape(operand(spread), (batch, source[1], *tail))
    return x


def match(node: fx.Node, may_drop: bool = False) -> Attention | None:
    """Only in training ``may_drop``, since the fused op draws other numbers than eager code."""
    is_whole = is_op(node, aten.scaled_dot_product_attention)
    found = _sdpa(node) if is_whole else _spelt_out(node) if is_op(node, aten.softmax) else None
    require(
        may_drop or not (found and found.dropout), "dropout is applied to the attention weights"
    )
    if found and is_symbolic(heads := found.sizes[1]):
        is_plain = all(shape(x)[1:-2] == (heads,) for x in (found.q, found.k, found.v))
        require(is_plain and not found.terms and not found.sinks, "the number of heads varies")
    return found


def _sizes(sizes: tuple[Size, ...], *operands: fx.Node) -> tuple[Size, ...]:
    require(2 <= len(sizes) <= 4, f"the scores have {len(sizes)} axes, not 2 to 4")
    four = (*(*sizes[:-2], 1, 1)[:2], *sizes[-2:])
    for x in operands:
        require(len(shape(x)) >= 2, "q, k or v is a vector")
        require(isinstance(shape(x)[-1], int), "the head size varies")
    return four


def _sdpa(node: fx.Node) -> Attention:
    a = arguments(node)
    q, k, v, mask = a["query"], a["key"], a["value"], a["attn_mask"]
    require(len({len(shape(x)) for x in (q, k, v)}) == 1, "q, k and v differ in rank")
    full = (*shape(node)[:-1], shape(k)[-2])
    sizes, like = _sizes(full, q, k, v), spec(node).like(full)
    is_grouped = len(full) == 3 and not {shape(k)[0], shape(v)[0]} <= {1, full[0]}
    require(not is_grouped, "q, k and v are batched in different ways")
    terms = []
    if mask is not None and spec(mask).dtype == torch.bool:
        terms = [Term("keep", mask, -torch.inf, like)]
    elif mask is not None:
        terms = [Term("add", mask, None, like.like(dtype=spec(mask).dtype))]
    scale = shape(q)[-1] ** -0.5 if a["scale"] is None else a["scale"]
    return Attention(
        node,
        q,
        k,
        v,
        sizes,
        scale,
        terms=terms,
        causal=a["is_causal"],
        dropout=float(a["dropout_p"]),
    )


def _spelt_out(softmax: Any) -> Attention | None:
    logits, inner = without_stabiliser(uncast(softmax.args[0]))
    inner += _casts_into(softmax)
    sinks = None
    if is_op(logits, aten.cat) and [shape(x)[-1] for x in operand_list(logits)][1:] == [1]:
        inner.append(logits)
        logits, sinks = operand_list(logits)
    path = path_to_product(logits)
    weights = _path_to_values(softmax)
    if path is None or weights is None:
        return None
    require(softmax.args[1] == len(shape(softmax)) - 1, "the softmax is not over the keys")
    require(sinks is None or shape(sinks)[:-1] == shape(logits)[:-1] == shape(softmax)[:-1],
            "the scores are joined to something other than a column")  # fmt: skip
    scores = read_scores(path)
    *steps, root = weights
    drops = [step for step in steps if is_op(step, aten.dropout)][:1]
    for step in steps:
        if step not in drops and not _zeroes_hidden_weights(step, scores.terms):
            _check_weights_step(step, shape(logits), has_sinks=sinks is not None)
    require(shape(root.args[0])[-2:] == shape(logits)[-2:], "the weights are reshaped across keys")
    scaling = None if sinks else sink_patterns.from_scaling([logits, *_casts_into(softmax)], root)
    shares = [*scaling.steps, root] if scaling else []
    other_use = outside_user(
        [*path, *inner, softmax, *steps, *shares], scaling.product if scaling else root
    )
    require(not other_use, f"the attention weights or scores are also {other_use}")

    (q, k), v = scores.product.args, root.args[1]
    require(len(shape(k)) >= 2, "q, k or v is a vector")
    require(isinstance(shape(k)[-2], int), "the head size varies")
    batched = _batch_and_heads([*path, root.args[0]], root)
    sizes = _sizes((*batched, *shape(logits)[-2:]), q, v)

    dropped = [*path, *inner, *([sinks, *_casts_into(sinks)] if sinks and is_cast(sinks) else [])]
    require_precision(dropped, _precision(q, k, v), "the scores")
    require_precision([*steps, *shares], spec(v).dtype, "the attention weights")
    sinks = sinks and sink_patterns.from_column(sinks, sizes)
    if scaling:
        root, sinks = scaling.product, scaling.sinks
    return Attention(
        root, q, k, v, sizes, scores.scale, scores.product, scores.terms, False, scores.softcap,
        sinks, scores.replaces_below, float(arguments(drops[0])["p"]) if drops else 0.0,
    )  # fmt: skip


def _batch_and_heads(scores: list[fx.Node], root: fx.Node) -> tuple[Size, ...]:
    """The attention's sizes before its last two axes: its batch and heads.

    On the way the scores may have the two folded into one axis, or else v may have more of either
    than the scores do.
    """
    reason = "the scores change their batch or heads on the way"
    found, result = [shape(node)[:-2] for node in scores], shape(root)[:-2]
    if product(found[-1]) != product(result):
        require(len(set(found)) == 1, reason)
        return result
    longest = max([*found, result], key=len)
    require(all(sizes == longest or len(sizes) < 2 for sizes in [*found, result]), reason)
    return longest


def _precision(q: fx.Node, k: fx.Node, v: fx.Node) -> torch.dtype:
    """The type that the scores must keep: q's, unless q and k were only widened from v's."""

    def is_widened(x: fx.Node) -> bool:
        while is_op(x, aten.reshape, aten.permute, aten.expand):
            x = operand(x)
        return is_cast(x) and holds(spec(v).dtype, spec(x.args[0]).dtype)

    is_narrower = holds(spec(q).dtype, spec(v).dtype) and is_widened(q) and is_widened(k)
    return spec(v if is_narrower else q).dtype


def _casts_into(node: fx.Node) -> list[fx.Node]:
    return [operand(node), *_casts_into(operand(node))] if is_cast(node.args[0]) else []


def _path_to_values(node: fx.Node, depth: int = 8) -> list[Any] | None:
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


def _zeroes_hidden_weights(step: fx.Node, terms: list[Term]) -> bool:
    """This only changes a query that sees no key, for which the fused op gives zeros too."""
    if not is_op(step, aten.masked_fill) or number(step.args[2]) != 0 or not terms:
        return False
    last = terms[-1]
    is_same = (last.kind, last.tensor, last.value) == ("hide", step.args[1], -torch.inf)
    return is_same and shape(step) == last.like.shape


def _check_weights_step(step: Any, sizes: tuple[Size, ...], has_sinks: bool) -> None:
    cut = last_axis_slice(step)
    drops_sinks = has_sinks and cut is not None and cut[1:] == (0, sizes[-1], 1)
    regroups = is_op(step, aten.reshape) and shape(step)[-2:] == sizes[-2:]
    require(
        is_cast(step) or drops_sinks or regroups,
        f"{op_name(step)} is applied to the attention weights",
    )
