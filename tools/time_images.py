#!/usr/bin/env python3
"""Time images in Ternion and in transformers, side by side.

usage: time_images.py BINARY first-token [MODEL]
       time_images.py BINARY tower

`first-token` times a request with a 1024 x 768 PNG, from its file to the first token, on the CPU. transformers takes the faster
of bf16 and f32. `tower` times Qwen3.5's largest tower, with random weights in bf16, on a 1024 x 1024 image on an NVIDIA GPU:
from the patches in the host's memory to the features. It needs torch, torchvision, transformers and Pillow.
"""

import base64
import io
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch
import transformers
from fixtures.pictures import scene
from PIL import Image

ROUNDS = 7
QUESTION = "What is it?"
TINY = Path(__file__).resolve().parents[1] / "crates/ternion/tests/data/towers/qwen3.5"


def png(width: int, height: int, seed: int) -> bytes:
    file = io.BytesIO()
    scene(width, height, seed).save(file, "PNG")
    return file.getvalue()


def seconds(ask: Callable[[bytes], object], file: bytes) -> float:
    start = time.perf_counter()
    ask(file)
    return time.perf_counter() - start


def read_until(log: IO[str], pattern: str) -> re.Match[str]:
    lines = []
    for line in log:
        if found := re.search(pattern, line):
            return found
        lines.append(line)
    sys.exit("".join(lines))


@contextmanager
def serving(binary: str, model: str, device: str) -> Iterator[tuple[Callable[[bytes], object], IO[str]]]:
    """Gives a way to ask for an image's first token, and the server's log."""
    command = [binary, "serve", "--verbose", "--port", "0", "--ctx-size", "8192", "--device", device, "-m", model]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        address = read_until(server.stderr, r"listening on (\S+)")[1]

        def ask(file: bytes) -> object:
            image = {
                "type": "image_url",
                "image_url": {"url": "data:image/png;base64," + base64.b64encode(file).decode()},
            }
            body = {
                "messages": [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}],
                "max_tokens": 1,
            }
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"{address}/v1/chat/completions", json.dumps(body).encode()).read()

        try:
            yield ask, server.stderr
        finally:
            server.kill()


def first_token(binary: str, name: str = "HuggingFaceTB/SmolVLM-256M-Instruct") -> dict[str, list[float]]:
    processor = transformers.AutoProcessor.from_pretrained(name)

    def in_transformers(dtype: torch.dtype) -> Callable[[bytes], object]:
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)

        def ask(file: bytes) -> object:
            content = [{"type": "image", "image": Image.open(io.BytesIO(file))}, {"type": "text", "text": QUESTION}]
            inputs = processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
            return model.generate(**inputs.to(dtype), max_new_tokens=1, do_sample=False)

        return ask

    files = [png(1024, 768, seed) for seed in range(ROUNDS + 1)]
    peer = min(map(in_transformers, (torch.bfloat16, torch.float32)), key=lambda ask: seconds(ask, files[0]))
    times: dict[str, list[float]] = {"ternion": [], "transformers": []}
    with serving(binary, name, "cpu") as (ask, _):
        for file in files:
            times["ternion"].append(seconds(ask, file))
            times["transformers"].append(seconds(peer, file))
    return times


def tower(binary: str) -> dict[str, list[float]]:
    """The language model is one thin layer, which only has the real width."""
    config = json.loads((TINY / "config.json").read_text())
    config["text_config"] |= {"hidden_size": 5120, "max_position_embeddings": 8192}
    config["vision_config"] = {"out_hidden_size": 5120}
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**config))
    images = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 1 << 16, "longest_edge": 1 << 24})
    model = model.to("cuda", torch.bfloat16).eval()
    times: dict[str, list[float]] = {"ternion": [], "transformers": []}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        images.save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            shutil.copy(TINY / name, folder)
        with serving(binary, folder, "cuda") as (ask, log), torch.inference_mode():
            for seed in range(3 * ROUNDS):
                ask(png(1024, 1024, seed))
                number, unit = read_until(log, r"encoded in ([\d.]+)(m?)s").groups()
                times["ternion"].append(float(number) / (1000 if unit else 1))
                inputs = images(scene(1024, 1024, seed), return_tensors="pt")
                start = time.perf_counter()
                model.model.get_image_features(**inputs.to("cuda"))
                torch.cuda.synchronize()
                times["transformers"].append(time.perf_counter() - start)
    return times


if __name__ == "__main__":
    binary, what, *rest = sys.argv[1:]
    # The first round loads and warms up.
    ours, theirs = (
        statistics.median(it[1:]) for it in (tower(binary) if what == "tower" else first_token(binary, *rest)).values()
    )
    print(
        f"Ternion {ours * 1000:.1f} ms, transformers {transformers.__version__} {theirs * 1000:.1f} ms: {theirs / ours:.2f} times as fast"
    )
