"""The caches on disk hit when nothing has changed, and miss when something has.

Intel's recipe cache and Inductor's are keyed by the graph that they are handed.
"""

import shutil

import pytest
import torch

from gaudi_compile.targets.cpu.kernels import build

from helpers import opt_in, run_python

HANDED_OVER = """
    import hashlib, torch
    from gaudi_compile import emulator
    emulator.install({chip!r})
    from gaudi_compile.compat import backends
    from helpers import batch, compiled, generate, one_layer

    digest, hand_over = hashlib.sha256(), backends.hpu_backend

    def noting(module, specs, options):
        digest.update(repr((module.code, specs, options)).encode())
        return hand_over(module, specs, options)

    backends.hpu_backend = noting
    generate(compiled(one_layer("hpu", "mixtral"), **{options!r}), batch([6, 3], "hpu"), 2)
    print(digest.hexdigest())
"""


@opt_in
@pytest.mark.emulator
def test_programs_are_the_same_from_run_to_run_and_differ_by_setting():
    def digest(hash_seed, chip="gaudi2", bucket_size=16):
        config = {"mode": "QUANTIZE", "scale_method": "unit_scale"}
        options = {"bucket_size": bucket_size, "quant_config": config}
        return run_python(HANDED_OVER.format(chip=chip, options=options), PYTHONHASHSEED=hash_seed)

    first = digest("1")
    assert digest("2") == first
    assert digest("1", bucket_size=8) != first != digest("1", chip="gaudi3")


def test_the_kernel_library_is_named_after_its_sources_flags_and_torch(tmp_path, monkeypatch):
    def name(*flags):
        return build._fingerprint(build._compiler(), list(flags))

    shutil.copytree(build._SOURCES, tmp_path / "kernels")
    names = [name(), name("-mavx2")]
    monkeypatch.setattr(build, "_SOURCES", tmp_path / "kernels")
    assert name() == names[0]
    (tmp_path / "kernels/simd.h").write_text("// another release")
    names.append(name())
    monkeypatch.setattr(torch, "__version__", "0.0")
    assert len({*names, name()}) == 4
