"""The C++ kernels against plain PyTorch, and the loader that builds them."""

import itertools
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import gaudi_compile
from gaudi_compile.targets.cpu import kernels
from gaudi_compile.targets.cpu.kernels import build

from helpers import opt_in

F32, BF16, FP8 = torch.float32, torch.bfloat16, torch.float8_e4m3fn
INF, NAN = float("inf"), float("nan")
ops = torch.ops.gaudi_cpu
cases = pytest.mark.parametrize
pytestmark = pytest.mark.codegen


@pytest.fixture(autouse=True)
def loaded() -> None:
    kernels.load()
    torch.manual_seed(0)


def rand(*shape: int, dtype: torch.dtype = F32, transposed: bool = False) -> Tensor:
    """A random view whose rows are separated by NaN, which shows up any stray read."""
    if transposed:
        return rand(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    return F.pad(torch.randn(shape), (0, 3), value=NAN).to(dtype)[..., : shape[-1]]


def check(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    assert actual.dtype == dtype and actual.is_contiguous()
    size = expected.abs().max().item() if expected.numel() else 0
    rtol = 2**-8 if dtype == BF16 else 0
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=1e-5 * size)


def affine(y: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    return y * (1 if scale is None else scale) + (0 if bias is None else bias)


def check_linear(x: Tensor, weights: list[Tensor], biases: list[Any], scales: list[Any]) -> None:
    parts = zip(weights, scales, biases, strict=True)
    expected = torch.cat([affine(x.double() @ w.double().T, s, b) for w, s, b in parts], -1)
    check(ops.linear(x, weights, biases, scales), expected, x.dtype)


@cases("transposed", [False, True])
@cases("stored", [F32, BF16, FP8])
@cases("dtype", [F32, BF16])
def test_linear(dtype: torch.dtype, stored: torch.dtype, transposed: bool) -> None:
    sizes = [(m, 85) for m in range(19)] + [(1, 0), (20, 0), (2, 1), (3, 576), (31, 1601), (700, 9)]
    for m, k in sizes:
        weights = [rand(n, k, dtype=stored, transposed=transposed) for n in (131, 1, 0, 70)]
        biases = [rand(131, dtype=dtype), None, None, rand(140)[::2]]
        check_linear(rand(m, k, dtype=dtype), weights, biases, [rand(131), None, None, rand(1)[0]])


@cases("x_shape", [(40,), (2, 3, 40), (3, 9, 40), (2, 0, 40)])
def test_linear_mixed_wide_weights(x_shape: tuple[int, ...]) -> None:
    x = rand(*x_shape, transposed=len(x_shape) > 1)
    weights = [torch.randn(4500, 40).to(BF16), torch.randn(40, 4500).T, rand(5, 40, dtype=FP8)]
    check_linear(x, weights, [None] * 3, [None] * 3)


@cases("transposed", [False, True])
@cases("rows", [1, 20])
def test_linear_widens_every_finite_fp8_code(rows: int, transposed: bool) -> None:
    codes = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num(0)
    weight = codes.diag().to(FP8)
    out = ops.linear(torch.ones(rows, 256), [weight.T if transposed else weight], [None], [None])
    assert torch.equal(out, codes.expand(rows, -1))


def test_linear_rounds_like_torch() -> None:
    values = torch.cat([1 + torch.arange(64) / 512, torch.tensor([INF, -INF, NAN, 3.4e38])])
    out = ops.linear(torch.ones(1, dtype=BF16), [values[:, None]], [None], [None])
    torch.testing.assert_close(out, values.to(BF16), rtol=0, atol=0, equal_nan=True)


def check_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    actual = ops.attention(q, k, v, mask, 0.2, causal, softcap, sinks)
    k, v = (t.double().nan_to_num(0).repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q.double() @ k.mT * 0.2
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -INF) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).triu(1).bool(), -INF)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(*q.shape[:3], 1)], -1)
    check(actual, scores.softmax(-1).nan_to_num(0)[..., : k.shape[2]] @ v, q.dtype)


def qkv(*sizes: int, dtype: torch.dtype = F32, stored: torch.dtype = F32) -> list[Tensor]:
    b, h, kv_heads, queries, keys, d, dv = sizes
    q = rand(b, queries, h, d, dtype=dtype).transpose(1, 2)
    k = rand(b, keys, kv_heads, d, dtype=stored).transpose(1, 2)
    return [q, k, rand(b, kv_heads, keys, dv, dtype=stored)]


@cases(("dtype", "stored"), [(F32, F32), (BF16, BF16), (F32, FP8), (BF16, FP8)])
@cases(
    "sizes",
    [
        (1, 9, 3, 1, 900, 64, 64),
        (1, 16, 1, 1, 861, 72, 130),
        (1, 200, 1, 2, 5, 8, 8),
        (2, 4, 2, 3, 37, 5, 7),
        (1, 6, 2, 150, 150, 32, 19),
        (1, 1, 1, 210, 140, 17, 64),
        (0, 2, 1, 3, 4, 8, 8),
        (1, 2, 1, 0, 4, 8, 8),
        (1, 2, 1, 3, 0, 8, 8),
        (1, 2, 1, 3, 4, 0, 8),
    ],
)
def test_attention(sizes: tuple[int, ...], dtype: torch.dtype, stored: torch.dtype) -> None:
    q, k, v = qkv(*sizes, dtype=dtype, stored=stored)
    check_attention(q, k, v)
    check_attention(q, k, v, causal=True, softcap=30.0)
    check_attention(q, k, v, softcap=1.5, sinks=rand(sizes[1], dtype=dtype))
    check_attention(*(t.mT.contiguous().mT for t in (q, k, v)))


def as_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bool:
        return visible
    return torch.randn(visible.shape).masked_fill(~visible, -INF).to(dtype)


@cases("queries", [1, 21])
@cases("dtype", [torch.bool, F32, BF16])
def test_attention_broadcasts_masks(dtype: torch.dtype, queries: int) -> None:
    q, k, v = qkv(3, 2, 1, queries, 150, 24, 24)
    full = (3, 2, queries, 150)
    for shape in itertools.product(*((1, size) for size in full)):
        mask = as_mask(torch.rand(shape) < 0.6, dtype)
        check_attention(q, k, v, mask)
        check_attention(q, k, v, mask.expand(full), causal=True, sinks=rand(2))
    check_attention(q, k, v, mask.mT.contiguous().mT)


@cases("queries", [1, 4, 100])
@cases("dtype", [torch.bool, F32, BF16])
def test_attention_never_reads_hidden_ends(dtype: torch.dtype, queries: int) -> None:
    q, k, v = qkv(3, 3, 1, queries, 400, 32, 32)
    keys, last = torch.arange(400), torch.tensor([333, 99, -1]).view(3, 1, 1, 1)
    last = last - torch.arange(queries).flip(0)[:, None]
    window = (keys <= last) & (keys > last - 150)
    for t in (k, v):
        t.masked_fill_(~window.any(2)[..., None], NAN)
    check_attention(q, k, v, as_mask(window, dtype))
    check_attention(q[1:2], k[1:2], v[1:2], causal=True)


@cases("dtype", [F32, BF16])
def test_attention_treats_finfo_min_as_finite(dtype: torch.dtype) -> None:
    mask = torch.full((1, 1, 3, 300), torch.finfo(dtype).min, dtype=dtype)
    mask[..., 1, 200:] = mask[..., 2, :9] = 0
    check_attention(*qkv(1, 2, 1, 3, 300, 16, 16), mask)


def test_attention_propagates_visible_nan() -> None:
    q, k, v = qkv(1, 2, 1, 1, 300, 64, 64)
    q[0, 0, 0, 0] = NAN
    out = ops.attention(q, k, v, None, 1.0, False, None, None)
    assert out[0, 0].isnan().all() and out[0, 1].isfinite().all()


ACTIVATIONS = {
    "silu": lambda g, u: F.silu(g) * u,
    "gelu": lambda g, u: F.gelu(g) * u,
    "gelu_tanh": lambda g, u: F.gelu(g, approximate="tanh") * u,
    "relu": lambda g, u: g.relu() * u,
    "relu2": lambda g, u: g.relu() ** 2 * u,
    "clamped_swiglu": lambda g, u: (u.clamp(-2, 2) + 1) * F.silu(1.7 * g.clamp(max=2)) / 1.7,
}


def moe_arguments(
    t: int, h: int, i: int, dtype: torch.dtype = F32, stored: torch.dtype = F32, flip: bool = False
) -> dict[str, Any]:
    return {
        "x": rand(t, h, dtype=dtype, transposed=flip),
        "ids": torch.randint(-1, 5, (3, t)).T,
        "weights": rand(t, 3, dtype=dtype),
        "gate_up": rand(4, 2 * i, h, dtype=stored, transposed=flip),
        "down": rand(4, h, i, dtype=stored, transposed=flip),
        "gate_up_bias": rand(4, 2 * i, dtype=dtype),
        "down_bias": rand(4, h, dtype=dtype),
        "activation": "silu",
        "interleaved": False,
        "alpha": 1.7,
        "limit": 2.0,
        "gate_up_scale": rand(4, 2 * i) / 8,
        "down_scale": rand(4, 1).expand(4, h),
    }


def check_moe(a: dict[str, Any]) -> None:
    def project(name: str, expert: int, x: Tensor) -> Tensor:
        scale, bias = (
            t if t is None else t[expert] for t in (a[f"{name}_scale"], a[f"{name}_bias"])
        )
        return affine(x @ a[name][expert].double().T, scale, bias)

    expected = torch.zeros(a["x"].shape, dtype=torch.float64)
    for expert in range(len(a["down"])):
        token, slot = torch.where(a["ids"] == expert)
        z = project("gate_up", expert, a["x"][token].double())
        gate, up = (z[:, ::2], z[:, 1::2]) if a["interleaved"] else z.tensor_split(2, -1)
        y = project("down", expert, ACTIVATIONS[a["activation"]](gate, up))
        expected.index_add_(0, token, y * a["weights"][token, slot, None])
    check(ops.moe(**a), expected, a["x"].dtype)
    assert torch.equal(ops.moe(**a), ops.moe(**a))


@cases("transposed", [False, True])
@cases("stored", [F32, BF16, FP8])
@cases("dtype", [F32, BF16])
def test_moe(dtype: torch.dtype, stored: torch.dtype, transposed: bool) -> None:
    plain = dict.fromkeys(["gate_up_bias", "down_bias", "gate_up_scale", "down_scale"])
    for sizes in [(1, 1100, 21), (7, 67, 300), (50, 131, 33), (1300, 9, 5), (0, 8, 8), (2, 8, 0)]:
        arguments = moe_arguments(*sizes, dtype, stored, transposed)
        check_moe(arguments | plain)
        check_moe(arguments | {"interleaved": True})


@cases("activation", ACTIVATIONS)
def test_moe_activations(activation: str) -> None:
    check_moe(moe_arguments(9, 70, 45) | {"activation": activation})


def test_moe_ignores_unchosen_experts_and_padding() -> None:
    a = moe_arguments(2, 16, 8) | {"ids": torch.tensor([[0, 3, 4], [-1, 2**40, -(2**40)]])}
    a["gate_up"][1:3] = a["down"][1:3] = a["x"][1] = a["weights"][1] = NAN
    check_moe(a)
    assert not ops.moe(**a | {"ids": torch.full((2, 3), 4)}).any()


@cases("threads", [1, 3, 7])
def test_any_thread_count(threads: int) -> None:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for rows in (2, 100):
            weights = [rand(150, 90), rand(333, 90, transposed=True)]
            check_linear(rand(rows, 90), weights, [None] * 2, [None] * 2)
            check_attention(*qkv(1, 4, 2, rows, 300, 32, 32), sinks=rand(4))
            check_moe(moe_arguments(rows, 200, 300))
    finally:
        torch.set_num_threads(before)


def valid_arguments(op: str) -> dict[str, Any]:
    if op == "linear":
        return {"x": rand(2, 8), "weights": [rand(4, 8)], "biases": [rand(4)], "scales": [None]}
    if op == "moe":
        return moe_arguments(2, 8, 4)
    options = {"mask": None, "scale": 1.0, "causal": True, "softcap": None, "sinks": None}
    return dict(zip("qkv", qkv(1, 4, 2, 3, 5, 8, 6), strict=True)) | options


@cases("op", ["linear", "attention", "moe"])
def test_opcheck(op: str) -> None:
    torch.library.opcheck(getattr(ops, op).default, tuple(valid_arguments(op).values()))


@cases(
    ("op", "change", "message"),
    [
        ("linear", {"x": rand(2, 8).half()}, "x must be float32 or bfloat16"),
        ("linear", {"x": torch.tensor(1.0)}, "at least one axis"),
        ("linear", {"weights": [], "biases": [], "scales": []}, "at least one weight"),
        ("linear", {"weights": [rand(4, 7)]}, "weight must have shape"),
        ("linear", {"weights": [rand(4, 8).half()]}, "weight must be float32"),
        ("linear", {"weights": [rand(4, 16)[:, ::2]]}, "row-contiguous"),
        ("linear", {"biases": []}, "same length"),
        ("linear", {"biases": [rand(5)]}, "bias must have shape"),
        ("linear", {"scales": [rand(3)]}, "scale must have shape"),
        ("linear", {"scales": [rand(4, dtype=BF16)]}, "scale must be float32"),
        ("attention", {"q": rand(4, 3, 8)}, "4-D"),
        ("attention", {"q": rand(1, 3, 3, 8)}, "not a multiple"),
        ("attention", {"k": rand(1, 2, 5, 8, dtype=FP8)}, "must both"),
        ("attention", {"k": rand(1, 2, 5, 7)}, "k must have shape"),
        ("attention", {"v": rand(1, 2, 4, 6)}, "v must have shape"),
        ("attention", {"mask": rand(3, 5)}, "mask must be 4-D"),
        ("attention", {"mask": rand(1, 1, 3, 4)}, "broadcast"),
        ("attention", {"mask": torch.ones(1, 1, 3, 5).long()}, "not bool"),
        ("attention", {"softcap": 0.0}, "positive"),
        ("attention", {"sinks": rand(2)}, "sinks must have shape"),
        ("moe", {"activation": "tanh"}, "unknown activation"),
        ("moe", {"ids": torch.zeros(2, 3).int()}, "int64"),
        ("moe", {"ids": torch.zeros(1, 3).long()}, "ids must have shape"),
        ("moe", {"weights": rand(2, 2)}, "weights must have shape"),
        ("moe", {"gate_up": rand(4, 7, 8)}, "gate_up must have shape"),
        ("moe", {"down": rand(4, 7, 4)}, "down must have shape"),
        ("moe", {"down_bias": rand(8)}, "bias must have shape"),
        ("moe", {"down_scale": rand(4, 1)}, "scale must have shape"),
    ],
)
def test_bad_arguments(op: str, change: dict[str, Any], message: str) -> None:
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, op)(**valid_arguments(op) | change)


def test_argmax_takes_the_first_of_equal_values_and_nan_before_all() -> None:
    def choose(x: Tensor) -> list[Tensor]:
        return [x.argmax(-1), x.bfloat16().argmax(1, keepdim=True), x.argmax(0)]

    x = torch.randn(5, 100)
    x[0, [7, 60]], x[1, [3, 40, 90]], x[2], x[3] = 9.0, torch.tensor([INF, NAN, NAN]), -INF, 0.0
    with torch.no_grad():
        ours = gaudi_compile.compile(choose)(x)
    assert ours[0][:4].tolist() == [7, 40, 0, 0]
    torch.testing.assert_close(ours, choose(x), atol=0, rtol=0)


@opt_in
def test_portable_build() -> None:
    """To check the AVX2 build on a wider machine, run the tests with ATEN_CPU_CAPABILITY=avx2."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX512", "AVX2"):
        pytest.skip("the portable build is this machine's own")
    files = [__file__, str(Path(__file__).with_name("test_cpu_kernels_fp8.py"))]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k"]
    command.append("test_linear or test_attention or test_moe")
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def use_compiler(script: str, folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Stand a shell script in for the compiler, with an empty cache. $out is the file to write."""
    path = folder / "compiler.sh"
    path.write_text(f'[ "$1" = --version ] && exit 0\nfor out; do :; done\n{script}\n')
    monkeypatch.setenv("CXX", shlex.join(["sh", str(path)]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))


def test_build_errors_name_the_cause(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    use_compiler("echo out of cheese >&2; exit 1", tmp_path, monkeypatch)
    with pytest.raises(kernels.BuildError, match="out of cheese"):
        build.library()
    assert not list((tmp_path / "gaudi_compile").iterdir())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "compiler.sh"))
    with pytest.raises(kernels.BuildError, match="writable folder"):
        build.library()
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(kernels.BuildError, match=r"no C\+\+ compiler.*absent"):
        build.library()


def test_two_builds_at_once(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    # Each build waits for the other to begin, then links by copying the real library.
    real = build.library()
    wait = f'touch "{tmp_path}/began-$(basename "${{out%/*}}")"; for _ in $(seq 600); do'
    wait += f' [ $(ls "{tmp_path}" | grep -c began) = 2 ] && break; sleep 0.1; done'
    link = f'if [ "$1" = -shared ]; then cp "{real}" "$out"; fi'
    use_compiler(f"{wait}\n{link}", tmp_path, monkeypatch)
    cache = tmp_path / "gaudi_compile"
    for name in ("partial-old", "partial-recent"):
        (cache / name).mkdir(parents=True)
        (cache / name / "kernels.so").write_bytes(b"\x7fELF")
    os.utime(cache / "partial-old", (0, 0))
    with ThreadPoolExecutor(2) as pool:
        built = list(pool.map(lambda _: build.library().read_bytes(), range(2)))
    assert built == [real.read_bytes()] * 2 and len(list(tmp_path.glob("began-*"))) == 2
    assert {path.name for path in cache.iterdir()} == {build.library().name, "partial-recent"}
