"""Keeps torch 2.11 from crashing after a thread that compiled has ended.

With no GPU, the first trace registers a stand-in CUDA device guard for the whole process, and the
tracing thread owns it. Once that thread ends, the next trace reads freed memory. So the main
thread registers it first. torch 2.13 has the fix (pytorch/pytorch#178950).
"""

from __future__ import annotations

import threading

import torch
from torch.torch_version import TorchVersion


def install() -> None:
    is_fixed = TorchVersion(torch.__version__) >= "2.13"
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not is_fixed and on_main_thread and not torch.cuda.device_count():
        torch._C._ensureCUDADeviceGuardSet()
