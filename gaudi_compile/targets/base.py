"""What a target is, and the lowering step that all share."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, fx

from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.ir.plan import Plan
from gaudi_compile.options import Options
from gaudi_compile.passes import pipeline
from gaudi_compile.passes.lower import Lowerings
from gaudi_compile.passes.outline import Region
from gaudi_compile.passes.stages import Lowering
from gaudi_compile.targets.driver import Driver
from gaudi_compile.targets.launcher import Launcher

Kernel = Callable[..., Sequence[Tensor]]
Check = tuple[str, Callable[[], str | None]]  # a name, and a function that returns the fault
Result = TypeVar("Result")
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|PT_DEVMEM|alloc\w* fail|fail\w* to alloc", re.I)


@dataclass(frozen=True)
class Unfused:
    """A kernel that runs a region op by op, because the target failed to compile it."""

    run: Kernel
    reason: str

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.run(*inputs)


class FirstCallChecked:
    """Compiled code that may turn out at its first call not to compile after all.

    ``plain`` then makes what runs in its place, and ``give_up`` is told why.
    """

    def __init__(
        self,
        compiled: Callable[..., Any],
        plain: Callable[[], Callable[..., Any]],
        give_up: Callable[[str], None],
    ) -> None:
        self._run = compiled
        self._fallback: tuple[Callable[[], Callable[..., Any]], Callable[[str], None]] | None = (
            plain,
            give_up,
        )
        self.reason: str | None = None

    def __call__(self, *inputs: object) -> Any:
        if self._fallback is None:
            return self._run(*inputs)
        plain, give_up = self._fallback
        results, fault = attempt(lambda: self._run(*inputs))
        if fault:
            run = plain()
            results = run(*inputs)  # if this raises too, the inputs are at fault
            give_up(fault)
            self._run, self.reason = run, fault
        self._fallback = None
        return results


@dataclass(frozen=True)
class KernelChoice:
    """The Gaudi kernel that a fused op runs as, or else the reason that it has none."""

    kernel: str | None
    reason: str = ""
    has_failed: bool = False  # its self-check, of which the target has warned


@dataclass(frozen=True)
class ChipFigures:
    """Published peaks, in bytes and operations per second."""

    memory: int  # bytes
    bandwidth: float
    flops: float  # of the matrix engine, in bf16
    fp8_flops: float
    network: float  # in one direction


@dataclass(frozen=True)
class Capabilities:
    """All that code outside ``targets/`` may know of a target."""

    name: str  # for people: "cpu", or a chip such as "gaudi2"
    fp8_chip: str  # the chip whose fp8 range and scales apply
    needs_index_checks: bool  # an index out of bounds would end the process
    reports_kernels: bool  # the report says which fused ops got a kernel
    fuses_pointwise: bool  # results between kernels need no memory
    stock_compiler: str | None  # the `torch.compile` backend for graphs that we cannot take
    compiles_at_first_call: bool = False  # so that compiler's failure shows only then
    keys_on_offsets: bool = False  # an input at a new storage offset costs a compile
    wants_scale_values: bool = False  # static fp8 scales must be numbers in the program
    multiplies_stored_fp8: bool = False  # without expanding a checkpoint's weight first
    dense_experts_for: frozenset[str] = frozenset()  # activations whose kernel has one layout
    figures: ChipFigures | None = None  # for the cost model, and for what fits


class Target(Protocol):
    """Hashable, and equal to another target only if their programs can be shared."""

    @property
    def device(self) -> torch.device: ...

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def safe_ops(self) -> Lowerings:
        """What to run in place of the ATen ops that go wrong on this device, even one by one."""

    def choose_kernel(self, node: fx.Node) -> KernelChoice | None:
        """For a fused op of a static graph. ``None`` unless the target ``reports_kernels``."""

    def prefers_layers(self, is_decode: bool) -> bool:
        """Whether to compile layer by layer, rather than the whole step as one."""

    def seconds_to_compile(self, plan: Plan) -> float:
        """Roughly, for one bucket on the machine of docs/performance.md, with empty caches."""

    def lower(self, region: Region) -> fx.GraphModule:
        """The region in terms of the device's own ops."""

    def compile(self, region: Region, lowered: fx.GraphModule | None = None) -> Kernel:
        """``lowered`` is what ``lower`` gives for the region, if the caller has that."""

    def lowering_depends_on(self, region: Region) -> str | None:
        """Beside the region. If not ``None``, what ``lower`` gives is worth keeping on disk."""

    def code_depends_on(self) -> str | None:
        """Beside the region. If not ``None``, a kernel may have a ``source`` for ``load``."""

    def load(self, source: str) -> Kernel: ...

    def launcher(self, options: Options, has_peers: bool) -> Launcher:
        """Raises ``ConfigError`` if the options ask for a way of launching that it lacks."""

    def driver(self) -> Driver: ...

    def faults(self) -> Mapping[str, str]:
        """The kernels that have failed their self-check so far, and how."""

    def adopt_faults(self, faults: Mapping[str, str]) -> bool:
        """Give up these kernels too. Returns whether any of them had been trusted."""


def lower(region: Region, lowerings: Lowerings, plain: Collection[fx.Node] = ()) -> fx.GraphModule:
    return pipeline.run(Lowering(region, lowerings, plain)).module


def attempt(action: Callable[[], Result]) -> tuple[Result, None] | tuple[None, str]:
    """``(result, None)``, or ``(None, what was raised)``. For checks, where that is an answer."""
    try:
        return action(), None
    except GaudiCompileError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(f"{type(error)} {error}"):
            raise  # it says nothing of what was tried, and may pass
        first_line = next(iter(str(error).strip().splitlines()), "")
        return None, f"it raised {type(error).__name__}: {first_line}"
