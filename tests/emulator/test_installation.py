import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from gaudi_compile import emulator
from gaudi_compile.emulator import native

pytestmark = pytest.mark.emulator


def test_it_looks_like_intels_plugin():
    import habana_frameworks.torch as ht
    from habana_frameworks.torch.utils import experimental, internal
    from transformers.utils import is_torch_hpu_available

    assert is_torch_hpu_available()
    assert ht.hpu.get_device_name() == torch.hpu.get_device_name() == "GAUDI2"
    assert experimental._get_device_type() == experimental.synDeviceType.synDeviceGaudi2
    assert not internal.is_lazy()


def test_transformers_turns_other_backends_into_hpu_backend():
    with emulator.count() as counts:
        torch.compile(lambda x: x + 1, backend="inductor")(torch.ones(1, device="hpu"))
    assert counts.recipes_run == 1


def test_only_the_same_install_can_be_repeated():
    emulator.install("gaudi2")
    with pytest.raises(RuntimeError, match="already installed with chip='gaudi2'"):
        emulator.install("gaudi3")
    with pytest.raises(ValueError, match="choose from gaudi2, gaudi3"):
        emulator.install("gaudi1")


def test_hpu_graphs_need_lazy_mode():
    with pytest.raises(RuntimeError, match="only in lazy mode"):
        torch.hpu.HPUGraph().capture_begin()


def test_it_refuses_to_install_beside_intels_software(tmp_path):
    (tmp_path / "habana_frameworks").mkdir()
    (tmp_path / "habana_frameworks" / "__init__.py").touch()
    script = (
        f"import sys; from gaudi_compile import emulator; sys.path.append({str(tmp_path)!r});"
        "emulator.install()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "does not run beside it" in result.stderr


def test_lazy_mode_on_gaudi3_after_transformers_found_no_device():
    script = Path(__file__).with_name("lazy_mode.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets a shell script as the compiler, with an empty cache. ``$out`` is the file to write."""
    monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path))
    monkeypatch.setenv("CXX", os.fspath(tmp_path / "cxx"))

    def write(body):
        (tmp_path / "cxx").write_text(f"#!/bin/sh\nfor out; do :; done\n{body}\n")
        (tmp_path / "cxx").chmod(0o755)

    return write


def test_a_missing_compiler_is_named(compiler):
    with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler"):
        native.build()


def test_a_killed_build_leaves_nothing_to_load(compiler):
    compiler('echo half > "$out"; kill -9 $$')
    with pytest.raises(RuntimeError, match="could not build"):
        native.build()
    compiler('echo whole > "$out"')
    assert native.build().read_text() == "whole\n"


def test_concurrent_builds_compile_once(compiler, tmp_path):
    compiler(f'echo ran >> "{tmp_path}/log"; sleep 0.2; echo whole > "$out"')
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: native.build().read_text(), range(3))) == ["whole\n"] * 3
    assert (tmp_path / "log").read_text() == "ran\n"
