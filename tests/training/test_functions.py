"""Gradients of plain functions: each op's, where they stop, and what autograd lets a user do."""

import pytest
import torch
import torch.nn.functional as F
from stored import outcomes, restart
from torch.utils.checkpoint import checkpoint
from trainees import check_gradients, gradients

import gaudi_compile
from gaudi_compile import GaudiCompileWarning, emulator
from gaudi_compile.targets.hpu import self_check

from helpers import assert_close, randn, sample, watching

pytestmark = pytest.mark.filterwarnings("ignore:.*gets no Gaudi kernel")


def trained(*sizes, device="cpu"):
    return randn(*sizes, device=device).requires_grad_()


def weight(*sizes, device="cpu"):
    return torch.nn.Parameter(randn(*sizes, device=device))


def under_no_grad(x, w):
    with torch.no_grad():
        scale = (x @ w).abs().mean(1, keepdim=True)
        scale += 1
    return x * scale + w[0], scale


def idle_cast(x, w):
    with torch.no_grad():
        same = x.float()
        doubled = same * 2
    return (same * x + doubled) @ w


def complex_under_no_grad(x, w):
    z = torch.complex(x, x @ w)
    with torch.no_grad():
        size = z.abs()
    return (z / size).real


def classes(x):
    return x.detach().argmin(-1).flatten()


# Of x [3, 11, 8] and w [8, 8].
FUNCTIONS = {
    "broadcasts": lambda x, w: (x * w[0] + w[1]) / (x.square().sum(1, keepdim=True) + w[2].exp()),
    "a root of a sum": lambda x, w: x.square().sum(-1, keepdim=True).sqrt() * w[0],
    "reductions": lambda x, w: ((x @ w).mean((0, 1)), x.amax(1), x.var(1), x.logsumexp(1)),
    "a softmax over the length": lambda x, w: ((x @ w).softmax(1), x.log_softmax(1), x.cumsum(1)),
    "products over the length": lambda x, w: x.mT @ (x @ w),
    "slices": lambda x, w: (x[:, 1:] - x[:, :-1] @ w, x[:, -1], x[:, ::2, 2:5], x[..., 3:] * 2),
    "joins": lambda x, w: torch.cat([x @ w, x.flip(1), x.roll(2, 1)], 1),
    "merged axes": lambda x, w: (x.flatten(0, 1) @ w, x.transpose(0, 1).reshape(-1, 4) * 2),
    "norms": lambda x, w: (F.layer_norm(x, (8,), w[0], w[1]), F.normalize(x, dim=1)),
    "a convolution": lambda x, w: F.conv1d(x.mT, w.reshape(2, 8, 4), w[0, :2], padding=2),
    "indices": lambda x, w: (F.embedding(x.argmax(-1), w, 1), x.gather(1, x.argsort(1)[:, :2])),
    "the largest": lambda x, w: (x @ w).topk(3).values * x.max(1).values[:, None, :3],
    "writes": lambda x, w: (x @ w).index_fill_(2, x.new_ones(1).long(), 0.5).mul_(x).relu_(),
    "a mean loss": lambda x, w: F.cross_entropy((x @ w).flatten(0, 1), classes(x), ignore_index=2),
    "smoothing": lambda x, w: F.cross_entropy(x.flatten(0, 1), classes(x), label_smoothing=0.1),
    "a squared loss": lambda x, w: F.mse_loss(x @ w, x),
    "detach": lambda x, w: (x * (x @ w).detach() + (x.round() - x).detach(), x.detach() * 2),
    "data": lambda x, w: x * (x @ w).data,
    "no_grad": under_no_grad,
    "a cast that does nothing": idle_cast,
    "complex numbers": complex_under_no_grad,
    "a norm with no epsilon": lambda x, w: F.layer_norm(x, (8,), w[0], None, 0.0),
    "a result that is an input": lambda x, w: (x, x[:, 1], w.sum(), x + w[0], x + w[0]),
    "a checkpoint": lambda x, w: checkpoint(lambda y: (y @ w).tanh() @ w, x, use_reentrant=False),
}  # fmt: skip


@pytest.mark.parametrize("name", sample(FUNCTIONS, cpu=FUNCTIONS, emulator=["norms", "indices"]))
def test_padding_reaches_no_gradient(name, device, poison):
    x, w = trained(3, 11, 8, device=device), weight(8, 8, device=device)
    graph = check_gradients(FUNCTIONS[name], x, w)
    assert graph["bucketed"] and not graph["refusals"], graph


def heads(*counts, device):
    return [trained(3, count, 11, 8, device=device) for count in counts]


def test_attention_is_fused_both_ways(device, poison):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    mask = randn(3, 1, 11, 11, device=device)
    graph = check_gradients(attend, *heads(4, 2, 2, device=device), mask)
    assert graph["rewrites"] == {"attention": 1, "attention_backward": 1}

    with watching(device) as counts:  # a bias that is learned
        graph = check_gradients(attend, *heads(4, 2, 2, device=device), mask.requires_grad_())
    assert graph["rewrites"] == {"attention": 1}
    if counts:
        assert not counts.fused["sdpa_recomp_bwd"]
        assert "learned bias" in graph["without_kernel"][0]["reason"]


def test_scores_that_are_replaced_get_no_gradient(device, poison):
    def attend(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, -1e30).softmax(-1) @ v

    hidden = randn(3, 1, 11, 11, device=device) > 0.5
    hidden[:, :, 4] = True
    graph = check_gradients(attend, *heads(2, 2, 2, device=device), hidden)
    assert graph["rewrites"]["attention_backward"] == 1


@pytest.mark.parametrize("tables_learn", [False, True])
def test_rotary_tables_that_are_learned_take_plain_ops(tables_learn, device, poison):
    def rotate(x, cos, sin):
        return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin

    tables = [randn(3, 1, 11, 8, device=device).requires_grad_(tables_learn) for _ in "cs"]
    graph = check_gradients(rotate, *heads(2, device=device), *tables)
    assert graph["rewrites"] == {"rope": 1} | ({} if tables_learn else {"rope_backward": 1})


def test_dropout_has_one_mask_both_ways_and_a_new_one_at_each_call(device):
    def twice(x):
        return checkpoint(lambda y: F.dropout(y, 0.25) * y, x, use_reentrant=False), F.dropout(
            x, 0.25
        )

    ours, x = gaudi_compile.compile(twice, strict=True), trained(3, 50, 64, device=device)
    with watching(device) as counts:
        (first, second), (again, _) = ours(x), ours(x)
    assert not (counts and counts.left_recipe)
    kept = first != 0
    assert_close(torch.autograd.grad(first.sum(), x)[0], 2 * x * kept / 0.75, 1e-5)
    assert abs(kept.float().mean() - 0.75) < 0.02
    for other in (second != 0, again != 0, kept.roll(1, 1), kept.roll(1, 2)):
        assert abs((kept == other).float().mean() - 0.625) < 0.02
    seeded = [(torch.manual_seed(3), ours(x)[1])[1] for _ in range(2)]
    assert torch.equal(*seeded)


@pytest.mark.parametrize("is_spelt_out", [False, True])
def test_dropout_in_attention(is_spelt_out, device, poison):
    def attend(q, k, v):
        if is_spelt_out:
            return F.dropout((q @ k.mT / 4).softmax(-1), 0.3) @ v
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, scale=0.25)

    def function(q, k, v):
        return checkpoint(attend, q, k, v, use_reentrant=False)

    q, k = heads(2, 2, device=device)
    v = torch.eye(11, 16).expand(3, 2, 11, 16).contiguous().to(device).requires_grad_()
    with gaudi_compile.record() as report:
        (shown,), _, ours = gradients(gaudi_compile.compile(function), q, k, v)
    gain = (shown[..., :11] != 0) / 0.7  # the values show the weights
    assert abs(gain.mean() - 1) < 0.1
    stock = gradients(lambda q, k, v: ((q @ k.mT / 4).softmax(-1) * gain) @ v, q, k, v)
    assert_close((shown, ours), (stock[0][0], stock[2]), 1e-4)
    (graph,) = report.to_dict()["graphs"]
    assert graph["rewrites"]["attention_backward"] == 1 and not graph["without_kernel"]


@pytest.mark.emulator
def test_a_frozen_weight_gets_no_work():
    from gaudi_compile.emulator import backend

    def products(*trains):
        torch.compiler.reset()
        x, layers = randn(3, 11, 8, device="hpu"), [weight(8, 8, device="hpu") for _ in trains]
        for w, is_trained in zip(layers, trains, strict=True):
            w.requires_grad_(is_trained)
        loss = gaudi_compile.compile(lambda x, a, b, c: (x @ a @ b @ c).sum())(x, *layers)
        seen = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backend, "compile_recipe", lambda m: seen.append(m.code.count("mm.")))
            loss.backward()
        return sum(seen)

    assert [products(True, True, True), products(False, True, False)] == [5, 2]


@pytest.mark.emulator
def test_the_loss_widens_a_part_of_the_logits_at_a_time(monkeypatch):
    from gaudi_compile.emulator import backend

    widest = []

    def note(module):
        values = [node.meta.get("val") for node in module.graph.nodes]
        widest.extend(x.numel() for x in values if getattr(x, "dtype", None) == torch.float32)

    def loss(logits, labels):
        return F.cross_entropy(logits.float().view(-1, 2**16), labels.view(-1))

    monkeypatch.setattr(backend, "compile_recipe", note)
    logits = randn(2, 32, 2**16, device="hpu", dtype=torch.bfloat16).requires_grad_()
    check_gradients(loss, logits, torch.randint(2**16, (2, 32)).to("hpu"))
    assert max(widest) == logits.numel() // 8


@pytest.mark.codegen
def test_a_label_out_of_range_raises():
    ours = gaudi_compile.compile(lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten()))
    with pytest.raises(IndexError):
        ours(trained(2, 5, 8), torch.full((2, 5), 8))


def test_each_result_can_be_differentiated_alone_and_twice():
    def function(x, w):
        return x.sin() * 2, (x @ w).square().sum()

    x, w = trained(3, 11, 8), weight(8, 8)
    results = gaudi_compile.compile(function)(x, w)
    for ours, stock in [*zip(results, function(x, w), strict=True)] * 2:
        found, wanted = (
            torch.autograd.grad(y.sum(), (x, w), retain_graph=True, allow_unused=True)
            for y in (ours, stock)
        )
        assert_close(found, wanted)
    results[1].backward()
    with pytest.raises(RuntimeError, match="second time"):
        results[1].backward()


def test_a_result_may_be_written_to_and_a_weight_may_not():
    x, w = trained(4, 32, 8), weight(8, 8)
    ours = gaudi_compile.compile(lambda x, w: (y := x @ w, y.square().sum()))
    y, loss = ours(x, w)
    y.zero_()
    assert_close(torch.autograd.grad(loss, w), torch.autograd.grad((x @ w).square().sum(), w))
    _, loss = ours(x, w)
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_derivative_raises():
    x = trained(3, 5, 4)
    (slope,) = torch.autograd.grad(
        gaudi_compile.compile(lambda x: x.sin().sum())(x), x, create_graph=True
    )
    assert_close(slope, x.cos())
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(slope.sum() + x.sum(), x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_compiled_call(reentrant):
    def function(x, w):
        return F.layer_norm(x @ w, (8,)).tanh()

    x, w, found = trained(3, 11, 8), weight(8, 8), []
    for each in (gaudi_compile.compile(function), function):
        checkpoint(each, x, w, use_reentrant=reentrant).square().sum().backward()
        found.append((x.grad, w.grad))
        x.grad = w.grad = None
    assert_close(*found)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, dy):
        return -dy


@torch.compiler.allow_in_graph
def opaque(x):
    return Reversed.apply(x)


def unseen_write(x, w):
    y = x @ w
    y.detach().mul_(2)
    return y * x


def hooked(x, w):
    y = x @ w
    y.register_hook(lambda gradient: gradient * -3)
    return y * 5


def inferred(x, w):
    with torch.inference_mode():
        shift = x * 2
    return shift + x @ w


COUNTS = torch.zeros(8)
ODD = {
    "higher-order op": lambda x, w: Reversed.apply(x @ w) * x,
    "a backward pass of its own": lambda x, w: opaque(x @ w) * x,
    "autograd does not see it": unseen_write,
    "writes to an input": lambda x, w: (COUNTS.add_(1), (x @ w).sin())[1],
    "scale_grad_by_freq": lambda x, w: x * F.embedding(x.argmax(-1), w, scale_grad_by_freq=True),
    "a tensor hook": hooked,
    "inference_mode": inferred,
    "bernoulli": lambda x, w: x @ w * x.new_empty(len(x), 1, 1).bernoulli_(0.5),
    "no padding rule": lambda x, w: (x @ w).kthvalue(2, 1).values * w[0],
    "no backward that we know": lambda x, w: F.dropout1d(x @ w, 0.5) * w[0],
}


@pytest.mark.parametrize("reason", sample(ODD, cpu=ODD, emulator=["a tensor hook"]))
def test_what_we_cannot_differentiate_is_left_to_autograd(reason, device):
    if device != "cpu" and reason == "writes to an input":
        pytest.skip("the tensor is on the host")
    ours, said = gaudi_compile.compile(ODD[reason]), reason
    if reason == "a tensor hook" and torch.__version__ < "2.12":  # whose Dynamo makes it a Function
        said = "autograd_function_apply"
    for length in (11, 13):
        x, w = trained(3, length, 8, device=device), weight(8, 8, device=device)
        with (
            gaudi_compile.record() as report,
            pytest.warns(GaudiCompileWarning) if length == 11 else torch.enable_grad(),
        ):
            found = (torch.manual_seed(1), gradients(ours, x, w))[1]
        assert length != 11 or said in str(report.to_dict()["graphs"][0]["refusals"])
        assert_close(found, (torch.manual_seed(1), gradients(ODD[reason], x, w))[1])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:.*dropout")
def test_a_checkpoint_around_the_compiled_call_finds_its_dropout_masks_again(reentrant):
    ours, x = gaudi_compile.compile(lambda x: F.dropout(x * 3, 0.5)), trained(3, 11, 8)
    for _ in range(2):
        x.grad, y = None, checkpoint(ours, x, use_reentrant=reentrant)
        y.sum().backward()
        assert_close(x.grad, 6.0 * (y != 0))


@pytest.mark.parametrize("option", ["verify", "dump_dir", "cache_dir"])
def test_with_the_tools(option, device, tmp_path, monkeypatch):
    def function(q, k, v):
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return F.layer_norm(attended * q.detach(), (8,))

    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "")
    for _ in range(1 + (option == "cache_dir")):
        restart()
        with gaudi_compile.record() as report:
            given = {option: option == "verify" or tmp_path}
            graph = check_gradients(function, *heads(2, 2, 2, device=device), **given)
    assert graph["rewrites"]["attention_backward"] == 1
    assert option != "dump_dir" or (tmp_path / "index.html").exists()
    assert option != "cache_dir" or {*outcomes(report)["trace"], *outcomes(report)["plan"]} == {
        "hit"
    }


@pytest.mark.emulator
def test_a_backward_kernel_that_is_wrong_is_given_up_with_its_forward_kernel(monkeypatch):
    monkeypatch.setattr(self_check, "results", {})
    right = emulator.ops.KERNELS["sdpa_recomp_bwd"]
    wrong = right._replace(run=lambda call: tuple(x * 2 for x in right.run(call)))
    monkeypatch.setitem(emulator.ops.KERNELS, "sdpa_recomp_bwd", wrong)
    with pytest.warns(GaudiCompileWarning, match="sdpa_recomp_bwd.*disagrees"):
        graph = check_gradients(
            lambda *qkv: F.scaled_dot_product_attention(*qkv), *heads(2, 2, 2, device="hpu")
        )
    assert graph["kernels"] == {}


def test_equal_dropouts_have_masks_of_their_own(device):
    def function(x):
        plain = F.dropout(x, 0.5), F.dropout(x, 0.5)
        return plain, [F.scaled_dot_product_attention(x, x, x, dropout_p=0.5) for _ in range(2)]

    for first, second in gaudi_compile.compile(function, strict=True)(*heads(2, device=device)):
        assert not torch.equal(first, second)
