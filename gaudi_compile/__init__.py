"""A ``torch.compile`` backend for Intel Gaudi. The names in ``__all__`` are its public API."""

from gaudi_compile.compat import hooks as _hooks

_hooks.install()
