"""The documented recipe for replicas: two real workers behind vllm-router, one of which dies under load."""

import re
import shlex
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from conftest import FOX, ROOT, STORY, eventually, only

KEY = "sesame"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def replicas(serve, tmp_path):
    workers = [serve("-m", STORY, "--ctx-size", "512", "--threads", "1", key=KEY) for _ in range(2)]
    recipe = re.search(r"^vllm-router (?:.*\\\n)*.*", (ROOT / "docs/server.md").read_text(), re.MULTILINE)[0]
    recipe = recipe.replace("http://one:8080", workers[0].url).replace("http://two:8080", workers[1].url)
    command, port = shlex.split(recipe.replace("\\\n", " ").replace("$TERNION_API_KEY", KEY)), free_port()
    ports = ["--port", str(port), "--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    with (tmp_path / "router.log").open("w") as log:
        router = subprocess.Popen([*command, *ports], stdout=log, stderr=log)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0, timeout=120)

    def is_ready():
        assert router.poll() is None, (tmp_path / "router.log").read_text()
        try:
            return client.models.list().data
        except openai.APIError:
            return False

    try:
        eventually(is_ready)
        yield client, workers
    finally:
        router.kill()
        router.wait()


def test_killing_a_worker_loses_only_the_streams_that_it_had_begun(replicas):
    client, workers = replicas
    word = workers[0].client.chat.completions.create(model="any", messages=FOX, max_tokens=1, **only(500))
    word, killed = word.choices[0].message.content, threading.Event()

    def converse(number):
        """Asks until it has had ten answers since the death, and counts those that broke off."""
        broken, since, streams = 0, 0, number % 2 == 1
        for turn in range(10_000):
            messages = [{"role": "user", "content": f"{number * 7919 + turn * 104_729} things"}]
            since += killed.is_set()
            answer = client.chat.completions.create(
                model="any", messages=messages, max_tokens=30, stream=streams, **only(500)
            )
            if not streams:
                assert answer.choices[0].message.content == word * 30
            elif (text := whole_stream(answer)) is None:
                broken += 1
            else:
                assert text == word * 30
            if since == 10:
                return broken
        raise AssertionError("no worker was killed")

    with ThreadPoolExecutor(16) as pool:
        results = pool.map(converse, range(16))
        try:
            eventually(lambda: all(worker.metric("generation_tokens_total") > 1500 for worker in workers))
            eventually(lambda: workers[0].metric("num_requests_running") > 1)
        finally:
            workers[0].process.kill()
            killed.set()
        broken = list(results)
    print(f"{sum(broken)} streams broke off")
    assert max(broken) <= 1


def whole_stream(stream):
    try:
        choices = [chunk.choices[0] for chunk in stream]
    except openai.APIError:
        return None
    return "".join(it.delta.content or "" for it in choices) if choices and choices[-1].finish_reason else None
