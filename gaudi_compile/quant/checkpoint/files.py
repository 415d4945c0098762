"""A checkpoint's files: finding and reading them, and writing them so that none is half there."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from gaudi_compile import writable
from gaudi_compile.errors import ConfigError
from gaudi_compile.quant import jsonfile
from gaudi_compile.quant.jsonfile import show

Name = str | os.PathLike[str]
_MAX_JSON_BYTES = 256 << 20
_CONFIG, STAGING = "config.json", ".partial"
MODELOPT_CONFIG = "hf_quant_config.json"


@dataclass(frozen=True)
class Entry:
    """One tensor of a file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it

    def read(self) -> torch.Tensor:
        """From a mapping of its own, so that the pages go when the tensor does."""
        with safe_open(self.file, "pt") as opened:
            return opened.get_tensor(self.key)

    def __str__(self) -> str:
        return f"{self.file}: {self.key}"


@dataclass(frozen=True)
class Source:
    """A folder or a name on the hub."""

    name: Name | None  # with none, the caller has a state dict
    hub: Mapping[str, object]

    def find(self, filename: str) -> Path | None:
        from transformers.utils import cached_file

        settings = {"_raise_exceptions_for_missing_entries": False, **self.hub}
        found = self.name and cached_file(self.name, filename, **settings)
        return Path(found) if found else None

    def read_json(self, filename: str) -> dict[str, object] | None:
        path = self.find(filename)
        return jsonfile.read_object(path, _MAX_JSON_BYTES) if path else None

    def weight_files(self, variant: str | None) -> list[Path]:
        """Empty if there are no safetensors."""
        if single := self.find(_weights_name(variant)):
            return [single]
        index = self.read_json(_index_name(variant))
        if index is None:
            return []
        where, shards = f"{self.name}: {_index_name(variant)}", index.get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
            raise ConfigError(f"{where}: weight_map must map each tensor to the name of a file")
        files = []
        for shard in sorted(set(shards.values())):
            file = self.find(shard)
            if file is None:
                raise ConfigError(f"{where}: the shard {show(shard)} is missing")
            files.append(file)
        return files


def _weights_name(variant: str | None, shard: str = "") -> str:
    return f"model{f'.{variant}' if variant else ''}{shard}.safetensors"


def _index_name(variant: str | None) -> str:
    return f"model.safetensors.index{f'.{variant}' if variant else ''}.json"


def entries_in(files: Iterable[Path]) -> dict[str, Entry]:
    entries = {}
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118  (it is no dict)
                    part = opened.get_slice(key)
                    entries[key] = Entry(file, key, tuple(part.get_shape()), part.get_dtype())
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"{file}: not a complete safetensors file: {error}") from None
    return entries


def write_weights(
    folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], most: int, variant: str | None
) -> None:
    """Shards of ``most`` bytes are written as they fill, so only one is ever held."""
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    size = total = 0

    def flush() -> None:
        save_file(held, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for key, tensor in tensors:
        if held and size + tensor.nbytes > most:
            flush()
            size = 0
        held[key] = tensor.contiguous()
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards):
        part = f"-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        (folder / str(number)).rename(folder / _weights_name(variant, part))
        weight_map |= dict.fromkeys(keys, _weights_name(variant, part))
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        jsonfile.write(folder / _index_name(variant), index)


@contextmanager
def staged(folder: Path, variant: str | None = None) -> Iterator[Path]:
    """Gives a folder to fill, with the config last. Its files then replace those in ``folder``.

    No loader takes a folder that has no config, so the old one goes first and the new one last.
    """
    writable.check_folder(folder, "the checkpoint")
    staging = folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)  # what a killed save has left
    is_the_only_copy = False
    try:
        staging.mkdir(parents=True)
        yield staging
        new = sorted(staging.iterdir(), key=lambda path: path.name == _CONFIG)
        for path in new:
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        old = [_CONFIG, MODELOPT_CONFIG, _weights_name(variant), _index_name(variant)]
        is_the_only_copy = True
        for path in [*map(folder.joinpath, old), *folder.glob(_weights_name(variant, "-*-of-*"))]:
            path.unlink(missing_ok=True)
        for path in new:
            if (folder / path.name).is_dir():
                shutil.rmtree(folder / path.name)
            path.replace(folder / path.name)
        is_the_only_copy = False
    except (OSError, SafetensorError) as error:
        rest = f"; move the rest of it out of {staging}" if is_the_only_copy else ""
        raise ConfigError(f"{folder}: the checkpoint cannot be written: {error}{rest}") from None
    finally:
        if not is_the_only_copy:
            shutil.rmtree(staging, ignore_errors=True)
