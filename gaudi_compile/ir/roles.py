"""What each input and output of a graph is to the call that runs it.

A role is plain data. The runtime finds a tensor for each input by its role, and hands each output
on by its role. ``quant/roles.py`` adds those of fp8.
"""

from __future__ import annotations

from dataclasses import dataclass

from gaudi_compile.ir.spec import Spec


@dataclass(frozen=True)
class Role:
    @property
    def is_weight(self) -> bool:
        """Whether the tensor is used where it lies, with its own strides and no padding."""
        return False


@dataclass(frozen=True)
class Argument(Role):
    """One of the call's arguments. The graph's constants count as arguments after the last."""

    index: int

    @property
    def argument(self) -> int:
        """Under the name that roles which are made from an argument give it."""
        return self.index


@dataclass(frozen=True)
class Weight(Argument):
    @property
    def is_weight(self) -> bool:
        return True


@dataclass(frozen=True)
class Activation(Argument):
    """An argument that is only read. It is made contiguous, and padded to its bucket."""


@dataclass(frozen=True)
class CrossCache(Activation):
    """Keys or values that a step attends to and does not add to. It reads them in their slab."""


@dataclass(frozen=True)
class State(Argument):
    """An argument that the graph writes to."""

    is_parameter: bool = False

    @property
    def is_weight(self) -> bool:
        return self.is_parameter


@dataclass(frozen=True)
class Recurrent(State):
    """A state of a recurrent layer. It lives in a slab, padded to the batch's bucket."""


@dataclass(frozen=True)
class TrueSizes(Role):
    """A padded graph's last input: the unpadded sizes that the graph uses as values."""


@dataclass(frozen=True)
class LoopSlab(Role):
    """A tensor of the decode loop's own, which stays in place from step to step."""

    name: str


@dataclass(frozen=True)
class Returned(Role):
    """An output that the caller gets.

    ``order`` lists its axes by falling stride, if it was not contiguous in the user's code.
    """

    number: int
    order: tuple[int, ...] | None = None
    is_state: bool = False  # later calls take it as a `Recurrent`


@dataclass(frozen=True)
class Slab(Role):
    """The preallocated storage of one KV cache. The caller gets a view of it, as ``returned``."""

    number: int  # its place among the graph's caches
    like: Spec
    past: Role | None  # the input that holds the cache's rows so far
    returned: Returned


@dataclass(frozen=True)
class Written(Role):
    """An output that is the new value of an input, until ``write_back`` stores it there."""

    target: Role  # a State or a Slab


@dataclass(frozen=True)
class Cotangent(Role):
    """An input that is the gradient of the result of this number."""

    number: int


@dataclass(frozen=True)
class GradientOf(Role):
    """An output that is the gradient of the argument at this index."""

    index: int


@dataclass(frozen=True)
class Saved(Role):
    """What a forward program leaves for its backward program. It stays padded."""

    number: int


IN_SLABS = (Slab, Recurrent, CrossCache)  # the inputs that stay in place from step to step
