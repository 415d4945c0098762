"""Counts attention blocks: those that a stock model runs, and those that its graphs have fused."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.nn.modules import module as hooks

from gaudi_compile.report import events

Generate = Callable[[int], object]  # takes the number of steps
_STEPS = 3  # the first two steps of a model with cross-attention have graphs of their own
_WHOLE_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
_ATTENTION = re.compile("Attention(?!Residual)|Attn")  # attention over residuals mixes layers


class _Attending(torch.overrides.TorchFunctionMode):
    """Keeps the modules that attend. A tower's may do so once for each image or window."""

    def __init__(self) -> None:
        self.running: list[torch.nn.Module] = []
        self.found: list[torch.nn.Module] = []

    def enter(self, module: torch.nn.Module, args: object) -> None:
        self.running.append(module)

    def leave(self, module: torch.nn.Module, args: object, output: object) -> None:
        self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _WHOLE_ATTENTION or (name == "softmax" and self._is_in_attention()):
            self.found.append(self._caller())
        return func(*args, **(kwargs or {}))

    def _is_in_attention(self) -> bool:
        return bool(self.running and _ATTENTION.search(type(self._caller()).__name__))

    def _caller(self) -> torch.nn.Module:
        return self.running[-2 if isinstance(self.running[-1], torch.nn.Softmax) else -1]


def in_stock(generate: Generate) -> list[int]:
    """The blocks of each step. Those of a tower or an encoder belong to the first."""

    def attending(steps: int) -> list[torch.nn.Module]:
        mode = _Attending()
        with (
            hooks.register_module_forward_pre_hook(mode.enter),
            hooks.register_module_forward_hook(mode.leave),
            mode,
        ):
            generate(steps)
        return mode.found

    return [len(modules) for modules in _by_step(attending)]


def fused(generate: Generate) -> list[int]:
    """The fused blocks in the graphs of each step."""

    def graphs(steps: int) -> list[events.GraphReport]:
        with mock.patch.object(events, "graph_ran") as ran:
            generate(steps)
        return [call.args[0] for call in ran.call_args_list]

    # A step that calls no graph is the decode loop's replay of the step before.
    steps = itertools.accumulate(_by_step(graphs), lambda before, step: step or before)
    return [sum(graph.rewrites.get("attention", 0) for graph in step) for step in steps]


def _by_step(called_in: Callable[[int], list[Any]]) -> list[set[Any]]:
    """A step calls what a run that ends with it calls more often than a run one step shorter."""
    runs = [Counter[Any](), *(Counter(called_in(steps + 1)) for steps in range(_STEPS))]
    return [set(longer - shorter) for shorter, longer in itertools.pairwise(runs)]
