"""The decorator fuses attention that you wrote yourself, whatever it is called."""

import torch
from torch import Tensor

import gaudi_compile


def my_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention with a soft cap on the scores. All are [batch, heads, length, width]."""
    scores = q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5
    scores = 30 * torch.tanh(scores / 30)
    position = torch.arange(q.shape[2], device=q.device)
    scores = scores.masked_fill(position[:, None] < position, -torch.inf)
    return scores.softmax(-1) @ v


@gaudi_compile.compile(bucket_size=64)
def fused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return my_attention(q, k, v)


def main() -> None:
    with gaudi_compile.record() as report:
        for length in (20, 50, 64, 100):  # four lengths, two buckets
            q, k, v = (torch.randn(2, 8, length, 32) for _ in range(3))
            torch.testing.assert_close(fused_attention(q, k, v), my_attention(q, k, v))
    print(report)


if __name__ == "__main__":
    main()
