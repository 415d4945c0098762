"""For the tests of ``cache_dir``."""

import torch

from gaudi_compile.caches import CACHES


def restart():
    torch.compiler.reset()
    CACHES.clear()


def outcomes(report):
    found = {}
    for entry in report.to_dict()["cache"]["entries"]:
        found.setdefault(entry["kind"], []).append(entry["outcome"])
    return found


def reasons(report, outcome):
    entries = report.to_dict()["cache"]["entries"]
    return [entry["reason"] for entry in entries if entry["outcome"] == outcome]
