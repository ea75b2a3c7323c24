#!/usr/bin/env python3
"""Write the points of GGUF's IQ types, as the `gguf` package decodes a block that names each of them.

usage: derive_lattices.py crates/ternion-plan/lattices
"""

import sys
import textwrap
from pathlib import Path

import gguf
import numpy as np

# For each file: a type that has its points, their number and their width, and the byte of a block that has the first index's high bits.
# The index's low byte follows the block's scale.
KINDS = {
    "iq1": ("IQ1_S", 2048, 8, 34),
    "iq2_xxs": ("IQ2_XXS", 256, 8, 3),
    "iq2_xs": ("IQ2_XS", 512, 8, 3),
    "iq2_s": ("IQ2_S", 1024, 8, 66),
    "iq3_xxs": ("IQ3_XXS", 256, 4, 3),
    "iq3_s": ("IQ3_S", 512, 4, 66),
}


def points(name: str, count: int, width: int, high_byte: int) -> list[str]:
    """Each is a digit for each coordinate, which is the rank of its value."""
    kind = gguf.GGMLQuantizationType[name]
    blocks = np.zeros((count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    blocks[:, :2] = np.array([1], np.float16).view(np.uint8)
    blocks[:, high_byte], blocks[:, 2] = np.divmod(np.arange(count), 256)
    values = gguf.dequantize(blocks, kind)[:, :width]
    return ["".join(map(str, point)) for point in np.searchsorted(np.unique(values), values)]


if __name__ == "__main__":
    for file, kind in KINDS.items():
        (Path(sys.argv[1]) / f"{file}.txt").write_text(textwrap.fill(" ".join(points(*kind)), 145) + "\n")
