"""A short causal convolution of each channel by itself, with the SiLU after it.

conv1d(x, weight, bias, padding=W - 1, groups=C)[..., :T]
conv1d(cat([past, x], -1), weight, bias, groups=C)[..., -T:]
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from gaudi_compile import ops
from gaudi_compile.ir import Builder, Size, aten, is_op, shape, spec
from gaudi_compile.ir.nodes import arguments, operand_list
from gaudi_compile.ir.spec import is_symbolic, tidy
from gaudi_compile.patterns.base import last_axis_slice, only_user, require

_WIDTHS = range(2, 9)


@dataclass(frozen=True)
class ShortConv:
    root: fx.Node
    conv: fx.Node
    first: int  # the input's row for the first result: 0, or one with a whole past before it
    silu: bool

    def emit(self, b: Builder) -> fx.Node:
        a, (batch, channels, length) = arguments(self.conv), shape(self.root)
        rows, width = a["input"], shape(a["weight"])[2]
        x, past = b.transpose(b.slice(rows, 2, self.first, length)), None
        if self.first:
            if is_op(rows, aten.cat) and shape(operand_list(rows)[0])[1:] == (channels, self.first):
                rows = operand_list(rows)[0]
            past = b.transpose(b.slice(rows, 2, self.first - width + 1, width - 1))
        weight = b.transpose(b.reshape(a["weight"], (channels, width)))
        like = spec(self.root).like((batch, length, channels))
        return b.transpose(ops.ShortConv(x, past, weight, a["bias"], self.silu).emit(b, like))


def match(node: fx.Node) -> ShortConv | None:
    if not is_op(node, aten.conv1d.default) or len(shape(node)) != 3:
        return None
    a = arguments(node)
    (channels, per_group, width), padding = shape(a["weight"]), _one(a["padding"])
    is_short = per_group == 1 and channels == a["groups"] > 1 and width in _WIDTHS
    is_dense = _one(a["stride"]) == _one(a["dilation"]) == 1
    if not is_short or not is_dense or padding not in (0, width - 1):
        return None
    found, root, first, silu = None, node, width - 1 - padding, False
    while True:
        has_ended = _is_within(first + shape(root)[2], shape(a["input"])[2])
        if has_ended and not is_symbolic(first) and (first == 0 or first >= width - 1):
            found = ShortConv(root, node, first, silu)
        root = only_user(root)
        if (cut := last_axis_slice(root)) and cut[3] == 1:
            first = tidy(first + cut[1])
        elif is_op(root, aten.silu) and not silu:
            silu = True
        else:
            require(found, "it also gives results for the zeros after the last token")
            return found


def _one(setting: int | list[int]) -> int:
    return setting if isinstance(setting, int) else setting[0]


def _is_within(end: Size, length: Size) -> bool:
    spare = tidy(length - end)
    return not is_symbolic(spare) and spare >= 0
