"""The manager that a compiled model gets. It differs from transformers' only in what it builds."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from transformers.generation.continuous_batching.cache import group_layers_by_attn_type
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING

from gaudi_compile.compat.compiled_options import compiled_model, options_of
from gaudi_compile.compat.distributed import local
from gaudi_compile.compat.module_calls import Scope
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations import traffic
from gaudi_compile.integrations.serving import sizing
from gaudi_compile.integrations.serving.blocks import Blocks
from gaudi_compile.integrations.serving.choice import Choice, only_supported
from gaudi_compile.integrations.serving.engine import Engine, Run
from gaudi_compile.integrations.serving.ladders import LEAST, Ladders
from gaudi_compile.integrations.serving.layout import find_layout
from gaudi_compile.integrations.serving.processor import PagedProcessor
from gaudi_compile.integrations.serving.traced import Pools
from gaudi_compile.options import Options
from gaudi_compile.quant import observers
from gaudi_compile.quant.wrapper import bytes_held
from gaudi_compile.report.events import warn_once
from gaudi_compile.targets import target_for

# The private methods that are replaced here. Without one, importing this module fails.
_REPLACED = (
    ContinuousBatchingManager._get_batch_processor,
    ContinuousBatchingManager._run_generation_loop,
    PagedProcessor.__base__._generation_step,
)
# transformers' own ways to speed a step up, which would only pad or compile it again.
_SWITCHED_OFF = {
    "use_async_batching": False, "use_cuda_graph": False, "default_compile_level": 0,
    "varlen_compile_config": None, "decode_compile_config": None, "max_blocks_per_request": 0,
    "cpu_offload_space": 0.0, "q_padding_interval_size": 0, "kv_padding_interval_size": 0,
}  # fmt: skip
_BY_LONGEST_ROW = {"dynamic", "longrope"}  # rotary scalings


def layers_by_kind(config: Any) -> dict[str, list[int]]:
    """Raises ``ConfigError`` for a model that the scheduler cannot take."""
    what = f"a {config.model_type} model cannot be batched continuously"
    if config.is_encoder_decoder:
        raise ConfigError(f"{what}: it has an encoder; use generate")
    try:
        return group_layers_by_attn_type(config.get_text_config())
    except ValueError as error:
        raise ConfigError(
            f"{what}: transformers' scheduler takes only layers of full or sliding attention "
            f"({error}); use generate"
        ) from None


class PagedManager(ContinuousBatchingManager):
    def __init__(
        self,
        model: Any,
        generation_config: Any,
        continuous_batching_config: Any,
        workload_hints: Any = None,
    ) -> None:
        compiled, text = compiled_model(model), model.config.get_text_config()
        assert compiled, "only a compiled model gets this manager"
        self._compiled, self._given = compiled, options_of(compiled)
        self._options = options = Options.parse(**self._given)
        self._target = target_for({model.device}, options)
        kinds, chip = layers_by_kind(model.config), self._target.capabilities.fp8_chip
        layout = find_layout(model.eval(), compiled, kinds, options.quant_config, chip)
        self._kept = kept = sizing.kept_for(model, layout)

        given = continuous_batching_config
        if given.cpu_offload_space != 0:
            warn_once("cpu_offload_space is not used: a request that loses its blocks starts again")
        settings = copy.copy(given)
        vars(settings).update(_SWITCHED_OFF)
        super().__init__(model, only_supported(generation_config), settings, workload_hints)
        settings = self.continuous_batching_config
        vars(settings).update(_SWITCHED_OFF, max_memory_percent=given.max_memory_percent)
        if kept.requests and given.max_requests_per_batch is None:
            settings.max_requests_per_batch = min(settings.max_requests_per_batch, kept.requests)

        rope = getattr(text, "rope_parameters", None)
        by_layer = [each for each in (rope or {}).values() if isinstance(each, dict)]
        for scaling in {
            each.get("rope_type") for each in (rope or {}, *by_layer)
        } & _BY_LONGEST_ROW:
            warn_once(
                f"{scaling} rotary scaling goes by the longest request of a step, so "
                "once that passes the trained length, the others differ from generate"
            )
        self._limit = options.max_length or (None if rope else traffic.positions(model.config))
        hints = workload_hints
        is_known = hints and hints.max_prompt_length and hints.max_generated_length
        expected = hints.max_prompt_length + hints.max_generated_length if is_known else None
        self._longest = expected or self._limit or traffic.positions(model.config)

    def switch_to_cb_friendly_attn(self, model: Any, auto_switch_to_flash: bool = True) -> None:
        """The model keeps its own attention, and so its soft cap, which the paged one drops."""

    def _engine(self, pools: Pools, capacities: Sequence[int]) -> Engine:
        layout, path = self._kept.layout, self._compiled.path(self.model) or ()
        weights = sum(bytes_held(local(weight)) for weight in self.model.parameters())
        ladders = Ladders(
            self._options, layout.device.type != "cpu", pools.page, list(layout.windows.values()),
            capacities, weights, pools.page * layout.token_bytes(),
        )  # fmt: skip
        return Engine(self._compiled, path, pools, ladders, layout.device)

    def _settle_weights(self) -> None:
        """The first step makes the copies of weights, which the pools must leave room for."""
        layout, page = self._kept.layout, self.continuous_batching_config.page_size
        capacities = [LEAST] * len(layout.windows)
        with Scope(self._compiled).held(), observers.paused(), torch.no_grad():
            engine = self._engine(layout.allocate(capacities, page), capacities)
            for computed in engine.step([Run(0, [0] * LEAST, 0, [])]):
                computed.greedy.tolist()

    @torch.inference_mode(False)
    def _get_batch_processor(self) -> PagedProcessor:
        if self.batch_processor is not None:
            self.batch_processor.reset()
            return self.batch_processor
        kept, settings = self._kept, self.continuous_batching_config
        text, page = self.model.config.get_text_config(), settings.page_size
        own = sizing.capacities_for(kept, settings, text, self._longest, self._settle_weights)
        # All ranks schedule alike only if they have the same blocks.
        least = self.distributed_helper.tp_all_reduce_min(torch.tensor(own), on_cpu=True)
        capacities = least.tolist()
        is_same = (page, capacities) == (kept.page, kept.capacities)
        if kept.pools and is_same and not kept.user():
            engine = self._engine(kept.pools, capacities)
            kept.user = weakref.ref(engine)
        else:
            engine = self._engine(kept.layout.allocate(capacities, page), capacities)
        if not kept.pools:
            kept.page, kept.capacities = page, capacities

        cache = Blocks(text, settings, kept.layout)
        kind = SCHEDULER_MAPPING.get(settings.scheduler_type)
        if kind is None:
            raise ConfigError(f"scheduler_type must be one of {', '.join(SCHEDULER_MAPPING)}")
        queues = (self.input_queue, self.cancel_queue) if self.is_tp_driver else (None, None)
        processor = PagedProcessor(
            cache, SimpleNamespace(_attn_implementation=None),  # so that it allocates no mask
            self.generation_config, settings, self.logit_processor, *queues, self.output_router,
            self.background_thread_status, self.model.device, self.model.dtype,
            kind(cache, settings.safety_margin, settings.max_requests_per_batch),
            self.distributed_helper,
        )  # fmt: skip
        cache.attach(engine, self._limit)
        wanted = bool(processor.do_sample), processor.return_logprobs
        choice = Choice(self.logit_processor, *wanted, self._target, self._given["options"])
        processor.attach(engine, choice, len(self.model.get_input_embeddings().weight))
        self._use_prefix_sharing = cache.use_prefix_sharing
        return processor

    def _run_generation_loop(self, *args: Any, **kwargs: Any) -> None:
        with Scope(self._compiled).held():  # Dynamo guards on the modules' switches
            super()._run_generation_loop(*args, **kwargs)

    def rehearsals(self, longest: int) -> list[Callable[[], None]]:
        """For warm-up. The model then keeps this manager's pools for later ones."""
        self._longest, self._kept.pools, self._kept.user = longest, None, lambda: None
        processor = self._get_batch_processor()
        kept, settings = self._kept, self.continuous_batching_config
        engine, forks = processor.engine, self.num_return_sequences > 1
        kept.pools, kept.requests = engine.pools, settings.max_requests_per_batch
        for _, *pair in engine.pools.layers.values():
            for pool in pair:
                pool.slots.zero_()  # so that the host's memory does not grow with the traffic

        @torch.inference_mode(False)
        @torch.no_grad()
        def rehearse(program: Callable[[], Any]) -> None:
            with Scope(self._compiled).held():
                if computed := program():
                    processor.choice(computed, [])[0].tolist()

        may_share = settings.allow_block_sharing and (processor.cache.use_prefix_sharing or forks)
        most_tokens = min(settings.max_batch_tokens, kept.requests * longest)
        programs = engine.rehearsals(kept.requests, longest, most_tokens, may_share)
        return [functools.partial(rehearse, program) for program in programs]
