"""Bounded reading and atomic writing of JSON files, with errors that name the file."""

from __future__ import annotations

import json
import os
import reprlib
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gaudi_compile.errors import ConfigError

MAX_DEPTH = 16


def show(value: object) -> str:
    """Quote a user's value in a message, shortened if it is long."""
    short = reprlib.Repr()
    short.maxstring = 120
    return short.repr(value)


def check_depth(document: object, source: str) -> None:
    """Refuse lists and objects that nest more than ``MAX_DEPTH`` deep, or contain themselves."""
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(item): item for item in level if isinstance(item, Mapping | list | tuple)}
        if not nested:
            return
        level = [
            child
            for item in nested.values()
            for child in (item.values() if isinstance(item, Mapping) else item)
        ]
    raise ConfigError(f"{source}: nested more than {MAX_DEPTH} levels deep")


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"the key {show(key)} is given twice, with different values")
        result[key] = value
    return result


def read_object(path: Path, max_bytes: int) -> dict[str, Any]:
    """Read a file that holds one JSON object, in any Unicode encoding."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: cannot be read: {error}") from None
    if len(raw) > max_bytes:
        raise ConfigError(f"{path}: larger than the limit of {max_bytes >> 20} MiB")
    try:
        document = json.loads(raw, object_pairs_hook=_without_conflicts)
    except RecursionError:
        raise ConfigError(f"{path}: nested more than {MAX_DEPTH} levels deep") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}: not valid JSON, or cut short: {error}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: not UTF-8 text: {error}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path}: expected a JSON object, found {show(document)}")
    check_depth(document, str(path))
    return document


def lower_keys(table: Mapping[Any, Any], where: str) -> dict[str, Any]:
    """Return ``table`` with its keys trimmed and in lower case."""
    try:
        return _without_conflicts([(str(k).strip().lower(), v) for k, v in table.items()])
    except ValueError as error:
        raise ConfigError(f"{where}: {error}") from None


def write(path: Path, document: object) -> None:
    """Replace ``path`` in one step, so that a reader sees the old file or the new one."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("x", encoding="utf-8") as file:
                file.write(json.dumps(document, indent=1, allow_nan=False) + "\n")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be written: {error}") from None
