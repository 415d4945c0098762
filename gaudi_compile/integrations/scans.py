"""The stand-ins for transformers' scans. Each has the arguments of the function that it replaces.

What must not act on padding, such as a step's bias and softplus, stays outside the fused op.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_compile.integrations import scan_examples as examples
from gaudi_compile.integrations import stand_ins
from gaudi_compile.integrations.stand_ins import StandIn


def install() -> None:
    stand_ins.install(
        {
            "chunk_gated_delta_rule": [StandIn(chunked_delta_rule, examples.deltas)],
            "chunk_kda": [StandIn(chunked_delta_rule, examples.deltas_by_channel)],
            "fused_recurrent_gated_delta_rule": [StandIn(delta_rule, examples.deltas)],
            "fused_recurrent_kda": [StandIn(delta_rule, examples.deltas_by_channel)],
            "mamba_chunk_scan_combined": [StandIn(ssd_scan, examples.ssd_scans)],
            "selective_scan_fn": [StandIn(selective_scan, examples.selective_scans)],
            "selective_state_update": [
                StandIn(ssd_step, examples.ssd_steps, _decays_by_head),
                StandIn(selective_step, examples.selective_steps),
            ],
        }
    )


def _wide(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float()


def _unit(x: Tensor) -> Tensor:
    """The L2 norm, spelt as the RMSNorm for which Gaudi has a kernel."""
    width = x.shape[-1]
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6 / width) * width**-0.5


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor,
    initial_state: Tensor | None = None, output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False, **kwargs: object,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    q, k, group = query.float(), key.float(), value.shape[2] // key.shape[2]
    if use_qk_l2norm_in_kernel:
        q, k = _unit(q), _unit(k)
    if group > 1:
        q, k = q.repeat_interleave(group, 2), k.repeat_interleave(group, 2)
    gates = (g if g.ndim == 4 else g.unsqueeze(3)).float(), beta.unsqueeze(3).float()
    out, state = torch.ops.gaudi.delta_rule(
        q * q.shape[3] ** -0.5, k, value.float(), *gates, _wide(initial_state)
    )
    return out.to(query.dtype), state if output_final_state else None


def chunked_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, chunk_size: int = 64,
    initial_state: Tensor | None = None, output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False, **kwargs: object,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    settings = initial_state, output_final_state, use_qk_l2norm_in_kernel
    return delta_rule(query, key, value, g, beta, *settings)


def _step_size(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return (F.softplus(dt) if softplus else dt).float()


def _finished(out: Tensor, x: Tensor, skip: Tensor | None, gate: Tensor | None) -> Tensor:
    out = out if skip is None else out + x * skip
    return out if gate is None else out * F.silu(gate)


def ssd_scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int,
    D: Tensor | None = None, dt_bias: Tensor | None = None, initial_states: Tensor | None = None,
    dt_softplus: bool = False, dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False, **kwargs: object,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    x, dt = hidden_states.float(), _step_size(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    out, state = torch.ops.gaudi.ssd_scan(
        x, dt.unsqueeze(3), A.float().unsqueeze(1), B.float(), C.float(), _wide(initial_states)
    )
    out = _finished(out, x, None if D is None else D.unsqueeze(-1), None)
    return (out, state) if return_final_states else out


def ssd_step(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False,
    z: Tensor | None = None, **kwargs: object,
) -> Tensor:  # fmt: skip
    dt = _step_size(dt[..., :1], None if dt_bias is None else dt_bias[..., :1], dt_softplus)
    x, dt, b, c = (each.float().unsqueeze(1) for each in (hidden_states, dt, B, C))
    out, new = torch.ops.gaudi.ssd_scan(x, dt, A[:, :1, 0].float(), b, c, state.float())
    state.copy_(new)
    return _finished(out.squeeze(1), hidden_states, D, z).to(hidden_states.dtype)


def _decays_by_head(tensors: Mapping[str, Tensor]) -> bool:
    """The step could take a decay for each entry of the state. Models repeat one for each head."""
    repeated = {"A": 2, "dt": 1, "dt_bias": 1}
    return all(
        x.shape[-axis] == 1 or x.stride(-axis) == 0
        for name, x in tensors.items()
        for axis in range(1, repeated.get(name, 0) + 1)
    )


def selective_scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    z: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = False,
    return_last_state: bool = False, use_mambapy: bool = False,
    use_associative_scan: bool = False, **kwargs: object,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    x, dt = hidden_states.mT, _step_size(dt.mT, delta_bias, delta_softplus)
    out, state = torch.ops.gaudi.selective_scan(
        x.float(), dt, A.float(), B.mT.float(), C.mT.float(), None
    )
    out = _finished(out.to(x.dtype), x, D, None if z is None else z.mT).mT
    return (out, state) if return_last_state else out


def selective_step(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    D: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False,
    z: Tensor | None = None, **kwargs: object,
) -> Tensor:  # fmt: skip
    dt = _step_size(dt, dt_bias, dt_softplus)
    x, dt, b, c = (each.float().unsqueeze(1) for each in (hidden_states, dt, B, C))
    out, new = torch.ops.gaudi.selective_scan(x, dt, A.float(), b, c, state.float())
    state.copy_(new)
    return _finished(out.squeeze(1), hidden_states, D, z).to(hidden_states.dtype)
