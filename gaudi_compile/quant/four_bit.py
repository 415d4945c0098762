"""A weight that is held in four bits, in one of the layouts of ``ops/four_bit.py``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Self

import torch
from torch import Tensor, fx

from gaudi_compile.compat.operators import OpOverload
from gaudi_compile.compat.tensors import wrapper_subclass
from gaudi_compile.ops import Unpack
from gaudi_compile.ops.four_bit import INT4, INT4_COLUMNS, codes_per_word
from gaudi_compile.quant.wrapper import REPORTABLE, PackedTensor, Rule, as_a_swap, aten

_PARTS = ("qdata", "scale", "zeros", "groups")
_Context = tuple[str, torch.dtype, bool]


def _seen_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``view`` minds the stride of an axis of length 1, which ``contiguous`` leaves as it is."""
    return x.contiguous().as_strided((x.numel(),), (1,)).view(dtype).view(*x.shape[:-1], -1)


def codes_of(words: Tensor) -> Tensor:
    """A byte for each code. This and ``words_of`` are for the host."""
    pairs = _seen_as(words, torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def words_of(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    return _seen_as(codes[..., 0::2] | codes[..., 1::2] << 4, torch.int32)


def with_other_sign(words: Tensor) -> Tensor:
    """Turns two's complement into codes with a zero of 8, and back."""
    return _seen_as(_seen_as(words, torch.uint8) ^ 0x88, torch.int32)


class FourBitTensor(PackedTensor):
    HELD_IN = "four bits"
    RULES: ClassVar[dict[OpOverload, list[Rule]]] = {}

    qdata: Tensor
    scale: Tensor
    zeros: Tensor | None
    groups: Tensor | None
    packing: str

    def __new__(cls, held: Unpack[Tensor], is_turned: bool = False) -> Self:
        *leading, rows, words = held.data.shape
        sizes = [rows, words * codes_per_word(held.data.dtype)]
        shape = (*leading, *(reversed(sizes) if is_turned else sizes))
        self = wrapper_subclass(cls, shape, dtype=held.dtype, device=held.data.device)
        assert isinstance(self, cls)
        self.qdata, self.scale, self.zeros, self.groups = held.arguments[:4]
        self.packing, self.is_turned = held.layout, is_turned
        return self

    @property
    def held(self) -> Unpack[Tensor]:
        return Unpack(self.qdata, self.scale, self.zeros, self.groups, self.packing, self.dtype)

    def __tensor_flatten__(self) -> tuple[list[str], _Context]:
        present = [name for name in _PARTS if getattr(self, name) is not None]
        return present, (self.packing, self.dtype, self.is_turned)

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], context: _Context, size: object, stride: object
    ) -> Self:
        optional = inner.get("zeros"), inner.get("groups")
        return cls(Unpack(inner["qdata"], inner["scale"], *optional, *context[:2]), context[2])

    def unpacking(self, parts: dict[str, fx.Node]) -> Unpack:
        optional = parts.get("zeros"), parts.get("groups")
        return Unpack(parts["qdata"], parts["scale"], *optional, self.packing, self.dtype)

    def dequantize(self) -> Tensor:
        values = self.held.body()
        return values.mT.contiguous() if self.is_turned else values

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        parts = {name: change(part) for name, part in self.parts.items()}
        return self.__tensor_unflatten__(parts, self.__tensor_flatten__()[1], None, None)

    def laid_out(self, is_transposed: bool) -> Self:
        """The op for a linear layer takes columns, and the kernel for experts bf16 scales."""
        held, is_turned = self.held, self.is_turned
        has_one_order = held.groups is None or len(held.groups) == 1
        if held.layout == INT4 and self.ndim == 2 and len(held.data) % 8 == 0 and has_one_order:
            data = held.data if held.zeros is not None else with_other_sign(held.data)
            zeros = torch.full_like(held.scale, 8) if held.zeros is None else held.zeros
            groups = None if held.groups is None else held.groups[0]
            parts = words_of(codes_of(data).T), held.scale.T, words_of(zeros.T), groups
            held, is_turned = Unpack(*parts, INT4_COLUMNS, self.dtype), not is_turned
        elif held.layout == INT4 and self.ndim == 3 and self.dtype == torch.bfloat16:
            held = replace(held, scale=held.scale.to(self.dtype))
        return type(self)(held, is_turned).mapped(Tensor.contiguous)

    def in_rows(self) -> Self:
        """In a layout that packs along the inputs, as files do."""
        if self.packing != INT4_COLUMNS:
            return self
        assert self.zeros is not None
        groups = None if self.groups is None else self.groups.unsqueeze(0)
        zeros = codes_of(self.zeros).T.to(torch.bfloat16)
        parts = words_of(codes_of(self.qdata).T), self.scale.T, zeros, groups
        return type(self)(Unpack(*parts, INT4, self.dtype), not self.is_turned)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"FourBitTensor(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device={self.device}, packing={self.packing})"
        )


torch.serialization.add_safe_globals([FourBitTensor])
_rule = FourBitTensor.rule
_rule(aten.permute.default)(as_a_swap)


def _held_axis(x: FourBitTensor, axis: int) -> int:
    """Counted from the end: -1 is the inputs, -2 the outputs and -3 the experts."""
    axis = axis % x.ndim - x.ndim
    return -3 - axis if x.is_turned and axis >= -2 else axis


@_rule(aten.detach.default, aten.alias.default)
def _alias(func: OpOverload, x: FourBitTensor) -> FourBitTensor:
    return FourBitTensor(x.held, x.is_turned)


@_rule(aten.view.default)
def _same_shape(func: OpOverload, x: FourBitTensor, shape: Sequence[int]) -> Tensor | None:
    """``DTensor.from_local`` takes this view of a rank's shard."""
    return _alias(func, x) if tuple(shape) == tuple(x.shape) else None


@_rule(aten.clone.default)
def _clone(func: OpOverload, x: FourBitTensor, **kwargs: object) -> FourBitTensor:
    return x.mapped(Tensor.clone)


@_rule(aten._to_copy.default)
def _to_copy(
    func: OpOverload,
    x: FourBitTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **kwargs: object,
) -> Tensor | None:
    if dtype not in (None, *REPORTABLE):
        return None
    moved = x.mapped(lambda part: part.to(device or x.device, copy=dtype in (None, x.dtype)))
    return FourBitTensor(replace(moved.held, dtype=dtype or x.dtype), x.is_turned)


@_rule(aten.copy_.default)
def _copy(func: OpOverload, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    """What ``load_state_dict`` does."""
    if not (isinstance(x, FourBitTensor) and isinstance(source, FourBitTensor)):
        return None
    forms = [
        (each.packing, each.is_turned, {name: part.shape for name, part in each.parts.items()})
        for each in (x, source)
    ]
    if forms[0] != forms[1]:
        return None
    for part, new in zip(x.parts.values(), source.parts.values(), strict=True):
        part.copy_(new, non_blocking)
    return x


@_rule(aten.transpose.int, aten.t.default)
def _transpose(func: OpOverload, x: FourBitTensor, first: int = 0, last: int = 1) -> Tensor | None:
    is_swap = {_held_axis(x, first), _held_axis(x, last)} == {-1, -2}
    return FourBitTensor(x.held, not x.is_turned) if is_swap else None


@_rule(aten.select.int, aten.index_select.default, aten.squeeze.dim)
def _pick_experts(func: OpOverload, x: FourBitTensor, axis: int, *which: object) -> Tensor | None:
    return x.mapped(lambda part: func(part, 0, *which)) if _held_axis(x, axis) == -3 else None


@_rule(aten.index.Tensor)
def _index_experts(
    func: OpOverload, x: FourBitTensor, indices: Sequence[Tensor | None]
) -> Tensor | None:
    first = indices[0] if len(indices) == 1 and x.ndim == 3 else None
    if first is None or first.ndim != 1 or first.dtype == torch.bool:
        return None
    return x.mapped(lambda part: part[first])


def _runs_within(table: Tensor, axis: int, size: int, kept: range) -> Tensor:
    """Each entry stands for a run of an axis of ``size``. A cut inside a run shortens them all."""
    run = size // table.shape[axis]
    if kept.start // run == (kept.stop - 1) // run:
        return table.narrow(axis, kept.start // run, 1)
    starts = torch.arange(kept.start, kept.stop, math.gcd(run, kept.start, kept.stop))
    return table.index_select(axis, (starts // run).to(table.device))


@_rule(aten.slice.Tensor)
def _slice(
    func: OpOverload,
    x: FourBitTensor,
    axis: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor | None:
    if x.packing == INT4_COLUMNS or any(isinstance(n, torch.SymInt) for n in (start, end)):
        return None
    held, size, at = x.held, x.shape[axis], _held_axis(x, axis)
    kept, per_word = range(size)[start:end], codes_per_word(held.data.dtype) if at == -1 else 1
    if step != 1 or not kept or kept.start % per_word or kept.stop % per_word:
        return None

    def of_groups(table: Tensor) -> Tensor:
        if at != -1:
            return table.narrow(at, kept.start, len(kept))
        return table if held.groups is not None else _runs_within(table, at, size, kept)

    data = held.data.narrow(at, kept.start // per_word, len(kept) // per_word)
    zeros = None if held.zeros is None else of_groups(held.zeros)
    groups = None if held.groups is None else _runs_within(held.groups, at, size, kept)
    cut = replace(held, data=data, scale=of_groups(held.scale), zeros=zeros, groups=groups)
    return FourBitTensor(cut, x.is_turned)


def _joined_groups(helds: Sequence[Unpack[Tensor]], at: int) -> Tensor:
    """Runs of outputs shrink until none straddles a seam. Equal orders are held once."""
    tables = []
    for held in helds:
        width = 8 * held.data.shape[-1]
        in_runs = torch.arange(width, dtype=torch.int32) // (width // held.scale.shape[-1])
        in_runs = in_runs.to(held.data.device).expand(*held.data.shape[:-2], 1, width)
        tables.append((in_runs if held.groups is None else held.groups, held.data.shape[-2]))
    run = math.gcd(*(rows // table.shape[-2] for table, rows in tables))
    even = [table.repeat_interleave(rows // table.shape[-2] // run, -2) for table, rows in tables]
    joined = torch.cat(even, at)
    return joined[..., :1, :] if bool((joined == joined[..., :1, :]).all()) else joined


@_rule(aten.cat.default, aten.stack.default)
def _join(func: OpOverload, tensors: Sequence[Tensor], axis: int = 0) -> Tensor | None:
    packed = [x for x in tensors if isinstance(x, FourBitTensor) and x.packing != INT4_COLUMNS]
    if len(packed) < len(tensors):
        return None
    if func is aten.stack.default:
        if axis != 0 or packed[0].ndim != 2:
            return None
        packed = [x.mapped(lambda part: part.unsqueeze(0)) for x in packed]
    helds, at = [x.held for x in packed], _held_axis(packed[0], axis)
    forms = {
        (x.__tensor_flatten__()[1], x.zeros is None, x.qdata.shape[-1] / x.scale.shape[-1])
        for x in packed
    }
    is_ordered = any(held.groups is not None for held in helds)
    if len(forms) > 1 or (is_ordered and at == -1):
        return None
    data, scale = (torch.cat([held.arguments[part] for held in helds], at) for part in (0, 1))
    zeros = [held.zeros for held in helds if held.zeros is not None]
    groups = _joined_groups(helds, at) if is_ordered else None
    whole = replace(helds[0], data=data, scale=scale, groups=groups)
    whole = replace(whole, zeros=torch.cat(zeros, at) if zeros else None)
    return FourBitTensor(whole, packed[0].is_turned)
