"""Points Intel's disk cache of recipes into ``cache_dir``, unless the user has set it."""

from __future__ import annotations

import os
from dataclasses import replace

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.stored.values import digest
from gaudi_compile.options import Options
from gaudi_compile.report import events
from gaudi_compile.targets.hpu import chip

VARIABLE = "PT_HPU_RECIPE_CACHE_CONFIG"
_ours = CACHES.keep("recipe folders", set[str]())


def keep_in(options: Options) -> None:
    """Each configuration has a folder: recipes from other bucket settings have crashed on loading.

    Intel's software reads the variable once, when it sets up the card.
    """
    given = os.environ.get(VARIABLE)
    if not options.cache_dir or not chip.is_installed() or (given and given not in _ours):
        return
    if "," in options.cache_dir:
        return events.warn_once(
            f"Intel's recipes are not kept: {VARIABLE} takes no path with a comma"
        )
    config = options.quant_config
    fp8 = config and (config.mode, config.scale_method)
    name = digest(replace(options, cache_dir=None, cache_size_mb=0, quant_config=None), fp8)[:16]
    folder = os.path.join(options.cache_dir, f"recipes-{name}", "")  # Intel may append a rank
    os.environ[VARIABLE] = f"{folder},false,{max(options.cache_size_mb // 2, 1)},false"
    _ours.add(os.environ[VARIABLE])
