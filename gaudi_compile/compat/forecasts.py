"""Runs code on fake tensors with symbolic sizes, to learn what it gives for any such sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.functions import ToFloat, TruncToInt

from gaudi_compile.compat import fakes, module_calls, tracing
from gaudi_compile.compat.patching import replaced


class Forecaster:
    """In its block, code that needs a tensor's values raises."""

    def __init__(self, values: Sequence[int]) -> None:
        env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._env = env
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=env, static_shapes=True)
        sources = [ConstantSource(f"size{number}") for number in range(len(values))]
        made = [
            env.create_symbol(*pair, DimDynamic.DYNAMIC)
            for pair in zip(values, sources, strict=True)
        ]
        self.symbols = made
        self.sizes: list[Any] = [
            env.create_symintnode(symbol, hint=value, source=source)
            for symbol, value, source in zip(made, values, sources, strict=True)
        ]

    @contextmanager
    def running(self, module: torch.nn.Module) -> Iterator[None]:
        with (
            tracing.compiling(),
            module_calls.as_stock(),
            fakes.pretending(module, self._mode),
            enable_python_dispatcher(),
            replaced(fake_tensor.log, "disabled", True),  # it logs a traceback for each failure
        ):
            yield

    def in_fractions(self) -> set[sympy.Symbol]:
        """The symbols from which the code has computed a float, such as a square root."""
        tests = [guard.expr for guard in self._env.guards]
        return {
            symbol
            for test in tests
            if test.has(ToFloat, TruncToInt)
            for symbol in test.free_symbols
        }

    def test(self) -> Callable[[Sequence[int]], bool]:
        """Whether the code would have gone the same way for other values."""
        text = self._env.produce_guards_expression(self.sizes, ignore_static=False)
        code = compile(text or "True", "<guards>", "eval")
        return functools.partial(self._env.evaluate_guards_expression, code)  # type: ignore[arg-type]
