"""The stand-in for Intel's ``habana_frameworks`` package."""

import enum
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from gaudi_compile.compat import devices
from gaudi_compile.emulator import bridge_config, counting, hpu, machine, native


class synDeviceType(enum.IntEnum):
    synDeviceGaudi2 = enum.auto()
    synDeviceGaudi3 = enum.auto()


def _get_device_type() -> synDeviceType:
    return synDeviceType[f"synDevice{machine.current().chip.capitalize()}"]


def is_lazy() -> bool:
    return machine.current().lazy


def mark_step(device_str: str = "", sync: bool = False) -> None:
    """Ops have run as they were issued, so this only ends the graph that they count as."""
    native.library().flush()
    if sync:
        hpu.synchronize()


def hpu_inference_set_env(model: object = None) -> object:
    counting.tally("setup_calls:hpu_inference_set_env")
    return model


def hpu_initialize(model: object = None, mark_only_scales_as_const: bool = False) -> None:
    if not mark_only_scales_as_const:
        raise NotImplementedError("the emulator cannot mark weights as constants")
    counting.tally("setup_calls:hpu_initialize")


def name_every_submodule() -> None:
    name, path = (
        "habana_frameworks.torch.core.torch_overwrites",
        Path(__file__).with_name("naming.py"),
    )
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    _attach(name, module)
    spec.loader.exec_module(module)
    module.wrap_module_methods()


def register() -> None:
    devices.register_device_module("hpu", hpu)
    _package("habana_frameworks")
    _package("habana_frameworks.torch")
    _attach("habana_frameworks.torch.hpu", hpu)
    _package(
        "habana_frameworks.torch.core",
        mark_step=mark_step,
        hpu_inference_set_env=hpu_inference_set_env,
        hpu_set_env=hpu_inference_set_env,
        hpu_initialize=hpu_initialize,
    )
    _package("habana_frameworks.torch.internal")
    _attach("habana_frameworks.torch.internal.bridge_config", bridge_config)
    _package("habana_frameworks.torch.utils")
    _package("habana_frameworks.torch.utils.internal", is_lazy=is_lazy)
    _package(
        "habana_frameworks.torch.utils.experimental",
        synDeviceType=synDeviceType,
        _get_device_type=_get_device_type,
    )


def _package(name: str, **members: object) -> None:
    spec = importlib.machinery.ModuleSpec(name, loader=None, is_package=True)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(members)
    _attach(name, module)


def _attach(name: str, module: ModuleType) -> None:
    sys.modules[name] = module
    parent, _, leaf = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], leaf, module)
