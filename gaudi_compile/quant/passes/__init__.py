"""Inserts observers or fp8 nodes, and unwraps inputs that are packed."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from gaudi_compile.errors import Unsupported
from gaudi_compile.ir import prune
from gaudi_compile.ir.graphs import merge_repeats
from gaudi_compile.ir.plan import Captured
from gaudi_compile.quant import ranges
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.passes.measure import insert_observers
from gaudi_compile.quant.passes.own_scales import use_own_scales
from gaudi_compile.quant.passes.quantize import Quantizer
from gaudi_compile.quant.passes.sites import find_sites
from gaudi_compile.quant.passes.unwrap import unwrap_inputs
from gaudi_compile.quant.selection import Selector
from gaudi_compile.quant.wrapper import PackedTensor
from gaudi_compile.report import GraphReport
from gaudi_compile.report.events import warn_once


def refuse_writes_to_fp8(captured: Captured, args: Sequence[object]) -> None:
    written = (arg for index, arg in enumerate(args) if index in captured.calling.writes)
    if held := next((arg.HELD_IN for arg in written if isinstance(arg, PackedTensor)), None):
        raise Unsupported(f"it writes to a tensor that is held in {held}", captured.write_steps)


def expand_packed(
    graph: fx.Graph, args: Sequence[object], config: QuantConfig | None, chip: str
) -> None:
    """For training, which rounds no activation, and reads a packed weight's exact values."""
    ranges.check_packed(args, chip)
    if config is not None:
        warn_once("quant_config is left out of a call that needs gradients")
    unwrap_inputs(graph, args, folds_experts=False)
    prune(graph)
    merge_repeats(graph)


def apply_fp8(
    graph: fx.Graph,
    args: Sequence[object],
    config: QuantConfig | None,
    chip: str,
    report: GraphReport,
) -> None:
    ranges.check_packed(args, chip)
    if config is not None:
        if config.warning:
            warn_once(config.warning)
        sites = find_sites(graph, args, Selector(config), report)
        if config.mode == "measure":
            insert_observers(graph, sites, config.measure_outputs)
        else:
            Quantizer(graph, args, config, chip, report).run(sites)
    elif any(isinstance(arg, PackedTensor) for arg in args):
        use_own_scales(graph, args, chip, report)
    else:
        return
    prune(graph)
    unwrap_inputs(graph, args)
    prune(graph)
    merge_repeats(graph)
