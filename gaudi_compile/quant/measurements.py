"""Measurement files, in the JSON layout and under the names that Intel Neural Compressor uses.

INC's ``.npz`` twin of each file is a pickle, and is neither read nor written. A file may hold up
to 64 MiB, 3 million values and 200,000 modules.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gaudi_compile.compat.tracing import rare_collections
from gaudi_compile.distributed.rank import Rank, current_rank
from gaudi_compile.errors import ConfigError
from gaudi_compile.ir.facts import dotted
from gaudi_compile.quant import jsonfile, old_names
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.fingerprints import Fingerprint
from gaudi_compile.quant.jsonfile import show
from gaudi_compile.quant.selection import FUSED_ATTENTION, part_name, plain_name
from gaudi_compile.report.events import warn_once

MAX_BYTES = 64 << 20
MAX_MODULES = 200_000
MAX_NAME_LENGTH = 1_000
FORMAT_VERSION = 1
VERSION_KEY = "GaudiCompileFormat"  # beside "Nodes", where INC reads only the keys that it knows
WEIGHTS_KEY = "GaudiCompileWeights"  # optional: the fingerprints of the weights, by module
_PEAK_TOLERANCE = 0.01  # more than rounding to bfloat16
_FLOAT32_MAX = torch.finfo(torch.float32).max
_ADVICE = "measure this model first, with mode = MEASURE and the same dump_stats_path"


@dataclass(frozen=True)
class Node:
    """The largest magnitudes that one module has seen."""

    inputs: tuple[float, ...] = ()
    outputs: tuple[float, ...] = ()
    params: Mapping[str, float] = field(default_factory=dict)


class AttentionRanges(NamedTuple):
    query: float
    key: float
    value: float
    probabilities: float


@dataclass(frozen=True)
class Measurements:
    nodes: Mapping[str, Node]
    source: str = field(compare=False)  # for messages
    weights: Mapping[str, Sequence[Fingerprint]] = field(default_factory=dict)
    is_shared: bool = False  # by several ranks, so it describes no one rank's weights
    # Our files with no fingerprints name a module from where its trace began, which is not the top
    # of the model under an adapter or after a graph break. And they have no encoder or tower.
    has_relative_names: bool = False

    def digest(self) -> bytes:
        return hashlib.sha256(
            repr((self.nodes, self.weights, self.is_shared, self.has_relative_names)).encode()
        ).digest()

    def mismatch(self, module: str, weight: Fingerprint, peak: float | None) -> str | None:
        """How a weight differs from the one that was measured, if it does.

        A file with no fingerprints, such as INC's, knows a weight only by its largest magnitude.
        """
        module = self._name(module) if not self.has_relative_names else plain_name(module)
        if self.is_shared or module not in self.nodes:
            return None
        if known := self.weights.get(module):
            if any(each.matches(weight) for each in known):
                return None
            if any(each.shape == weight.shape for each in known):
                return "has other values than when it was measured"
            return f"has the shape {weight.shape}, and was measured with {known[0].shape}"
        measured = self.nodes[module].params.get("weight")
        if peak is None or measured is None:
            return None
        if math.isclose(peak, measured, rel_tol=_PEAK_TOLERANCE):
            return None
        return f"reaches {peak:.4g}, and reached {measured:.4g} when it was measured"

    def __contains__(self, module: str) -> bool:
        return self._name(module) in self.nodes

    def _name(self, module: str) -> str:
        """The name that a module has in the file."""
        module = plain_name(module)
        if module in self.nodes:
            return module
        parts = module.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts) * self.has_relative_names))
        return next((n for n in (*endings, *old_names.of(module)) if n in self.nodes), module)

    def part_left_out(self, modules: Collection[str]) -> str:
        """The part of a model that holds all of a graph's ``modules``, if the file predates it."""
        if not self.has_relative_names or any(module in self for module in modules):
            return ""
        levels = zip(*(module.split(".") for module in modules), strict=False)
        return ".".join(names[0] for names in takewhile(lambda n: len(set(n)) == 1, levels))

    def amax(self, module: str, field: str = "inputs", index: int | str = 0) -> float:
        """One measurement: of ``inputs`` or ``outputs`` by position, of ``params`` by name."""
        if module not in self:
            raise ConfigError(
                f"{self.source}: no measurements for {module!r}. They may be from another model: "
                f"{_ADVICE}, or set ignore_modules_wo_measures to leave the module unquantized"
            )
        try:
            return getattr(self.nodes[self._name(module)], field)[index]
        except LookupError:
            raise ConfigError(
                f"{self.source}: {module!r} has no {field}[{index!r}]; {_ADVICE}"
            ) from None

    def hidden_peaks(self, module: str, count: int) -> list[float]:
        """Of the hidden layer of each of a block's ``count`` experts."""
        self.amax(module, "outputs", 1)  # for its errors. Later experts may never have run
        peaks = [*self.nodes[self._name(module)].outputs[1:], *[0.0] * count][:count]
        if idle := [expert for expert, peak in enumerate(peaks) if peak == 0]:
            warn_once(
                f"no token reached experts {idle} of {module} while measuring, so they get the "
                "widest range of the block's other experts",
                key="unmeasured experts",
            )
        return [peak or max(peaks) for peak in peaks]

    def has_attention(self, block: str) -> bool:
        return part_name(block, FUSED_ATTENTION) in self or self._has_matmuls(block)

    def attention(self, block: str) -> AttentionRanges:
        """The ranges of an attention block, whether it was measured fused or as two matmuls."""
        fused = part_name(block, FUSED_ATTENTION)
        if fused not in self and self._has_matmuls(block):
            query, key = (self.amax(part_name(block, "matmul_qk"), index=i) for i in (0, 1))
            weights, value = (self.amax(part_name(block, "matmul_av"), index=i) for i in (0, 1))
            return AttentionRanges(query, key, value, weights)
        query, key, value = (self.amax(fused, index=i) for i in range(3))
        outputs = self.nodes[self._name(fused)].outputs
        return AttentionRanges(query, key, value, outputs[1] if len(outputs) > 1 else 1.0)

    def _has_matmuls(self, block: str) -> bool:
        return all(part_name(block, part) in self for part in ("matmul_qk", "matmul_av"))


def measurement_path(config: QuantConfig, rank: Rank | None) -> Path:
    suffix = "" if rank is None else f"_{rank.rank}_{rank.world_size}"
    return Path(f"{config.dump_stats_path}_hooks_maxabs{suffix}.json")


def load_measurements(config: QuantConfig) -> Measurements:
    """Read this rank's file or, failing that, merge the files of a run with more ranks."""
    rank = current_rank()
    if config.separate_measure_files:
        return _load(config, rank)
    return replace(_load(config, None), is_shared=bool(rank and rank.world_size > 1))


def _load(config: QuantConfig, rank: Rank | None) -> Measurements:
    path = measurement_path(config, rank)
    if os.path.exists(path):
        return read_measurements(path)
    index, size = rank or Rank(0, 1)
    alone = measurement_path(config, None)
    for single in (alone, measurement_path(config, Rank(0, 1))):
        if size == 1 and os.path.exists(single):
            return read_measurements(single)

    found = _measured_world_sizes(alone)
    if size in found or not found:
        if os.path.exists(path.with_suffix(".npz")):
            raise ConfigError(
                f"{path}: not found. Its .npz twin is a pickle, which could run code and is "
                "never loaded; copy the .json file that was written with it"
            )
        raise ConfigError(f"{path}: not found; {_ADVICE}")
    # With k times as many ranks, k neighbours held between them what one rank holds now.
    usable = [measured for measured in found if measured % size == 0]
    if len(usable) != 1:
        raise ConfigError(
            f"{path}: not found. There are measurements from {' and '.join(map(str, found))} "
            f"rank(s), but only a single run with a multiple of {size} can be merged exactly; "
            f"measure again with {size} rank(s)"
        )
    group = usable[0] // size
    shards = (Rank(index * group + offset, usable[0]) for offset in range(group))
    return _merge([read_measurements(measurement_path(config, shard)) for shard in shards])


def _measured_world_sizes(alone: Path) -> list[int]:
    pattern = re.compile(re.escape(alone.stem) + r"(?:_\d+_([1-9]\d*))?\.json")
    try:
        names = os.listdir(alone.parent)
    except OSError:
        return []
    return sorted({int(match[1] or 1) for match in map(pattern.fullmatch, names) if match})


def _merge(shards: Sequence[Measurements]) -> Measurements:
    if len(shards) == 1:
        return shards[0]
    merged: dict[str, Node] = {}
    for shard in shards:
        for name, node in shard.nodes.items():
            if len(node.inputs) == 1 and len(node.outputs) > 1:
                raise ConfigError(
                    f"{shard.source}: cannot be merged with the other ranks' files, as it does "
                    f"not say which experts of {name!r} this rank held; measure again with the "
                    "number of ranks that will run the model"
                )
            old = merged.get(name, Node())
            params = {k: max(v, old.params.get(k, 0.0)) for k, v in node.params.items()}
            merged[name] = Node(
                _larger(old.inputs, node.inputs),
                _larger(old.outputs, node.outputs),
                {**old.params, **params},
            )
    source = f"{shards[0].source} to {Path(shards[-1].source).name}"
    return Measurements(merged, source, has_relative_names=shards[0].has_relative_names)


def _larger(first: Iterable[float], second: Iterable[float]) -> tuple[float, ...]:
    return tuple(map(max, zip_longest(first, second, fillvalue=0.0)))


@rare_collections()
def read_measurements(path: str | os.PathLike[str]) -> Measurements:
    """Read one file, ours or INC's."""
    path = Path(path)
    if path.suffix.lower() == ".npz":
        raise ConfigError(f"{path}: a pickle, which is never loaded; use the .json file beside it")
    document = jsonfile.lower_keys(jsonfile.read_object(path, MAX_BYTES, MAX_MODULES), str(path))
    version = document.get(VERSION_KEY.lower(), FORMAT_VERSION)
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise ConfigError(
            f"{path}: {VERSION_KEY} is {show(version)}, and this release reads "
            f"{FORMAT_VERSION}; upgrade gaudi_compile or measure again"
        )
    mode = document.get("mode", "DynamicRange")
    if str(mode).strip().lower() != "dynamicrange":
        raise ConfigError(f"{path}: Mode is {show(mode)}; measurements have 'DynamicRange'")
    if not isinstance(document.get("nodes"), dict):
        raise ConfigError(f"{path}: the key 'Nodes' is missing or is not an object")
    nodes: dict[str, Node] = {}
    for name, entry in document["nodes"].items():
        try:
            if len(name) > MAX_NAME_LENGTH:
                raise ConfigError(f"its name is longer than {MAX_NAME_LENGTH} characters")
            node = _node(entry)
        except ConfigError as error:
            raise ConfigError(f"{path}: module {show(name)}: {error}") from None
        if nodes.setdefault(plain_name(dotted(name.strip())), node) != node:
            raise ConfigError(f"{path}: module {show(name)} is given twice, with different values")
    weights = _fingerprints(document.get(WEIGHTS_KEY.lower()), path)
    is_relative = VERSION_KEY.lower() in document and not weights
    nodes = {**_blocks_of_experts(nodes), **nodes}
    return Measurements(nodes, str(path), weights, has_relative_names=is_relative)


def _blocks_of_experts(nodes: Mapping[str, Node]) -> dict[str, Node]:
    """For a model that was measured with three linear layers for each expert."""
    peaks: dict[str, dict[int, float]] = {}  # the block's input, then each hidden layer
    for name, node in nodes.items():
        if (part := old_names.EXPERT_PART.fullmatch(name)) and node.inputs:
            block, place = peaks.setdefault(part[1], {}), int(part[2]) + 1 if part[3] else 0
            block[place] = max(block.get(place, 0.0), node.inputs[0])
    return {
        name: Node((block.get(0, 0.0),), tuple(block.get(n, 0.0) for n in range(max(block) + 1)))
        for name, block in peaks.items()
    }


def _fingerprints(table: Any, path: Path) -> dict[str, list[Fingerprint]]:
    try:
        return {
            dotted(name): [
                Fingerprint(tuple(map(int, each["shape"])), tuple(map(float, each["values"])))
                for each in entries
            ]
            for name, entries in (table or {}).items()
        }
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise ConfigError(
            f"{path}: {WEIGHTS_KEY} must give each module a list of shapes and values; "
            "remove that key, or measure again"
        ) from None


def _node(entry: object) -> Node:
    if not isinstance(entry, dict):
        raise ConfigError(f"expected an object with 'inputs', found {show(entry)}")
    fields = jsonfile.lower_keys(entry, "in its fields")
    if fields.keys().isdisjoint(("inputs", "input", "outputs", "output", "params")):
        raise ConfigError("the key 'inputs' is missing")
    params = {} if fields.get("params") is None else fields["params"]
    if not isinstance(params, dict):
        raise ConfigError(f"params must be an object, not {show(params)}")
    return Node(
        _series(fields, "input"),
        _series(fields, "output"),
        {name: _amax(leaf, "params", name) for name, leaf in params.items()},
    )


def _series(fields: Mapping[str, Any], singular: str) -> tuple[float, ...]:
    key = singular + "s" if singular + "s" in fields else singular
    leaves = fields.get(key)
    if leaves is None:
        return ()
    if not isinstance(leaves, list):
        raise ConfigError(f"{key} must be a list, not {show(leaves)}")
    if key == singular and leaves and not _is_matrix(leaves[0]):
        leaves = [leaves]  # an old file may hold a single matrix here, not a list of them
    return tuple([_amax(leaf, key, index) for index, leaf in enumerate(leaves)])


def _is_matrix(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], list)


def _amax(leaf: Any, key: str, index: int | str) -> float:
    """The largest number in a leaf, which is 1 x 1 or has one row for each channel."""
    while type(leaf) is list and len(leaf) == 1:
        leaf = leaf[0]
    is_number = type(leaf) is float or type(leaf) is int
    if is_number and 0 <= leaf <= _FLOAT32_MAX:
        return float(leaf)
    if type(leaf) is list and leaf:
        return max([_amax(item, key, index) for item in leaf])
    where = f"{key}[{show(index)}]"
    if not is_number:
        raise ConfigError(f"{where} is {show(leaf)}, not a number")
    if leaf < 0:
        raise ConfigError(f"{where} is negative ({show(leaf)}), which no magnitude can be")
    raise ConfigError(f"{where} is {show(leaf)}, not a finite float32")


def write_measurements(
    path: Path,
    nodes: Mapping[str, Node],
    rank: Rank | None = None,
    weights: Mapping[str, Sequence[Fingerprint]] | None = None,
) -> None:
    """Write a measurement file and the list of its modules, each atomically."""
    entries: dict[str, Any] = {}
    for name, node in nodes.items():
        entry = entries.setdefault(name, {"inputs": [[[amax]] for amax in node.inputs]})
        if node.outputs:
            entry["outputs"] = [[[amax]] for amax in node.outputs]
        if node.params:
            entry["params"] = {key: [[amax]] for key, amax in node.params.items()}
    header = {"GlobalRank": None, "LocalRank": rank.rank if rank else None, "Mode": "DynamicRange"}
    document = {**header, VERSION_KEY: FORMAT_VERSION, "Nodes": entries}
    if weights:
        document[WEIGHTS_KEY] = {
            name: [each._asdict() for each in known] for name, known in weights.items()
        }
    jsonfile.write(path, document)
    jsonfile.write(path.with_name(f"{path.stem}_mod_list.json"), list(nodes))
