"""The CPU target: C++ kernels for the heavy ops, and Inductor's code for all between them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import fx

from gaudi_compile.compat import backends, inductor_cache
from gaudi_compile.ir import aten, is_op
from gaudi_compile.ir.nodes import is_view, specs
from gaudi_compile.ir.plan import Plan
from gaudi_compile.options import Options
from gaudi_compile.passes.lower import Lowerings, input_specs
from gaudi_compile.passes.outline import Region
from gaudi_compile.report.events import warn_once
from gaudi_compile.targets.base import Capabilities, Kernel, lower
from gaudi_compile.targets.cpu import kernels
from gaudi_compile.targets.cpu.lowerings import LOWERINGS
from gaudi_compile.targets.cpu.tapes import GeneratedKernel, TapeDriver
from gaudi_compile.targets.driver import Driver
from gaudi_compile.targets.launcher import Launcher, direct_launcher
from gaudi_compile.targets.plain import PLAIN_LOWERINGS

_INDUCTOR_SETTINGS = {
    "size_asserts": False,  # the runtime has checked
    "fallback_random": True,  # the same random numbers as eager code
    "pattern_matcher": False,  # all that it would fuse is fused
    "cpp.min_chunk_size": 4096,  # fewer entries than this are not worth waking a thread
}
_MOVES = (
    aten.where,
    aten.masked_fill,
    aten.cat,
    aten.flip,
    aten.index,
    aten.index_select,
    aten.gather,
)


@dataclass(frozen=True)
class CpuTarget:
    generates_code: bool
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            name="cpu",
            fp8_chip="gaudi3",  # its range is that of the dtype
            needs_index_checks=True,
            reports_kernels=False,
            fuses_pointwise=self.generates_code,
            stock_compiler="inductor" if self.generates_code else None,
        )

    @property
    def safe_ops(self) -> Lowerings:
        return {}

    def launcher(self, options: Options, has_peers: bool) -> Launcher:
        return direct_launcher(options, "the CPU")

    def driver(self) -> Driver:
        return TapeDriver() if self.generates_code else Driver()

    def faults(self) -> Mapping[str, str]:
        return {}

    def adopt_faults(self, faults: Mapping[str, str]) -> bool:
        return False

    def choose_kernel(self, node: fx.Node) -> None:
        return None

    def prefers_layers(self, is_decode: bool) -> bool:
        return True

    def seconds_to_compile(self, plan: Plan) -> float:
        return (6 if self.generates_code else 0.3) + 2e-4 * len(plan.graph.nodes)

    def lower(self, region: Region) -> fx.GraphModule:
        return lower(region, LOWERINGS if self.generates_code else PLAIN_LOWERINGS)

    def compile(self, region: Region, lowered: fx.GraphModule | None = None) -> Kernel:
        lowered = lowered or self.lower(region)
        if not self.generates_code:
            return lowered.forward
        # Inductor holds 16-bit floats in float32 between ops, which is faster and rounds less. But
        # code that rounds to 16 bits and then computes in float32 is after that very rounding.
        rounds = any(map(_is_widened_again, region.nodes))
        settings = {**_INDUCTOR_SETTINGS, "emulate_precision_casts": rounds}
        specs = input_specs(region)
        return GeneratedKernel(backends.inductor(lowered, specs, settings, kernels.load()))

    def lowering_depends_on(self, region: Region) -> None:
        return None

    def code_depends_on(self) -> str | None:
        if not self.generates_code:
            return None
        vectors = torch.backends.cpu.get_cpu_capability()
        return f"{kernels.load()} {vectors} {inductor_cache.settings()}"

    def load(self, source: str) -> Kernel:
        return GeneratedKernel(backends.from_source(source))


def _is_widened_again(node: fx.Node) -> bool:
    def is_narrow(tensor: fx.Node) -> bool:
        return all(like.dtype in (torch.bfloat16, torch.float16) for like in specs(tensor))

    def moves(user: fx.Node) -> bool:
        return is_view(user) or is_op(user, *_MOVES)

    def is_widened(tensor: fx.Node) -> bool:
        return any(not is_narrow(u) or (moves(u) and is_widened(u)) for u in tensor.users)

    return is_op(node, aten._to_copy, aten.to) and is_narrow(node) and is_widened(node)


def cpu_target() -> CpuTarget:
    try:
        kernels.load()
    except kernels.BuildError as error:
        warn_once(f"the CPU target runs plain PyTorch ops, which is slow: {error}", key="compiler")
        return CpuTarget(generates_code=False)
    return CpuTarget(generates_code=True)
