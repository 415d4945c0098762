"""Frees a parameter that has an fp8 copy, for ``release_weights=True``.

The parameter stays the same Python object, with the same shape, strides and dtype, but becomes a
``ReleasedWeight``: an ``Fp8Tensor`` that can be traced and cannot be computed with.

Dynamo guards on a parameter's type. It builds a graph's guards after the backend returns, so a
release made inside the backend keeps that graph valid; any older graph is traced once more.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from gaudi_compile.compat.fakes import is_fake
from gaudi_compile.compat.tensors import swap_contents
from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.ops.fp8_casts import Block
from gaudi_compile.quant.tensor import Fp8Tensor

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class ReleasedWeight(Fp8Tensor):
    """What is left of a parameter after ``release``."""

    def _refuse(self, use: object) -> NoReturn:
        raise GaudiCompileError(
            f"{use} needs a weight of shape {tuple(self.shape)} that release_weights=True has "
            "freed. Only the compiled model can use its fp8 copy: call that, or load the model "
            "again and compile it without release_weights"
        )

    def dequantize(self) -> torch.Tensor:
        if not is_fake(self.qdata):
            self._refuse("reading its values")
        return super().dequantize()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self._refuse("saving")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _ALIASES:  # state_dict() and nn.Parameter need those, and read nothing
            for value in tree_leaves((args, kwargs)):
                if isinstance(value, cls) and not is_fake(value.qdata):
                    value._refuse(func)
        return Fp8Tensor.__torch_dispatch__(func, (), args, kwargs)


def release(
    parameter: torch.Tensor,
    fp8_data: torch.Tensor,
    scale: torch.Tensor,
    *,
    fp8_max: float = 448.0,
    block: Block | None = None,
    transposed: bool = False,
) -> None:
    """Drop the parameter's bytes and keep ``fp8_data`` and ``scale`` in their place.

    With ``transposed``, they are those of ``parameter.mT``. A tensor that shares the original's
    memory, such as an earlier ``state_dict()`` entry, stays valid and keeps that memory alive.
    """
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        copy: Any = Fp8Tensor(fp8_data, scale, parameter.dtype, fp8_max=fp8_max, block=block)
        copy = copy.mT if transposed else copy
        if copy.shape != parameter.shape or copy.device != parameter.device:
            raise ValueError(
                f"{copy} is not a copy of a parameter of shape {tuple(parameter.shape)} "
                f"on {parameter.device}"
            )
        # A DTensor that wraps the parameter has copied its storage offset, so that stays too.
        context = (copy.dtype, copy.block, copy.fp8_max, int(parameter.storage_offset()), None)
        released: Any = ReleasedWeight.unchecked(
            copy.qdata, copy.scale, context, parameter.shape, parameter.stride()
        )
        released.requires_grad_(parameter.requires_grad)
    attributes = {**vars(parameter), **vars(released)}
    if isinstance(parameter, torch.nn.Parameter):
        attributes["_is_param"] = True  # how a tensor subclass counts as an nn.Parameter
    # torch.utils.swap_tensors refuses a tensor with weak references, and Dynamo holds some.
    # They stay right here, as they point at the Python object.
    swap_contents(parameter, released)
    released.__class__, parameter.__class__ = type(parameter), ReleasedWeight
    parameter.__dict__ = attributes


def fp8_copy(tensor: torch.Tensor) -> Fp8Tensor | None:
    """The usable fp8 form of a released parameter or a checkpoint's weight; None for any other."""
    if isinstance(tensor, ReleasedWeight):
        return Fp8Tensor(
            tensor.qdata, tensor.scale, tensor.dtype, fp8_max=tensor.fp8_max, block=tensor.block
        )
    return tensor if isinstance(tensor, Fp8Tensor) else None
