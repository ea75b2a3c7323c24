#!/usr/bin/env python3
"""Keeps `ternion serve` busy with clients that each send a request as their last one ends, and compares it with `bench`.

    tools/time_load.py target/release/ternion -- --random llama-8b --weights 4bit --device cuda

The options after `--` go to both commands. It needs only Python's standard library.
"""

import argparse
import json
import selectors
import socket
import statistics
import subprocess
import time
from dataclasses import dataclass, field

from time_server import EVENT, open_stream, serving


@dataclass
class Stream:
    connection: socket.socket
    sent: float
    received: bytearray = field(default_factory=bytearray)
    # When each of its events was read.
    arrivals: list[float] = field(default_factory=list)


def implied_rate(binary: str, options: list[str], clients: int, prompt: int, tokens: int) -> float:
    """Requests a second, if prompts and answers took turns at the speeds of `bench`. A prompt gives the first token."""
    work = ["--batch", str(clients), "--prompt", str(prompt), "--tokens", str(tokens - 1), "--runs", "1"]
    speeds = json.loads(
        subprocess.run([binary, "bench", "--json", *work, *options], check=True, capture_output=True).stdout
    )
    return float(1 / (prompt / speeds["prefill_tok_s"] + (tokens - 1) / speeds["decode_tok_s"]))


def run_clients(port: int, clients: int, requests: int, prompt: int, tokens: int) -> list[Stream]:
    """The first so many streams to end, in that order. All the clients are busy until the last of those."""
    selector = selectors.DefaultSelector()
    ended: list[Stream] = []

    def send() -> None:
        stream = Stream(sent=time.perf_counter(), connection=open_stream(port, prompt, tokens))
        selector.register(stream.connection, selectors.EVENT_READ, stream)

    for _ in range(clients):
        send()
    while len(ended) < requests:
        for key, _ in selector.select():
            stream = key.data
            stream.received += (data := stream.connection.recv(1 << 16))
            stream.arrivals += [time.perf_counter()] * data.count(EVENT)
            if not data:
                if b'"finish_reason":"length"' not in stream.received:
                    raise SystemExit(f"a stream failed: {bytes(stream.received[-300:])!r}")
                selector.unregister(stream.connection)
                stream.connection.close()
                ended.append(stream)
                send()
    return ended[:requests]


def percentiles(seconds: list[float]) -> str:
    cuts = statistics.quantiles(seconds, n=100)
    return f"median {1e3 * cuts[49]:.1f} ms, 99th percentile {1e3 * cuts[98]:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--prompt", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=4, help="timed requests for each client, after one that is not")
    parser.add_argument("options", nargs="+")
    args = parser.parse_args()

    implied = implied_rate(args.binary, args.options, args.clients, args.prompt, args.tokens)
    with serving(args.binary, args.options, args.prompt + args.tokens, args.clients) as port:
        streams = run_clients(port, args.clients, (args.rounds + 1) * args.clients, args.prompt, args.tokens)
    # In the first round every prompt arrives at once.
    timed = streams[args.clients :]
    rate = len(timed) / (timed[-1].arrivals[-1] - streams[args.clients - 1].arrivals[-1])
    print(f"{rate:.1f} requests a second, {rate / implied:.2f} of the {implied:.1f} that `bench` implies")
    print("to the first token:", percentiles([stream.arrivals[0] - stream.sent for stream in timed]))
    gaps = [later - earlier for it in timed for earlier, later in zip(it.arrivals, it.arrivals[1:], strict=False)]
    print("between tokens:", percentiles(gaps))


if __name__ == "__main__":
    main()
