"""Makes Inductor rebuild a damaged library in its disk cache, while it compiles for us.

Inductor links straight into its cache and later loads whatever file it finds there. One that was
cut short, by a killed build or a full disk, then kills every process that needs it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from gaudi_compile.compat.patching import replaced
from gaudi_compile.libraries import checksum
from gaudi_compile.report.events import warn_once


class _Builder(Protocol):
    def get_target_file_path(self) -> str: ...


def settings() -> str:
    """Those that its own cache is keyed on."""
    from torch._inductor import config

    return str(sorted(config.save_config_portable().items()))


@contextmanager
def checked() -> Iterator[None]:
    from torch._inductor import codecache

    build = getattr(codecache, "_worker_compile_cpp", None)
    if build is None:
        warn_once("this version of torch lacks a hook, so Inductor's cache is used unchecked")
        yield
        return

    def build_unless_whole(lock_path: str, builders: Sequence[_Builder]) -> None:
        targets = [Path(builder.get_target_file_path()) for builder in builders]
        record = targets[-1].with_suffix(".checksum")
        with FileLock(f"{lock_path}.checksum"):
            if record.exists() and record.read_bytes().decode("latin-1") == checksum(targets[-1]):
                return
            with FileLock(lock_path):  # another backend may be building it
                for target in targets:
                    target.unlink(missing_ok=True)
            build(lock_path, builders)
            record.write_text(str(checksum(targets[-1])))

    with replaced(codecache, "_worker_compile_cpp", build_unless_whole):
        yield
