#!/usr/bin/env python3
"""Write the tiny random checkpoints that the tests run, each with transformers' log-probabilities in f32.

usage: make_fixtures.py crates/ternion/tests/data    (needs torch, transformers and accelerate)

They cover what the bundled model does not: llama3 RoPE, biases, an untied head, shards, each float type, a head size
other than hidden / heads, and the two ternary scale conventions.
"""

import json
import os
import string
import sys
from pathlib import Path
from typing import Any

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

TEXT = "the quick brown fox jumps over the lazy dog, and then it runs back home before the rain begins to fall."
ALPHABET = string.ascii_lowercase + " ,."
SHAPE = {"vocab_size": 40, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 128}
SHAPE |= {"bos_token_id": 38, "eos_token_id": 39}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
FIXTURES: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "llama3-rope-f16": (
        torch.float16,
        {"model_type": "llama", "head_dim": 16, "rope_theta": 500.0, "rope_scaling": LLAMA3},
    ),
    "llama-biased-f32": (
        torch.float32,
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama-ternary": (torch.bfloat16, {"model_type": "llama", "quantization_config": {"quant_method": "bitnet"}}),
    "bitnet-biased": (
        torch.bfloat16,
        {
            "model_type": "bitnet",
            "attention_bias": True,
            "quantization_config": {"quant_method": "bitnet", "linear_class": "autobitlinear"},
        },
    ),
}


def random_tensors(config: dict[str, Any], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    quantization = config.get("quantization_config")
    plain = transformers.AutoConfig.for_model(**{k: v for k, v in config.items() if k != "quantization_config"})
    tensors = {}
    for name, like in transformers.AutoModelForCausalLM.from_config(plain).named_parameters():
        if "norm" in name:
            tensors[name] = (1 + 0.3 * torch.randn_like(like)).to(dtype)
        elif quantization and name.endswith("proj.weight"):
            quarters = torch.randint(0, 3, (4, like.shape[0] // 4, like.shape[1]), dtype=torch.uint8)
            tensors[name] = quarters[0] | quarters[1] << 2 | quarters[2] << 4 | quarters[3] << 6
            scale = (1 + torch.rand(1)) / like.shape[1] ** 0.5
            tensors[name + "_scale"] = (scale if "linear_class" in quantization else 1 / scale).to(dtype)
        else:
            tensors[name] = (1.5 * torch.randn_like(like) / like.shape[-1] ** 0.5).to(dtype)
    return tensors


def write(folder: Path, config: dict[str, Any], dtype: torch.dtype) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(ALPHABET)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)

    tensors = random_tensors(config, dtype)
    shard_of = {name: f"model-{1 + ('layers.0' in name):05}-of-00002.safetensors" for name in tensors}
    for shard in set(shard_of.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}) + "\n")

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu")
    torch.nn.Module.float(model)  # The loader leaves quantized layers in their stored type, and refuses a cast.
    tokens = torch.tensor(tokenizer.encode(TEXT).ids)
    with torch.no_grad():
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    expected = {
        "transformers": transformers.__version__,
        "text": TEXT,
        "logprobs": [round(x, 5) for x in logprobs.tolist()],
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    for fixture, (float_type, keys) in FIXTURES.items():
        write(Path(sys.argv[1]) / fixture, SHAPE | keys, float_type)
