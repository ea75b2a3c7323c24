#!/usr/bin/env python3
"""Write the tiny random checkpoints that the tests run, each with its reference's log-probabilities in f32.

usage: make_fixtures.py crates/ternion/tests/data [NAME...]

It needs torch, transformers, sentence-transformers, accelerate, peft, compressed-tensors, auto-round, mlx-lm, gguf,
sentencepiece, Pillow and torchvision, and for GGUF what those modules say.
"""

import os
import sys
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"

from fixtures import (
    adapters,
    architectures,
    converted,
    encoders,
    fp8,
    gguf_blocks,
    gguf_models,
    heads,
    inkling,
    integers,
    maple,
    microscaled,
    mxfp4,
    pictures,
    quantized,
    rotated,
    sharded,
    smolvlm,
    ternary,
    towers,
)

if __name__ == "__main__":
    data, names = Path(sys.argv[1]), sys.argv[2:]
    writers = sharded.WRITERS | architectures.WRITERS | converted.WRITERS | quantized.WRITERS | ternary.WRITERS
    writers |= gguf_blocks.WRITERS | gguf_models.WRITERS | mxfp4.WRITERS | fp8.WRITERS | encoders.WRITERS
    writers |= integers.WRITERS | rotated.WRITERS | adapters.WRITERS | maple.WRITERS | heads.WRITERS
    writers |= microscaled.WRITERS | pictures.WRITERS | smolvlm.WRITERS | towers.WRITERS | inkling.WRITERS
    for name in names or writers:
        print(name, flush=True)
        writers[name](data / name)
