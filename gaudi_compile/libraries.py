"""Keeps a built library under a name that holds its checksum.

Loading a library that was cut short or overwritten kills the process, so it is checked first.
"""

from __future__ import annotations

import hashlib
from pathlib import Path


def checksum(path: Path) -> str | None:
    """``None`` if the file cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return None


def _is_whole(path: Path) -> bool:
    return path.stem.rpartition("-")[2] == checksum(path)


def find(folder: Path, name: str) -> Path | None:
    """The library that was stored under ``name``, if it is still as it was."""
    return next(filter(_is_whole, sorted(folder.glob(f"{name}-*.so"))), None)


def store(built: Path, folder: Path, name: str) -> Path:
    """Move a finished library into place in one step, and delete any damaged one."""
    target = built.replace(folder / f"{name}-{checksum(built)}.so")
    for other in folder.glob(f"{name}-*.so"):
        if not _is_whole(other):
            other.unlink(missing_ok=True)
    return target
