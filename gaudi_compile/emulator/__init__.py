"""An ``hpu:0`` device for machines with no card, which enforces Intel's published API.

It shows that calls are well formed and computes their results on the CPU. It says nothing of speed.
"""

from gaudi_compile.emulator.counting import count
from gaudi_compile.emulator.installation import install

__all__ = ["count", "install"]
