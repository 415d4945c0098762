"""Chooses a kernel for each fused op, and hands each region to Intel's backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from gaudi_compile.compat import backends
from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.ir import Spec, aten
from gaudi_compile.ir.nodes import is_view
from gaudi_compile.ir.plan import Plan
from gaudi_compile.ops import (
    BODIES,
    EXPERTS,
    Attention,
    AttentionBackward,
    AttentionForward,
    Dequantize,
    Fp8Moe,
    Fp8Projections,
    Moe,
    MoeBackward,
    PackedMoe,
    PagedAttention,
    Quantize,
    RmsNorm,
    RmsNormBackward,
    RmsNormForward,
    Rope,
    RopeBackward,
    ShortConv,
    StoredLinear,
    Unpack,
)
from gaudi_compile.ops.activations import CLAMPED_SWIGLU
from gaudi_compile.options import Options
from gaudi_compile.passes.kinds import trace
from gaudi_compile.passes.lower import Lowerings, input_specs
from gaudi_compile.passes.outline import Region
from gaudi_compile.report import events
from gaudi_compile.targets.base import (
    Capabilities,
    Check,
    FirstCallChecked,
    Kernel,
    KernelChoice,
    Unfused,
    attempt,
    lower,
)
from gaudi_compile.targets.hpu import (
    attention,
    backward,
    chip,
    coverage,
    forms,
    four_bit,
    fp8,
    moe,
    paged,
    self_check,
    shapes,
    shared_faults,
    small_ops,
    stored_linear,
)
from gaudi_compile.targets.hpu.driver import HpuDriver
from gaudi_compile.targets.hpu.forms import KernelForm, form_of
from gaudi_compile.targets.hpu.graphs import GraphLauncher
from gaudi_compile.targets.hpu.in_recipe import IN_RECIPE, upload_first
from gaudi_compile.targets.hpu.safe_ops import SAFE_OPS, cast_before_joining
from gaudi_compile.targets.launcher import Launcher, direct_launcher

BACKEND = "hpu_backend"
_BACKEND_OPTIONS = {"keep_input_mutations": True, "force_static_compile": True}


def hpu_target(device: torch.device, options: Options) -> HpuTarget:
    if chip.is_lazy():
        shapes.register_missing()
    return HpuTarget(device, chip.name(), chip.is_lazy(), options.softmax_mode, options.strict)


@dataclass(frozen=True)
class HpuTarget:
    device: torch.device
    chip: str
    is_lazy: bool
    softmax_mode: str
    strict: bool

    @functools.cached_property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            name=self.chip,
            fp8_chip=self.chip,
            needs_index_checks=False,
            reports_kernels=True,
            fuses_pointwise=not chip.is_emulated(),
            stock_compiler=None if self.is_lazy else BACKEND,
            compiles_at_first_call=True,
            keys_on_offsets=True,
            wants_scale_values=True,
            multiplies_stored_fp8=True,
            dense_experts_for=frozenset([] if self.chip == "gaudi2" else [CLAMPED_SWIGLU]),
            figures=chip.FIGURES.get(self.chip),
        )

    @property
    def safe_ops(self) -> Lowerings:
        return SAFE_OPS

    def code_depends_on(self) -> str | None:
        return None

    def load(self, source: str) -> Kernel:
        raise NotImplementedError("it keeps no code")

    def launcher(self, options: Options, has_peers: bool) -> Launcher:
        if self.is_lazy and options.hpu_graphs is not False:
            return GraphLauncher(options, has_peers)
        return direct_launcher(options, "Gaudi's default mode (PT_HPU_LAZY_MODE=0)")

    def driver(self) -> HpuDriver:
        return HpuDriver()

    def checks(self) -> Iterator[Check]:
        yield "graph execution" if self.is_lazy else BACKEND, functools.partial(self.fault, None)
        for form in forms.catalogue(self.chip, self.is_lazy):
            yield str(form), functools.partial(self.fault, form)
        yield (
            "sin of large angles",
            functools.partial(self_check.large_angle_fault, self._trial, self.device),
        )

    def faults(self) -> Mapping[str, str]:
        return shared_faults.found()

    def adopt_faults(self, faults: Mapping[str, str]) -> bool:
        return shared_faults.adopt(faults)

    def prefers_layers(self, is_decode: bool) -> bool:
        """Host time bounds a decode step, so it is one recipe. Layers shorten prefill's warm-up."""
        return not is_decode

    def seconds_to_compile(self, plan: Plan) -> float:
        """On the emulator, which has no graph compiler."""
        per_node = 2e-4 if self.prefers_layers(plan.is_decode) else 2e-3
        return 0.6 + per_node * len(plan.graph.nodes)

    def lowerings(self) -> Lowerings:
        return {
            Attention.op: Attention.taking(functools.partial(attention.lower, self.softmax_mode)),
            AttentionForward.op: AttentionForward.taking(
                functools.partial(backward.attention_forward, self.softmax_mode)
            ),
            AttentionBackward.op: AttentionBackward.taking(
                functools.partial(backward.attention_backward, self.softmax_mode)
            ),
            RmsNormForward.op: RmsNormForward.taking(backward.rms_norm_forward),
            RmsNormBackward.op: RmsNormBackward.taking(backward.rms_norm_backward),
            RopeBackward.op: RopeBackward.taking(backward.rope_backward),
            MoeBackward.op: MoeBackward.taking(backward.moe_backward),
            PagedAttention.op: PagedAttention.taking(paged.lower),
            Moe.op: Moe.taking(moe.lower),
            Fp8Moe.op: Fp8Moe.taking(moe.lower),
            PackedMoe.op: PackedMoe.taking(moe.lower),
            Unpack.op: Unpack.taking(four_bit.unpack),
            RmsNorm.op: RmsNorm.taking(small_ops.rms_norm),
            Rope.op: Rope.taking(small_ops.rope),
            ShortConv.op: ShortConv.taking(small_ops.short_conv),
            Quantize.op: Quantize.taking(fp8.quantize),
            Dequantize.op: Dequantize.taking(fp8.dequantize),
            Fp8Projections.op: Fp8Projections.taking(fp8.projections),
            StoredLinear.op: StoredLinear.taking(stored_linear.lower),
            aten.permute.default: small_ops.permute,
            **SAFE_OPS,
            **IN_RECIPE,
        }

    def _without_kernels(self, region: Region) -> list[fx.Node]:
        return [node for node in region.nodes if node.target in BODIES and not self._trusts(node)]

    def lowering_depends_on(self, region: Region) -> str | None:
        if self.fault(None):
            return None
        plain = self._without_kernels(region)
        places = [at for at, node in enumerate(region.nodes) if node in plain]
        return f"{self} {places} {chip.is_emulated()} {chip.versions()} {moe.depends_on()}"

    def lower(self, region: Region) -> fx.GraphModule:
        module = lower(region, self.lowerings(), self._without_kernels(region))
        upload_first(module)
        if self.is_lazy:
            cast_before_joining(module)
        return module

    def compile(self, region: Region, lowered: fx.GraphModule | None = None) -> Kernel:
        def plain() -> Kernel:
            """With none of Intel's ops: outside a recipe its MoE op gives wrong answers."""
            return lower(region, SAFE_OPS).forward

        def give_up(fault: str) -> None:
            self._fall_back(BACKEND, fault, "the graph runs op by op, unfused")

        fault = self.fault(None)
        if not fault:
            module = lowered or self.lower(region)
            kernel, fault = attempt(lambda: self._hand_over(module, input_specs(region)))
            if kernel and self.is_lazy:
                return kernel
            if kernel:
                return FirstCallChecked(_waited_for_once(kernel), plain, give_up)
        give_up(str(fault))
        return Unfused(plain(), f"{BACKEND} failed: {fault}")

    def _hand_over(self, module: fx.GraphModule, specs: Sequence[Spec], **options: bool) -> Kernel:
        if self.is_lazy:
            return module.forward
        return backends.hpu_backend(module, specs, _BACKEND_OPTIONS | options)

    def _trial(self, function: Callable[..., Any], specs: list[Spec]) -> Kernel:
        return self._hand_over(trace(function, specs), specs)

    def fault(self, form: KernelForm | None) -> str | None:
        """What the self-check of a kernel, or with ``None`` of the backend itself, has found."""

        def check() -> str | None:
            if form is None:
                return self_check.backend_fault(self._trial, self.device)
            if form.is_fp8 and "stored weight" not in form.features:
                chip.prepare_for_fp8()
            lowering = self.lowerings()[form.op]
            if form.op is AttentionBackward.op:
                lowering = backward.both_ways(self.lowerings()[AttentionForward.op], lowering)
            return self_check.kernel_fault(form, lowering, self._trial, self.device)

        return self._remembered(form, check)

    def _remembered(self, what: object, check: Callable[[], str | None]) -> str | None:
        key = (self.device, self.softmax_mode, what)
        if key not in self_check.results:
            with torch.no_grad():
                self_check.results[key] = check()
        return self_check.results[key]

    def _fault_at(self, node: fx.Node, form: KernelForm) -> str | None:
        """``hpu_backend`` runs an op that it refuses eagerly and in silence, and the eager MoE op
        is another, wrong one. So it is asked whether it takes that op at these very sizes."""
        if (fault := self.fault(form)) or self.is_lazy or node.target not in EXPERTS:
            return fault
        region = Region.of([*sorted(filter(is_view, node.all_input_nodes)), node])
        alone = replace(region, outputs=[node])

        def check() -> str | None:
            module, specs = lower(alone, self.lowerings()), input_specs(alone)
            _, fault = attempt(lambda: self._hand_over(module, specs, use_eager_fallback=False))
            return fault and f"it would run outside the recipe: {fault}"

        return self._remembered(region.text, check)

    def choose_kernel(self, node: fx.Node) -> KernelChoice | None:
        form = form_of(node)
        if form is None and node.target is PagedAttention.op:
            return None  # plain matmuls over the blocks are how Intel does it too
        if form is None:
            return KernelChoice(None, coverage.why_no_kernel(node))
        if fault := self._fault_at(node, form):
            return KernelChoice(None, f"{form} failed: {fault}", has_failed=True)
        is_forward = node.target is AttentionForward.op  # which shares its backward op's form
        return KernelChoice("sdpa_recomp_fwd" if is_forward else form.kernel.partition(".")[0])

    def _trusts(self, node: fx.Node) -> bool:
        form = form_of(node)
        if form is not None and (fault := self._fault_at(node, form)):
            self._fall_back(str(form), fault, "plain PyTorch ops are used in its place")
            return False
        return form is not None

    def _fall_back(self, kernel: str, fault: str, consequence: str) -> None:
        events.self_check_failed(kernel, fault)
        if self.strict:
            raise GaudiCompileError(f"{kernel} failed: {fault} (strict=True makes this an error)")
        events.warn_once(f"{kernel} failed, so {consequence}: {fault}")


def _waited_for_once(kernel: Kernel) -> Kernel:
    """A recipe compiles at its first call, on another thread, so a failure shows only in a wait."""
    has_run = False

    def run(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        nonlocal has_run
        results = kernel(*inputs)
        if not has_run:
            chip.synchronize()
            has_run = True
        return results

    return run
