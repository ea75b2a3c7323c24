#!/usr/bin/env python3
"""Starts `ternion serve` with 6 GiB of address space and 1,024 files, and sends it every kind of heavy request at once.

    tools/overload_server.py target/release/ternion --max-wait 2

Ordinary streams run beside them, and must all succeed. The server must stay up and under 1 GB, and be idle afterwards.
It prints the longest wait for an ordinary request's first token, and judges that only with --max-wait. It needs Linux,
and only Python's standard library.
"""

import argparse
import contextlib
import http.client
import json
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MODEL = Path(__file__).resolve().parents[1] / "models/story-bitnet"
CHAT = "/v1/chat/completions"
FOX = [{"role": "user", "content": "Tell me a story about a brave fox."}]
MAX_TEXT = 8 << 20
MAX_BODY = 64 << 20
MAX_RESIDENT = 10**9


class Server:
    def __init__(self, binary: str, log: Path) -> None:
        limited = f'ulimit -v {6 << 20} && ulimit -n 1024 && exec "$@"'
        options = ["-m", str(MODEL), "--port", "0", "--device", "cpu", "--max-memory", "200MB"]
        with log.open("w") as file:
            self.process = subprocess.Popen(["sh", "-c", limited, "sh", binary, "serve", *options], stderr=file)
        while not (address := re.search(r"listening on http://\S+:(\d+)\n", log.read_text())):
            if self.process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.05)
        self.port = int(address[1])

    @contextlib.contextmanager
    def request(self, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("GET" if body is None else "POST", path, body)
            with connection.getresponse() as response:
                yield response

    def status(self, path: str, body: bytes | None = None) -> str:
        with self.request(path, body) as response:
            failed_midway = b'data: {"error"' in response.read()
            return "failed midway" if failed_midway else str(response.status)

    def stall(self, start: bytes) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self.port))
        # The server may close it at any time.
        with contextlib.suppress(ConnectionError):
            connection.sendall(start)
        return connection

    def peak_bytes(self) -> int:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def chat(**fields: object) -> bytes:
    return json.dumps({"messages": FOX, "max_tokens": 16, "stream": True, **fields}).encode()


def with_schema(schema: object, tokens: int) -> bytes:
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}}, max_tokens=tokens)


def filled(start: str, unit: str, end: str, size: int = MAX_TEXT) -> bytes:
    return (start + unit * ((size - len(start) - len(end)) // len(unit)) + end).encode()


def heavy_requests() -> Iterator[tuple[str, str, bytes, set[str]]]:
    """Each one's kind, path and body, and the statuses that it may get."""
    for _ in range(4):
        yield "a prompt of 8 MiB", "/tokenize", filled('{"prompt": "', "1,", '"}'), {"200"}
        yield "nested lists of 8 MiB", CHAT, filled('{"unknown": [', "[[[[0]]]],", "0]}"), {"413"}
    image = filled('{"messages": [{"role": "user", "content": "a", "images": ["', "A", '"]}]}', MAX_BODY)
    for _ in range(2):
        yield "an image of 64 MiB", "/api/chat", image, {"400"}
    arguments = '{"a": [' + ("[" * 50 + "1" + "]" * 50 + ",") * 4900 + "1]}"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    yield "nested lists in past calls", CHAT, chat(messages=[call] * 16), {"413"}
    group = {"type": "namespace", "name": "n" * 1_000_000, "tools": [{"name": str(index)} for index in range(3000)]}
    yield "a long namespace", "/v1/responses", json.dumps({"input": "a", "tools": [group]}).encode(), {"400"}
    yield "a word of 2 MiB", "/tokenize", json.dumps({"prompt": "a" * (2 << 20)}).encode(), {"200"}
    yield "two million ids", "/detokenize", json.dumps({"tokens": [7] * 2_000_000}).encode(), {"200"}
    for number in range(20):
        patterns = {f"^p{number}_{index}[a-z]+$": {"type": "integer"} for index in range(1500)}
        yield "1,500 patterns", CHAT, with_schema({"type": "object", "patternProperties": patterns}, 16), {"200", "400"}
    arrays = [{"type": "array", "items": {"$ref": "#"}, "minItems": 1, "maxItems": 2 + most} for most in range(200)]
    yield "200 recursive arrays", CHAT, with_schema({"anyOf": [*arrays, {"type": "null"}]}, 30), {"200", "400"}
    optional = {f"property_{index}": {"type": "boolean"} for index in range(501)}
    yield "501 properties", CHAT, with_schema({"type": "object", "properties": optional}, 200), {"200"}
    yield "128 choices", CHAT, chat(n=128, max_tokens=400, ignore_eos=True), {"200"}


def stalled_connections(server: Server) -> list[socket.socket]:
    upload = f"POST /tokenize HTTP/1.1\r\nContent-Length: {MAX_BODY}\r\n\r\n".encode() + b" " * (MAX_BODY - 1)
    headers = b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 30_000
    return [server.stall(start) for start in [b""] * 1100 + [headers] * 500 + [upload] * 5]


def waits(server: Server, body: bytes, is_over: Callable[[], bool]) -> list[float]:
    """Sends one ordinary request after another, and gives each one's wait for its first token."""
    seconds = []
    while not is_over():
        start = time.monotonic()
        with server.request(CHAT, body) as response:
            first = response.readline()
            seconds.append(time.monotonic() - start)
            answer = first + response.read()
        if b'"finish_reason":"length"' not in answer or server.status("/health") != "200":
            raise RuntimeError(f"an ordinary request failed: {answer[:300]!r}")
        time.sleep(0.05)
    return seconds


def overload(server: Server, max_wait: float) -> list[str]:
    """What went wrong."""
    heavy = list(heavy_requests())
    over = threading.Event()
    with ThreadPoolExecutor(len(heavy) + 2) as pool:
        # An agent's request is often too large to count as small.
        ordinary = [pool.submit(waits, server, body, over.is_set) for body in (chat(), chat(user="a" * 100_000))]
        try:
            stalled = stalled_connections(server)
            statuses = list(pool.map(lambda request: server.status(request[1], request[2]), heavy))
        finally:
            over.set()
        seconds = sorted(wait for client in ordinary for wait in client.result())
    for (kind, status), count in Counter(zip((request[0] for request in heavy), statuses, strict=True)).items():
        print(f"{count:3} x {kind}: {status}")
    for connection in stalled:
        connection.close()

    time.sleep(1)
    before = server.cpu_seconds()
    time.sleep(2)
    load = (server.cpu_seconds() - before) / 2
    peak = server.peak_bytes()
    print(f"{len(seconds)} ordinary requests began after {seconds[len(seconds) // 2]:.2f} s, at most {seconds[-1]:.2f}")
    print(f"the server peaked at {peak / 1e6:.0f} MB, and afterwards used {load:.0%} of a core")
    faults = {
        "a heavy request got the wrong status": any(
            status not in request[3] for request, status in zip(heavy, statuses, strict=True)
        ),
        "an ordinary request waited too long": seconds[-1] > max_wait,
        "the server took too much memory": peak > MAX_RESIDENT,
        "the server is not idle": load > 0.05,
    }
    return [fault for fault, has_happened in faults.items() if has_happened]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--max-wait", type=float, default=float("inf"), metavar="SECONDS")
    args = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as folder:
        server = Server(args.binary, Path(folder) / "log")
        try:
            faults = overload(server, args.max_wait)
        finally:
            server.process.kill()
    if faults:
        sys.exit("FAILED: " + "; ".join(faults))


if __name__ == "__main__":
    main()
