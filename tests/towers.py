"""Small vision-language models, and requests for them as their processors would make them."""

import zlib

import hybrids
import tokenizers
import torch
import torch.nn.functional as F
import transformers

import zoo

IMAGE, VIDEO, PATCH, MERGE = 254, 255, 2, 2
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": PATCH}
_FIXED = {**_TOWER, "num_attention_heads": 2, "num_hidden_layers": 2, "image_size": 12}
_PACKED = {**_TOWER, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
_LEARNT = {**_PACKED, "num_position_embeddings": 25}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_TEXT = {**zoo.GQA, "vocab_size": zoo.VOCAB_SIZE, "pad_token_id": 0, "eos_token_id": None}
_AXES = {**_TEXT, "head_dim": 16, "rope_parameters": _ROPE}
_GEMMA = {**_TEXT, **zoo.ALTERNATING, "head_dim": 16}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
# For each type: the settings of its text, of its tower, and of the whole.
TYPES = {
    "qwen2_5_vl": (
        {**_TEXT, "rope_parameters": _ROPE},
        {**_PACKED, "window_size": 8, "fullatt_block_indexes": [1]}, _IDS,
    ),
    "qwen3_vl": (_AXES, {**_LEARNT, "deepstack_visual_indexes": [0, 1]}, _IDS),
    "qwen3_vl_moe": (_AXES | _EXPERTS, {**_LEARNT, "deepstack_visual_indexes": [0]}, _IDS),
    "qwen3_5": (
        _AXES | hybrids.TYPES["qwen3_5"][3]
        | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
        _LEARNT, _IDS,
    ),
    "llava": (_TEXT, _FIXED, {"image_token_index": IMAGE, "vision_feature_layer": -1}),
    "gemma3": (_GEMMA, _FIXED, {"image_token_index": IMAGE, "mm_tokens_per_image": 9}),
    "gemma4": (
        _GEMMA | {
            "global_head_dim": 16, "vocab_size_per_layer_input": zoo.VOCAB_SIZE,
            "hidden_size_per_layer_input": 8, "use_bidirectional_attention": "vision",
        },
        {
            **_TOWER, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2,
            "head_dim": 16, "pooling_kernel_size": MERGE, "position_embedding_size": 64,
        },
        _IDS,
    ),
    "mistral3": (
        _TEXT | {"head_dim": 16}, _FIXED | {"image_size": 128}, {"image_token_index": IMAGE},
    ),
}  # fmt: skip
_GEMMA4_PATCHES = 72


@torch.no_grad()
def reinitialise(model):
    """With weights of unit gain, so that every image and every mask moves the logits."""
    for path, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=_seeded(zlib.crc32(path.encode())))
        owner = model.get_submodule(path.rpartition(".")[0])
        if weight.ndim < 2:
            weight.add_(0.2 * noise)
        elif isinstance(owner, torch.nn.Embedding) and not hasattr(owner, "embed_scale"):
            weight.copy_(noise)
        else:
            is_stacked = weight.ndim == 3 and not isinstance(owner, torch.nn.Conv1d)
            weight.copy_(noise * (weight.shape[-1] if is_stacked else weight[0].numel()) ** -0.5)
    return model.eval()


def _seeded(seed):
    return torch.Generator().manual_seed(seed)


def tiny(model_type, **settings):
    text, tower, whole = TYPES[model_type]
    parts = {"text_config": dict(text), "vision_config": dict(tower)}
    config = transformers.AutoConfig.for_model(model_type, **parts, **whole)
    model = transformers.AutoModelForImageTextToText.from_config(config, **settings)
    model.generation_config.eos_token_id = None
    return reinitialise(model)


def request(model, rows, text=3, seed=0):
    """Each row lists its images as ``(height, width)`` in patches, and its videos with the frames
    first. A tower that takes one size gets that."""
    kind, rng = model.config.model_type, _seeded(seed)
    inputs, tokens = {}, {}
    for token, rank in ((IMAGE, 2), (VIDEO, 3)):
        if sizes := [size for row in rows for size in row if len(size) == rank]:
            made, counts = _media(kind, sizes, rng)
            inputs, tokens[rank] = inputs | made, iter([[token] * n for n in counts])
    lines = []
    for row in rows:
        line = torch.randint(1, 250, (text,), generator=rng).tolist()
        for size in row:
            own = next(tokens[len(size)])
            frames = size[0] if len(size) == 3 and kind.startswith("qwen3") else 1
            line += [*own[: len(own) // frames], 7] * frames
        lines.append(torch.tensor(line))
    ids = torch.nn.utils.rnn.pad_sequence(lines, batch_first=True, padding_side="left")
    inputs |= {"input_ids": ids, "attention_mask": (ids > 0).long()}
    if kind not in ("llava", "mistral3"):
        name = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
        inputs[name] = (ids == IMAGE) + 2 * (ids == VIDEO)
    return {name: x.to(model.device) for name, x in inputs.items()}


def _media(kind, sizes, rng):
    """The tensors of some images or of some videos, and the tokens that each takes."""
    is_video, grids = len(sizes[0]) == 3, torch.tensor([(1, *size)[-3:] for size in sizes])
    pixels, modality = ("pixel_values_videos", "video") if is_video else ("pixel_values", "image")
    counts = (grids.prod(1) // MERGE**2).tolist()
    if kind.startswith("qwen"):
        patches = torch.randn(int(grids.prod(1).sum()), 6 * PATCH**2, generator=rng)
        return {pixels: patches, f"{modality}_grid_thw": grids}, counts
    if kind == "mistral3":
        sides = grids[:, 1:] * PATCH
        pictures = torch.randn(len(sizes), 3, *sides.amax(0).tolist(), generator=rng)
        return {pixels: pictures, "image_sizes": sides}, counts
    if kind == "gemma4":
        frames = [(h, w) for t, h, w in grids.tolist() for _ in range(t)]
        places = [torch.cartesian_prod(torch.arange(h), torch.arange(w)).flip(1) for h, w in frames]
        places = [F.pad(x, (0, 0, 0, _GEMMA4_PATCHES - len(x)), value=-1) for x in places]
        patches = torch.rand(len(frames), _GEMMA4_PATCHES, 3 * PATCH**2, generator=rng)
        more = {"num_frames_per_video": grids[:, 0]} if is_video else {}
        return {pixels: patches, f"{modality}_position_ids": torch.stack(places), **more}, counts
    pictures = torch.randn(len(sizes), 3, 12, 12, generator=rng)
    return {pixels: pictures}, [9 if kind == "gemma3" else 36] * len(sizes)


def whisper(frames):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": sizes[name] for side in ("encoder", "decoder") for name in sizes},
        vocab_size=256, d_model=32, num_mel_bins=8, max_source_positions=frames // 2,
        pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1,
        begin_suppress_tokens=None, max_target_positions=24,
    )  # fmt: skip
    return reinitialise(transformers.WhisperForConditionalGeneration(config))


def tokenizer():
    """Its words are w1 to w255, but for the image's."""
    names = {"<image>" if n == IMAGE else f"w{n}": n for n in range(zoo.VOCAB_SIZE)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(names, unk_token="w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "extra_special_tokens": {"image_token": "<image>"}}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def llava_processor():
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size=12)
    return transformers.LlavaProcessor(
        pictures, tokenizer(), PATCH, "default", num_additional_image_tokens=1
    )
