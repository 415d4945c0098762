"""Drives a card's decode steps one ahead, with the calls that vllm-gaudi's scheduler uses."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from gaudi_compile.targets.driver import Driver
from gaudi_compile.targets.hpu import chip, safe_ops


class HpuDriver(Driver):
    lead = 1
    setting_dtype = torch.float32

    def __init__(self) -> None:
        self._hpu = importlib.import_module("habana_frameworks.torch.hpu")

    def compiling_only(self) -> AbstractContextManager[None]:
        """In lazy mode a program must run, to be captured."""
        return nullcontext() if chip.is_lazy() else chip.compiling_only()

    def draw(self, noise: Tensor) -> Callable[[], None]:
        """The card's generator lives on the host, so reading its state waits for nothing."""
        before = self._hpu.get_rng_state()
        noise.uniform_()
        after = self._hpu.get_rng_state()

        def take_back() -> None:
            chip.synchronize()  # a queued draw may not have taken its seed yet
            if torch.equal(after, before) or torch.equal(after, self._hpu.get_rng_state()):
                self._hpu.set_rng_state(before)

        return take_back

    def as_exponential(self, noise: Tensor) -> Tensor:
        return safe_ops.from_uniform(noise)

    def fetch(self, status: Tensor) -> Callable[[], list[list[int]]]:
        chip.flush()
        copy, has_arrived = status.to("cpu", non_blocking=True), self._hpu.Event()
        has_arrived.record()

        def read() -> list[list[int]]:
            has_arrived.synchronize()
            return copy.tolist()

        return read
