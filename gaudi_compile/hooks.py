"""The hooks that importing the package installs. None changes how another backend compiles."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from gaudi_compile import targets
from gaudi_compile.compat import (
    cache_symbols,
    device_guard,
    dynamic_axes,
    early_options,
    frames,
    logged_once,
    methods,
    module_hooks,
    module_paths,
    threads,
    uncompiled,
)
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations import (
    accelerate_backend,
    eager_experts,
    generation,
    input_gradients,
    media,
    output_capturing,
    scans,
    transformers_compile,
)
from gaudi_compile.options import CACHE_VARIABLE, Options, pinned
from gaudi_compile.report.events import warn_once
from gaudi_compile.runtime import stored_graphs


def _at_compile(options: Mapping[str, object] | None, mode: str | None) -> dict[str, object]:
    given = pinned(options, mode)
    if given["cache_dir"]:
        targets.keep_recipes(Options.parse(options, mode))
    return given


def _at_import() -> None:
    """Intel's recipes are set up with the card, which is often before ``torch.compile``."""
    with suppress(ConfigError):  # which `torch.compile` then raises
        if os.environ.get(CACHE_VARIABLE):
            _at_compile(None, None)


# Each hook, with what happens if the private name that it needs has moved.
HOOKS: dict[Callable[[], None], str] = {
    eager_experts.install: "Dynamo traces eager experts anew for each routing",
    generation.install: "generate runs its stock loop, and a card samples with its own multinomial",
    targets.install_hooks: "in lazy mode, each submodule splits the graph",
    stored_graphs.install: stored_graphs.WITHOUT,  # before the next, so that it runs inside that
    frames.install: "Dynamo's limit of 8 recompiles applies, and past it calls run eagerly",
    dynamic_axes.install: "Dynamo will trace more graphs than it needs to",
    cache_symbols.install: "the trace of a decode step takes longer",
    uncompiled.install: "code that Dynamo gives up on runs uncompiled with no warning",
    methods.install: "methods such as generate() run the model, or parts of it, uncompiled",
    threads.install: "a method that works in a thread of its own runs the model uncompiled",
    module_hooks.install: "a hook that is added to a module after its first call is ignored",
    module_paths.install: "after a graph break, modules are named from where their fragment starts",
    output_capturing.install: "the first call that asks for hidden states is compiled in fragments",
    input_gradients.install: "LoRA with gradient checkpointing is compiled in fragments",
    logged_once.install: "a warning that a model logs breaks its graph",
    media.install: media.WITHOUT,
    scans.install: "the scans of hybrid models are not fused, and are traced for each length",
    functools.partial(
        early_options.install, _at_compile
    ): "a bad option is only found at the first call",
    transformers_compile.install: "transformers may replace this backend with hpu_backend",
    accelerate_backend.install: 'Trainer refuses torch_compile_backend="gaudi"',
    device_guard.install: "the process may crash if its first compile is not on the main thread",
}


def install() -> None:
    _at_import()
    for install_hook, consequence in HOOKS.items():
        try:
            install_hook()
        except (AttributeError, ImportError) as error:
            warn_once(
                f"this version of torch or transformers lacks a hook ({error}): {consequence}"
            )
