"""How each format lays a weight out in its files.

A weight is a few tensors whose names share a stem. Only their bytes are rearranged here, so a
weight that is read and written again keeps its values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from gaudi_compile.errors import ConfigError
from gaudi_compile.ops import Unpack
from gaudi_compile.ops.four_bit import INT4, MXFP4, MXFP4_GROUP
from gaudi_compile.ops.fp8_casts import Block
from gaudi_compile.quant import layout
from gaudi_compile.quant.checkpoint.files import Entry
from gaudi_compile.quant.checkpoint.schemes import Group, Scheme
from gaudi_compile.quant.four_bit import FourBitTensor, codes_of, with_other_sign, words_of
from gaudi_compile.quant.layout import Grid
from gaudi_compile.quant.tensor import Fp8Tensor

_FLOATS = ("F32", "F16", "BF16")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight columns lies


def positive(entry: Entry) -> Tensor:
    """An fp8 scale, in float32. One of a single byte is a biased exponent."""
    scale = entry.read()
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    scale = scale.to(torch.float32, copy=True)
    bad = scale[~(scale.isfinite() & (scale > 0))]
    if bad.numel():
        raise ConfigError(f"{entry} holds {bad[0].item()}; a scale must be positive and finite")
    return scale


def _finite(entry: Entry) -> Tensor:
    """A scale of four-bit codes, which may be negative or zero."""
    scale = entry.read()
    if not bool((scale != 255 if scale.dtype == torch.uint8 else scale.isfinite()).all()):
        raise ConfigError(f"{entry} holds NaN or infinity; a scale must be finite")
    return scale


@dataclass(frozen=True)
class Stored:
    """One weight of a checkpoint. ``entries`` are its tensors, by the endings of their names."""

    DATA: ClassVar[str]  # the ending of the tensor that holds the codes
    STEM_LACKS: ClassVar[str] = ""  # this ending of the weight's own name

    entries: Mapping[str, Entry]
    scheme: Scheme

    def endings(self) -> tuple[str, ...]:
        """Of all the tensors that such a weight may have."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def read(self) -> Tensor:
        raise NotImplementedError

    def write(self, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Another weight in this one's layout, by endings."""
        raise NotImplementedError

    def entry(
        self, ending: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None
    ) -> Entry:
        data, entry = self.entries[self.DATA], self.entries.get(ending)
        if entry is None:
            stem = data.key.removesuffix(self.DATA)
            raise ConfigError(f"{data} is packed, but {stem}{ending} is missing")
        if entry.dtype not in dtypes:
            raise ConfigError(f"{entry} is {entry.dtype}, and must be {' or '.join(dtypes)}")
        if shape is not None and entry.shape != shape:
            raise ConfigError(
                f"{entry} has the shape {entry.shape}, but {data.key} of shape {data.shape} needs "
                f"{shape}"
            )
        return entry


@dataclass(frozen=True)
class Fp8(Stored):
    DATA = ""
    # Despite the name, all multiply the stored values.
    SCALES = ("_scale_inv", "_scale", "_weight_scale")

    def endings(self) -> tuple[str, ...]:
        return "", *self.SCALES, "_zero_point"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entries[""].shape

    @property
    def _scale(self) -> tuple[str, Entry]:
        ending = next((each for each in self.SCALES if each in self.entries), "_scale")
        return ending, self.entry(ending, (*_FLOATS, "U8", "F8_E8M0"))

    @property
    def group(self) -> Group:
        """The one whose blocks the scale has, or else one with no blocks."""
        groups = [group for group in self.scheme.groups if group.kind == "fp8"] or [Group("fp8")]
        fitting = (group for group in groups if group.block and self._has_blocks(group.block))
        return next(fitting, None) or min(groups, key=lambda group: group.block is not None)

    def _has_blocks(self, block: Block) -> bool:
        shape = self._scale[1].shape
        shape = shape[::2] if len(self.shape) == 2 and shape[1::2] == (1, 1) else shape  # ModelOpt
        return len(self.shape) >= 2 and shape == layout.block_scale_shape(self.shape, block)

    def _steps(self) -> tuple[int, ...]:
        """For each axis, how many values share a scale."""
        entry, block, sizes = self._scale[1], self.group.block, self.shape
        if block and self._has_blocks(block):
            return (1,) * (len(sizes) - 2) + block
        counts = (*entry.shape, *[1] * len(sizes))[: len(sizes)]
        pairs = list(zip(counts, sizes, strict=True))
        if math.prod(counts) != math.prod(entry.shape) or any(n not in (1, of) for n, of in pairs):
            blocks = f", or for each {block[0]} x {block[1]} block" if block else ""
            raise ConfigError(
                f"{entry} has the shape {entry.shape}, but a weight of shape {sizes} needs one "
                f"scale in all, or one for each output channel{blocks}"
            )
        return tuple(size // count for count, size in pairs)

    def read(self) -> Tensor:
        steps, zeros = self._steps(), self.entries.get("_zero_point")
        if zeros and zeros.read().float().any():
            raise ConfigError(f"{zeros} is not zero; fp8 with a zero point is not supported")
        counts = [-(-size // step) for size, step in zip(self.shape, steps, strict=True)]
        grid = Grid(self.entries[""].read(), positive(self._scale[1]).reshape(counts), steps)
        data, scale, block = grid.stored()
        return Fp8Tensor(data, scale, torch.float32, fp8_max=self.scheme.fp8_max, block=block)

    def write(self, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        assert isinstance(weight, Fp8Tensor)
        (ending, entry), block = self._scale, self.group.block
        if not (block and self._has_blocks(block)):  # weights of one parameter may differ in size
            pairs = zip(self._steps(), weight.shape, strict=True)
            steps = tuple(size if step > 1 else 1 for step, size in pairs)
        else:
            steps = self._steps()
        scale = Grid.of(weight.qdata, weight.scale, weight.block).scale_at(steps)
        yield "", weight.qdata
        is_same = scale.numel() == math.prod(entry.shape)
        yield ending, scale.reshape(entry.shape) if is_same else scale


class _FourBits(Stored):
    def _order(self, ending: str, width: int, count: int) -> Tensor | None:
        """Each input's group, unless the groups are equal runs."""
        if ending in self.entries:
            entry = self.entry(ending, ("I32", "I64"), (width,))
            order = entry.read().int()
            if not bool(((order >= 0) & (order < count)).all()):
                raise ConfigError(f"{entry} names a group outside the {count} that have scales")
        else:
            sizes = [g.block[1] for g in self.scheme.groups if g.block and g.kind == "int4"]
            size = next((n for n in (*sizes, width) if -(-width // n) == count), None)
            if size is None:
                raise ConfigError(
                    f"{self.entries[self.DATA]} has {width} inputs and {count} groups of scales, "
                    "which does not fit the config's group size"
                )
            order = torch.arange(width, dtype=torch.int32) // size
        is_in_runs = width % count == 0 and torch.equal(order, _runs(width, count))
        return None if is_in_runs else order.unsqueeze(0)

    def _data(self, dtype: str, *ranks: int) -> Entry:
        entry = self.entry(self.DATA, (dtype,))
        if len(entry.shape) not in ranks or not all(entry.shape):
            raise ConfigError(f"{entry} has the shape {entry.shape}, which no such weight has")
        return entry

    def _count(self, ending: str, axis: int) -> int:
        shape = self.entry(ending, _FLOATS).shape
        return shape[axis] if len(shape) == 2 and shape[axis] else 1


def _runs(width: int, count: int) -> Tensor:
    return torch.arange(width, dtype=torch.int32) // (width // count)


def _int4(data: Tensor, scale: Tensor, zeros: Tensor | None, order: Tensor | None) -> Tensor:
    zeros = None if zeros is None else zeros.to(torch.bfloat16)
    return FourBitTensor(Unpack(data, scale, zeros, order, INT4, torch.float32))


def _held(weight: Tensor) -> Unpack[Tensor]:
    """In rows, with codes that are not signed."""
    assert isinstance(weight, FourBitTensor)
    held = weight.in_rows().held
    if held.layout == MXFP4 or held.zeros is not None:
        return held
    return replace(held, data=with_other_sign(held.data), zeros=torch.full_like(held.scale, 8))


def _order_of(held: Unpack[Tensor]) -> Tensor:
    in_runs = held.groups is None
    groups = [_runs(8 * held.data.shape[-1], held.scale.shape[-1])] if in_runs else held.groups
    assert groups is not None
    return groups[0].clone()


class Gptq(_FourBits):
    """``qweight`` is ``[in / 8, out]``, ``scales`` ``[groups, out]``, ``qzeros`` packed by rows."""

    DATA, STEM_LACKS = "qweight", "weight"

    def endings(self) -> tuple[str, ...]:
        return "qweight", "qzeros", "scales", "g_idx"

    @property
    def shape(self) -> tuple[int, ...]:
        words, rows = self._data("I32", 2).shape
        return rows, 8 * words

    def _read_codes(self) -> Tensor:
        return self.entries[self.DATA].read().T

    def _read_zeros(self, words: Tensor) -> Tensor:
        return (codes_of(words) + self.scheme.zero_offset) & 15

    def read(self) -> Tensor:
        (rows, width), count = self.shape, self._count("scales", 0)
        scale = _finite(self.entry("scales", _FLOATS, (count, rows)))
        zeros = self._read_zeros(self.entry("qzeros", ("I32",), (count, -(-rows // 8))).read())
        order = self._order("g_idx", width, count)
        return _int4(self._read_codes(), scale.T, zeros[:, :rows].T, order)

    def write(self, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        held = _held(weight)
        assert held.zeros is not None
        zeros = (held.zeros.T.to(torch.uint8) + 16 - self.scheme.zero_offset) & 15
        yield from (("qweight", held.data.T), ("qzeros", words_of(_whole_words(zeros))))
        yield "scales", held.scale.T
        yield "g_idx", _order_of(held)


def _whole_words(codes: Tensor) -> Tensor:
    return torch.nn.functional.pad(codes.to(torch.uint8), (0, -codes.shape[-1] % 8))


class Awq(Gptq):
    """As GPTQ, but ``qweight`` is ``[in, out / 8]``, and each word's columns are shuffled."""

    @property
    def shape(self) -> tuple[int, ...]:
        width, words = self._data("I32", 2).shape
        if width % 8:
            raise ConfigError(f"{self.entries[self.DATA]} has {width} inputs: no multiple of 8")
        return 8 * words, width

    def _read_codes(self) -> Tensor:
        return words_of(self._read_zeros(self.entries[self.DATA].read()).T)

    def _read_zeros(self, words: Tensor) -> Tensor:
        return codes_of(words).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)

    def write(self, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        held, order = _held(weight), [_AWQ_ORDER.index(place) for place in range(8)]
        assert held.zeros is not None
        for ending, codes in (("qweight", codes_of(held.data)), ("qzeros", held.zeros)):
            yield ending, words_of(codes.T.unflatten(1, (-1, 8))[..., order].flatten(1))
        yield "scales", held.scale.T


class CompressedInt4(_FourBits):
    """``_packed`` is ``[out, in / 8]``, ``_scale`` ``[out, groups]``, zeros packed by columns."""

    DATA = "_packed"

    def endings(self) -> tuple[str, ...]:
        return "_packed", "_scale", "_shape", "_zero_point", "_g_idx"

    @property
    def shape(self) -> tuple[int, ...]:
        rows, words = self._data("I32", 2).shape
        return rows, 8 * words

    def read(self) -> Tensor:
        (rows, width), count = self.shape, self._count("_scale", 1)
        if (said := self.entries.get("_shape")) and said.read().tolist() != [rows, width]:
            raise ConfigError(f"{said} does not say {[rows, width]}, the size of 4-bit codes")
        data, order = self.entries["_packed"].read(), self._order("_g_idx", width, count)
        scale = _finite(self.entry("_scale", _FLOATS, (rows, count)))
        if "_zero_point" not in self.entries:
            if all(group.has_zeros for group in self.scheme.groups if group.kind == "int4"):
                self.entry("_zero_point", ())
            return _int4(with_other_sign(data), scale, None, order)
        if self.entries["_zero_point"].dtype == "I8":  # as older releases wrote them
            zeros = self.entry("_zero_point", ("I8",), (rows, count)).read() + 8
        else:
            words = self.entry("_zero_point", ("I32",), (-(-rows // 8), count)).read()
            zeros = codes_of(words.T).T[:rows]
        return _int4(data, scale, zeros, order)

    def write(self, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        held = _held(weight)
        assert held.zeros is not None
        yield from (("_packed", held.data), ("_scale", held.scale))
        yield "_shape", torch.tensor(weight.shape)
        if "_zero_point" in self.entries:
            yield "_zero_point", words_of(_whole_words(held.zeros.T)).T
        if "_g_idx" in self.entries:
            yield "_g_idx", _order_of(held)


class CompressedMxfp4(_FourBits):
    DATA = "_packed"

    def endings(self) -> tuple[str, ...]:
        return "_packed", "_scale", "_shape"

    @property
    def shape(self) -> tuple[int, ...]:
        rows, pairs = self._data("U8", 2).shape
        return rows, 2 * pairs

    def read(self) -> Tensor:
        rows, width = self.shape
        scale = _finite(self.entry("_scale", ("U8",), (rows, width // MXFP4_GROUP)))
        data = self.entry("_packed", ("U8",), (rows, scale.shape[1] * MXFP4_GROUP // 2)).read()
        return FourBitTensor(Unpack(data, scale, None, None, MXFP4, torch.float32))

    def write(self, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        held = _held(weight)
        yield from (("_packed", held.data), ("_scale", held.scale))


class Mxfp4(_FourBits):
    """GPT-OSS's: ``_blocks`` is ``[E, out, in / 32, 16]``, for a parameter ``[E, in, out]``."""

    DATA = "_blocks"

    def endings(self) -> tuple[str, ...]:
        return "_blocks", "_scales"

    @property
    def shape(self) -> tuple[int, ...]:
        experts, rows, count, _ = self._data("U8", 4).shape
        return experts, count * MXFP4_GROUP, rows

    def read(self) -> Tensor:
        sizes = self.entries["_blocks"].shape[:3]
        data = self.entry("_blocks", ("U8",), (*sizes, MXFP4_GROUP // 2)).read().flatten(2)
        scale = _finite(self.entry("_scales", ("U8",), sizes))
        return FourBitTensor(Unpack(data, scale, None, None, MXFP4, torch.float32), is_turned=True)

    def write(self, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        held = _held(weight)
        yield "_blocks", held.data.unflatten(2, (-1, MXFP4_GROUP // 2))
        yield "_scales", held.scale


def layout_of(entry: Entry, scheme: Scheme) -> type[Stored] | None:
    """If this is the tensor that holds a weight's codes."""
    kinds, key = {group.kind for group in scheme.groups}, entry.key
    if key.endswith(".qweight") and scheme.method in ("gptq", "awq"):
        return Gptq if scheme.method == "gptq" else Awq
    if key.endswith("_packed") and kinds - {"fp8"}:
        return CompressedMxfp4 if entry.dtype == "U8" and "mxfp4" in kinds else CompressedInt4
    if key.endswith("_blocks") and scheme.method == "mxfp4":
        return Mxfp4
    is_scale = key.endswith((*Fp8.SCALES, "_zero_point"))
    return Fp8 if entry.dtype == "F8_E4M3" and not is_scale else None
