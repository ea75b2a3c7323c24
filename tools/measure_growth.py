#!/usr/bin/env python3
"""Runs each job at a usual size and at ten times that, and prints the time and the peak memory of both.

    tools/measure_growth.py target/release/ternion

It needs Linux, the hub, and only Python's standard library.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

STORY = str(Path(__file__).resolve().parents[1] / "models/story-bitnet")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def start(binary: str, *arguments: str) -> subprocess.Popen[str]:
    command = [binary, *arguments, "--device", "cpu"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(process: subprocess.Popen[str]) -> tuple[str, float]:
    """Its standard error, and its peak resident megabytes."""
    assert process.stderr
    log = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(log)
    return log, usage.ru_maxrss * 1024 / 1e6


def whole(binary: str, *arguments: str) -> Cost:
    started = time.monotonic()
    _, megabytes = finish(start(binary, *arguments))
    return Cost(time.monotonic() - started, megabytes)


def chat(number: int) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": f"Tell me a story about {number} foxes."}], "max_tokens": 16}


def prompt(binary: str, tokens: int) -> Cost:
    log, megabytes = finish(start(binary, "generate", "-m", SMOL, "--raw", "-n", "1", "-p", " the" * tokens))
    if not (speed := re.search(r"prompt tokens at ([\d.]+)/s", log)):
        raise SystemExit(log)
    return Cost(tokens / float(speed[1]), megabytes)


def score(binary: str, tokens: int) -> Cost:
    with tempfile.NamedTemporaryFile("w") as file:
        print(" the" * tokens, end="", file=file, flush=True)
        return whole(binary, "score", "-m", STORY, "--ctx-size", "512", "-f", file.name)


def batch(binary: str, requests: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        lines = Path(folder) / "in.jsonl"
        lines.write_text("".join(json.dumps(chat(number)) + "\n" for number in range(requests)))
        return whole(binary, "batch", str(lines), "-o", f"{folder}/out.jsonl", "-m", STORY)


def serve(binary: str, route: str, bodies: list[dict[str, object]], clients: int) -> Cost:
    server = start(binary, "serve", "-m", STORY, "--port", "0")
    assert server.stderr
    url = next(line for line in server.stderr if "listening on" in line).split()[-1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    started = time.monotonic()
    try:
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(lambda body: direct.open(url + route, json.dumps(body).encode()).read(), bodies))
    finally:
        seconds = time.monotonic() - started
        server.terminate()
    return Cost(seconds, finish(server)[1])


def in_turn(binary: str, requests: int) -> Cost:
    return serve(binary, "/v1/chat/completions", [chat(number) for number in range(requests)], 32)


def at_once(binary: str, requests: int) -> Cost:
    return serve(binary, "/v1/chat/completions", [chat(number) for number in range(requests)], requests)


def conversation(binary: str, messages: int) -> Cost:
    turns = [{"role": ("user", "assistant")[it % 2], "content": f"Turn {it} of a tale."} for it in range(messages)]
    return serve(binary, "/tokenize", [{"messages": turns}] * 100, 1)


JOBS: list[tuple[str, Callable[[str, int], Cost], int]] = [
    ("tokens in a prompt", prompt, 512),
    ("tokens scored", score, 4096),
    ("lines in a batch", batch, 1000),
    ("requests from 32 clients", in_turn, 1000),
    ("requests at once", at_once, 100),
    ("messages, laid out 100 times", conversation, 100),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    binary = parser.parse_args().binary
    print(f"{'job':36} seconds    x 10  ratio       MB     x 10")
    for name, job, size in JOBS:
        usual, large = job(binary, size), job(binary, 10 * size)
        times = f"{usual.seconds:7.2f} {large.seconds:7.2f} {large.seconds / usual.seconds:6.1f}"
        print(f"{f'{size} {name}':36} {times} {usual.megabytes:8.0f} {large.megabytes:8.0f}", flush=True)


if __name__ == "__main__":
    main()
