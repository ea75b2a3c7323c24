#!/usr/bin/env python3
"""Counts a decode step of BitNet 2B and of Qwen3-30B-A3B on an emulated gfx1151, and models what would bound it.

Each model has its real widths and head, and one layer of random weights. The figures are counts, and a model built on
them. They are not speeds: the emulator has no caches, latencies or clock. The status is 1 if a product misses a goal.
"""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The Radeon 8060S. Each of a compute unit's two SIMDs issues one instruction in a cycle.
COMPUTE_UNITS = 40
INSTRUCTIONS_PER_SECOND = COMPUTE_UNITS * 2 * 2.9e9
BYTES_PER_SECOND = 256e9
# With more for each byte, issuing them would take longer than the memory.
BALANCE = INSTRUCTIONS_PER_SECOND / BYTES_PER_SECOND

# Each matrix has an allocation of its own, and a product reads less than this of anything else.
LEAST_MATRIX_BYTES = 64 << 10
# A scale and a bias take a word for every 32 bytes of 4-bit codes, and are loaded as that.
LEAST_WIDE_SHARE = 32 / 36
# Some instructions take several cycles, and not every cycle issues one.
MOST_ISSUE_SHARE = 0.5

PREFIX = "ternion-emulator: "
SHARED_KEYS = {"num_hidden_layers": 1, "max_position_embeddings": 4096}


@dataclass
class Model:
    name: str
    layers: int
    # What differs from the defaults of its type.
    config: dict[str, Any]
    formats: list[str]


MODELS = [
    Model("bitnet-2b", 30, {"model_type": "bitnet", "tie_word_embeddings": True}, ["ternary", "bf16"]),
    Model("qwen3-30b-a3b", 48, {"model_type": "qwen3_moe", "head_dim": 128}, ["4bit", "4bit"]),
]


@dataclass
class Dispatch:
    kernel: str
    instructions: int
    registers: int
    scratch_bytes: int
    resident_waves: float
    # Distinct bytes of weights, the bytes of all their loads, and those of the 16-byte ones.
    weight_bytes: int
    loaded_bytes: int
    wide_bytes: int

    @staticmethod
    def parse(line: str) -> "Dispatch":
        counts = json.loads(line.removeprefix(PREFIX))
        is_product = counts["kernel"].endswith("_gemv")
        matrices = [it for it in counts["loads"] if is_product and it["distinct_bytes"] >= LEAST_MATRIX_BYTES]
        return Dispatch(
            **{key: counts[key] for key in ["kernel", "instructions", "registers", "scratch_bytes", "resident_waves"]},
            weight_bytes=sum(it["distinct_bytes"] for it in matrices),
            loaded_bytes=sum(sum(it["bytes_by_width"].values()) for it in matrices),
            wide_bytes=sum(it["bytes_by_width"].get("16", 0) for it in matrices),
        )

    def row(self) -> str:
        cells = [f"{self.instructions:,}", str(self.registers), f"{self.resident_waves:g}"]
        if self.weight_bytes > 0:
            cells += [
                f"{self.weight_bytes:,}",
                f"{self.loaded_bytes / self.weight_bytes:.3f}",
                f"{self.wide_bytes / self.loaded_bytes:.0%}",
                f"{self.instructions / self.weight_bytes:.3f}",
            ]
        return table_row(self.kernel, cells)

    def misses(self) -> list[str]:
        goals = {
            "spills": self.scratch_bytes > 0,
            "reads weights more than once": self.loaded_bytes > self.weight_bytes,
            "reads weights in narrow loads": self.wide_bytes < LEAST_WIDE_SHARE * self.loaded_bytes,
        }
        return [f"{self.kernel} {miss}" for miss, is_missed in goals.items() if is_missed]


def table_row(kernel: str, cells: list[str]) -> str:
    return f"{kernel:18}" + "".join(f"{cell:>14}" for cell in cells)


def count_step(model: Model) -> tuple[list[Dispatch], int]:
    """The dispatches of a decode step, and the bytes that `bench` expects it to read."""
    settings = {"TARGET": "gfx1151", "COMPUTE_UNITS": str(COMPUTE_UNITS), "COUNT": "1"}
    environment = os.environ | {f"TERNION_EMULATOR_{name}": value for name, value in settings.items()}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(model.config | SHARED_KEYS))
        weights, head = model.formats
        command = [str(Path(__file__).with_name("on-emulated-amd")), "bench", "--device", "rocm", "--json"]
        command += ["--random", str(config), "--weights", weights, "--head", head]
        command += ["--prompt", "1", "--tokens", "1", "--runs", "1"]
        run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit(run.stderr[-2000:])
    dispatches = [Dispatch.parse(line) for line in run.stderr.splitlines() if line.startswith(PREFIX + "{")]
    kernels = [dispatch.kernel for dispatch in dispatches]
    start = max(index for index, kernel in enumerate(kernels) if kernel == "embed")
    return dispatches[start : kernels.index("sample", start) + 1], json.loads(run.stdout)["bytes_per_token"]


def report(model: Model) -> list[str]:
    """Prints the model's table, and returns the goals that it misses."""
    step, expected_bytes = count_step(model)
    headings = ["instructions", "registers", "waves/SIMD", "weight bytes", "times read", "in 16 bytes", "instr./byte"]
    print(table_row(model.name, headings), *(dispatch.row() for dispatch in step), sep="\n")
    misses = [miss for dispatch in step for miss in dispatch.misses()]
    if abs(sum(dispatch.weight_bytes for dispatch in step) / expected_bytes - 1) > 0.01:
        misses.append(f"the weights that were counted are not the {expected_bytes} bytes of a token")

    # The last product is the head's. Only the last layer gathers the rows that go on to it.
    *products, _ = [index for index, dispatch in enumerate(step) if dispatch.weight_bytes > 0]
    layer = [dispatch for dispatch in step[products[0] : products[-1] + 1] if dispatch.kernel != "gather"]
    token = step + (model.layers - 1) * layer
    weight_bytes = sum(dispatch.weight_bytes for dispatch in token)
    per_byte = sum(dispatch.instructions for dispatch in token) / weight_bytes
    print(
        f"With {model.layers} layers, a token has {weight_bytes / 1e6:.0f} MB of weights and {per_byte:.3f} instructions"
        f" for each byte. By the model, issuing those takes {per_byte / BALANCE:.0%} of the memory's time.\n"
    )
    if per_byte > MOST_ISSUE_SHARE * BALANCE:
        misses.append("a token has too many instructions to be bound by memory")
    return [f"{model.name}: {miss}" for miss in misses]


if __name__ == "__main__":
    sys.exit("\n".join(miss for model in MODELS for miss in report(model)) or None)
