"""What the host does for a decode step that feeds itself: it draws noise and fetches tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

# A run that also takes the call's values of the plan's symbols.
SizedRun = Callable[[list[Tensor], Sequence[int]], list[Tensor]]


class Driver:
    """For a device whose work is over when a call returns."""

    lead = 0  # the steps to launch before the last one's result is read
    setting_dtype = torch.float64  # of a temperature and the like, which is a Python float

    def repeated(self, run: SizedRun) -> SizedRun:
        """For a run that returns nothing, and will be given the same tensors each time."""
        return run

    def compiling_only(self) -> AbstractContextManager[None]:
        """In the block a program may be built and not run, so that its results are garbage."""
        return nullcontext()

    def draw(self, noise: Tensor) -> Callable[[], None]:
        """These are the very draws of ``torch.multinomial``, so a seed gives the stock tokens.

        The function takes them back, unless another thread has drawn since.
        """
        before = torch.get_rng_state()
        noise.exponential_()
        after = torch.get_rng_state()

        def take_back() -> None:
            if torch.equal(after, torch.get_rng_state()):
                torch.set_rng_state(before)

        return take_back

    def as_exponential(self, noise: Tensor) -> Tensor:
        """Traced into the step."""
        return noise

    def fetch(self, status: Tensor) -> Callable[[], list[list[int]]]:
        """Start to copy a matrix to the host. The function waits for that and nothing later."""
        rows = status.tolist()
        return lambda: rows
