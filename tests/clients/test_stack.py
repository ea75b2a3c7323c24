"""Several models behind one port, through OpenAI's client and Ollama's."""

import concurrent.futures
import json
import random
import re
import subprocess
import time
from pathlib import Path

import httpx
import numpy as np
import ollama
import openai
import pydantic
import pytest
from conftest import BINARY, FOX, ROOT, STORY, eventually

DATA = ROOT / "crates/ternion/tests/data"
ENCODERS = DATA / "encoders"
TEXTS, QUERY, LONG = json.loads((ENCODERS / "texts.json").read_text()).values()
SMALL = ("--ctx-size", "512", "--max-batch", "4")
DOCUMENTS = [
    "Bread needs flour, water, salt and time.",
    "The fox swam across the river to save the lamb.",
    "The train to the coast leaves at noon.",
    "An owl hunts mice at night.",
    "The river froze in winter.",
]


def expected(name, key="plain"):
    return np.array(json.loads((ENCODERS / name / "expected.json").read_text())[key])


def named(**models):
    return [word for name, model in models.items() for word in ("-m", f"{name}={model}")]


def post(server, path, **body):
    return httpx.post(f"{server.url}{path}", json=body, timeout=120)


def loaded(server):
    return sorted(model.model for model in ollama.Client(server.url).ps().models)


@pytest.fixture
def stack(serve):
    return serve(*named(chat=STORY, embed=ENCODERS / "bert", rank=ENCODERS / "bert-reranker"), *SMALL)


@pytest.mark.parametrize("kind", ["openai", "ollama"])
@pytest.mark.parametrize("weights", ["random", "published"])
def test_a_client_indexes_retrieves_reranks_and_answers(serve, kind, weights):
    # Random weights find only the very text.
    embedder, reranker, question = ENCODERS / "bert", ENCODERS / "bert-reranker", DOCUMENTS[1]
    if weights == "published":
        embedder, reranker = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
        question = "Which animal rescued a young sheep?"
        if any(subprocess.call([BINARY, "pull", name], stdout=subprocess.DEVNULL) for name in (embedder, reranker)):
            pytest.skip("the published encoders could not be downloaded")
    server = serve(*named(chat=STORY, embed=embedder, rank=reranker), *SMALL)
    other = ollama.Client(server.url)

    def embed(texts):
        if kind == "ollama":
            return np.array(other.embed("embed", texts).embeddings)
        return np.array([item.embedding for item in server.client.embeddings.create(model="embed", input=texts).data])

    nearest = [DOCUMENTS[index] for index in np.argsort(-embed(DOCUMENTS) @ embed([question])[0])[:3]]
    assert nearest[0] == DOCUMENTS[1]
    body = {"model": "rank", "query": question, "documents": nearest[::-1], "top_n": 1}
    [best] = server.client.post("/rerank", body=body, cast_to=object)["results"]
    assert weights == "random" or best["document"]["text"] == DOCUMENTS[1]
    messages = [{"role": "user", "content": f"{best['document']['text']} Tell me that story."}]
    answer = server.client.chat.completions.create(model="chat", messages=messages, max_tokens=20, temperature=0)
    pieces = other.chat("chat", messages, stream=True, options={"num_predict": 20, "temperature": 0})
    assert "".join(piece.message.content for piece in pieces) == answer.choices[0].message.content != ""
    assert loaded(server) == ["chat", "embed", "rank"]


def test_vectors_and_scores_are_the_references_in_every_form(stack):
    def vectors(texts=TEXTS, **options):
        data = stack.client.embeddings.create(model="embed", input=texts, **options).data
        return np.array([item.embedding for item in data])

    np.testing.assert_allclose(vectors(), expected("bert"), atol=1e-3)
    np.testing.assert_array_equal(np.float32(vectors(encoding_format="float")), np.float32(vectors()))
    np.testing.assert_allclose(vectors(extra_body={"input_type": "query"}), expected("bert", "query"), atol=1e-3)
    np.testing.assert_allclose(vectors(LONG, extra_body={"truncate": True}), expected("bert", "long"), atol=1e-3)
    short = expected("bert")[:, :5]
    np.testing.assert_allclose(vectors(dimensions=5), short / np.linalg.norm(short, axis=1)[:, None], atol=3e-3)
    ids = json.loads((ENCODERS / "bert/tokenizer.json").read_text())["model"]["vocab"]
    tokens = [ids[piece] for piece in ["[CLS]", "y", "##e", "##s", "[SEP]"]]
    np.testing.assert_allclose([*vectors(tokens), *vectors([tokens])], expected("bert")[[1, 1]], atol=1e-3)

    other = ollama.Client(stack.url)
    np.testing.assert_allclose(other.embed("embed", LONG).embeddings, expected("bert", "long"), atol=1e-3)
    np.testing.assert_allclose(other.embeddings("embed", TEXTS[0]).embedding, expected("bert")[0], atol=1e-3)

    # With no name, it is the only model for the route.
    results = post(stack, "/v1/rerank", query=QUERY, documents=[{"text": text} for text in TEXTS]).json()["results"]
    scores = expected("bert-reranker")[:, 0]
    assert [result["index"] for result in results] == list(np.argsort(-scores))
    np.testing.assert_allclose([result["relevance_score"] for result in results], -np.sort(-scores), atol=1e-3)


def test_a_request_that_cannot_be_served_says_why(stack):
    for path, body, status, words in [
        ("/v1/embeddings", {"model": "embed", "input": ["fox", "fox " * 400]}, 400, ["402 tokens", "380"]),
        ("/api/embed", {"model": "embed", "input": "fox " * 400, "truncate": False}, 400, ["402 tokens", "380"]),
        ("/v1/embeddings", {"model": "embed", "input": []}, 400, ["at least one"]),
        ("/v1/embeddings", {"model": "embed", "input": [5000]}, 400, ["token 5000"]),
        ("/v1/embeddings", {"model": "embed", "input": "fox", "dimensions": 33}, 400, ["32"]),
        ("/v1/embeddings", {"model": "chat", "input": "fox"}, 400, ["chat generates text", "use embed"]),
        ("/v1/chat/completions", {"model": "embed", "messages": FOX}, 400, ["embed embeds texts", "use chat"]),
        ("/v1/rerank", {"model": "embed", "query": "a", "documents": ["b"]}, 400, ["use rank"]),
        ("/v1/chat/completions", {"model": STORY, "messages": FOX}, 404, ["chat, embed, rank"]),
        ("/api/chat", {"model": "owner/name", "messages": FOX}, 404, ["not found", "chat, embed, rank"]),
        ("/api/chat", {"model": "chat", "messages": FOX, "keep_alive": "soon"}, 400, ["keep_alive"]),
        *((f"/api/{verb}", {"model": "chat"}, 403, ["ternion pull"]) for verb in ["pull", "create", "copy", "push"]),
    ]:
        response = post(stack, path, **body)
        assert response.status_code == status and all(word in response.text for word in words), response.text
    with pytest.raises(ollama.ResponseError, match="cannot download"):
        ollama.Client(stack.url).delete("chat")


def test_ollamas_client_lists_loads_generates_and_unloads(stack):
    class Animal(pydantic.BaseModel):
        is_brave: bool

    client, greedy = ollama.Client(stack.url), {"temperature": 0, "num_predict": 12}
    assert [model.model for model in client.list().models] == ["chat", "embed", "rank"]
    assert [client.show(name).capabilities[0] for name in ["chat:latest", "embed"]] == ["completion", "embedding"]
    assert (loaded(stack), client.generate("chat").done_reason, loaded(stack)) == ([], "load", ["chat"])

    first = client.generate("chat", FOX[0]["content"], options=greedy)
    assert first.response == client.chat("chat", FOX, options=greedy).message.content
    assert (first.done_reason, first.eval_count, len(first.context)) == ("length", 12, first.prompt_eval_count + 12)
    assert client.generate("chat", "Go on.", context=first.context, options=greedy).prompt_eval_count > len(
        first.context
    )
    word = first.response.split()[3]
    stopped = client.chat("chat", FOX, options=greedy | {"stop": [word]})
    assert (stopped.message.content, stopped.done_reason) == (first.response.split(word)[0], "stop")
    Animal.model_validate_json(client.chat("chat", FOX, format=Animal.model_json_schema()).message.content)

    assert client.generate("chat", keep_alive=0).done_reason == "unload"
    client.embed("embed", "fox", keep_alive="300ms")
    eventually(lambda: loaded(stack) == [])


def test_a_model_that_cannot_load_fails_only_its_own_requests(serve, tmp_path):
    broken = tmp_path / "broken.gguf"
    broken.write_bytes((ENCODERS / "bert.gguf").read_bytes()[:-5000])
    server = serve(*named(chat=STORY, broken=broken), *SMALL)
    with pytest.raises(openai.InternalServerError, match="cannot load broken"):
        server.client.embeddings.create(model="broken", input="fox")
    assert server.client.chat.completions.create(model="chat", messages=FOX, max_tokens=1).choices
    assert httpx.get(f"{server.url}/health").status_code == 200


def test_two_thousand_requests_over_four_models_in_a_budget_for_two(serve):
    """Each model has its own answer, so none can be served by another unnoticed."""
    models = {"a": DATA / "qwen2", "b": DATA / "qwen3", "c": ENCODERS / "bert", "d": ENCODERS / "xlm-roberta-reranker"}
    options = (*named(**models), "--ctx-size", "128", "--max-batch", "4")

    def ask(client, name):
        path, body, pick = {
            "c": ("/v1/embeddings", {"input": TEXTS[0]}, lambda it: it["data"][0]["embedding"][0]),
            "d": (
                "/v1/rerank",
                {"query": QUERY, "documents": TEXTS[:1]},
                lambda it: it["results"][0]["relevance_score"],
            ),
        }.get(name) or (
            "/v1/completions",
            {"prompt": "the fox", "max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": True},
            lambda it: it["choices"][0]["logprobs"]["token_logprobs"][0],
        )
        return pick(client.post(path, json=body | {"model": name}).raise_for_status().json())

    def series(client, metric):
        pattern = rf'^ternion:{metric}\{{model_name="(\w)"\}} (\S+)$'
        return {name: float(value) for name, value in re.findall(pattern, client.get("/metrics").text, re.MULTILINE)}

    with httpx.Client(base_url=serve(*options).url) as roomy:
        answers = {name: ask(roomy, name) for name in models}
        sizes = sorted(series(roomy, "model_memory_bytes").values())
    budget = int(sum(sizes[-2:]))
    assert sum(sizes) > budget
    server = serve(*options, "--max-memory", str(budget))

    def resident():
        return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10

    def timed(name):
        started = time.monotonic()
        assert ask(client, name) == pytest.approx(answers[name], abs=0.02)
        return time.monotonic() - started

    # One model has most of the traffic, and another very little.
    order = random.Random(0).choices(list(models), [70, 15, 13, 2], k=2000)
    with httpx.Client(base_url=server.url, timeout=120) as client, concurrent.futures.ThreadPoolExecutor(16) as pool:
        pending, held, memory = [pool.submit(timed, name) for name in order], [], []
        while not all(request.done() for request in pending):
            held.append(sum(series(client, "model_memory_bytes").values()))
            memory.append(resident())
            time.sleep(0.01)
        waits = [request.result() for request in pending]
        loads = series(client, "model_loads_total")
    longest = {
        name: round(max(wait for it, wait in zip(order, waits, strict=True) if it == name), 2) for name in models
    }
    print(f"\nloads {loads}, longest waits {longest} s, held {max(held):.0f} of {budget} bytes, process {max(memory)}")
    assert max(held) <= budget and min(loads.values()) > 5
    # Hundreds of loads leave nothing behind.
    assert max(memory) < max(memory[: len(memory) // 4]) + 4 * budget + (32 << 20)


def test_a_stream_that_nobody_reads_keeps_no_model_loaded(serve):
    server = serve(*named(chat=STORY, embed=ENCODERS / "bert"), "--keep-alive", "0", "--ctx-size", "512")
    # Tens of megabytes, which no socket holds.
    body = {"model": "chat", "messages": FOX, "stream": True, "n": 16, "logprobs": True, "top_logprobs": 20}
    with httpx.stream("POST", f"{server.url}/v1/chat/completions", json=body | {"ignore_eos": True}) as response:
        eventually(lambda: loaded(server) == [])
        assert response.read().endswith(b"data: [DONE]\n\n")


def test_limits_on_tokens_apply_to_what_they_name(serve):
    server = serve(*named(bert=ENCODERS / "bert-reranker", qwen=ENCODERS / "qwen3-reranker"))

    def rerank(model, query, documents, **options):
        return post(server, "/v1/rerank", model=model, query=query, documents=documents, **options)

    for model in ["bert", "qwen"]:
        short, limited = (
            rerank(model, TEXTS[2], [text], **options).json()["results"][0]["relevance_score"]
            for text, options in [("a", {}), ("a b c", {"max_tokens_per_doc": 1})]
        )
        assert limited == short
        assert rerank(model, LONG, ["fox"], truncate=True).json()["usage"]["total_tokens"] <= 640
    assert "tokens in all" in rerank("bert", "fox " * 390, 16_000 * [""]).json()["error"]["message"]
