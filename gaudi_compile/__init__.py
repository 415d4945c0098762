"""A ``torch.compile`` backend for Intel Gaudi. The names in ``__all__`` are its public API."""

from gaudi_compile.api import compile
from gaudi_compile.compat import hooks as _hooks
from gaudi_compile.errors import ConfigError, GaudiCompileError, GaudiCompileWarning
from gaudi_compile.report import record

__all__ = ["ConfigError", "GaudiCompileError", "GaudiCompileWarning", "compile", "record"]

_hooks.install()
