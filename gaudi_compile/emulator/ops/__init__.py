"""Defines ``torch.ops.hpu`` from Intel's recorded schemas.

Each op is a ``Kernel``. Its ``check`` sees only shapes, dtypes and literals, so a malformed call
fails while it is being traced as well as when it runs.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from gaudi_compile.compat.operators import destroy, parse_schema
from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.emulator import counting, machine, native
from gaudi_compile.emulator.ops import attention, backward, conv, fp8, int4, moe, norm, rotary
from gaudi_compile.emulator.ops.contract import ContractError, Kernel

KERNELS: dict[str, Kernel] = {
    **attention.KERNELS,
    **backward.KERNELS,
    **conv.KERNELS,
    **fp8.KERNELS,
    **int4.KERNELS,
    **moe.KERNELS,
    **norm.KERNELS,
    **rotary.KERNELS,
}

_libraries: dict[str, torch.library.Library] = {}


def schemas() -> dict[str, str]:
    """The installed release's schemas, by ``name`` or ``name.overload``."""
    recorded = json.loads((Path(__file__).parents[1] / "schemas.json").read_text())
    changed = recorded["changed_in"].get(machine.current().release, [])
    return {schema.partition("(")[0]: schema for schema in [*recorded["schemas"], *changed]}


def define_all() -> None:
    for overload, schema in schemas().items():
        define(schema)
        torch.ops.hpu_emulator.serve(overload)


def define(schema: str) -> None:
    overload = schema.partition("(")[0]
    name = overload.partition(".")[0]
    formals = parse_schema(schema).arguments
    defaults = {formal.name: formal.default_value for formal in formals}

    # A planted schema may be an older one, which lacks the arguments that were added since.
    newest = parse_schema(schemas().get(overload, schema)).arguments
    absent = {formal.name: formal.default_value for formal in newest}

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> SimpleNamespace:
        return SimpleNamespace(
            **absent | defaults | dict(zip(defaults, args, strict=False)) | kwargs
        )

    # The device lends its tensors to this CPU kernel, which no other caller may use.
    def run(*args: Any, **kwargs: Any) -> Any:
        call = bind(args, kwargs)
        try:
            if not native.library().in_kernel():
                raise ContractError("its tensors must be on the hpu device")
            KERNELS[name].check(call)
            if _has_single_scales_on_the_device(call):
                counting.tally(f"device_scales:{name}")
            return KERNELS[name].run(call)
        except ContractError as error:
            raise ContractError(f"hpu::{overload}: {error}") from None

    def fake(*args: Any, **kwargs: Any) -> Any:
        call = bind(args, kwargs)
        try:
            for value in tree_leaves(vars(call)):
                if isinstance(value, torch.Tensor) and value.device.type not in ("hpu", "meta"):
                    raise ContractError("its tensors must be on the hpu device")
            KERNELS[name].check(call)
            return KERNELS[name].fake(call)
        except ContractError as error:
            raise ContractError(f"hpu::{overload}: {error}") from None

    library = _libraries[overload] = torch.library.Library("hpu", "FRAGMENT")
    library.define(schema)
    library.impl(overload, run, "CPU")
    if not machine.current().lazy:  # Intel's plugin has no meta kernels there
        torch.library.register_fake(f"hpu::{overload}", fake, lib=library)


def _has_single_scales_on_the_device(call: SimpleNamespace) -> bool:
    scales = tree_leaves([value for name, value in vars(call).items() if "scale" in name])
    tensors = [scale for scale in scales if isinstance(scale, torch.Tensor)]
    return bool(tensors) and not any(tensor.ndim for tensor in tensors)


def undefine(overload: str) -> None:
    destroy(_libraries.pop(overload))
