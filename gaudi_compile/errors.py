"""What the package raises and warns."""

from collections.abc import Iterable


class GaudiCompileError(Exception):
    """Something that the user can put right; the message names the cause."""


class ConfigError(GaudiCompileError, ValueError):
    """A bad option, or a bad file that an option names."""


class Unmet(GaudiCompileError, ValueError):
    """A call's inputs fail a check that the compiled code makes of them."""


class GaudiCompileWarning(UserWarning):
    """The result is right, but something was not optimised."""


class StockStep(Exception):
    """The decode loop cannot take a step as one program; the message is the reason.

    Unless it ``is_lasting``, a later step of the same request may be taken.
    """

    def __init__(self, reason: str, is_lasting: bool = True) -> None:
        super().__init__(reason)
        self.is_lasting = is_lasting


class Unsupported(Exception):
    """A pass cannot handle this graph. Always caught, reported, and the graph run another way.

    ``steps`` are the places in Dynamo's graph of the nodes that are to blame, where they are known.
    A reason that ``is_lasting`` holds for every call of the graph.
    """

    def __init__(self, reason: str, steps: Iterable[int] = (), is_lasting: bool = True) -> None:
        super().__init__(reason)
        self.steps, self.is_lasting = tuple(steps), is_lasting


class NeedsEagerDraws(Unsupported):
    """This call must draw the random numbers that eager code draws, so it runs op by op."""
