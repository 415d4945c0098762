"""Gives the like layers of a KV cache the same symbols for their sizes, in Dynamo's traces.

With symbols of its own, each layer's shapes are worked out anew, which is a quarter of a decode
step's trace. Dynamo guards that such sizes are equal, so layers that part ways are traced again.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from torch._guards import Source
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from gaudi_compile.compat.frames import tracing_for_us
from gaudi_compile.compat.patching import replaced

_ENTRY = re.compile(r"(.*\.layers)\[\d+\]\.(?:keys|values)(\.(?:size|stride)\(\)\[\d\])")


def install() -> None:
    from torch._dynamo.guards import _get_closure_vars
    from torch._dynamo.symbolic_convert import InstructionTranslator

    create, tracer = ShapeEnv.create_symbol, InstructionTranslator.current_tx
    _ = Source.get_value, ShapeEnv().val_to_var  # if one has moved, this raises and no trace does

    @functools.wraps(create)
    def create_or_share(
        env: Any, value: Any, source: Any, dynamic_dim: Any = DimDynamic.DUCK, *args: Any, **kw: Any
    ) -> Any:
        is_ours = dynamic_dim is DimDynamic.DYNAMIC and tracing_for_us()
        if not is_ours or not (entry := _ENTRY.fullmatch(source.name)):
            return create(env, value, source, dynamic_dim, *args, **kw)
        frame = tracer().output.root_tx
        scope = {"L": frame.f_locals, "G": frame.f_globals}
        layer = source.base.base.get_value(scope, _get_closure_vars(), {})
        # A sliding layer stops growing at its window.
        kind = (*entry.groups(), type(layer), getattr(layer, "sliding_window", None))
        # Duck sizing gives one symbol to each value in this table.
        table = vars(env).setdefault("gaudi_cache_symbols", {}).setdefault(kind, {})
        with replaced(env, "val_to_var", table):
            return create(env, value, source, DimDynamic.DUCK, *args, **kw)

    ShapeEnv.create_symbol = create_or_share  # type: ignore[method-assign,assignment]
