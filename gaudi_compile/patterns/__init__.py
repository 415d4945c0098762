"""The patterns, which recognise fused ops in a graph. Matching only reads the graph.

docs/patterns.md says how to add one.
"""

import functools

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

# A cache that is trained through is an ordinary tensor.
_IN_TRAINING = {"attention": functools.partial(attention.match, may_drop=True)}
TRAINING_PATTERNS = tuple(
    Pattern(each.name, _IN_TRAINING.get(each.name, each.match))
    for each in PATTERNS
    if each.name != "kv_append"
)
