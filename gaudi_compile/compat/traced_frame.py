"""What Dynamo knows of a frame beyond its graph: its guards on sizes, and what it changes."""

from __future__ import annotations

import ast
import functools
import os
import re
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from gaudi_compile.report.events import warn_once

Number = int | torch.SymInt
_PLUMBING = (
    os.path.join(os.path.dirname(torch.__file__), ""),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
)


@dataclass(frozen=True, eq=False)
class TracedFrame:
    """Names are as the function would write them, such as ``kwargs['cache'].layers[0].keys``."""

    code: CodeType
    env: ShapeEnv
    inputs: Mapping[str, Tensor | torch.SymInt]  # all that it looked at, in the graph or not
    arguments: Sequence[str]  # of the graph
    changed: Sequence[str]  # the objects that the frame changes

    def is_all_that_runs(self, below: CodeType) -> bool:
        """Whether only torch's code and ours lies between ``below`` and the traced function."""
        others = []
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code is below:
                break
            if not frame.f_code.co_filename.startswith(_PLUMBING):
                others.append((frame.f_code.co_filename, frame.f_code.co_name))
        return others in ([], [(self.code.co_filename, self.code.co_name)])


def _plain(name: str) -> str:
    return re.sub(r"\bL\['(\w+)'\]", r"\1", name)


def _is_restored(variable: Any, effects: Any) -> bool:
    """Whether the frame puts back each constant attribute, or each item of a dict, that it sets.

    Tensor parallelism does the latter: it swaps a module's shards in for the length of a call.
    """
    from torch._dynamo.variables import ConstDictVariable

    stored = effects.store_attr_mutations.get(variable, {})
    if isinstance(variable, ConstDictVariable) and not stored:
        old, new = variable.original_items.items(), variable.items.items()
        return len(old) == len(new) and all(
            key.vt is old_key and not variable.is_new_item(old_value, value)
            for (old_key, old_value), (key, value) in zip(old, new, strict=True)
        )
    state = getattr(getattr(variable, "value", None), "__dict__", {})
    return (
        bool(stored)
        and not isinstance(getattr(variable, "value", None), Collection)
        and all(
            name in state and new.is_python_constant() and new.as_python_constant() is state[name]
            for name, new in stored.items()
        )
    )


def traced_frame(module: fx.GraphModule) -> TracedFrame | None:
    """Of the frame that Dynamo is calling the backend for. No public name gives these."""
    try:
        from torch._dynamo.symbolic_convert import tls
        from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew

        if (tracer := getattr(tls, "current_tx", None)) is None:
            return None
        output = tracer.output
        given = [node.meta["grapharg"].source for node in module.graph.find_nodes(op="placeholder")]
        effects = output.side_effects
        changed = [each for each in effects._get_modified_vars() if not _is_restored(each, effects)]
        new = (AttributeMutationNew, ValueMutationNew)
        sources = [each.source for each in changed if not isinstance(each.mutation_type, new)]
        guarded = guarded_symbols(output.shape_env)

        def is_idle_item(seen: Any) -> bool:
            """Dynamo tracks the value of each single int64 on the CPU, in case the frame asks."""
            is_item = seen.source.name.endswith(".item()") and seen.source not in given
            return is_item and not symbols_of(seen.fake) & guarded

        return TracedFrame(
            tracer.f_code,
            output.shape_env,
            {
                _plain(seen.source.name): seen.fake
                for seen in output.tracked_fakes
                if isinstance(seen.fake, Tensor | torch.SymInt) and not is_idle_item(seen)
            },
            [_plain(source.name) if source else "" for source in given],
            [_plain(source.name) if source else "an object" for source in sources],
        )
    except NotImplementedError:  # a source that has no name
        return None
    except (AttributeError, ImportError, KeyError) as error:
        warn_once(f"this version of torch lacks a hook ({error}): generate runs its stock loop")
        return None


def symbols_of(number: Number) -> set[sympy.Symbol]:
    """Both those that it was made with and those that a guard has put in their place."""
    if not isinstance(number, torch.SymInt):
        return set()
    return number.node._expr.free_symbols | number.node.expr.free_symbols


def guarded_symbols(env: ShapeEnv) -> set[sympy.Symbol]:
    return {symbol for guard in env.guards for symbol in guard.expr.free_symbols}


class SizeGuards:
    """Whether a trace holds for other values of ``numbers``, of which only ``moving`` change.

    Raises ``LookupError`` if that depends on a size that is not among them.
    """

    def __init__(self, env: ShapeEnv, numbers: Sequence[Number], moving: Sequence[Number]) -> None:
        known = {symbol for number in numbers for symbol in symbols_of(number)}
        changing = {symbol for number in moving for symbol in symbols_of(number)}
        guards = [guard for guard in env.guards if guard.expr.free_symbols & changing]
        for guard in guards:
            if not env.simplify(guard.expr).free_symbols <= known:
                raise LookupError(f"the guard {guard.expr}")
        text = env.produce_guards_expression(numbers, guards=guards, ignore_static=False)  # type: ignore[arg-type]
        self._env, self._text = env, text or "True"
        self._tests: dict[tuple[int, ...], Callable[[Sequence[int]], bool]] = {}
        self._count = len(numbers)

    def __call__(self, values: Sequence[int]) -> bool:
        return self.of_shared(tuple(range(self._count)))(values)

    def of_shared(self, places: tuple[int, ...]) -> Callable[[Sequence[int]], bool]:
        """The test for a shorter list of values, in which ``places`` finds each of the numbers.

        All layers have the same guards, so most then repeat another and are left out.
        """
        if places not in self._tests:
            text = re.sub(r"'t(\d+)'", lambda found: f"'t{places[int(found[1])]}'", self._text)
            whole = ast.parse(f"{text} and True", mode="eval").body
            assert isinstance(whole, ast.BoolOp)
            clauses = dict.fromkeys(f"({ast.unparse(clause)})" for clause in whole.values)
            code: Any = compile(" and ".join(clauses), "<guards>", "eval")
            self._tests[places] = functools.partial(self._env.evaluate_guards_expression, code)
        return self._tests[places]
