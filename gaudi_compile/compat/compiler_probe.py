"""Starts Inductor's search for the CPU's vector instructions early, beside Dynamo's first trace.

It builds and loads a small library for each kind, in other processes, which takes seconds.
"""

from __future__ import annotations

import functools
import threading
from contextlib import suppress


@functools.cache
def _search() -> threading.Thread | None:
    try:  # the thread must find its modules imported
        from torch._inductor import codecache, cpp_builder, cpu_vec_isa  # noqa: F401

        search = cpu_vec_isa.valid_vec_isa_list
    except (AttributeError, ImportError):  # Inductor then searches by itself, later
        return None

    def run() -> None:
        with suppress(OSError, RuntimeError):  # which Inductor's own search will raise again
            search()

    thread = threading.Thread(target=run, name="gaudi_compile probe", daemon=True)
    thread.start()
    return thread


def start() -> None:
    _search()


def wait() -> None:
    if thread := _search():
        thread.join()
