"""The official OpenAI client against `ternion serve`."""

import json
import signal
import subprocess

import openai
import pytest
from conftest import BINARY, FOX, STORY, eventually, only
from prometheus_client.openmetrics.parser import text_string_to_metric_families

SMALL = ("-m", STORY, "--max-batch", "4")


def generated(*options):
    command = [BINARY, "generate", "-m", STORY, "-p", FOX[0]["content"], "--json", *options]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def strict(server):
    """A client that holds every response to OpenAI's schema."""
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", _strict_response_validation=True)


def test_chat_gives_what_generate_gives_whole_and_streamed(serve):
    chat = strict(serve(*SMALL, "--temp", "0.9", "--seed", "3")).chat.completions
    expected = generated("-n", "40", "--temp", "0.9", "--seed", "3")
    whole = chat.create(model="any", messages=FOX, max_completion_tokens=40)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected["text"], "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(expected["prompt_tokens"]), 40)

    with chat.stream(model="any", messages=FOX, max_tokens=40, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert (streamed.choices[0].message.content, streamed.usage) == (expected["text"], whole.usage)
    assert (
        chat.create(model="any", messages=FOX, max_tokens=40, temperature=0).choices[0].message.content
        == (generated("-n", "40")["text"])
    )


def test_choices_stop_strings_and_log_probabilities(serve):
    chat = strict(serve(*SMALL)).chat.completions
    answer = chat.create(model="any", messages=FOX, n=3, stop=["n a t"], logprobs=True, top_logprobs=2)
    assert [(it.index, it.message.content, it.finish_reason) for it in answer.choices] == [
        (index, "Once upo", "stop") for index in range(3)
    ]
    first = answer.choices[0].logprobs.content[0]
    assert (first.token, bytes(first.bytes), len(first.top_logprobs)) == ("Once", b"Once", 2)

    with chat.stream(model="any", messages=FOX, max_tokens=4, logprobs=True) as stream:
        entries = stream.until_done().current_completion_snapshot.choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["Once", " upon", " a", " time"]


def test_completions_take_text_or_ids_and_echo(serve):
    client, expected = serve(*SMALL).client, generated("-n", "16")
    assert client.completions.create(model="any", prompt=expected["prompt_tokens"]).choices[0].text == expected["text"]
    settings = {"model": "any", "prompt": ["Once upon", "Once upon a"], "max_tokens": 1, "echo": True, "logprobs": 1}
    choices = client.completions.create(**settings).choices
    assert [choice.text for choice in choices] == ["Once upon a", "Once upon a time"]
    assert choices[1].logprobs.tokens[-2:] == [" a", " time"] and choices[1].logprobs.token_logprobs[0] is None
    chunks = client.completions.create(**settings, stream=True, extra_body={"top_k": 1, "min_p": 0.1})
    assert "".join(it.choices[0].text for it in chunks if it.choices[0].index == 1) == "Once upon a time"


def test_the_next_turn_is_cached(serve):
    chat = serve(*SMALL).client.chat.completions
    messages = [{"role": "user", "content": [{"type": "text", "text": "Tell me about a fox. " * 40}]}]
    first = chat.create(model="any", messages=messages, max_tokens=10)
    second = chat.create(model="any", messages=[*messages, first.choices[0].message, *FOX], max_tokens=1)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 36


def test_errors_become_the_clients_exceptions_and_nothing_private_is_logged(serve):
    server = serve("-m", STORY, "-v", "--max-batch", "1", "--max-queue", "0", "--alias", "tales", key="sesame")
    chat, secret = server.client.chat.completions, [{"role": "user", "content": "swordfish"}]
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("tales", 4096)]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError) as refusal:
        chat.create(model="any", messages=secret, top_p=2)
    assert refusal.value.param == "top_p"
    with pytest.raises(openai.BadRequestError, match=r"\d+ tokens.*4096"):
        chat.create(model="any", messages=secret * 1000)
    with pytest.raises(openai.APIStatusError, match="413.*8 MiB"):
        chat.create(model="any", messages=[{"role": "user", "content": "a" * 30_000_000}])
    with chat.create(model="any", messages=secret, stream=True, **only(500)), pytest.raises(openai.RateLimitError):
        chat.create(model="any", messages=secret)
    eventually(lambda: server.metric("num_requests_running") + server.metric("num_requests_waiting") == 0)
    assert chat.create(model="any", messages=secret, max_tokens=2).model == "tales"
    log = server.log.read_text()
    assert "POST /v1/chat/completions 429" in log and "swordfish" not in log and "sesame" not in log


def test_prometheus_reads_the_metrics(serve):
    server = serve(*SMALL)
    server.client.chat.completions.create(model="any", messages=FOX, max_tokens=3)
    report = server.client.get(f"{server.url}/metrics", cast_to=str)
    kinds = {family.name: family.type for family in text_string_to_metric_families(report)}
    assert kinds["vllm:kv_cache_usage_perc"] == "gauge" and kinds["vllm:time_to_first_token_seconds"] == "histogram"


def test_sigterm_finishes_running_requests_and_a_second_one_does_not(serve):
    server = serve(*SMALL)
    stream = server.client.chat.completions.create(model="any", messages=FOX, max_tokens=1500, stream=True, **only(500))
    server.process.send_signal(signal.SIGTERM)
    assert sum(bool(chunk.choices[0].delta.content) for chunk in stream) == 1500
    assert server.process.wait(60) == 0

    server = serve(*SMALL)
    with server.client.chat.completions.create(model="any", messages=FOX, n=64, stream=True, **only(500)):
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "finishing" in server.log.read_text())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 1


def test_it_binds_to_loopback_and_says_when_it_cannot_start(serve):
    server = serve("--random", f"{STORY}/config.json", "--max-batch", "2")
    assert server.url.startswith("http://127.0.0.1:")
    usage = server.client.completions.create(model="any", prompt="twelve bytes", max_tokens=7).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (12, 7)
    for options, status, words in [
        (["--port", server.url.rsplit(":", 1)[1]], 1, "another --port"),
        (["--api-key", ""], 2, "API key"),
        (["--top-p", "2"], 2, "top-p"),
        (["--port", "0", "--max-memory", "1MB"], 1, "--max-memory"),
    ]:
        ran = subprocess.run(
            [BINARY, "serve", *SMALL, *options], check=False, capture_output=True, text=True, timeout=60
        )
        assert ran.returncode == status and words in ran.stderr, ran.stderr


def test_a_server_started_as_vllm_is(serve):
    server = serve(STORY, "--served-model-name", "tales", "--max-model-len", "192")
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("tales", 192)]
