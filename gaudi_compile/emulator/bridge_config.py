"""Serves as ``habana_frameworks.torch.internal.bridge_config``, for the one flag that we set."""

import contextlib
from collections.abc import Iterator

_flags = {"PT_COMPILE_ONLY_MODE": False}


def get_pt_compile_only_mode() -> bool:
    return _flags["PT_COMPILE_ONLY_MODE"]


@contextlib.contextmanager
def env_setting(name: str, value: bool) -> Iterator[None]:
    before, _flags[name] = _flags[name], value
    try:
        yield
    finally:
        _flags[name] = before
