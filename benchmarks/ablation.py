"""What each pass is worth: the same ``generate`` with one of them switched off."""

import contextlib
import functools
from typing import Any
from unittest import mock

import measure
import subjects
import torch
from measure import EAGER, Case, Result, Run, Settings, figure, generate
from subjects import SMOLLM2

from gaudi_compile import backend
from gaudi_compile.passes import fuse, pipeline
from gaudi_compile.runtime.graph import CompiledGraph
from gaudi_compile.runtime.program import forget_programs
from gaudi_compile.targets.cpu.lowerings import LOWERINGS, PLAIN_LOWERINGS

EVERYTHING = "all passes"


def _without_patterns(*names: str) -> Any:
    kept = [pattern for pattern in fuse.PATTERNS if pattern.name not in names]
    return mock.patch.object(fuse, "PATTERNS", kept)


def _patches(device: str) -> dict[str, Any]:
    patches = {
        EVERYTHING: contextlib.nullcontext(),
        "without merged projections": mock.patch.object(pipeline, "merge_projections"),
        "without the norm and rotary patterns": _without_patterns("rms_norm", "rope"),
        "without the attention pattern": _without_patterns("attention"),
        "without KV slabs": mock.patch.object(pipeline, "place_in_slabs", return_value=[]),
    }
    if device == "cpu":
        patches["without C++ kernels"] = mock.patch.dict(LOWERINGS, PLAIN_LOWERINGS, clear=True)
    return patches


def ablation(settings: Settings) -> Result:
    model = subjects.pretrained(SMOLLM2, torch.bfloat16, settings)
    # Both spellings fuse to the same op, but only this one can be padded when it is left unfused.
    model.set_attn_implementation("eager")
    ids, new = subjects.prompt(model, 1, settings.size(128)), settings.size(64)
    compiled, patches, current = measure.ours(model), _patches(settings.device), EVERYTHING

    class OnePerVariant:
        """Lets the variants share Dynamo's trace, which is most of the time to compile."""

        def __init__(self, *args: Any) -> None:
            self.graphs = {name: CompiledGraph(*args) for name in patches}

        def __call__(self, *args: Any) -> Any:
            return self.graphs[current](*args)

    def run(name: str) -> Run:
        nonlocal current
        current = name
        forget_programs()  # or this variant would be handed another's code
        with patches[name]:
            return generate(compiled, ids, new)

    contenders: dict[str, Any] = {name: functools.partial(run, name) for name in patches}
    contenders[EAGER] = lambda: generate(model, ids, new)
    with mock.patch.object(backend, "CompiledGraph", OnePerVariant):
        runs = measure.take_turns(contenders, settings)
    speeds = {name: measure.summary(turns) for name, turns in runs.items()}
    full = speeds[EVERYTHING]["tokens_per_s"]
    return {
        "title": "Ablation on SmolLM2-135M bf16 with eager attention, 1 x 128/64",
        "contenders": speeds,
        "figures": [
            figure(f"share of the full speed, {name}", speed["tokens_per_s"] / full)
            for name, speed in speeds.items()
            if name != EVERYTHING
        ],
        **measure.agreement(model, ids, runs),
    }


CASES: dict[str, Case] = {"ablation": ablation}
