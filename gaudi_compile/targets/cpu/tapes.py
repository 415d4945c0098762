"""Calls a steady decode step's kernels with no Python between them. See ``kernels/tape.cpp``."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from gaudi_compile.compat import backends
from gaudi_compile.compat.generated_code import Generated, with_kernels_called_by
from gaudi_compile.targets.driver import Driver, SizedRun
from gaudi_compile.targets.launcher import SameInputs

# A tape keeps every layer's temporaries. Where ops return more than this, Python's time is small.
MOST_BYTES = 64 << 20


class _Recording(threading.local):
    is_on = False
    is_whole = True  # nothing has run behind the tape's back


_recording = _Recording()


def _call(address: int, *tensors: Tensor) -> None:
    torch.ops.gaudi_cpu.call(address, tensors)


class GeneratedKernel:
    """A region's generated function. While a tape records, its C++ kernels are called as ops."""

    def __init__(self, code: backends.Generated) -> None:
        self._once_built, self.source = code.once_built, code.source

    @functools.cached_property
    def _generated(self) -> Generated:
        return self._once_built()

    @functools.cached_property
    def _twin(self) -> Generated | None:
        return with_kernels_called_by(self._generated, _call)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if _recording.is_on:
            if self._twin:
                return self._twin(list(inputs))
            _recording.is_whole = False
        return self._generated(list(inputs))


def _addresses(tensors: list[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))  # which `.data =` can change


class _Taped:
    def __init__(self, run: SizedRun) -> None:
        self._run = run
        self._tape: int | None = None  # 0 if the run cannot be taped
        self._inputs: list[Tensor] = []
        self._addresses: list[int] = []

    def __call__(self, inputs: list[Tensor], symbol_values: Sequence[int]) -> list[Tensor]:
        is_same = inputs is self._inputs and isinstance(inputs, SameInputs)
        if self._tape and (is_same or _addresses(inputs) == self._addresses):
            torch.ops.gaudi_cpu.replay(self._tape)
            return []
        if self._tape is not None:
            return self._run(inputs, symbol_values)
        self._tape, self._inputs, self._addresses = 0, inputs, _addresses(inputs)
        _recording.is_on = _recording.is_whole = True
        torch.ops.gaudi_cpu.record(MOST_BYTES)
        try:
            results = self._run(inputs, symbol_values)
        finally:
            _recording.is_on, tape = False, torch.ops.gaudi_cpu.finish()
            weakref.finalize(self, torch.ops.gaudi_cpu.forget, tape).atexit = False
        self._tape = tape if _recording.is_whole else 0
        return results


class TapeDriver(Driver):
    def repeated(self, run: SizedRun) -> SizedRun:
        return _Taped(run)
