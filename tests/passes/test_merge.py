import torch.nn.functional as F
from torch.nn import Parameter

from helpers import check_function, randn


def test_only_stored_matrices_that_share_an_input_are_merged(device, rewritten):
    def function(x, a, b, c, bias):
        shared = [F.linear(x, a), F.linear(x, b, bias), x @ c]
        return *shared, F.linear(x, a * 2), F.linear(x + 1, a), F.linear(x, bias)

    weights = [Parameter(randn(*size, device=device)) for size in [(4, 8), (8, 8), (8, 3), (8,)]]
    assert check_function(function, randn(3, 5, 8, device=device), *weights)["bucketed"]
    (merged,) = rewritten("projections")
    assert [bias is not None for bias in merged["biases"]] == [False, True, False]
    assert len(rewritten("linear")) == 3
