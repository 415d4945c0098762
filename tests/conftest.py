"""The emulator takes over a process's accelerator, so each ``--device`` is a run of its own.

A test that takes the ``device`` fixture runs on every device, one marked ``emulator`` only on the
emulator, one marked ``lazy`` only on the emulator in lazy mode, and any other only in the ``cpu``
run. ``--device hpu`` runs the device tests on a real card.
"""

import gc

import pytest
import torch

from gaudi_compile.caches import CACHES
from gaudi_compile.quant import observers

import instruments


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "emulator", "lazy", "hpu"], default="cpu")
    parser.addoption("--chip", choices=["gaudi2", "gaudi3"], default="gaudi2")
    parser.addoption("--release", choices=["1.24.1", "1.24.2"], default="1.24.1")


def pytest_configure(config):
    device = config.getoption("device")
    if device in ("emulator", "lazy"):
        from gaudi_compile import emulator

        emulator.install(config.getoption("chip"), device == "lazy", config.getoption("release"))
    elif device == "hpu" and not (hasattr(torch, "hpu") and torch.hpu.is_available()):
        raise pytest.UsageError("--device hpu needs a Gaudi card and Intel's software")


def pytest_collection_finish():
    import zoo
    from helpers import has_transformers

    if not has_transformers("5.27"):  # 5.9's stock router raises on the zoo's setting
        zoo._CONFIGS["deepseek_v2"]["topk_method"] = "greedy"
    gc.freeze()  # tracing makes many objects, and full collections would take much of the time
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        device = config.getoption("device")
        for marker in ("emulator", "lazy"):
            if item.get_closest_marker(marker):
                return device == marker
        return device == "cpu" or (device != "lazy" and "device" in item.fixturenames)

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("not_on"):
        if mark.args[0] == item.config.getoption("device"):
            pytest.skip(mark.kwargs["reason"])


@pytest.fixture
def device(request):
    return "cpu" if request.config.getoption("device") == "cpu" else "hpu"


@pytest.fixture(autouse=True)
def fresh_compiler(request, monkeypatch):
    """Each test starts with no graphs and no measurements. Only ``codegen`` tests generate code."""
    monkeypatch.setitem(CACHES.cleared, "self-checks", lambda: None)  # they are slow to repeat
    torch.compiler.reset()
    CACHES.clear()  # torch resets only the backends that have compiled something
    instruments.check_each_pass(monkeypatch.setattr)
    if "codegen" not in request.keywords:
        instruments.plain_cpu(monkeypatch.setattr)
    torch.manual_seed(0)
    yield
    observers.discard_measurements()


@pytest.fixture
def poison(monkeypatch):
    """Padding is filled with NaN and huge integers after every op."""
    instruments.poison_padding(monkeypatch.setattr)


@pytest.fixture
def gradients_fall_back(monkeypatch):
    """A graph that needs gradients is taken for one with collectives, which we hand on."""
    monkeypatch.setattr("gaudi_compile.runtime.graph.talks", lambda node: True)
