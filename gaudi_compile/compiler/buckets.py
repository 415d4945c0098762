"""Ladders: the sizes to which batches and lengths are rounded up, whatever the model."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import sympy

from gaudi_compile.ir.spec import Size, is_symbolic, product
from gaudi_compile.options import Options

_FEW_ROWS = 16


@dataclass(frozen=True)
class Ladder:
    """The ``listed`` sizes, and beyond them multiples of ``step`` or else a geometric series.

    The series doubles from ``first`` up to 256, where padding is cheap, and then adds the sizes
    halfway between, so that at most a third of a large bucket is padding.
    """

    first: int
    step: int | None = None
    listed: tuple[int, ...] = ()

    def __call__(self, size: int) -> int:
        size = max(size, 1)
        if self.listed and size <= self.listed[-1]:
            return self.listed[bisect.bisect_left(self.listed, size)]
        if self.step:
            return -(-size // self.step) * self.step
        power = max(self.first, 1 << (size - 1).bit_length())
        return power * 3 // 4 if power > 256 and size <= power * 3 // 4 else power


def length_ladder(options: Options) -> Ladder:
    return Ladder(32, options.bucket_size, options.buckets or ())


def has_default_lengths(options: Options) -> bool:
    return not (options.bucket_size or options.buckets)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def power_below(size: float) -> int:
    """The largest power of two that is at most ``size``, and at least 1."""
    return 1 << max(int(size).bit_length() - 1, 0)


def prompt_ladder(options: Options) -> Callable[[int], int]:
    """A long prompt costs in proportion to its bucket, so past 1024 each doubling has 8 rungs."""
    coarse = length_ladder(options)
    if not has_default_lengths(options):
        return coarse
    return lambda size: coarse(size) if size <= 1024 else round_up(size, power_below(size - 1) // 8)


def training_ladder(options: Options) -> Callable[[int], int]:
    """A step costs in proportion to its bucket, so from 64 to 1024 each doubling has 4 rungs."""
    coarse = prompt_ladder(options)
    if not has_default_lengths(options):
        return coarse
    return lambda n: round_up(n, power_below(n - 1) // 4) if 64 < n <= 1024 else coarse(n)


def batch_ladder(options: Options) -> Ladder:
    return Ladder(1, None, options.batch_buckets or ())


def batch_symbols(shapes: Sequence[Sequence[Size]]) -> frozenset[sympy.Symbol]:
    """The symbols that lead an input's shape and appear on no later axis. The rest are lengths."""

    def symbols(sizes: Iterable[Size]) -> set[sympy.Symbol]:
        return {symbol for size in filter(is_symbolic, sizes) for symbol in size.free_symbols}

    leading = symbols(shape[0] for shape in shapes if len(shape) > 1)
    return frozenset(leading - symbols(size for shape in shapes for size in shape[1:]))


def image_symbols(
    shapes: Sequence[Sequence[Size]], attended: Sequence[Size]
) -> frozenset[sympy.Symbol]:
    """In a tower, what leads a shape is patches, unless each entry has many rows of its own.

    ``attended`` are the batches of its attention, whose entries do.
    """

    def has_rows(inner: Sequence[Size]) -> bool:
        return any(map(is_symbolic, inner)) or product(sorted(inner)[:-1]) > _FEW_ROWS

    leading = [shape[0] for shape in shapes if has_rows(shape[1:])]
    return batch_symbols(shapes) & batch_symbols([(size, 1) for size in (*leading, *attended)])


def image_ladder(options: Options) -> Callable[[int], int]:
    """A tower costs in proportion to its images, so past 8 each doubling has up to 4 rungs."""
    coarse = batch_ladder(options)
    if options.batch_buckets:
        return coarse
    return lambda n: coarse(n) if n <= 8 else round_up(n, max(power_below(n - 1) // 4, 4))
