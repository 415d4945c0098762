"""The backend's options, validated once."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from gaudi_compile import private_folders, writable
from gaudi_compile.errors import ConfigError
from gaudi_compile.quant.choice import VARIABLE, Choice
from gaudi_compile.quant.config import QuantConfig, load_config
from gaudi_compile.quant.observers import check_writable

# These tune Inductor's GPU code. They are accepted so that existing calls work, and change nothing.
TORCH_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
SOFTMAX_MODES = ("default", "fast", "fp32")
MAX_SIZE = 2**24
MAX_BUCKETS = 4096
CACHE_VARIABLE = "GAUDI_COMPILE_CACHE"
_VARIABLES = {
    "quant_config": VARIABLE,
    "dump_dir": "GAUDI_COMPILE_DUMP",
    "cache_dir": CACHE_VARIABLE,
}


@dataclass(frozen=True)
class Options:
    """Each field is described in docs/usage.md."""

    bucket_size: int | None = None
    buckets: tuple[int, ...] | None = None
    batch_buckets: tuple[int, ...] | None = None
    max_length: int | None = None
    quant_config: QuantConfig | None = None
    release_weights: bool = False
    hpu_graphs: bool | str | None = None
    max_graphs: int = 256
    regional: bool | None = None
    softmax_mode: str = "default"
    verify: bool = False
    strict: bool = False
    dump_dir: str | None = None
    decode_loop: bool = True
    cache_dir: str | None = None
    cache_size_mb: int = 4096

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None, mode: str | None = None) -> Options:
        """Check what was passed to ``torch.compile``; a ``None`` value means the default."""
        if mode is not None and mode not in TORCH_MODES:
            raise ConfigError(f"unknown mode {mode!r}; torch defines {', '.join(TORCH_MODES)}")
        if not isinstance(options, Mapping | None):
            raise ConfigError(f"options must be a dict, not {type(options).__name__}")
        names = [field.name for field in fields(cls)]
        given = {name: os.environ.get(variable) or None for name, variable in _VARIABLES.items()}
        given.update(
            item for item in (options or {}).items() if item[1] is not None or item[0] not in names
        )
        values: dict[str, Any] = {}
        for name, value in given.items():
            if name not in names:
                nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0)[0]
                raise ConfigError(f"unknown option {name!r}; did you mean {nearest!r}?")
            if value is not None:
                values[name] = _CHECKS[name](name, value)
        return cls(**values)

    def check_outputs(self) -> None:
        """Raise now if a dump or measurements could not be written later, or a cache be trusted."""
        if self.cache_dir:
            private_folders.prepare(Path(self.cache_dir), "cache_dir")
        if self.dump_dir:
            writable.check_folder(Path(self.dump_dir), "dump_dir")
        if self.quant_config and self.quant_config.mode == "measure":
            check_writable(self.quant_config)


def pinned(options: Mapping[str, Any] | None, mode: str | None = None) -> dict[str, Any]:
    """Checked options that hold what they read from files and from the environment.

    Dynamo shares graphs between backends whose options are equal, so all that a graph depends on
    must be among them.
    """
    parsed = Options.parse(options, mode)
    parsed.check_outputs()
    given = dict(options or {})
    is_decided = given.get("quant_config") is not None or os.environ.get(VARIABLE)
    given["quant_config"] = Choice(parsed.quant_config, follows_variable=not is_decided)
    return {**given, "dump_dir": parsed.dump_dir, "cache_dir": parsed.cache_dir}


def check_size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MAX_SIZE:
        raise ConfigError(f"{name} must be a whole number from 1 to {MAX_SIZE}, not {value!r}")
    return value


def check_sizes(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | range):
        raise ConfigError(f"{name} must be a list of sizes, not {value!r}")
    if not 1 <= len(value) <= MAX_BUCKETS:
        raise ConfigError(f"{name} must list 1 to {MAX_BUCKETS} sizes, not {len(value)}")
    return tuple(sorted({check_size(f"each of {name}", size) for size in value}))


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False, not {value!r}")
    return value


def _softmax_mode(name: str, value: Any) -> str:
    if not isinstance(value, str) or value.lower() not in SOFTMAX_MODES:
        raise ConfigError(f"{name} must be one of {', '.join(SOFTMAX_MODES)}, not {value!r}")
    return value.lower()


def _quant_config(name: str, value: Any) -> QuantConfig | None:
    config = value.config if isinstance(value, Choice) else value
    config = config if isinstance(config, QuantConfig | None) else load_config(config)
    return None if config is None or config.mode == "none" else config


def _hpu_graphs(name: str, value: Any) -> bool | str:
    if not isinstance(value, bool) and value != "decode":
        raise ConfigError(f'{name} must be True, False or "decode", not {value!r}')
    return value


def _folder(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigError(f"{name} must be the path of a folder, not {value!r}")
    return os.path.abspath(os.path.expanduser(value))


_CHECKS = {
    "quant_config": _quant_config,
    "release_weights": _flag,
    "hpu_graphs": _hpu_graphs,
    "max_graphs": check_size,
    "verify": _flag,
    "dump_dir": _folder,
    "bucket_size": check_size,
    "buckets": check_sizes,
    "batch_buckets": check_sizes,
    "max_length": check_size,
    "regional": _flag,
    "softmax_mode": _softmax_mode,
    "strict": _flag,
    "decode_loop": _flag,
    "cache_dir": _folder,
    "cache_size_mb": check_size,
}
