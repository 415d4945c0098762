"""Reads and writes checkpoints whose weights are packed, for the stock model classes."""

from gaudi_compile.quant.checkpoint.loading import from_pretrained

__all__ = ["from_pretrained"]
