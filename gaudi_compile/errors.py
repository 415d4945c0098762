"""What the package raises and warns."""


class GaudiCompileError(Exception):
    """Something that the user can put right; the message names the cause."""


class ConfigError(GaudiCompileError, ValueError):
    """A bad option, or a bad file that an option names."""


class GaudiCompileWarning(UserWarning):
    """The result is right, but something was not optimised."""


class Unsupported(Exception):
    """A pass cannot handle this graph. Always caught, reported, and the graph run another way."""
