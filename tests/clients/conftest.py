"""Starts the real binary, TERNION_BINARY or the release build, on free ports of the loopback interface."""

import os
import re
import subprocess
import time
import urllib.request
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("TERNION_BINARY", str(ROOT / "target/release/ternion"))
STORY = str(ROOT / "models/story-bitnet")
FOX = [{"role": "user", "content": "Tell me a story about a brave fox."}]

pytest_plugins = ["page"]
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
os.environ.setdefault("TERNION_DEVICE", "cpu")


def eventually(has_happened, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := has_happened()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def only(token):
    """Settings under which the answer is a run of one token, so that it shows whose it is."""
    return {"logit_bias": {str(token): 100}, "temperature": 0}


class Server:
    def __init__(self, log, *options, key=None):
        self.log, self.key = log, key
        environment = os.environ | ({"TERNION_API_KEY": key} if key else {})
        with log.open("w") as file:
            command = [BINARY, "serve", "--port", "0", *options]
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)

    def wait_until_listening(self):
        def address():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"listening on (\S+)\n", self.log.read_text())

        self.url = eventually(address)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=120)

    def metric(self, name):
        request = urllib.request.Request(f"{self.url}/metrics", headers={"Authorization": f"Bearer {self.key}"})
        with urllib.request.urlopen(request) as response:
            return float(re.search(rf"^vllm:{name}\{{.*\}} (\S+)$", response.read().decode(), re.MULTILINE)[1])


@pytest.fixture
def serve(tmp_path):
    servers = []

    def start(*options, key=None):
        servers.append(Server(tmp_path / f"server-{len(servers)}.log", *options, key=key))
        servers[-1].wait_until_listening()
        return servers[-1]

    yield start
    for server in servers:
        server.process.kill()
        server.process.wait()
        assert "panicked" not in server.log.read_text()
