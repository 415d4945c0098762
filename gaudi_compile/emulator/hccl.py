"""The ``hccl`` backend of ``torch.distributed``: gloo, on host copies of the tensors."""

import functools
import os
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gaudi_compile.compat.trees import tree_leaves, tree_map_only
from gaudi_compile.emulator import graphs

_COLLECTIVES = """allreduce_ allreduce_coalesced_ broadcast_ allgather_ _allgather_base_
allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_
reduce_scatter_tensor_coalesced_ alltoall_base_ scatter_ gather_ barrier"""

_libraries: list[torch.library.Library] = []  # a library's kernels last as long as it does


def register() -> None:
    if not (dist.is_available() and dist.is_gloo_available()):
        return
    dist.Backend.register_backend("hccl", _group, devices=["hpu", "cpu"])
    dist.Backend.default_device_backend_map.update(hpu="hccl", cpu="gloo")
    _libraries.append(torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # torch's own kernels are replaced on purpose
        for name in _COLLECTIVES.split():
            op = getattr(torch.ops.c10d, name).default
            _libraries[-1].impl(name, functools.partial(_collective, op), "PrivateUse1")


def _group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    # Libraries pick a card by this number, and each emulated process has only hpu:0.
    os.environ["LOCAL_RANK"] = "0"
    return dist.ProcessGroupGloo(store, rank, size, timeout)


@torch.compiler.disable  # on a card this is C++, which Dynamo does not trace
def _collective(op: Any, *args: Any, **kwargs: Any) -> Any:
    return graphs.run_collective(lambda: _on_host(op, *args, **kwargs))


def _on_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    originals: dict[torch.Tensor, torch.Tensor] = {}

    def to_host(tensor: torch.Tensor) -> torch.Tensor:
        copy = tensor.cpu()
        originals[copy] = tensor
        return copy

    result = op(*tree_map_only(torch.Tensor, to_host, args), **kwargs)
    dist.Work.unbox(tree_leaves(result)[-1]).wait()
    for copy, tensor in originals.items():
        tensor.copy_(copy)
    return tree_map_only(torch.Tensor, originals.__getitem__, result)
