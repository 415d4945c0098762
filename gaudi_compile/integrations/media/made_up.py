"""Inputs of the right shapes from a model's config, for a checkpoint whose processor is missing.

transformers' models take images in a few forms, which the names of their arguments tell apart.
"""

from __future__ import annotations

import inspect
import os
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.compat import fakes, module_calls
from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.errors import ConfigError
from gaudi_compile.integrations.media.inputs import Media, on_device, picture

_TEXT = 4  # tokens before the images


def inputs_for(model: Any, media: Media, batch: int) -> dict[str, Tensor]:
    media.check_fits(model)
    names = inspect.signature(model.forward).parameters
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            made, tokens = _images(model, media, batch) if media.images else ({}, 0)
            made |= _audio(model, batch) if media.audio else {}
        if "input_ids" in names:
            ids = torch.tensor([[1] * _TEXT + [model.config.image_token_id] * tokens + [1]] * batch)
            made |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            is_image = (ids == model.config.image_token_id).long()
            made |= {n: is_image for n in ("token_type_ids", "mm_token_type_ids") if n in names}
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"the inputs of a {type(model).__name__} cannot be made without its processor"
        ) from error
    return on_device(made, model)


def _audio(model: Any, batch: int) -> dict[str, Tensor]:
    sizes = batch, model.config.num_mel_bins, 2 * model.config.max_source_positions
    return {"input_features": torch.randn(sizes)}


def _images(model: Any, media: Media, batch: int) -> tuple[dict[str, Tensor], int]:
    """Gives the tokens of one prompt's images too."""
    config, names = model.config, inspect.signature(model.forward).parameters
    tower = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    is_file = str | os.PathLike
    sizes = [picture(x).size[::-1] if isinstance(x, is_file) else x for x in media.images] * batch
    method: Any = getattr(model.base_model, "get_image_features", None)
    stated = method and inspect.signature(method).parameters.get("image_sizes")

    def grids(merge: int) -> Tensor:
        return (torch.tensor(sizes) // (tower.patch_size * merge)).clamp(min=1) * merge

    if "image_grid_thw" in names:
        grid = grids(merge := tower.spatial_merge_size)
        count, width = int(grid.prod(1).sum()), 3 * tower.temporal_patch_size * tower.patch_size**2
        grid = torch.cat([torch.ones_like(grid[:, :1]), grid], 1)
        made = {"pixel_values": torch.randn(count, width), "image_grid_thw": grid}
        return made, count // merge**2 // batch
    if "image_position_ids" in names:
        grid = grids(merge := tower.pooling_kernel_size)
        each = [torch.cartesian_prod(torch.arange(w), torch.arange(h)) for h, w in grid.tolist()]
        places = torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_value=-1)
        pixels = torch.rand(*places.shape[:2], 3 * tower.patch_size**2)
        made = {"pixel_values": pixels, "image_position_ids": places}
        return made, int(grid.prod(1).sum()) // merge**2 // batch
    if stated and stated.default is stated.empty:
        sides = grids(merge := config.spatial_merge_size) * tower.patch_size
        pixels = torch.randn(len(sizes), 3, *sides.amax(0).tolist())
        tokens = int((sides // (tower.patch_size * merge)).prod(1).sum()) // batch
        return {"pixel_values": pixels, "image_sizes": sides}, tokens
    pixels = torch.randn(len(sizes), 3, tower.image_size, tower.image_size)
    if "input_ids" not in names:
        return {"pixel_values": pixels}, 0
    with torch.no_grad(), module_calls.as_stock(), fakes.pretending(model):
        blank = torch.empty(pixels.shape, dtype=model.dtype, device=model.device)
        features = tree_leaves(method(blank, return_dict=True).pooler_output)
    return {"pixel_values": pixels}, sum(x[..., 0].numel() for x in features) // batch
