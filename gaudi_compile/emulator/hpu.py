"""Serves as ``torch.hpu`` and ``habana_frameworks.torch.hpu``."""

import contextlib
from collections.abc import Iterator

import torch

from gaudi_compile.emulator import machine
from gaudi_compile.emulator.graphs import HPUGraph

Device = torch.device | str | int | None

emulated = True  # Intel's module has no such attribute


class Stream(torch.Stream):
    pass


class Event(torch.Event):
    pass


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def init() -> None:
    pass


def is_bf16_supported() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Device) -> None:
    if device not in (None, 0) and str(device) not in ("hpu", "hpu:0"):
        raise ValueError(f"the emulator has one device, hpu:0, and no {device!r}")


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    set_device(device)
    yield


def get_device_name(device: Device = None) -> str:
    return machine.current().chip.upper()


def synchronize(device: Device = None) -> None:
    torch.accelerator.current_stream().synchronize()


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated()


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated()


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats()


def current_stream(device: Device = None) -> torch.Stream:
    return torch.accelerator.current_stream()


@contextlib.contextmanager
def stream(stream: torch.Stream) -> Iterator[None]:
    with stream:
        yield


@contextlib.contextmanager
def graph(g: HPUGraph, stream: torch.Stream | None = None, dry_run: bool = False) -> Iterator[None]:
    """Capture the block into ``g``, on a side stream."""
    with stream or Stream():
        g.capture_begin(dry_run)
        try:
            yield
        except BaseException:
            g.capture_end()
            g.reset()  # half a capture must not be replayed
            raise
        g.capture_end()


# The device draws from the CPU's default generator, so one seed gives the same samples on both.
def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)


def get_rng_state(device: Device = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: Device = None) -> None:
    torch.set_rng_state(state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return False
