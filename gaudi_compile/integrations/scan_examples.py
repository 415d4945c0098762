"""Calls on which a stand-in must agree with transformers' scan: one bare, one with all options."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from gaudi_compile.integrations.stand_ins import Arguments
from gaudi_compile.ops.examples import Numbers

_WIDE = torch.float32


def deltas(draw: Numbers, by_channel: bool = False) -> Iterator[Arguments]:
    """Some keys are so short that the norm's epsilon shows."""
    for length, is_full in ((1, False), (70, True)):
        heads = 2 if is_full and not by_channel else 4
        q, k = (draw(2, length, heads, 8, spread=1e-3 if is_full else 0.3) for _ in range(2))
        yield {
            "query": q,
            "key": k,
            "value": draw(2, length, 4, 5),
            "g": -draw(2, length, 4, *[8] * by_channel, dtype=_WIDE).abs() / 20,
            "beta": draw(2, length, 4).sigmoid(),
            "initial_state": draw(2, 4, 8, 5, dtype=_WIDE) if is_full else None,
            "output_final_state": is_full,
            "use_qk_l2norm_in_kernel": is_full,
        }


def deltas_by_channel(draw: Numbers) -> Iterator[Arguments]:
    return deltas(draw, by_channel=True)


def ssd_scans(draw: Numbers) -> Iterator[Arguments]:
    bare = {"hidden_states": draw(2, 11, 4, 5), "dt": draw(2, 11, 4) / 4, "chunk_size": 4}
    bare |= {"A": -draw(4, dtype=_WIDE).abs(), "B": draw(2, 11, 2, 6), "C": draw(2, 11, 2, 6)}
    yield bare
    yield bare | {
        "D": draw(4), "dt_bias": draw(4), "initial_states": draw(2, 4, 5, 6, dtype=_WIDE),
        "dt_softplus": True, "dt_limit": (0.5, 1.0), "return_final_states": True,
    }  # fmt: skip


def ssd_steps(draw: Numbers) -> Iterator[Arguments]:
    bare = {"state": draw(2, 4, 5, 6, dtype=_WIDE), "hidden_states": draw(2, 4, 5)}
    bare |= {"dt": draw(2, 4, 1).expand(2, 4, 5), "B": draw(2, 2, 6), "C": draw(2, 2, 6)}
    bare["A"] = -draw(4, 1, 1, dtype=_WIDE).abs().expand(4, 5, 6)
    yield bare
    options = {"D": draw(4, 5), "dt_bias": draw(4, 1).expand(4, 5), "z": draw(2, 4, 5)}
    yield {**bare, **options, "dt_softplus": True}


def selective_scans(draw: Numbers) -> Iterator[Arguments]:
    bare = {"hidden_states": draw(2, 5, 19), "dt": draw(2, 5, 19).abs() / 4}
    bare |= {"A": -draw(5, 6, dtype=_WIDE).abs(), "B": draw(2, 6, 19), "C": draw(2, 6, 19)}
    yield bare
    options = {"D": draw(5, dtype=_WIDE), "z": draw(2, 5, 19), "delta_bias": draw(5, dtype=_WIDE)}
    yield {**bare, **options, "delta_softplus": True, "return_last_state": True}


def selective_steps(draw: Numbers) -> Iterator[Arguments]:
    bare = {"state": draw(2, 5, 6, dtype=_WIDE), "hidden_states": draw(2, 5), "dt": draw(2, 5)}
    bare |= {"A": -draw(5, 6, dtype=_WIDE).abs(), "B": draw(2, 6), "C": draw(2, 6)}
    yield bare
    yield {**bare, "D": draw(5), "dt_bias": draw(5), "z": draw(2, 5), "dt_softplus": True}
