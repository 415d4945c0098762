"""Applies a config's allowlist and blocklist to the modules of a model."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from gaudi_compile.quant import old_names
from gaudi_compile.quant.config import ModuleList, QuantConfig, check_patterns

FUSED_ATTENTION = "fused_scaled_dot_product_attention"
# The submodules that optimum-habana adds to an attention block, and their classes. Stock models
# have none of them, but users' configs and measurement files name them.
ATTENTION_PARTS = {
    FUSED_ATTENTION: "ModuleFusedSDPA",
    "matmul_qk": "Matmul",
    "matmul_av": "Matmul",
    "k_cache": "KVCache",
    "v_cache": "KVCache",
}
# What optimum-habana calls a block of experts; users' lists name these.
_EXPERT_TYPES = ("MixtralSparseMoeBlock", "GaudiMixtralSparseMoeBlock", "GaudiDeepseekV3MoE")


def plain_name(name: str) -> str:
    """A dotted module name without the levels that ``torch.compile`` adds."""
    if "_orig_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def part_name(block: str, part: str) -> str:
    """The name that a part of the attention block at ``block`` has in users' files."""
    return f"{block}.{part}" if block else part


@dataclass(frozen=True)
class Decision:
    """True if the module is selected; otherwise ``reason`` is a sentence for the report."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


class Selector:
    """Answers for one module at a time, and remembers which entries have matched."""

    def __init__(self, config: QuantConfig) -> None:
        self._config = config
        self._lists = {"allowlist": config.allowlist, "blocklist": config.blocklist}
        self._patterns = {
            name: re.compile(name) for name in (*config.allowlist.names, *config.blocklist.names)
        }
        self._matched: set[str] = set()

    def expect(self, modules: Iterable[str]) -> None:
        """Raise if a pattern would hang on one of these modules, or on a part of it."""
        names = sorted(set(map(plain_name, modules)))
        parts = [part_name(name, part) for name in names for part in ATTENTION_PARTS]
        check_patterns(self._config, (*names, *parts))

    def module(self, name: str, types: str | Iterable[str] = ()) -> Decision:
        """Decide for the module at ``name``, whose class goes by any of ``types``."""
        types = (types,) if isinstance(types, str) else tuple(types)
        return self._decide(name, self._blocked(name, types), self._allowed(name, types))

    def experts(self, name: str, kind: str) -> Decision:
        types, names = (kind, *_EXPERT_TYPES), old_names.of(plain_name(name))
        blocked = [entry for each in names for entry in self._blocked(each, types)]
        return self._decide(name, blocked, any([self._allowed(each, types) for each in names]))

    def part(self, block: str, part: str) -> Decision:
        """Decide for one of ``ATTENTION_PARTS``, such as ``k_cache``, of an attention block."""
        return self.module(part_name(block, part), ATTENTION_PARTS[part])

    def attention(self, block: str) -> Decision:
        """Decide for the fused attention of a block, which does both of its matmuls.

        Blocking either matmul blocks it, and an allowlist must name it or both matmuls.
        """
        parts = [
            (part_name(block, part), (ATTENTION_PARTS[part],))
            for part in (FUSED_ATTENTION, "matmul_qk", "matmul_av")
        ]
        blocked = [entry for part in parts for entry in self._blocked(*part)]
        fused, scores, values = (self._allowed(*part) for part in parts)
        return self._decide(parts[0][0], blocked, fused or (scores and values))

    def unmatched(self) -> list[str]:
        """The entries that no module asked about so far has matched: "blocklist name 'x'"."""
        entries = [
            _label(which, kind, entry)
            for which, listed in self._lists.items()
            for kind, values in (("name", listed.names), ("type", listed.types))
            for entry in values
        ]
        return [entry for entry in entries if entry not in self._matched]

    @staticmethod
    def _decide(name: str, blocked: list[str], allowed: bool) -> Decision:
        if blocked:
            return Decision(f"The {blocked[0]} matches it.")
        if not allowed:
            return Decision(f"No entry of the allowlist matches {plain_name(name)!r} or its type.")
        return Decision()

    def _blocked(self, name: str, types: tuple[str, ...]) -> list[str]:
        return self._matches("blocklist", name, types)

    def _allowed(self, name: str, types: tuple[str, ...]) -> bool:
        return not self._lists["allowlist"] or bool(self._matches("allowlist", name, types))

    def _matches(self, which: str, name: str, types: tuple[str, ...]) -> list[str]:
        listed: ModuleList = self._lists[which]
        name = plain_name(name)
        found = [_label(which, "name", n) for n in listed.names if self._patterns[n].search(name)]
        found += [_label(which, "type", t) for t in listed.types if t in types]
        self._matched.update(found)
        return found


def _label(which: str, kind: str, entry: str) -> str:
    return f"{which} {kind} '{entry}'"
