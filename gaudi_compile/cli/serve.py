"""``gaudi-compile serve``: transformers' own server, on a model that is compiled and warmed up."""

from __future__ import annotations

import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from gaudi_compile.cli import flags, loading
from gaudi_compile.cli.flags import Outcome, flag
from gaudi_compile.distributed.rank import current_rank
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations import traffic
from gaudi_compile.options import Options, check_size

if TYPE_CHECKING:
    from gaudi_compile.cli.server import Loader

_DEFAULT_LENGTH = 4096


@dataclass(frozen=True)
class Batching:
    max_requests: Annotated[int, flag("--max_requests", "Run at once; others wait.")] = 32
    page_size: Annotated[int, flag("--page_size", "Tokens in a block of the cache.")] = 128
    num_blocks: Annotated[
        int | None, flag("--num_blocks", "Blocks in the cache. Default: by the memory.")
    ] = None
    max_batch_tokens: Annotated[int, flag("--max_batch_tokens", "Tokens in one step.")] = 2048


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")],
    host: Annotated[str, flag("--host", "Where to listen. There is no login.")] = "127.0.0.1",
    port: Annotated[int, flag("--port", "The port to listen on.")] = 8000,
    warmup: Annotated[bool, flag("--warmup/--no-warmup", "Compile before listening.")] = True,
    target: flags.Target = None,
    *,
    batching: Batching,
    how: flags.Loading,
    backend: flags.Backend,
) -> Outcome:
    """Serve a model over OpenAI's API. --max_length limits a prompt with its answer."""
    loader = loader_for(model, batching, how, backend, target, warmup)
    from gaudi_compile.cli import server

    with _bound(host, port) as bound:
        server.run(loader, loader.batching, loader.options["max_length"], bound)
    return Outcome({"model": model}, lambda data: None)


def loader_for(
    model: str,
    given: Batching,
    how: flags.Loading,
    backend: flags.Backend,
    target: str | None,
    warms_up: bool,
) -> Loader:
    from transformers import ContinuousBatchingConfig
    from transformers.utils.import_utils import is_serve_available

    if not is_serve_available():
        raise ConfigError('serve needs an optional extra: pip install "gaudi-compile[serve]"')
    try:
        from gaudi_compile.cli import server
        from gaudi_compile.integrations.serving.manager import layers_by_kind
    except (AttributeError, ImportError) as error:
        raise ConfigError(f"serve needs transformers 5.27's server: {error}") from error
    if loading.is_function(model):
        raise ConfigError("serve needs a checkpoint, not file.py:function")
    if how.ranks not in (None, 1) or current_rank():
        raise ConfigError("transformers' server runs on one card; use generate_batch on several")
    page_size, num_blocks = given.page_size, given.num_blocks
    if check_size("--page_size", page_size) < 4:
        raise ConfigError(f"--page_size must be at least 4, not {page_size}")
    batching = ContinuousBatchingConfig(
        page_size=page_size,
        num_blocks=None if num_blocks is None else check_size("--num_blocks", num_blocks),
        max_batch_tokens=check_size("--max_batch_tokens", given.max_batch_tokens),
        max_requests_per_batch=check_size("--max_requests", given.max_requests),
        per_request_processors=True,
    )
    options, config = backend.options(), loading.load_config(model, how)
    layers_by_kind(config)
    default = min(traffic.positions(config) or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
    longest = options.setdefault("max_length", default)
    Options.parse(options).check_outputs()
    traffic.check_prompt(config, longest, "--max_length")
    return server.Loader(model, how, options, target, batching, warms_up)


def _bound(host: str, port: int) -> socket.socket:
    """A port that is taken should fail now. Clients are refused until the server listens on it."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except (OSError, OverflowError) as error:
        bound.close()
        raise ConfigError(f"cannot listen on {host} port {port}: {error}") from None
    return bound
