"""The patterns, which recognise fused ops in a graph. Matching only reads the graph.

docs/patterns.md says how to add one.
"""

from gaudi_compile.patterns import attention, kv_append, moe, rms_norm, rope, short_conv
from gaudi_compile.patterns.base import Pattern

# Attention comes before the cache, so that a `cat` it has absorbed is not taken for one.
PATTERNS = (
    Pattern("rms_norm", rms_norm.match),
    Pattern("rope", rope.match),
    Pattern("attention", attention.match),
    Pattern("kv_append", kv_append.match),
    Pattern("moe", moe.match),
    Pattern("short_conv", short_conv.match),
)
