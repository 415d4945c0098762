"""The fp8 settings of one call of ``torch.compile``, in a form that Dynamo can compare."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

from gaudi_compile.errors import ConfigError
from gaudi_compile.quant.config import QuantConfig, load_config
from gaudi_compile.quant.settings import measurements_of

VARIABLE = "QUANT_CONFIG"
NO_FP8 = {"mode": "NONE"}  # whatever the variable says


class Choice:
    """Equal to another only if both give the same graphs: same config, same measurements.

    What is not known yet is read when the model is first called, and then kept, so that all of its
    graphs agree. That is the measurements, and the variable if no config was given.
    """

    def __init__(self, given: QuantConfig | None, follows_variable: bool) -> None:
        self._follows_variable = follows_variable
        self._given = given and replace(given)  # a copy has read no measurements

    @functools.cached_property
    def config(self) -> QuantConfig | None:
        path = self._follows_variable and os.environ.get(VARIABLE)
        return load_config(path) if path else self._given

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Choice):
            return NotImplemented
        try:
            return self.config == other.config and self._digest == other._digest
        except ConfigError:  # the graph that is traced next raises it, where the user sees it
            return False

    @functools.cached_property
    def _digest(self) -> bytes | None:
        measured = self.config and measurements_of(self.config)
        return measured.digest() if measured else None
