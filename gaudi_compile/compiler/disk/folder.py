"""The cache's files. Each is one line of JSON and then a compressed pickle.

A file appears whole, by a rename, and is never changed. So processes share the folder with no lock.
The JSON is compared first, so nothing from another version is unpickled.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import pickle
import re
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import sympy
import torch

from gaudi_compile import private_folders
from gaudi_compile.compat.stored.traces import Differs
from gaudi_compile.compat.stored.values import digest
from gaudi_compile.report import events
from gaudi_compile.targets import attempt

Found = TypeVar("Found")
MOST_TRIED = 32  # entries, for one call
_OURS = re.compile(
    r"(trace|plan|program|code)-[0-9a-f-]+\.entry|writing-\w+\.entry|recipes-[0-9a-f]+"
)
_ABANDONED_SECONDS = 3600


@functools.cache
def _versions() -> dict[str, str]:
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return {
        "the version of gaudi_compile": hashlib.sha256(
            b"".join(map(Path.read_bytes, sources))
        ).hexdigest()[:16],
        "the version of Python": sys.version,
        "the version of torch": f"{torch.__version__} {torch.version.git_version}",
        "the version of sympy": sympy.__version__,
    }


@dataclass(frozen=True)
class Key:
    kind: str
    name: str  # for people
    group: str  # the entries of a group are compared by their contexts, which gives a miss a reason
    context: Mapping[str, str]
    form: Sequence[str] = ()  # the entry that shares most of it is tried first


@dataclass(frozen=True)
class Entry:
    path: Path
    checksum: str
    value: Any

    def discard(self) -> None:
        _remove(self.path)


@dataclass(frozen=True)
class Folder:
    path: Path
    most_bytes: int

    def find(self, key: Key, take: Callable[[Entry], Found]) -> tuple[Found | None, str]:
        """What ``take`` makes of the first entry for which it does not raise ``Differs``.

        Or else why there is none.
        """
        wanted, reasons, alike = {**_versions(), **key.context}, list[tuple[int, str]](), []
        for path, header in self._headers(key):
            then, shared = header.get("context", {}), len({*header.get("form", ())} & {*key.form})
            other = next((name for name in wanted if then.get(name) != wanted[name]), None)
            if not header:
                reasons.append((-1, "an entry was damaged, or other users could write to it"))
            elif other:
                reasons.append((shared, f"{other} has changed"))
            else:
                alike.append((shared, path))
        for shared, path in sorted(alike, key=lambda each: -each[0])[:MOST_TRIED]:
            found, reason = self._try(path, take)
            if not reason:
                with suppress(OSError):
                    os.utime(path)
                events.cache_used(key.kind, key.name, "hit")
                return found, ""
            reasons.append((shared, reason))
        return None, max(
            reasons, key=lambda each: each[0], default=(0, "nothing is stored for it")
        )[1]

    def _headers(self, key: Key) -> Iterator[tuple[Path, dict[str, Any]]]:
        for path in sorted(self.path.glob(f"{key.kind}-{key.group}-*.entry")):
            try:
                yield path, self._read(path, with_body=False)[0]
            except (OSError, ValueError):
                yield path, {}

    def _read(self, path: Path, with_body: bool) -> tuple[dict[str, Any], bytes]:
        with path.open("rb") as file:
            if not private_folders.is_private(os.fstat(file.fileno())):
                raise ValueError("other users can write to it")
            checksum, line = file.read(64), file.readline()
            body = file.read() if with_body else b""
        if with_body and _checksum(line + body) != checksum:
            raise ValueError("its checksum is wrong")
        header = json.loads(line)
        if type(header) is not dict or header.keys() != {"context", "form"}:
            raise ValueError("it has another form")
        return {**header, "checksum": checksum.decode()}, body

    def _try(self, path: Path, take: Callable[[Entry], Found]) -> tuple[Found | None, str]:
        try:
            header, body = self._read(path, with_body=True)
        except (OSError, ValueError) as error:
            _remove(path)
            return None, f"an entry was damaged: {error}"
        value, fault = attempt(lambda: pickle.loads(zlib.decompress(body)))
        try:
            if fault:  # it names a module of the user's that is gone
                raise Differs(f"an entry cannot be loaded: {fault}")
            return take(Entry(path, header["checksum"], value)), ""
        except Differs as reason:
            return None, str(reason)

    def store(self, key: Key, variant: str, pickled: bytes) -> str | None:
        """Gives the entry's checksum. ``variant`` tells it from the others with this key."""
        header = {"context": {**_versions(), **key.context}, "form": list(key.form)}
        contents = json.dumps(header).encode() + b"\n" + zlib.compress(pickled, 1)
        name = f"{key.kind}-{key.group}-{digest(header['context'], variant)}.entry"
        checksum = _checksum(contents)
        try:
            if len(contents) > self.most_bytes:
                raise OSError("it is larger than cache_size_mb")
            private_folders.prepare(self.path, "cache_dir")  # in case it has been cleared away
            self._make_room(len(checksum + contents))
            handle, temporary = tempfile.mkstemp(".entry", "writing-", self.path)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(checksum + contents)
                os.chmod(temporary, 0o644)  # the folder's mode says who may read
                os.replace(temporary, self.path / name)
            finally:
                _remove(Path(temporary))
        except OSError as error:
            cause = error.strerror or error
            events.cache_used(key.kind, key.name, "not stored", str(cause))
            events.warn_once(f"cache_dir cannot keep what is compiled: {cause}")
            return None
        return checksum.decode()

    def _make_room(self, needed: int) -> None:
        """What was used longest ago goes first. Files that are not ours are left alone."""
        found = []
        for path in self.path.iterdir():
            with suppress(FileNotFoundError):  # another process has just removed it
                if _OURS.fullmatch(path.name):
                    files = [x.stat() for x in (path, *(path.rglob("*") if path.is_dir() else ()))]
                    found.append(
                        (max(x.st_mtime for x in files), sum(x.st_size for x in files), path)
                    )
        excess = needed + sum(size for _, size, _ in found) - self.most_bytes
        in_use = os.environ.get("PT_HPU_RECIPE_CACHE_CONFIG", "")
        for used, size, path in sorted(found):
            is_old = used < time.time() - _ABANDONED_SECONDS
            if (
                is_old
                if path.name.startswith("writing-")
                else excess > 0 and path.name not in in_use
            ):
                _remove(path)
                excess -= size


def _checksum(contents: bytes) -> bytes:
    return hashlib.sha256(contents).hexdigest().encode()


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
