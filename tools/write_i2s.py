#!/usr/bin/env python3
"""Write a packed BitNet checkpoint as GGUF, laid out as Microsoft's I2_S file is.

usage: write_i2s.py FOLDER OUT.gguf    (needs gguf, ml_dtypes and safetensors)

The checkpoint's scales must multiply, and its tokenizer must be byte-level BPE with GPT-2's splitting.
"""

import json
import sys
from pathlib import Path
from typing import Any, cast

import gguf
import ml_dtypes  # noqa: F401  (It gives numpy bfloat16.)
import numpy as np
from safetensors.numpy import load_file

ARCHITECTURE = "bitnet-b1.58"
# The gguf package has no name for this type, and writes the number as it is.
I2_S = cast(gguf.GGMLQuantizationType, 36)
SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
}
MODULES = {f"{part}_proj": f"attn_{part}" for part in "qkv"} | {"o_proj": "attn_output"}
MODULES |= {f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
MODULES |= {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
MODULES |= {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}


def add_text(writer: Any, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(True)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"])


def repack(quarters: Any, scale: Any) -> Any:
    """From four bands of rows in each byte, to four runs of 32 weights in each block, the first in the highest bits."""
    runs = np.concatenate([quarters >> shift & 3 for shift in (0, 2, 4, 6)]).reshape(-1, 4, 32)
    codes = runs[:, 0] << 6 | runs[:, 1] << 4 | runs[:, 2] << 2 | runs[:, 3]
    return np.concatenate([codes.ravel(), scale.astype(np.float32).view(np.uint8), np.zeros(28, np.uint8)])


def write(folder: Path, out: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(out, ARCHITECTURE)
    for key, source in SIZES.items():
        writer.add_uint32(f"{ARCHITECTURE}.{key}", config[source])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_text(writer, folder, config)
    tensors = load_file(folder / "model.safetensors")
    for source, tensor in tensors.items():
        *path, module, suffix = source.split(".")
        name = "".join(f"blk.{part}." for part in path if part.isdigit()) + f"{MODULES.get(module, module)}.{suffix}"
        if tensor.dtype == np.uint8:
            packed = repack(tensor, tensors[f"{source}_scale"])
            # The writer would work out a shape for unsigned bytes.
            writer.add_tensor(name, packed.view(np.int8), (4 * len(tensor), tensor.shape[1]), I2_S)
        elif suffix != "weight_scale":
            writer.add_tensor(name, tensor.astype(np.float32 if tensor.ndim == 1 else np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]))
