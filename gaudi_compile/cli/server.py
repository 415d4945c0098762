"""What ``serve`` changes in transformers' server: how it loads a model, and its errors."""

from __future__ import annotations

import functools
import socket
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jinja2
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from transformers.cli.serve import Serve
from transformers.cli.serving import server as routes
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import BaseHandler, prompt_length

import gaudi_compile
from gaudi_compile.cli import flags, loading, terminal
from gaudi_compile.cli.choose_machine import choose_machine
from gaudi_compile.compat.patching import replaced
from gaudi_compile.errors import ConfigError
from gaudi_compile.options import Options
from gaudi_compile.targets import keep_recipes

if TYPE_CHECKING:
    from transformers import ContinuousBatchingConfig

_log_request = BaseHandler._log_request
_TOP_K = 50  # that of `generate`
# What the server's own process raises as it reads a body of the wrong shape. It runs no model.
_MALFORMED = (LookupError, TypeError, AttributeError, OverflowError, jinja2.TemplateError)
# How the model's process begins an error that is the request's fault.
_REFUSED = ("Continuous batching failed for the request", "TypeError")


@dataclass
class Loader(ModelLoader):
    """The server sends it to a process of the model's own, and only that one takes the card."""

    name: str
    how: flags.Loading
    options: dict[str, Any]
    target: str | None
    batching: ContinuousBatchingConfig
    warms_up: bool

    def load_processor(self, model_id: str) -> Any:
        return loading.load_tokenizer(self.name, self.how)

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        from transformers import GenerationConfig

        config = loading.load_config(self.name, self.how)
        try:
            settings = GenerationConfig.from_pretrained(self.name, **loading.hub_settings(self.how))
        except OSError:
            settings = GenerationConfig.from_model_config(config)
        return config, settings

    def load_model_and_processor(self, model_id: str, on_progress: object = None) -> Any:
        warnings.showwarning = lambda message, *_: terminal.notice(message)
        device, tokenizer = choose_machine(self.target).device, self.load_processor(model_id)
        keep_recipes(parsed := Options.parse(self.options))
        model = loading.load_model(self.name, self.how, device, parsed.quant_config)
        settings = model.generation_config
        if settings.do_sample and not settings.top_k:  # the server is greedy only by a top_k of 1
            settings.top_k = _TOP_K if settings.top_k is None else model.config.vocab_size
        compiled = gaudi_compile.compile(model, **self.options)
        if self.warms_up:
            batching = self.batching
            sizes = [batching.max_requests_per_batch], [self.options["max_length"] - 1 or 1], 1
            gaudi_compile.warmup(compiled, *sizes, serving=batching)
        return compiled, tokenizer


def _explain(request: Request, error: Exception) -> JSONResponse:
    """OpenAI's client shows only ``error.message``, and transformers' own reads ``detail``."""
    status, message = 400, str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, str(error.detail)
    elif isinstance(error, RequestValidationError):
        message = "The request is malformed: its body must be a JSON object"
    elif isinstance(error, _MALFORMED):
        message = f"The request is malformed: {'it lacks ' * isinstance(error, KeyError)}{error}"
    elif isinstance(error, RuntimeError) and not message.startswith(_REFUSED):
        status = 500
    return JSONResponse({"error": {"message": message}, "detail": message}, status)


def run(
    loader: Loader, batching: ContinuousBatchingConfig, longest: int, bound: socket.socket
) -> None:
    """``Serve`` builds its loader and its app itself, and has no argument for either."""
    host, port = bound.getsockname()[:2]
    build = routes.build_server

    @functools.wraps(build)
    def with_clear_errors(*args: Any, **kwargs: Any) -> FastAPI:
        app = build(*args, **kwargs)
        for kind in (*_MALFORMED, ValueError, RuntimeError, HTTPException, RequestValidationError):
            app.add_exception_handler(kind, _explain)
        address = f"[{host}]" if ":" in host else host
        terminal.notice(f"serving {loader.name} at http://{address}:{port}/v1")
        return app

    def log_and_limit(
        name: str, engine: object, inputs: Any, settings: Any, *others: object
    ) -> None:
        """Only here does a handler show both. An answer would otherwise fail at the limit."""
        room = longest - prompt_length(inputs)
        settings["max_new_tokens"] = min(settings["max_new_tokens"], room)
        _log_request(name, engine, inputs, settings, *others)

    class Compiled(Serve):
        def run(self) -> None:
            self.loader, self.generation_state.cb_config = loader, batching
            super().run(bound)

    try:
        with (
            replaced(routes, "build_server", with_clear_errors),
            replaced(BaseHandler, "_log_request", staticmethod(log_and_limit)),
        ):
            Compiled(loader.name, continuous_batching=True, max_model_len=longest)
    except RuntimeError as error:  # that of the model's process, as text
        raise ConfigError(str(error).removeprefix("ConfigError: ")) from error
