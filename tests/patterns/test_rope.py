import pytest
import torch

from gaudi_compile.ir.nodes import specs

from helpers import check_function, randn, reasons


def inputs(device):
    return randn(1, 2, 5, 8, device=device), randn(1, 1, 5, 4, device=device)


def halves(x, angle):
    first, second = x.chunk(2, -1)
    angle = torch.cat([angle, angle], -1)
    return x * angle.cos() + torch.cat([-second, first], -1) * angle.sin()


def backwards(x, angle):
    angle = torch.cat([angle, angle], -1)
    return x * angle.cos() + torch.cat([x[..., 4:], -x[..., :4]], -1) * angle.sin()


def pairs(x, angle):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    angle = angle.repeat_interleave(2, -1)
    return turned * angle.sin() + angle.cos() * x


def partial(x, angle):
    return torch.cat([halves(x[..., :4], angle[..., :2]), x[..., 4:]], -1)


def parts(x1, x2, angle):
    cos, sin = angle.cos(), angle.sin()
    return [x1 * cos - x2 * sin, x2 * cos + x1 * sin]


def unbound(x, angle, axis):
    """As diffusers has it, for neighbours and for halves."""
    first, second = x.reshape(*x.shape[:-1], *((-1, 2) if axis == -1 else (2, -1))).unbind(axis)
    turned = (
        torch.stack([-second, first], -1).flatten(3)
        if axis == -1
        else torch.cat([-second, first], -1)
    )
    angle = angle.repeat(1, 1, 1, 2)
    return (x.double() * angle.cos() + turned.double() * angle.sin()).float()


def written(x, angle):
    out = torch.empty_like(x)
    out[..., 0::2], out[..., 1::2] = parts(*x.unflatten(-1, (-1, 2)).unbind(-1), angle)
    return out


def by_matrix(x, angle, is_summed):
    matrix = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos() / 2], -1)
    matrix, x = matrix.unflatten(-1, (2, 2)), x.reshape(*x.shape[:-1], -1, 1, 2)
    out = (
        (matrix * x).sum(-1)
        if is_summed
        else matrix[..., 0] * x[..., 0] + matrix[..., 1] * x[..., 1]
    )
    return out.flatten(3)


def complex_product(x, table):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * table).flatten(3)


@pytest.mark.parametrize(
    ("is_pairs", "function"),
    [
        (False, halves),
        (False, backwards),
        (True, pairs),
        (False, partial),
        (True, lambda x, a: unbound(x, a, -1)),
        (False, lambda x, a: unbound(x, a, -2)),
        (True, written),
        (True, lambda x, a: by_matrix(x, a, False)),
        (True, lambda x, a: by_matrix(x, a, True)),
        (False, lambda x, a: torch.cat(parts(*x.chunk(2, -1), a), -1)),
        (True, lambda x, a: torch.stack(parts(x[..., ::2], x[..., 1::2], a), -1).flatten(3)),
        (True, lambda x, a: complex_product(x, torch.polar(torch.ones_like(a), a) * 1.5)),
        (True, lambda x, a: complex_product(x, torch.complex(a.cos(), a.sin()).conj())),
    ],
)
def test_spellings(device, rewritten, is_pairs, function):
    graph = check_function(function, *inputs(device))
    assert (graph["rewrites"], graph["refusals"], graph["bucketed"]) == ({"rope": 1}, [], True)
    assert [call["pairs"] for call in rewritten("rope")] == [is_pairs]
    assert not any(spec.dtype.is_complex for n in rewritten.graph.nodes for spec in specs(n))


@pytest.mark.parametrize("leading", [(5,), (2, 3, 2, 5)])
def test_any_rank(device, leading):
    def turn(x, cos, sin):
        return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin

    tables = (randn(5, 8, device=device) for _ in range(2))
    assert check_function(turn, randn(*leading, 8, device=device), *tables)["rewrites"] == {
        "rope": 1
    }


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("is not (-second", lambda x, t: x * t + torch.cat([-x[..., :4], x[..., 4:]], -1) * t),
        ("different tensors", lambda x, t: t * t + torch.cat([-x[..., 4:], x[..., :4]], -1) * t),
        (
            "two halves of one",
            lambda x, t: x * t + torch.cat([-x[..., 4:], x[..., :4].sin()], -1) * t,
        ),
        ("do not span", lambda x, t: x * 0.5 + torch.cat([-x[..., 4:], x[..., :4]], -1) * t),
    ],
)
def test_look_alikes_are_refused(device, reason, function):
    graph = check_function(function, *(randn(1, n, 5, 8, device=device) for n in (2, 1)))
    (found,) = reasons(graph, "rope")
    assert reason in found
    assert graph["rewrites"] == {}
