"""The emulator takes over a process's accelerator, so each ``--device`` is a run of its own.

A test that takes the ``device`` fixture runs on every device, one marked ``emulator`` only on the
emulator, and any other only in the ``cpu`` run.
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "emulator"], default="cpu")


def pytest_configure(config):
    if config.getoption("device") == "emulator":
        from gaudi_compile import emulator

        emulator.install("gaudi2")


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        if item.get_closest_marker("emulator"):
            return config.getoption("device") == "emulator"
        return "device" in item.fixturenames or config.getoption("device") == "cpu"

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.fixture
def device(request):
    return "cpu" if request.config.getoption("device") == "cpu" else "hpu"
