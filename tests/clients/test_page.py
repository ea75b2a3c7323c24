"""The chat page in headless Chromium, as `ternion serve` gives it."""

import json
import re
import signal
import urllib.error
import urllib.request

import pytest
from conftest import FOX, ROOT, STORY, eventually, only
from page import CHAT, PROMPT, SMALL, delta
from playwright.sync_api import expect

# Minutes of work, so that it cannot end by itself during a test.
ENDLESS = {"n": 128, **only(500)}
HOSTILE = (
    "<img src=x onerror='window.pwned=1'><script>window.pwned=1</script><b>bold</b>&amp; "
    "[click](javascript:window.pwned=1) <iframe src=x></iframe>"
)


def test_a_conversation_with_the_servers_defaults(serve, chat):
    server = serve(*SMALL, "-n", "30")
    expected = server.client.chat.completions.create(model="any", messages=FOX).choices[0].message.content
    chat.open(server.url)
    expect(chat.page.get_by_role("banner")).to_contain_text("tales")
    chat.send()
    expect(chat.page.locator(".speed")).to_have_text(re.compile(r"^\d+\.\d tokens/s · 30 tokens · first in \d"))
    expect(chat.page.locator(".notice")).to_contain_text("cut off")
    expect(chat.answers).to_have_text(expected, use_inner_text=True)
    expect(chat.page.get_by_role("status")).to_contain_text(expected[:20])
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    assert chat.bodies() == [{"model": "tales", "messages": FOX, **streamed}]
    chat.button("Copy").click()
    expect(chat.page.get_by_role("status")).to_have_text("Copied")
    assert chat.page.evaluate("navigator.clipboard.readText()") == expected

    chat.message.fill("Another.")
    chat.page.reload()
    chat.button("Send").dblclick()
    chat.button("Retry").click()
    chat.wait()
    expect(chat.page.locator(".notice")).to_contain_text(["cut off"] * 2)
    expect(chat.answers).to_have_count(2)
    history = [*FOX, {"role": "assistant", "content": expected}, {"role": "user", "content": "Another."}]
    assert [body["messages"] for body in chat.bodies()[1:]] == [history, history]

    chat.button("New chat").click()
    chat.send()
    chat.wait()
    expect(chat.answers).to_have_count(1)
    assert chat.bodies()[-1]["messages"] == FOX


def test_text_streams_and_each_way_to_stop_cancels_on_the_server(serve, chat):
    server = serve(*SMALL)
    chat.open(server.url)
    chat.add_to_requests(ENDLESS)

    def work():
        return server.metric("num_requests_running") + server.metric("num_requests_waiting")

    stops = [chat.button("Stop").click, lambda: chat.page.keyboard.press("Escape"), chat.button("New chat").click]
    for stop, answers_left in zip(stops, [1, 2, 0], strict=True):
        chat.send()
        expect(chat.answers.last).not_to_be_empty()
        expect(chat.page.locator(".speed").last).to_contain_text("tokens/s")
        assert work() > 0
        stop()
        eventually(lambda: work() == 0, seconds=10)
        expect(chat.page.locator(".notice")).to_have_text(["Stopped."] * answers_left)


def test_settings_reach_the_request_and_outlast_the_tab(serve, chat):
    chat.open(serve(*SMALL).url)
    chat.button("Settings").click()
    settings = {
        "Temperature": ("temperature", 0),
        "Max tokens": ("max_completion_tokens", 5),
        "Top-p": ("top_p", 0.9),
        "Top-k": ("top_k", 7),
        "Min-p": ("min_p", 0.05),
        "Seed": ("seed", 42),
        "Repetition penalty": ("repetition_penalty", 1.1),
        "Presence penalty": ("presence_penalty", -0.5),
    }
    for label, (_, value) in settings.items():
        chat.field(label).fill(str(value))
    chat.field("System prompt").fill("Be brief.")
    chat.page.close()

    later = chat.other_tab()
    later.send()
    expect(later.page.locator(".speed")).to_contain_text("· 5 tokens")
    (body,) = later.bodies()
    assert body["messages"] == [{"role": "system", "content": "Be brief."}, *FOX]
    assert body.items() >= dict(settings.values()).items()

    later.button("Settings").click()
    later.field("Temperature").fill("3")
    later.button("Settings").click()
    later.send()
    expect(later.field("Temperature")).to_be_focused()
    expect(later.message).to_have_value(PROMPT)
    assert (len(later.bodies()), later.errors) == (1, [])


def test_only_the_pages_files_load_without_the_key(serve):
    server = serve(*SMALL, key="sesame")
    for file in (ROOT / "crates/ternion-server/page").iterdir():
        path = "/" if file.name == "index.html" else f"/page/{file.name}"
        with urllib.request.urlopen(server.url + path) as response:
            assert response.read() == file.read_bytes()
            assert response.headers["X-Content-Type-Options"] == "nosniff"
            policy = response.headers["Content-Security-Policy"]
            assert policy.startswith("default-src 'none';") and "unsafe" not in policy
    for path in ["/v1/models", "/metrics", "/page/", "/page/other.js", "/page/../metrics", "//metrics"]:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(server.url + path)


def test_a_refusal_leads_to_the_key_which_only_the_tab_keeps(serve, chat):
    chat.page.set_viewport_size({"width": 900, "height": 300})
    chat.open(serve(*SMALL, "-n", "3", key="sesame").url)
    problem = chat.page.locator("#key-problem")
    expect(chat.key).to_be_focused()
    expect(problem).to_contain_text("needs an API key")
    for key, words in [("sésame…", "ASCII"), ("wrong", "refused")]:
        chat.key.fill(key)
        chat.send()
        expect(problem).to_contain_text(words)
        expect(problem).to_be_in_viewport(ratio=1)
        expect(chat.key).to_be_focused()
        expect(chat.message).to_have_value(PROMPT)

    chat.page.keyboard.type("sesame\n")
    expect(chat.message).to_be_focused()
    expect(chat.page.get_by_role("banner")).to_contain_text("tales")
    chat.page.reload()
    chat.message.press("Enter")
    expect(chat.answers).to_have_text("Once upon a")
    assert "sesame" not in json.dumps([chat.page.context.storage_state(), [it.url for it in chat.requests]])
    chat.forgive("401")


def test_the_keyboard_alone(serve, chat):
    chat.open(serve(*SMALL, "-n", "3").url)
    keyboard = chat.page.keyboard

    def walk(key, *stops):
        for stop in stops:
            keyboard.press(key)
            expect(stop).to_be_focused()

    expect(chat.message).to_be_focused()
    keyboard.press("Enter")
    keyboard.type("One")
    keyboard.press("Shift+Enter")
    keyboard.type("two")
    input_method = chat.page.context.new_cdp_session(chat.page)
    input_method.send("Input.imeSetComposition", {"text": "に", "selectionStart": 1, "selectionEnd": 1})
    input_method.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    keyboard.insert_text("日")
    keyboard.press("Enter")
    expect(chat.button("Retry")).to_be_visible()
    assert [body["messages"] for body in chat.bodies()] == [[{"role": "user", "content": "One\ntwo日"}]]

    walk("Shift+Tab", *map(chat.button, ["Add images", "Retry", "Copy", "Edit"]), chat.field("Conversation"))
    walk("Shift+Tab", chat.button("Delete all"), chat.field("Keep chats in this browser"))
    walk("Shift+Tab", *map(chat.button, ["Delete", "Export", "Rename"]), chat.chats, chat.button("Settings"))
    walk("Shift+Tab", chat.button("Chats"))
    keyboard.press("Enter")
    walk("Tab", chat.button("Settings"))
    keyboard.press("Enter")
    walk("Tab", chat.field("System prompt"), chat.field("Temperature"), chat.field("Max tokens"))
    keyboard.type("2")
    walk("Escape", chat.message)
    walk("Shift+Tab", chat.button("Add images"), chat.button("Retry"))
    walk("Enter", chat.message)
    expect(chat.page.locator(".speed")).to_contain_text("· 2 tokens")
    walk("Tab", chat.button("Send"))


def test_a_narrow_screen_never_scrolls_sideways(serve, chat):
    chat.page.set_viewport_size({"width": 320, "height": 568})
    chat.open(serve("-m", STORY, "--max-batch", "1", "--alias", "long" * 30).url)
    chat.script_answers()
    long = "wide" * 60
    chat.send(long)
    chat.end(delta(content=f"{long}\n\n- `{long}`\n\n```{long}\n{long}\n```\n\n|{long}|b|\n|-|-|\n|1|2|"))
    # Code and tables scroll within their own boxes.
    too_wide = """() => [...document.querySelectorAll("html, body :not(pre *, .table *, .unseen *)")]
        .filter((it) => it.getBoundingClientRect().right > 320 || (it.matches("html, section, aside")
            && it.scrollWidth > it.clientWidth)).map((it) => it.tagName)"""
    assert chat.page.evaluate(too_wide) == []
    expect(chat.button("Send")).to_be_in_viewport(ratio=1)
    chat.button("Settings").click()
    expect(chat.message).to_be_hidden()
    chat.key.click()
    assert chat.page.evaluate(too_wide) == []
    chat.button("Chats").click()
    expect(chat.key).to_be_hidden()
    expect(chat.chats).to_be_visible()
    assert chat.page.evaluate(too_wide) == []
    chat.button("New chat").click()
    expect(chat.message).to_be_focused()


def test_no_text_is_treated_as_html(serve, chat):
    chat.open(serve("-m", STORY, "--max-batch", "1", "--alias", HOSTILE).url)
    chat.script_answers()
    chat.send(HOSTILE)
    places = ["{0}", "# {0}", "> {0}", "- **{0}**", "`{0}`", "```{0}\n{0}\n```", "|{0}|\n|-|"]
    text = "\n\n".join(places).format(HOSTILE) + "\n\n![picture](http://elsewhere.invalid/x.png)"
    chat.end(delta(reasoning_content=HOSTILE), delta(content=text), {"error": {"message": HOSTILE}})
    for place in ["#model", ".prompt", ".reasoning", ".notice", "#announcer"]:
        expect(chat.page.locator(place)).to_contain_text(HOSTILE)
    assert chat.answers.text_content().count(HOSTILE) == 8
    expect(chat.page.locator("body :is(img[src=x], script, b, iframe), main img")).to_have_count(0)
    expect(chat.answers.get_by_role("link")).to_have_text(["picture"])
    assert chat.page.evaluate("window.pwned") is None
    # The policy would stop a later mistake too.
    assert chat.page.evaluate("() => { try { document.body.innerHTML = '<b>' } catch { return true } }")
    chat.forgive("TrustedHTML")


def test_code_is_copied_without_the_clipboard_that_only_secure_pages_have(serve, chat):
    chat.open(serve(*SMALL).url)
    chat.script_answers()
    chat.page.evaluate("window.clipboard = navigator.clipboard; delete Navigator.prototype.clipboard")
    chat.send()
    chat.end(delta(content="Run this:\n```sh\nls *\n```"))
    chat.answers.get_by_role("button").click()
    expect(chat.page.get_by_role("status")).to_have_text("Copied")
    assert chat.page.evaluate("clipboard.readText()") == "ls *"


def test_thinking_is_shown_sent_back_and_switched_off(serve, chat):
    chat.open(serve(*SMALL).url)
    chat.script_answers()
    chat.send()
    chat.feed(delta(reasoning_content="Foxes… "), delta(reasoning_content="狐."))
    chat.page.locator("summary").click()
    chat.end(delta(content="A fox."))
    expect(chat.page.get_by_text("Foxes… 狐.")).to_be_visible()
    expect(chat.answers).to_have_text("A fox.")
    chat.button("Settings").click()
    chat.field("Thinking, if the model can").uncheck()
    chat.send()
    chat.end(delta(content="Another."))
    expect(chat.page.locator("summary").last).to_be_hidden()
    first, second = chat.page.evaluate("sent")
    assert "chat_template_kwargs" not in first and second["chat_template_kwargs"] == {"enable_thinking": False}
    assert second["messages"][1] == {"role": "assistant", "content": "A fox.", "reasoning_content": "Foxes… 狐."}


def test_the_speed_counts_the_servers_tokens_from_the_first(serve, chat):
    chat.open(serve(*SMALL).url)
    chat.script_answers()
    chat.page.evaluate("() => { window.now = 0; performance.now = () => now }")
    chat.send()
    for now, words in [(1500, "~1 token · first in 1.5 s"), (3500, "~0.5 tokens/s · ~2 tokens")]:
        chat.page.evaluate(f"now = {now}")
        chat.feed(delta(content="several words "))
        expect(chat.page.locator(".speed")).to_contain_text(words)
    chat.end({"choices": [], "usage": {"completion_tokens": 51}})
    expect(chat.page.locator(".speed")).to_have_text("25.0 tokens/s · 51 tokens · first in 1.5 s")


def test_scrolling_follows_the_answer_but_yields_to_the_reader(serve, chat):
    chat.open(serve(*SMALL).url)
    chat.script_answers()
    chat.send()

    def grow(last_line):
        chat.feed(delta(content="line\n\n" * 40 + f"{last_line}\n\n"))
        return expect(chat.answers.get_by_text(last_line))

    grow("first").to_be_in_viewport()
    chat.answers.get_by_text("first").select_text()
    chat.field("Conversation").evaluate("(it) => it.scrollBy(0, -10)")
    grow("second").to_be_attached()
    expect(chat.answers.get_by_text("first")).to_be_in_viewport()
    assert chat.page.evaluate("getSelection().toString().trim()") == "first"
    chat.button("Jump to latest").click()
    grow("third").to_be_in_viewport()


def test_failures_are_explained_and_lose_nothing(serve, chat):
    server = serve(*SMALL, "--ctx-size", "256", "-n", "3")
    chat.open(server.url)
    chat.send(PROMPT * 50)
    expect(chat.problem).to_contain_text(re.compile(r"message is too long.*256.*Shorten it.$"))
    expect(chat.message).to_have_value(PROMPT * 50)
    expect(chat.answers).to_have_count(0)
    chat.forgive("400")

    chat.send()
    expect(chat.answers).to_have_text("Once upon a")
    expect(chat.problem).to_be_hidden()
    chat.send(PROMPT * 50)
    expect(chat.problem).to_contain_text("or start a new chat")
    chat.forgive("400")
    chat.page.route(CHAT, lambda route: route.fulfill(status=429, body="a proxy's words"), times=1)
    chat.button("Retry").click()
    expect(chat.problem).to_contain_text("busy")
    expect(chat.answers).to_have_text("Once upon a")
    chat.forgive("429")

    chat.script_answers()
    chat.send("First")
    chat.message.fill("Second")
    chat.end({"error": {"message": "the device failed"}})
    expect(chat.problem).to_contain_text("the device failed")
    expect(chat.message).to_have_value("First\n\nSecond")


def test_a_server_that_dies_leaves_the_answer_so_far(serve, chat):
    server = serve(*SMALL)
    chat.open(server.url)
    chat.add_to_requests(ENDLESS)
    chat.send()
    expect(chat.answers).not_to_be_empty()
    server.process.kill()
    expect(chat.page.locator(".notice")).to_contain_text("connection was lost")
    chat.send("Hello?")
    expect(chat.problem).to_contain_text("cannot be reached")
    expect(chat.message).to_have_value("Hello?")
    expect(chat.answers).not_to_be_empty()
    chat.forgive("net::ERR_CONNECTION_REFUSED")
    chat.forgive("net::ERR_")


def test_it_works_under_a_proxys_path(serve, chat):
    server = serve(*SMALL, "-n", "3")

    def forward(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace("/models/one/", "/")))

    chat.page.route(f"{server.url}/models/one/**", forward)
    chat.open(f"{server.url}/models/one")
    chat.send()
    expect(chat.answers).to_have_text("Once upon a")


def test_with_several_models_one_that_can_chat_is_chosen_and_remembered(serve, chat):
    embedder = ROOT / "crates/ternion/tests/data/encoders/bert"
    chat.open(serve("-m", f"vectors={embedder}", "-m", f"tales={STORY}", "-m", f"<b>more={STORY}", "-n", "3").url)
    expect(chat.field("Model").locator("option")).to_have_text(["tales", "<b>more"])
    chat.field("Model").select_option("<b>more")
    chat.page.reload()
    expect(chat.page).to_have_title("<b>more · Ternion")
    chat.send()
    expect(chat.page.locator(".notice")).to_contain_text("cut off")
    assert [body["model"] for body in chat.bodies()] == ["<b>more"]


def test_code_that_is_streaming_can_be_scrolled_and_copied(serve, chat):
    chat.open(serve(*SMALL).url).script_answers()
    chat.send()
    code = "wide " * 100 + "\n" + "line\n" * 60
    chat.feed(delta(content=f"```sh\n{code}"))
    listing = chat.page.locator("pre")
    listing.evaluate("(it) => it.scrollLeft = 200")
    chat.answers.get_by_role("button").hover()
    chat.page.mouse.down()
    chat.feed(delta(content="more\n" * 9 + "end"))
    expect(listing).to_contain_text("end")
    chat.page.mouse.up()
    expect(chat.page.get_by_role("status")).to_have_text("Copied")
    assert chat.page.evaluate("navigator.clipboard.readText()") == code + "more\n" * 9 + "end"
    chat.end(delta(content="\n```\nDone."))
    assert listing.evaluate("(it) => it.scrollLeft") == 200


def test_a_click_that_was_aimed_at_stop_never_sends_the_draft(serve, chat):
    chat.open(serve(*SMALL).url).script_answers()
    chat.page.clock.install(time=0)
    chat.page.clock.pause_at(1000)
    for sent, is_pressed_before_the_end in [(1, False), (2, True)]:
        chat.send()
        chat.message.fill("A draft")
        chat.button("Stop").hover()
        if is_pressed_before_the_end:
            chat.page.mouse.down()
        chat.end(delta(content="Done."))
        if is_pressed_before_the_end:
            chat.page.clock.run_for(2000)
        else:
            chat.page.mouse.down()
        chat.page.mouse.up()
        expect(chat.message).to_have_value("A draft")
        assert chat.page.evaluate("sent.length") == sent
    chat.button("Send").click()
    assert chat.page.evaluate("sent.length") == 3


def test_a_frozen_server_is_noticed_and_the_answer_goes_on_when_it_thaws(serve, chat):
    server = serve(*SMALL, "-n", "3")
    chat.open(server.url)
    expect(chat.page).to_have_title("tales · Ternion")
    server.process.send_signal(signal.SIGSTOP)
    chat.send()
    expect(chat.page.locator("#silence")).to_contain_text("not responding")
    server.process.send_signal(signal.SIGCONT)
    expect(chat.answers).to_have_text("Once upon a")
    expect(chat.page.locator("#silence")).to_be_hidden()
