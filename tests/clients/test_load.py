"""10,000 requests from 64 clients, on a cache small enough to be evicted and to run out."""

import http.client
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conftest import STORY, eventually, only

CLIENTS, ROUNDS, PER_ROUND = 64, 5, 2000


def post(connection, path, body):
    connection.request("POST", path, json.dumps(body))
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response


def ask(connection, number, words):
    """Whether the request was seen through. Its number decides its token and its lengths."""
    dice = random.Random(number)
    # Each round begins with more long answers than the cache holds.
    token, tokens = dice.choice(list(words)), 100 if number % PER_ROUND < CLIENTS else dice.randint(1, 12)
    prompt = [1000 + number % 50] * 32 * dice.randrange(2) + [
        dice.randrange(3, 4000) for _ in range(dice.randint(1, 32))
    ]
    body = {"prompt": prompt, "max_tokens": tokens, "stream": dice.random() < 0.5, **only(token)}
    if number % 10 == 0:
        connection.request("POST", "/v1/completions", json.dumps(body | {"max_tokens": 400}))
        if body["stream"] and dice.random() < 0.7:
            with connection.getresponse() as response:
                response.readline()
        connection.close()
        return False

    text = post(connection, "/v1/completions", body | {"stream_options": {"include_usage": True}}).read().decode()
    if body["stream"]:
        *chunks, done = re.findall(r"^data: (.*)$", text, re.MULTILINE)
        assert done == "[DONE]"
    else:
        chunks = [text]
    chunks = [json.loads(chunk) for chunk in chunks]
    assert "".join(choice["text"] for chunk in chunks for choice in chunk["choices"]) == words[token] * tokens
    assert (chunks[-1]["usage"]["prompt_tokens"], chunks[-1]["usage"]["completion_tokens"]) == (len(prompt), tokens)
    return True


def test_no_answer_is_lost_or_mixed_and_memory_stays_flat(serve):
    server = serve("-m", STORY, "--ctx-size", "512", "--max-batch", "32", "--max-memory", "26MB")
    process = Path(f"/proc/{server.process.pid}")

    def connect():
        return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)

    def client(numbers):
        connection = connect()
        answered = sum(ask(connection, number, words) for number in numbers)
        connection.close()
        return answered

    words = {it: json.load(post(connect(), "/detokenize", {"tokens": [it]}))["prompt"] for it in range(400, 900)}
    words = {token: word for token, word in words.items() if word.isascii()}
    # The kernels' own workspaces are first touched by a step of full size, whenever the load happens to make one.
    post(connect(), "/v1/completions", {"prompt": [7] * 511, "max_tokens": 1}).read()
    resident, files = [], []
    for first in range(0, ROUNDS * PER_ROUND, PER_ROUND):
        with ThreadPoolExecutor(CLIENTS) as pool:
            shares = [range(first + index, first + PER_ROUND, CLIENTS) for index in range(CLIENTS)]
            assert sum(pool.map(client, shares)) == PER_ROUND * 9 // 10
        gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
        eventually(lambda gauges=gauges: not any(map(server.metric, gauges)))
        resident.append(int(re.search(r"VmRSS:\s+(\d+)", (process / "status").read_text())[1]) / 1000)
        files.append(len(list((process / "fd").iterdir())))

    preemptions, hits = server.metric("num_preemptions_total"), server.metric("prefix_cache_hits_total")
    print(f"resident MB after each {PER_ROUND}: {resident}; {preemptions:.0f} preemptions, {hits:.0f} cached tokens")
    assert resident[-1] < 1.05 * resident[0] and max(files) < 30
    assert preemptions > 0 and hits > 0
