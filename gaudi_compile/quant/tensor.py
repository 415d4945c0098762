"""A tensor that is stored in fp8 and behaves as the model's dtype.

Moving one to a Gaudi 2 converts it to that chip's range.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import fx

from gaudi_compile.compat.fakes import FakeTensor, is_fake
from gaudi_compile.compat.operators import OpOverload
from gaudi_compile.compat.tensors import version, wrapper_subclass
from gaudi_compile.ops import Dequantize
from gaudi_compile.ops.fp8_casts import FP8, Block, real_values
from gaudi_compile.quant import layout
from gaudi_compile.quant.layout import Grid
from gaudi_compile.quant.scales import FP8_MAX
from gaudi_compile.quant.wrapper import REPORTABLE, PackedTensor, Rule, as_a_swap, aten

_CHUNK = 1 << 24  # values converted at a time

# By device type: a function that names the chip. The targets fill it in.
CHIP_OF: dict[str, Callable[[], str]] = {}


class Usage(NamedTuple):
    """How a weight in fp8 is meant to be run, as its checkpoint or its conversion says."""

    rounds_inputs: bool = False
    inputs: tuple[float, ...] = ()  # static scales: one, or one for each expert
    # The scales of its attention block's queries, keys and values, as far as they are known.
    attention: tuple[float | None, float | None, float | None] = (None, None, None)
    made_by: tuple[str, str] | None = None  # the scale method, and the chip that it scaled for

    def doubled(self) -> Usage:
        query, key, value = (scale and 2 * scale for scale in self.attention)
        inputs = tuple(2 * scale for scale in self.inputs)
        return Usage(self.rounds_inputs, inputs, (query, key, value))


_Context = tuple[torch.dtype, Block | None, float, int | None, Usage | None]


class Fp8Tensor(PackedTensor):
    """``qdata * scale``, reported as ``dtype``; see ``layout`` for ``scale`` and ``block``.

    ``fp8_max`` is the range that ``qdata`` was made for. Construction copies and reads nothing.
    """

    HELD_IN = "fp8"
    RULES: ClassVar[dict[OpOverload, list[Rule]]] = {}

    qdata: torch.Tensor
    scale: torch.Tensor
    block: Block | None
    fp8_max: float
    offset: int | None  # the storage offset to report, if not that of ``qdata``
    usage: Usage | None = None

    def __new__(
        cls,
        qdata: torch.Tensor,
        scale: torch.Tensor,
        dtype: torch.dtype,
        *,
        fp8_max: float,
        block: Block | None = None,
        usage: Usage | None = None,
    ) -> Self:
        layout.check(qdata, scale, block)
        context = dtype, block, fp8_max, None, usage
        return cls.unchecked(qdata, scale, context, qdata.shape, qdata.stride())

    @classmethod
    def unchecked(
        cls,
        qdata: torch.Tensor,
        scale: torch.Tensor,
        context: _Context,
        size: Sequence[int],
        stride: Sequence[int],
    ) -> Self:
        """The constructor without its checks, which are too slow for each step."""
        dtype, block, fp8_max, offset, usage = context
        start = qdata.storage_offset() if offset is None else offset
        self: Any = wrapper_subclass(cls, size, stride, start, dtype=dtype, device=qdata.device)
        self.qdata, self.scale, self.block, self.fp8_max = qdata, scale, block, fp8_max
        self.offset, self.usage = offset, usage
        return self

    def __tensor_flatten__(self) -> tuple[list[str], _Context]:
        return ["qdata", "scale"], (self.dtype, self.block, self.fp8_max, self.offset, self.usage)

    @classmethod
    def __tensor_unflatten__(
        cls,
        inner: dict[str, torch.Tensor],
        context: _Context,
        outer_size: Sequence[int],
        outer_stride: Sequence[int],
    ) -> Self:
        return cls.unchecked(inner["qdata"], inner["scale"], context, outer_size, outer_stride)

    def dequantize(self) -> torch.Tensor:
        return real_values(self.qdata, self.scale, self.block, self.dtype)

    def unpacking(self, parts: dict[str, fx.Node]) -> Dequantize:
        return Dequantize(parts["qdata"], parts["scale"], list(self.block or ()), self.dtype)

    def used_as(self, usage: Usage | None) -> Self:
        context = *self.__tensor_flatten__()[1][:4], usage
        return self.unchecked(self.qdata, self.scale, context, self.shape, self.stride())

    def laid_out(self, is_transposed: bool) -> Self:
        """Outputs lead in memory, and each expert has a scale of its own."""
        data = self.qdata.mT.contiguous().mT if is_transposed else self.qdata.contiguous()
        scale = (
            self.scale.expand(len(data)) if (data.ndim, self.scale.ndim) == (3, 0) else self.scale
        )
        context = self.dtype, self.block, self.fp8_max, None, self.usage
        return self.unchecked(data, scale.contiguous(), context, data.shape, data.stride())

    def for_chip(self, chip: str) -> Fp8Tensor:
        """This tensor if ``chip`` can hold its range; else one with half the data, twice the scale.

        Halving is exact but for the last bit of the smallest values. It is done on the host,
        since Gaudi 2 would read the codes above 240 as NaN or infinity.
        """
        if self.fp8_max <= FP8_MAX[chip]:
            return self
        halved = self.qdata.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for chunk in halved.view(-1).split(_CHUNK):
            chunk.copy_((chunk.float() * 0.5).to(FP8))
        if self.ndim >= 2 and self.qdata.mT.is_contiguous():
            halved = halved.mT.contiguous().mT
        data, limit, usage = halved.to(self.device), FP8_MAX[chip], self.usage
        result = Fp8Tensor(data, self.scale * 2, self.dtype, fp8_max=limit, block=self.block)
        return result.used_as(usage and usage.doubled())

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device={self.device}, scale={tuple(self.scale.shape)}, block={self.block}, "
            f"fp8_max={self.fp8_max:g})"
        )


torch.serialization.add_safe_globals(
    [Fp8Tensor, (Fp8Tensor, "gaudi_compile.fp8.tensor.Fp8Tensor"), Usage]
)
_rule = Fp8Tensor.rule
_rule(aten.permute.default)(as_a_swap)


def _like(x: Fp8Tensor, data: torch.Tensor, scale: torch.Tensor, block: Block | None) -> Fp8Tensor:
    return Fp8Tensor(data, scale, x.dtype, fp8_max=x.fp8_max, block=block)


def _grid(x: Fp8Tensor) -> Grid | None:
    """The grid of a weight, which unlike a cache entry has few axes and fixed sizes."""
    fixed = x.ndim <= 3 and all(isinstance(size, int) and size > 0 for size in x.shape)
    return Grid.of(x.qdata, x.scale, x.block) if fixed else None


@_rule(aten.detach.default, aten.alias.default)
def _alias(func: Any, x: Fp8Tensor) -> Fp8Tensor:
    return x.unchecked(x.qdata, x.scale, x.__tensor_flatten__()[1], x.shape, x.stride())


@_rule(aten.view.default)
def _same_shape(func: Any, x: Fp8Tensor, shape: Sequence[int]) -> Fp8Tensor | None:
    """``DTensor.from_local`` takes this view of a rank's shard."""
    return _alias(func, x) if tuple(shape) == tuple(x.shape) else None


@_rule(aten.clone.default)
def _clone(func: Any, x: Fp8Tensor, **kwargs: Any) -> Fp8Tensor:
    return _like(x, func(x.qdata, **kwargs), x.scale, x.block).used_as(x.usage)


@_rule(aten._to_copy.default)
def _to_copy(func: Any, x: Fp8Tensor, dtype: Any = None, **kwargs: Any) -> Fp8Tensor | None:
    dtype, device = dtype or x.dtype, kwargs.get("device") or x.device
    if dtype not in REPORTABLE:
        return None
    if device.type in CHIP_OF and x.device.type == "cpu" and not is_fake(x.qdata):
        chip = CHIP_OF[device.type]()
        x = x.for_chip(chip) if chip in FP8_MAX else x
    data, scale = func(x.qdata, **kwargs), x.scale.to(device)
    return Fp8Tensor(data, scale, dtype, fp8_max=x.fp8_max, block=x.block, usage=x.usage)


@_rule(aten.copy_.default)
def _copy(func: Any, x: Any, source: Any, non_blocking: bool = False) -> Fp8Tensor | None:
    """What ``load_state_dict`` does. Scales are shared, so one is replaced and never written."""
    if not (isinstance(x, Fp8Tensor) and isinstance(source, Fp8Tensor)):
        return None
    if x.scale is source.scale and x.scale.ndim == 0:
        x.qdata.copy_(source.qdata, non_blocking)
    elif isinstance(x, torch.nn.Parameter) and x.shape == source.shape:
        new: Any = _to_copy(aten._to_copy.default, source, device=x.device)
        x.qdata, x.scale, x.block, x.fp8_max = new.qdata, new.scale, new.block, new.fp8_max
        x.usage = new.usage
    else:
        return None
    return x


@_rule(aten.zero_.default)
def _zero(func: Any, x: Fp8Tensor) -> Fp8Tensor:
    x.qdata.zero_()
    return x


@_rule(aten.slice.Tensor, aten.select.int, aten.index_select.default, aten.index.Tensor)
@_rule(aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.as_strided.default)
@_rule(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.default, aten.repeat.default)
@_rule(aten.transpose.int, aten.t.default, aten.permute.default)
def _under_one_scale(func: Any, x: Any, *args: Any, **kwargs: Any) -> Fp8Tensor | None:
    if not isinstance(x, Fp8Tensor) or x.scale.ndim:
        return None
    return _like(x, func(x.qdata, *args, **kwargs), x.scale, None)


@_rule(aten.select.int, aten.index_select.default, aten.index.Tensor)
def _pick_experts(func: Any, x: Fp8Tensor, *args: Any) -> Fp8Tensor | None:
    if func is aten.index.Tensor:
        if len(args[0]) != 1 or args[0][0].dtype not in (torch.int32, torch.int64):
            return None
    elif args[0] in (0, -x.ndim):
        args = (0, *args[1:])
    else:
        return None
    if x.block is not None and x.ndim == 2:
        return None
    return _like(x, func(x.qdata, *args), func(x.scale, *args), x.block)


@_rule(aten.squeeze.dim)
def _only_expert(func: OpOverload, x: Fp8Tensor, axis: int) -> Fp8Tensor | None:
    return _pick_experts(aten.select.int, x, axis, 0) if x.shape[axis] == 1 else None


@_rule(aten.transpose.int, aten.t.default)
def _transpose(func: Any, x: Fp8Tensor, first: int = 0, second: int = -1) -> Fp8Tensor | None:
    grid = _grid(x)
    return _like(x, *grid.transpose(first, second).stored()) if grid else None


@_rule(aten.slice.Tensor)
def _slice(
    func: Any, x: Fp8Tensor, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Fp8Tensor | None:
    grid = _grid(x)
    if not grid or any(isinstance(n, torch.SymInt) for n in (start, end, step)) or step != 1:
        return None
    kept = range(x.shape[axis])[start:end]
    return _like(x, *grid.narrow(axis % x.ndim, kept.start, len(kept)).stored()) if kept else None


@_rule(aten.cat.default, aten.stack.default)
def _join(func: Any, tensors: Sequence[Any], axis: int = 0) -> Fp8Tensor | None:
    if func is aten.cat.default:  # a cache starts as torch.tensor([]), which cat passes over
        tensors = [t for t in tensors if isinstance(t, Fp8Tensor) or t.shape != (0,)]
    x = tensors[0]
    if not all(
        isinstance(t, Fp8Tensor) and (t.dtype, t.fp8_max) == (x.dtype, x.fp8_max) for t in tensors
    ):
        return None
    # Identity, since comparing two scales' values would wait for the device.
    if x.scale.ndim == 0 and all(t.scale is x.scale for t in tensors):
        return _like(x, func([t.qdata for t in tensors], axis), x.scale, None)
    grids = [grid for grid in map(_grid, tensors) if grid]
    if len(grids) < len(tensors):
        return None
    rank = x.ndim + (func is aten.stack.default)
    axis = range(rank)[axis]
    if func is aten.stack.default:
        grids = [grid.unsqueeze(axis) for grid in grids]
    return _like(x, *Grid.cat(grids, axis).stored())


def stamp(weight: torch.Tensor) -> tuple[int, ...]:
    """Changes when the weight is written to or moved. It is taken at every call."""
    if type(weight) is not torch.nn.Parameter and isinstance(weight, PackedTensor):
        return tuple([each for part in weight.parts.values() for each in stamp(part)])
    return version(weight), 0 if type(weight) is FakeTensor else weight.data_ptr()
