"""What optimum-habana calls a module. Users' files have those names: transformers 4.55's."""

from __future__ import annotations

import re

# Our name, and theirs. They measure experts as their block.
_RENAMED = (
    (r"\.mlp\.(?=experts$|gate$|shared_)", ".block_sparse_moe."),
    (r"\.experts$", ""),
    (r"\.shared_experts\.", ".shared_expert."),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^model\.language_model\.", "model."),
    (r"^model\.(?=vision_|visual|multi_modal)", ""),
    (r"^lm_head$", "language_model.lm_head"),
    (r"^lm_head$", "embed_out"),
)
# A projection of an expert that is a module: its block, its number, and whether it is the last.
EXPERT_PART = re.compile(r"(.*\.experts)\.(\d{1,4})\.(?:gate_proj|up_proj|w1|w3|(down_proj|w2))")


def of(name: str) -> list[str]:
    """``name`` first."""
    names = {name: None}
    for ours, theirs in _RENAMED:
        names |= {re.sub(ours, theirs, known): None for known in names}
    return list(names)
