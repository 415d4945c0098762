"""Checks options when ``torch.compile`` is called.

A backend first sees its options at the first call, where Dynamo buries any error in its own.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from gaudi_compile.compat.identity import is_ours
from gaudi_compile.options import Options


def install() -> None:
    optimize = torch._dynamo.optimize

    @functools.wraps(optimize)
    def checked(*args: Any, **kwargs: Any) -> Any:
        backend = kwargs.get("backend")
        if is_ours(backend):
            given = getattr(backend, "kwargs", {})
            parsed = Options.parse(**{"options": None, **given})
            # Dynamo shares graphs between backends whose options are equal, so what was read from
            # a file or the environment must be among them.
            read = {name: getattr(parsed, name) for name in ("quant_config", "dump_dir")}
            if any(read.values()):
                given["options"] = {**given.get("options", {}), **read}
        return optimize(*args, **kwargs)

    torch._dynamo.optimize = checked
