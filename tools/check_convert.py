#!/usr/bin/env python3
"""Converts float models to 4, 6 and 8 bits, loads each result in mlx-lm, and compares it with `ternion score`.

    tools/check_convert.py target/release/ternion HuggingFaceTB/SmolLM2-135M-Instruct crates/ternion/tests/data/qwen3

It prints the mean difference of the log-probabilities. Ternion's CPU kernels round the inputs of products to int8, so
the allowance follows from mlx-lm's own drift when it rounds so. It needs what make_fixtures.py does.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
from fixtures.converted import inputs_rounded_to_int8

STORY = (
    "Once upon a time, a little fox lived at the edge of a big forest. Every morning she ran down to the river to look "
    "at the fish. One day she saw a bird that could not fly, so she took it home and gave it some bread. They became "
    "best friends, and played together until the sun went down."
)
# The two round differently, so each may be a drift from the exact result.
DRIFTS_ALLOWED = 2
# Ternion's cache of keys and values is f16.
LEAST_ALLOWANCE = 2e-3


def logprobs(model: Any, tokens: list[int]) -> Any:
    logits = model(mx.array([tokens[:-1]]))[0].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits, -1, keepdims=True))[np.arange(len(tokens) - 1), tokens[1:]]


def check(ternion: str, source: str, width: str, folder: Path) -> tuple[bool, str]:
    def run(*args: str | Path, text: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run([ternion, *args], input=text, capture_output=True, text=True, check=False)

    converted = run("convert", "-m", source, "--quantize", width, "-o", folder)
    if converted.returncode:
        return False, converted.stderr.strip()
    # A fixture's own text has only the letters of its vocabulary.
    expected = Path(source) / "expected.json"
    text = json.loads(expected.read_text()).get("text", STORY.lower()) if expected.exists() else STORY
    scored = run("score", "-m", folder, "-f", "-", "--device", "cpu", "--json", text=text)
    if scored.returncode:
        return False, scored.stderr.strip()
    ours = json.loads(scored.stdout)
    warnings = [line for line in converted.stderr.splitlines() if "mlx-lm lacks" in line]
    try:
        model, tokenizer = mlx_lm.load(str(folder))[:2]
        as_stored = logprobs(model, ours["tokens"])
    except Exception as error:  # noqa: BLE001 - mlx-lm refuses a model with errors of many types
        return bool(warnings), f"mlx-lm fails with {error!r:.100} {' '.join(warnings)}"
    model.set_dtype(mx.float32)
    exact = logprobs(model, ours["tokens"])
    with inputs_rounded_to_int8():
        rounded = logprobs(model, ours["tokens"])
    difference, drift, stored = (np.abs(other - exact).mean() for other in (ours["logprobs"], rounded, as_stored))
    agrees = difference <= max(DRIFTS_ALLOWED * drift, LEAST_ALLOWANCE) and np.isfinite(stored)
    report = f"differs by {difference:.4f}; mlx-lm drifts by {drift:.4f} in int8, and {stored:.4f} in the stored type"
    if not expected.exists() and tokenizer.encode(text) != ours["tokens"]:
        return False, f"{report}; the tokens differ"
    return agrees or bool(warnings), " ".join([report, *warnings])


def main() -> int:
    ternion, *sources = sys.argv[1:]
    failures = 0
    for source in sources:
        for width in ("4bit", "6bit", "8bit"):
            with tempfile.TemporaryDirectory() as folder:
                passed, report = check(ternion, source, width, Path(folder) / "converted")
            print("ok  " if passed else "FAIL", Path(source).name, width, report, flush=True)
            failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
