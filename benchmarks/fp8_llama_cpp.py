"""The optional peer for fp8 decode: llama.cpp's Q8_0. It needs ``llama-bench`` and ``gguf``."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch


def _write_model(model: Any, path: Path) -> None:
    """The same weights with no tokenizer, which ``llama-bench`` does not use."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().float().cpu().numpy()
        kind = gguf.GGMLQuantizationType.Q8_0 if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        stored = gguf.quants.quantize(values, kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def step_ms(model: Any, folder: Path, prompt: int, new: int) -> float | None:
    """A decode step after ``prompt`` tokens, with torch's thread count; ``None`` with no peer."""
    program = shutil.which("llama-bench")
    if program is None or importlib.util.find_spec("gguf") is None:
        print("  llama.cpp is left out: it needs llama-bench on PATH and the gguf package")
        return None
    _write_model(model, folder / "q8_0.gguf")
    settings = {"-m": folder / "q8_0.gguf", "-t": torch.get_num_threads(), "-p": 0, "-n": new}
    settings |= {"-d": prompt, "-r": 3, "-o": "json"}
    command = [program, *(str(item) for pair in settings.items() for item in pair)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(1e3 / result["avg_ts"])
