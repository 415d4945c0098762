"""A folder from which code is loaded must be one that no other user can write to."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from gaudi_compile.errors import ConfigError


def is_private(status: os.stat_result) -> bool:
    """What root owns is trusted, as in an image that runs under another user."""
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), 0) and not is_shared


def prepare(folder: Path, what: str) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"{what}: cannot make the folder {folder}: {cause}") from None
    if not is_private(status):
        raise ConfigError(
            f"{what}: other users can write to {folder}, and code is loaded from it; use a folder "
            "of your own, with chmod 700"
        )
