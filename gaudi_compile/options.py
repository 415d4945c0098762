"""The backend's options, validated once."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from gaudi_compile.errors import ConfigError

# These tune Inductor's GPU code. They are accepted so that existing calls work, and change nothing.
TORCH_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
SOFTMAX_MODES = ("default", "fast", "fp32")
MAX_SIZE = 2**24
MAX_BUCKETS = 4096


@dataclass(frozen=True)
class Options:
    """Each field is described in docs/usage.md."""

    bucket_size: int | None = None
    buckets: tuple[int, ...] | None = None
    batch_buckets: tuple[int, ...] | None = None
    max_length: int | None = None
    regional: bool | None = None
    softmax_mode: str = "default"
    strict: bool = False

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None, mode: str | None = None) -> Options:
        """Check what was passed to ``torch.compile``; a ``None`` value means the default."""
        if mode is not None and mode not in TORCH_MODES:
            raise ConfigError(f"unknown mode {mode!r}; torch defines {', '.join(TORCH_MODES)}")
        if not isinstance(options, Mapping | None):
            raise ConfigError(f"options must be a dict, not {type(options).__name__}")
        names = [field.name for field in fields(cls)]
        values = {}
        for name, value in (options or {}).items():
            if name not in names:
                nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0)[0]
                raise ConfigError(f"unknown option {name!r}; did you mean {nearest!r}?")
            if value is not None:
                values[name] = _CHECKS[name](name, value)
        return cls(**values)


def _size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MAX_SIZE:
        raise ConfigError(f"{name} must be a whole number from 1 to {MAX_SIZE}, not {value!r}")
    return value


def _sizes(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | range):
        raise ConfigError(f"{name} must be a list of sizes, not {value!r}")
    if not 1 <= len(value) <= MAX_BUCKETS:
        raise ConfigError(f"{name} must list 1 to {MAX_BUCKETS} sizes, not {len(value)}")
    return tuple(sorted({_size(f"each of {name}", size) for size in value}))


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False, not {value!r}")
    return value


def _softmax_mode(name: str, value: Any) -> str:
    if not isinstance(value, str) or value.lower() not in SOFTMAX_MODES:
        raise ConfigError(f"{name} must be one of {', '.join(SOFTMAX_MODES)}, not {value!r}")
    return value.lower()


_CHECKS = {
    "bucket_size": _size,
    "buckets": _sizes,
    "batch_buckets": _sizes,
    "max_length": _size,
    "regional": _flag,
    "softmax_mode": _softmax_mode,
    "strict": _flag,
}
