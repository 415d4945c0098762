"""Installs the hooks. None changes how another backend compiles."""

from __future__ import annotations

from gaudi_compile.compat import (
    device_guard,
    dynamic_axes,
    early_options,
    frames,
    generate,
    transformers_compile,
)
from gaudi_compile.report.events import warn_once

_CONSEQUENCES = {
    frames: "Dynamo's limit of 8 recompiles applies, and past it calls run eagerly",
    dynamic_axes: "Dynamo will trace more graphs than it needs to",
    generate: "torch.compile(model).generate() is not compiled; use model.compile() instead",
    early_options: "a bad option is only found at the first call",
    transformers_compile: "transformers may replace this backend with hpu_backend",
    device_guard: "the process may crash if its first compile is not on the main thread",
}


def install() -> None:
    for hook, consequence in _CONSEQUENCES.items():
        try:
            hook.install()
        except (AttributeError, ImportError) as error:
            warn_once(
                f"this version of torch or transformers lacks a hook ({error}): {consequence}"
            )
