"""Images on each protocol, with the vendors' own clients: the published SmolVLM against transformers, and a tiny model for the rest."""

import base64
import io
import json
import socket
import struct
import sys
import threading
import zlib

import anthropic
import ollama
import openai
import pytest
from conftest import ROOT, STORY, only
from PIL import Image

sys.path.insert(0, str(ROOT / "tools"))
from fixtures.drawings import QUESTIONS

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOWERS = ROOT / "crates/ternion/tests/data/towers"
TINY = ("-m", str(TOWERS / "qwen3.5"), "--ctx-size", "2048", "-n", "6")
WIDE, TALL = ((TOWERS / name).read_bytes() for name in ("wide.png", "tall.png"))
# In log-probability. It is about what transformers' own bf16 moves a lead by.
NEAR_TIE = 0.15


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def part(file):
    return {"type": "image_url", "image_url": {"url": url(file) if isinstance(file, bytes) else file}}


def block(file):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()},
    }


def text(words):
    return {"type": "text", "text": words}


def chat(server, *content, **settings):
    return server.client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": list(content)}], **settings
    )


def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def post(server, path, **body):
    return server.client.with_options(base_url=server.url).post(path, body=body, cast_to=object)


def test_smolvlm_gives_the_prompts_and_answers_of_transformers_and_reads_a_sign(serve):
    server = serve("-m", SMOLVLM)
    expected = json.loads((ROOT / "tests/clients/smolvlm.json").read_text())
    for name, (pictures, question) in QUESTIONS.items():
        content = [*(part(saved(picture)) for picture in pictures), text(question)]
        prompt = post(server, "/tokenize", messages=[{"role": "user", "content": content}])["tokens"]
        assert prompt == [token for token, count in expected[name]["prompt_runs"] for _ in range(count)], name
        choice = chat(server, *content, max_tokens=32, temperature=0, logprobs=True).choices[0]
        answer = [it.token for it in choice.logprobs.content] + ["<end_of_utterance>"] * (
            choice.finish_reason == "stop"
        )
        for got, (best, second, lead) in zip(answer, expected[name]["answer"], strict=False):
            best, second = (post(server, "/detokenize", tokens=[token])["prompt"] for token in (best, second))
            if got != best:
                assert got == second and lead < NEAR_TIE, f"{name}: {answer}"
                break

    [sign], question = QUESTIONS["wide"]
    assert "ROAD CLOSED" in chat(server, part(saved(sign)), text(question), max_tokens=24).choices[0].message.content
    messages = [{"role": "user", "content": [block(saved(sign, "JPEG")), text(question)]}]
    assert "ROAD CLOSED" in claude(server).messages.create(model="m", max_tokens=24, messages=messages).content[0].text


def test_a_stream_goes_on_while_another_requests_image_is_encoded(serve):
    server = serve("-m", SMOLVLM, "--device", "cpu")
    stream = iter(chat(server, text("Go on."), max_tokens=7000, stream=True, **only(300)))
    next(stream)
    picture = part(saved(QUESTIONS["tall"][0][0]))
    seeing = threading.Thread(target=chat, args=(server, picture, text("What is it?")), kwargs={"max_tokens": 1})
    seeing.start()
    tokens = 0
    while seeing.is_alive() and next(stream, None):
        tokens += 1
    seeing.join()
    # The image's nine tiles need only 20 steps of the language model, so the rest came while its tower ran.
    assert tokens > 40


def test_every_protocol_gives_the_same_answer(serve):
    server = serve(*TINY)
    answer = chat(server, part(WIDE), part(TALL), text("what is it"))
    said, tokens = answer.choices[0].message.content, answer.usage.prompt_tokens
    assert said != chat(server, part(TALL), part(WIDE), text("what is it")).choices[0].message.content

    messages = [{"role": "user", "content": [block(WIDE), block(TALL), text("what is it")]}]
    assert claude(server).messages.create(model="m", max_tokens=6, messages=messages).content[0].text == said
    assert claude(server).messages.count_tokens(model="m", messages=messages).input_tokens == tokens

    content = [
        *({"type": "input_image", "image_url": url(it)} for it in (WIDE, TALL)),
        {"type": "input_text", "text": "what is it"},
    ]
    response = server.client.responses.create(model="m", input=[{"role": "user", "content": content}])
    assert (response.output_text, response.usage.input_tokens) == (said, tokens)
    later = server.client.responses.create(model="m", input="and now", previous_response_id=response.id)
    assert later.usage.input_tokens > tokens and later.usage.input_tokens_details.cached_tokens >= 64

    client = ollama.Client(server.url)
    assert client.chat("m", [{"role": "user", "content": "what is it", "images": [WIDE, TALL]}]).message.content == said
    assert client.generate("m", "what is it", images=[WIDE, TALL]).response == said
    assert "vision" in client.show("m").capabilities


def test_a_tools_result_may_be_an_image(serve):
    server = serve(*TINY)
    cost = chat(server, part(WIDE), text("a")).usage.prompt_tokens - chat(server, text("a")).usage.prompt_tokens

    def on_chat(result):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        messages = [{"role": "user", "content": "look"}, {"role": "assistant", "tool_calls": [call]}]
        messages.append({"role": "tool", "tool_call_id": "1", "content": [*map(part, result), text("done")]})
        return server.client.chat.completions.create(model="m", messages=messages).usage.prompt_tokens

    def on_messages(result):
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        messages = [{"role": "user", "content": "look"}, {"role": "assistant", "content": [call]}]
        messages.append(
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "1", "content": [*map(block, result), text("done")]}
                ],
            }
        )
        return claude(server).messages.count_tokens(model="m", messages=messages).input_tokens

    def on_responses(result):
        output = [
            *({"type": "input_image", "image_url": url(it)} for it in result),
            {"type": "input_text", "text": "done"},
        ]
        items = [
            {"role": "user", "content": "look"},
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        ]
        items.append({"type": "function_call_output", "call_id": "1", "output": output})
        return server.client.responses.create(model="m", input=items).usage.input_tokens

    for count in (on_chat, on_messages, on_responses):
        assert count([WIDE]) - count([]) == cost, count


def test_an_image_is_encoded_once_however_its_prompt_begins_and_not_before_it_comes(serve):
    server = serve(*TINY, "--verbose")
    chat(server, text("no image"))
    assert "vision tower" not in server.log.read_text()
    for beginning in ("one", "two"):
        chat(server, text(beginning), part(WIDE), n=3)
    assert server.log.read_text().count("patches were prepared") == 1
    chat(server, part(WIDE), extra_body={"cache_salt": "another"})
    assert server.log.read_text().count("patches were prepared") == 2


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return WIDE[:12] + header + struct.pack(">I", zlib.crc32(header)) + WIDE[33:]


def test_only_sound_image_data_is_taken(serve):
    server = serve(*TINY)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/wide.png"
        for content, problem in [
            *(
                ([part(it)], "fetches no URL and opens no path")
                for it in (address, f"file://{TOWERS}/wide.png", str(TOWERS / "wide.png"))
            ),
            ([part(WIDE[:-40])], "ends before its picture does"),
            ([part(b"%PDF-1.7")], "only PNG, JPEG, WebP and GIF"),
            ([part("data:image/png;base64,*")], "base64 is damaged"),
            ([part(png_header(50_000, 50_000))], "50000 x 50000 pixels"),
            ([part(WIDE + bytes(32 << 20))], "over the limit of 32 MiB"),
            ([part(WIDE)] * 1025, "at most 1024 images"),
            ([part(WIDE)] * 100, "prompt is too long"),
            ([{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}], "audio is not supported"),
            ([{"type": "video_url", "video_url": {"url": address}}], "video is not supported"),
        ]:
            with pytest.raises(openai.BadRequestError, match=problem):
                chat(server, *content, stream=True)
        with pytest.raises(anthropic.BadRequestError, match="fetches no URL"):
            content = [{"type": "image", "source": {"type": "url", "url": address}}]
            claude(server).messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": content}])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    # Only decoding shows that it has too few pixels.
    with pytest.raises(openai.BadRequestError, match="the image is damaged"):
        chat(server, part(png_header(71, 500)))
    with pytest.raises(openai.BadRequestError, match="reads only text"):
        chat(serve("-m", STORY), part(WIDE))


def test_a_body_has_room_for_photographs_but_for_no_more_text(serve):
    server = serve(*TINY)
    photograph = saved(Image.effect_noise((4032, 3024), 60).convert("RGB"), "JPEG", quality=95)
    assert len(photograph) > 8 << 20
    assert chat(server, *[part(photograph)] * 3).usage.completion_tokens == 6
    with pytest.raises(openai.APIStatusError, match="over the limit of 8 MiB, not counting its images"):
        chat(server, part(WIDE), text("a " * (5 << 20)))
