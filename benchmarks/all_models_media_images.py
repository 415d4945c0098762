"""The forms in which models take images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from all_models_media_configs import IMAGE_SIZE, PATCH
from torch.nn.utils.rnn import pad_sequence

Inputs = dict[str, Any]
# The height and width of each row's image, in patches. A tower that takes one size gets that.
SIZES = ([(4, 6), (8, 4), (6, 6)], [(6, 10), (4, 8), (10, 6), (8, 4)])
_PATCH_VALUES, _MOST_PATCHES, _FRAMES = 3 * PATCH**2, 72, 2


def tensors(model: Any, names: set[str], sizes: Sequence[tuple[int, int]]) -> Inputs:
    config, count, grids = model.config, len(sizes), torch.tensor(sizes)
    kind, tower, patches = config.model_type, _tower(config), int(grids.prod(1).sum())
    side = getattr(tower, "image_size", IMAGE_SIZE)
    side = side if isinstance(side, int) else side[0]
    if "image_grid_thw" in names:
        return _packed(kind, tower, names, grids)
    if "image_grid_hw" in names:
        return {"pixel_values": torch.randn(patches, _PATCH_VALUES), "image_grid_hw": grids}
    if "image_token_pooling" in names:
        return _pooled(names, count, side // PATCH)
    if kind == "inkling_mm_model":
        return {"pixel_values": torch.randn(patches, 2, PATCH, PATCH, 3)}
    if "protein_input_ids" in names:  # its tower reads a protein, here of a residue for each patch
        mask = (torch.arange(grids.prod(1).max()) < grids.prod(1, keepdim=True)).long()
        residues = torch.randint(5, 200, mask.shape) * mask
        return {"protein_input_ids": residues, "protein_attention_mask": mask}
    if "image_position_ids" in names:
        places = pad_sequence([_places(*size).flip(1) for size in sizes], True, -1)
        places = torch.nn.functional.pad(
            places, (0, 0, 0, _MOST_PATCHES - places.shape[1]), value=-1
        )
        pixels = torch.rand(count, _MOST_PATCHES, _PATCH_VALUES)
        return {"pixel_values": pixels, "image_position_ids": places}
    if "spatial_shapes" in names:
        mask = torch.arange(_MOST_PATCHES) < grids.prod(1, keepdim=True)
        pixels = torch.randn(count, _MOST_PATCHES, _PATCH_VALUES) * mask[..., None]
        return {"pixel_values": pixels, "spatial_shapes": grids, "pixel_attention_mask": mask.int()}
    if "flattened_patches" in names:
        return _flattened(names, sizes)
    if "target_sizes" in names:
        grids = (grids + 3) // 4 * 4  # it merges twice
        strip = torch.randn(1, 3, PATCH, int(grids.prod(1).sum()) * PATCH)
        return {"pixel_values": strip, "target_sizes": grids.int()}
    if "image_patches" in names:
        return {"pixel_values": torch.randn(1, patches, _PATCH_VALUES)}
    if hasattr(config, "image_grid_pinpoints"):  # an overview and two tiles
        return {"pixel_values": torch.randn(count, 3, 3, side, side), "image_sizes": grids * 4}
    if tower.model_type in ("pixtral", "emu3_vqgan", "apertus1p5_vision_tokenizer"):
        sides = grids * PATCH
        return {
            "pixel_values": torch.randn(count, 3, *sides.amax(0).tolist()),
            "image_sizes": sides,
        }
    return _of_one_size(kind, names, torch.randn(count, 3, side, side), grids)


def beside_text(model: Any, names: set[str], inputs: Inputs) -> Inputs:
    """The tensors whose shapes follow the prompt's."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    if "qformer_input_ids" in names:
        return {"qformer_input_ids": ids[:, -8:], "qformer_attention_mask": mask[:, -8:]}
    if "image_attention_mask" in names:
        return {"image_attention_mask": mask[..., None].bool()}
    if "cross_attention_mask" in names:
        return {
            "cross_attention_mask": mask[..., None, None] * inputs["aspect_ratio_mask"][:, None]
        }
    if "bbox" in names:
        corners = torch.rand(*ids.shape, 2) / 2
        return {"bbox": torch.cat([corners, corners + 0.1], -1) * mask[..., None]}
    if "moe_mm_token_type_ids" in names:
        return {"moe_mm_token_type_ids": inputs["mm_token_type_ids"]}
    return {}


def _tower(config: Any) -> Any:
    parts = (getattr(config, name, None) for name in ("vision_config", "vq_config", "encoder"))
    return next((part for part in parts if part is not None), config)


def _places(height: int, width: int) -> torch.Tensor:
    return torch.cartesian_prod(torch.arange(height), torch.arange(width))


def _packed(kind: str, tower: Any, names: set[str], grids: torch.Tensor) -> Inputs:
    """The patches of all images are the rows of one tensor."""
    frames = getattr(tower, "temporal_patch_size", getattr(tower, "patch_temporal", 1))
    pixels = torch.randn(int(grids.prod(1).sum()), frames * _PATCH_VALUES)
    if kind in ("kimi_k25", "paddleocr_vl"):
        pixels = pixels.view(-1, 3, PATCH, PATCH)
    if kind.startswith("inkling2"):  # its grid counts merged patches
        pixels, grids = pixels.view(-1, 2 * PATCH, 2 * PATCH, 3), grids // 2
    inputs = {"pixel_values": pixels}
    if "image_merge_sizes" in names:
        inputs["image_merge_sizes"] = torch.full((len(grids),), 2)
    return inputs | {"image_grid_thw": torch.nn.functional.pad(grids, (1, 0), value=1)}


def _pooled(names: set[str], count: int, side: int) -> Inputs:
    """An overview and one crop, with the indices of the four patches that each token pools."""
    half = side // 2
    pools = torch.arange(2 * side**2).view(2 * half, 2, half, 2).transpose(1, 2).reshape(-1, 4)
    grid = torch.nn.functional.pad(_places(side, side), (1, 0))
    places = {"image_position_ids": grid.repeat(2 * count, 1, 1)}
    return (places if "image_position_ids" in names else {}) | {
        "pixel_values": torch.randn(2 * count, side**2, _PATCH_VALUES),
        "image_token_pooling": pools.repeat(count, 1),
        "image_grids": torch.full((count, 4), half),
        "image_num_crops": torch.full((count,), 2),
    }


def _flattened(names: set[str], sizes: Sequence[tuple[int, int]]) -> Inputs:
    """Each patch starts with its row and column, counted from 1."""
    patches = torch.zeros(len(sizes), _MOST_PATCHES, 2 + _PATCH_VALUES)
    for row, (height, width) in zip(patches, sizes, strict=True):
        pixels = torch.randn(height * width, _PATCH_VALUES)
        row[: height * width] = torch.cat([_places(height, width) + 1, pixels], 1)
    mask = {} if "width" in names else {"attention_mask": (patches[..., 0] > 0).float()}
    return {"flattened_patches": patches, **mask}


def _of_one_size(kind: str, names: set[str], pixels: torch.Tensor, grids: torch.Tensor) -> Inputs:
    count, side = len(pixels), pixels.shape[-1]
    if "aspect_ratio_ids" in names:  # up to two tiles, and the first row has only one
        has_two = (torch.arange(count) > 0).long()[:, None]
        mask = torch.stack([torch.ones_like(has_two), has_two], -1)
        tiles = torch.randn(count, 1, 2, *pixels.shape[1:]) * mask[..., None, None, None]
        return {"pixel_values": tiles, "aspect_ratio_ids": 1 + has_two, "aspect_ratio_mask": mask}
    if kind == "granite_docling":  # its mask is of tiles
        return {"pixel_values": pixels[:, None], "pixel_attention_mask": torch.ones(count, 1) > 0}
    if kind == "instructblipvideo":
        return {"pixel_values": torch.randn(count, _FRAMES, 3, side, side)}
    if {"pixel_attention_mask", "pixel_mask"} & names:
        inside = torch.arange(side) < grids[..., None] * PATCH
        mask = inside[:, 0, :, None] & inside[:, 1, None]
        if "pixel_mask" in names:
            return {"pixel_values": pixels, "pixel_mask": mask}
        return {"pixel_values": pixels[:, None], "pixel_attention_mask": mask[:, None]}
    if "image_attention_mask" in names:
        return {"pixel_values": pixels[:, None]}
    if "high_res_pixel_values" in names:
        return {"pixel_values": pixels, "high_res_pixel_values": torch.randn_like(pixels)}
    return {"pixel_values_images" if "pixel_values_images" in names else "pixel_values": pixels}
