"""What Dynamo knows of a frame beyond its graph: its guards on sizes, and what it changes."""

from __future__ import annotations

import ast
import functools
import os
import re
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv

from gaudi_compile.report.events import warn_once

Number = int | torch.SymInt
_NUMBER = re.compile(r"'t(\d+)'")
PLUMBING = (  # the folders of torch and of this package
    os.path.join(os.path.dirname(torch.__file__), ""),
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
)


@dataclass(frozen=True)
class Input:
    is_tensor: bool
    sizes: Sequence[int | sympy.Expr]  # a tensor's shape and strides, or a number's value
    first: int  # the place of these among all the frame's sizes


@dataclass(frozen=True, eq=False)
class TracedFrame:
    """Names are as the function would write them, such as ``kwargs['cache'].layers[0].keys``."""

    function: tuple[str, str]  # its file and its name
    inputs: Mapping[str, Input]  # all that it looked at, in the graph or not
    guards: SizeGuards  # on the sizes of those
    arguments: Sequence[str]  # of the graph
    changed: Sequence[str]  # the objects that the frame changes
    changes_the_model: bool  # or a global, which outlasts the request as well

    def is_all_that_runs(self, below: CodeType) -> bool:
        """Whether only torch's code and ours lies between ``below`` and the traced function."""
        others = []
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code is below:
                break
            if not frame.f_code.co_filename.startswith(PLUMBING):
                others.append((frame.f_code.co_filename, frame.f_code.co_name))
        return others in ([], [self.function])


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


def _names_of_modules(variables: Mapping[str, object]) -> Iterator[str]:
    for name, value in variables.items():
        items = enumerate(value) if type(value) is tuple else ()
        for path, x in [(f"L[{name!r}]", value), *((f"L[{name!r}][{at}]", x) for at, x in items)]:
            if isinstance(getattr(x, "__self__", x) if callable(x) else x, torch.nn.Module):
                yield path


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
        guarded, listed = guarded_symbols(output.shape_env), set(given)

        def is_idle_item(seen: Any) -> bool:
            """Dynamo tracks the value of each single int64 on the CPU, in case the frame asks."""
            is_item = seen.source.name.endswith(".item()") and seen.source not in listed
            return is_item and not symbols_of(seen.fake) & guarded

        fakes = {
            _plain(seen.source.name): seen.fake
            for seen in sorted(output.tracked_fakes, key=lambda seen: seen.source not in listed)
            if isinstance(seen.fake, Tensor | torch.SymInt) and not is_idle_item(seen)
        }
        lasting = ["G[", *_names_of_modules(tracer.f_locals)]
        inputs, numbers = {}, list[Number]()
        for name, x in fakes.items():
            own: list[Number] = [*x.shape, *x.stride()] if isinstance(x, Tensor) else [x]
            sizes = [n.node.expr if isinstance(n, torch.SymInt) else n for n in own]
            inputs[name] = Input(isinstance(x, Tensor), sizes, len(numbers))
            numbers += own
        return TracedFrame(
            (tracer.f_code.co_filename, tracer.f_code.co_name),
            inputs,
            SizeGuards(output.shape_env, numbers),
            [_plain(source.name) if source else "" for source in given],
            [_plain(source.name) if source else "an object" for source in sources],
            any(not x or any(root in x.name for root in lasting) for x in sources),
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
    """A trace's guards on ``numbers``, as Python in which each is ``L['t<its place>']``."""

    def __init__(self, env: ShapeEnv, numbers: Sequence[Number]) -> None:
        self._env, self._numbers = env, numbers

    def __getstate__(self) -> dict[str, object]:
        return {"clauses": self.clauses}

    @functools.cached_property
    def clauses(self) -> list[tuple[str, frozenset[int]]]:
        """Each with the places that it reads. A size that is not among them has the place -1."""
        symbolic = {at: n for at, n in enumerate(self._numbers) if isinstance(n, torch.SymInt)}
        places, symbols = list(symbolic), {at: symbols_of(n) for at, n in symbolic.items()}
        known, guards, found = set().union(*symbols.values()), [], []
        for guard in self._env.guards:
            if self._env.simplify(guard.expr).free_symbols <= known:
                guards.append(guard)
            else:
                read = [at for at in places if symbols[at] & guard.expr.free_symbols]
                found.append((str(guard.expr), frozenset([-1, *read])))
        given: Any = list(symbolic.values())
        text = self._env.produce_guards_expression(given, guards=guards, ignore_static=False)
        whole = ast.parse(f"{text or True} and True", mode="eval").body
        assert isinstance(whole, ast.BoolOp)
        texts = [_renumbered(ast.unparse(clause), places) for clause in whole.values]
        texts += [f"L['t{at}'] == {n}" for at, n in enumerate(self._numbers) if at not in symbolic]
        return found + [(text, frozenset(map(int, re.findall(_NUMBER, text)))) for text in texts]

    def on(self, given: Sequence[int], moving: Collection[int]) -> SizeTest:
        """For values of the numbers at these places, of which only ``moving`` change.

        Raises ``LookupError`` if that depends on a size that is not given.
        """
        numbers, clauses = {place: at for at, place in enumerate(given)}, []
        for text, read in self.clauses:
            if not read.isdisjoint(moving):
                if not read <= numbers.keys():
                    raise LookupError(f"the guard {text}")
                clauses.append(_renumbered(text, numbers))
        return SizeTest(clauses, len(given))


def _renumbered(text: str, places: Mapping[int, int] | Sequence[int]) -> str:
    return re.sub(_NUMBER, lambda found: f"'t{places[int(found[1])]}'", text)


class SizeTest:
    """Whether a trace holds for some values."""

    def __init__(self, clauses: Sequence[str], count: int) -> None:
        self._clauses, self._count = clauses, count
        self._tests: dict[tuple[int, ...], Callable[[Sequence[int]], bool]] = {}

    def __call__(self, values: Sequence[int]) -> bool:
        return self.of_shared(tuple(range(self._count)))(values)

    def of_shared(self, places: tuple[int, ...]) -> Callable[[Sequence[int]], bool]:
        """The test for a shorter list of values, in which ``places`` finds each of the numbers.

        All layers have the same guards, so most then repeat another and are left out.
        """
        if places not in self._tests:
            clauses = dict.fromkeys(f"({_renumbered(text, places)})" for text in self._clauses)
            text = re.sub(_NUMBER, r"\1", " and ".join(clauses) or "True")
            self._tests[places] = eval(f"lambda L: {text}", dict(SYMPY_INTERP))  # Dynamo's text
        return self._tests[places]
