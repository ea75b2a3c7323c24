#!/usr/bin/env python3
"""Times decode through `ternion serve` and through `ternion bench`, in turn, and prints their ratio.

    tools/time_server.py target/release/ternion --streams 1 32 -- --random bitnet-2b --device cuda

The options after `--` go to both commands. It needs only Python's standard library.
"""

import argparse
import json
import random
import selectors
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

# A token that ends within a character has no event of its own, so the speed errs on the low side.
EVENT = b'"finish_reason":null'


def through_bench(binary: str, options: list[str], streams: int, prompt: int, tokens: int) -> float:
    work = ["--batch", str(streams), "--prompt", str(prompt), "--tokens", str(tokens), "--runs", "1"]
    ran = subprocess.run([binary, "bench", "--json", *work, *options], check=True, capture_output=True)
    return float(json.loads(ran.stdout)["decode_tok_s"])


def serving(binary: str, options: list[str], context: int, batch: int) -> AbstractContextManager[int]:
    return serving_with(binary, ["--ctx-size", str(context), "--max-batch", str(batch), *options])


@contextmanager
def serving_with(binary: str, options: list[str]) -> Iterator[int]:
    """Runs a server, and gives its port."""
    command = [binary, "serve", "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        reader = threading.Thread(target=list, args=[server.stderr], daemon=True)
        try:
            lines = []
            for line in server.stderr or []:
                lines.append(line)
                if line.startswith("listening on"):
                    break
            else:
                raise SystemExit("".join(lines))
            # A full pipe would stall its log.
            reader.start()
            yield int(lines[-1].rsplit(":", 1)[1])
        finally:
            server.terminate()
            if reader.is_alive():
                reader.join()


def open_stream(port: int, prompt: int, tokens: int) -> socket.socket:
    ids = [random.randrange(256) for _ in range(prompt)]
    body = json.dumps({"prompt": ids, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def through_server(port: int, streams: int, prompt: int, tokens: int) -> float:
    """Tokens a second as the client reads them, from the last stream's first token until the first stream ends."""
    selector = selectors.DefaultSelector()
    received = {open_stream(port, prompt, tokens + 1): bytearray() for _ in range(streams)}
    for connection, so_far in received.items():
        selector.register(connection, selectors.EVENT_READ, (connection, so_far))
    silent = set(received)
    marks: list[tuple[float, int]] = []

    def mark() -> None:
        marks.append((time.perf_counter(), sum(so_far.count(EVENT) for so_far in received.values())))

    while selector.get_map():
        for key, _ in selector.select():
            connection, so_far = key.data
            so_far += (data := connection.recv(1 << 16))
            if connection in silent and EVENT in so_far:
                silent.remove(connection)
                if not silent:
                    mark()
            if not data:
                if silent or b'"finish_reason":"length"' not in so_far:
                    raise SystemExit(f"a stream failed, or ended before all had begun: {bytes(so_far[-300:])!r}")
                if len(marks) == 1:
                    mark()
                selector.unregister(connection)
                connection.close()
    (start, before), (end, after) = marks
    return (after - before) / (end - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--prompt", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("options", nargs="+")
    args = parser.parse_args()

    with serving(args.binary, args.options, args.prompt + args.tokens + 1, max(args.streams)) as port:
        print("streams      bench      serve  ratio")
        for streams in args.streams:
            work = streams, args.prompt, args.tokens
            pairs = [
                (through_bench(args.binary, args.options, *work), through_server(port, *work)) for _ in range(args.runs)
            ]
            bench, serve = map(statistics.median, zip(*pairs, strict=True))
            print(f"{streams:7} {bench:10.1f} {serve:10.1f} {serve / bench:6.2f}", flush=True)


if __name__ == "__main__":
    main()
