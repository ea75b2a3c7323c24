#!/usr/bin/env python3
"""Runs an embedder or a reranker in `ternion serve` and in sentence-transformers, in turn, and compares them.

    tools/compare_embeddings.py target/release/ternion sentence-transformers/all-MiniLM-L6-v2 --device cpu

Both are timed from texts to numbers, Ternion through HTTP. sentence-transformers gets its best of several batch sizes.
It fails if a cosine is under 0.9999, or a score differs by more than 0.001, from its results in f32.
"""

import argparse
import base64
import json
import random
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import sentence_transformers as st
import torch
from time_server import serving_with

QUERY = "How much memory does a model need?"


def mixed_texts(count: int) -> list[str]:
    """Passages of the manual, from 3 words to 200, and as many under 25 as over."""
    words = " ".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md"))).split()
    draw = random.Random(0)
    spans = [(draw.randrange(len(words) - 200), round(3 * (200 / 3) ** draw.random())) for _ in range(count)]
    return [" ".join(words[start : start + length]) for start, length in spans]


def post(port: int, path: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body | {"truncate": True}).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def through_ternion(port: int, texts: list[str], reranks: bool) -> Any:
    if reranks:
        results = post(port, "/v1/rerank", {"query": QUERY, "documents": texts, "return_documents": False})["results"]
        return np.array([result["relevance_score"] for result in sorted(results, key=lambda it: it["index"])])
    data = post(port, "/v1/embeddings", {"input": texts, "encoding_format": "base64"})["data"]
    return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in data])


def peer(name: str, device: str, dtype: torch.dtype, texts: list[str], reranks: bool) -> Callable[[int], Any]:
    """Gives the results for a batch size."""
    model = (st.CrossEncoder if reranks else st.SentenceTransformer)(name, device=device, model_kwargs={"dtype": dtype})
    if reranks:
        pairs = [(QUERY, text) for text in texts]
        return lambda batch: model.predict(pairs, batch_size=batch, activation_fn=torch.nn.Sigmoid())
    return lambda batch: model.encode(texts, batch_size=batch)


def agrees(ours: Any, theirs: Any) -> bool:
    if ours.ndim == 1:
        difference = float(np.abs(ours - theirs).max())
        print(f"largest difference of scores: {difference:.6f}")
        return difference <= 0.001
    ours, theirs = (it / np.linalg.norm(it, axis=1, keepdims=True) for it in (ours.astype(float), theirs.astype(float)))
    cosine = float((ours * theirs).sum(1).min())
    print(f"least cosine: {cosine:.8f}")
    return cosine > 0.9999


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3, help="0 compares only the results")
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 32, 128])
    args = parser.parse_args()

    texts = mixed_texts(args.texts)
    dtypes = [torch.float32, *([torch.float16] if args.device == "cuda" else [])]
    peers = {dtype: peer(args.model, args.device, dtype, texts, args.rerank) for dtype in dtypes}
    with serving_with(args.binary, ["-m", args.model, "--device", args.device]) as port:
        is_same = agrees(through_ternion(port, texts, args.rerank), peers[torch.float32](32))
        ways: list[tuple[torch.dtype | None, int]] = [(None, 0), *((it, n) for it in dtypes for n in args.batches)]
        rates = dict.fromkeys(ways, 0.0)
        for dtype, batch in args.runs * ways:
            started = time.perf_counter()
            peers[dtype](batch) if dtype else through_ternion(port, texts, args.rerank)
            rates[dtype, batch] = max(rates[dtype, batch], len(texts) / (time.perf_counter() - started))
    for (dtype, batch), rate in rates.items() if args.runs else []:
        name = f"sentence-transformers, {dtype}, batches of {batch}" if dtype else "Ternion"
        print(f"{name:60} {rate:8.1f} texts/s, Ternion's is {rates[None, 0] / rate:.2f} times that")
    sys.exit(not is_same)


if __name__ == "__main__":
    main()
