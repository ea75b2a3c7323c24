"""The chat page in headless Chromium, as `ternion serve` gives it."""

import json
import re
import shutil
import urllib.error
import urllib.request

import pytest
from conftest import FOX, ROOT, STORY, eventually, only
from playwright.sync_api import expect, sync_playwright

SMALL = ("-m", STORY, "--alias", "tales", "--max-batch", "1", "--threads", "1")
CHAT = "**/v1/chat/completions"
PROMPT = FOX[0]["content"]
# Minutes of work, so that it cannot end by itself during a test.
ENDLESS = {"n": 128, **only(500)}
HOSTILE = (
    "<img src=x onerror='window.pwned=1'><script>window.pwned=1</script><b>bold</b>&amp; "
    "[click](javascript:window.pwned=1) <iframe src=x></iframe>"
)
# Answers the page's chat requests with a stream that a test feeds, for what a real model cannot be made to say.
SCRIPTED_STREAM = """() => {
    const real = fetch;
    window.sent = [];
    window.fetch = async (url, options) => {
        if (!url.endsWith("completions")) return real(url, options);
        sent.push(JSON.parse(options.body));
        return new Response(new ReadableStream({ start: (controller) => (window.stream = controller) }));
    };
}"""
# Pieces of seven bytes split both events and characters.
FEED = """(text) => {
    const bytes = new TextEncoder().encode(text);
    for (let at = 0; at < bytes.length; at += 7) stream.enqueue(bytes.slice(at, at + 7));
}"""

expect.set_options(timeout=20_000)


class Chat:
    """A tab, with all that it requested and logged."""

    def __init__(self, page):
        self.page, self.requests, self.errors = page, [], []
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: line.type in ("error", "warning") and self.errors.append(line.text))
        self.message, self.key = self.field("Message"), self.field("API key")
        self.answers, self.problem = page.locator(".answer"), page.locator("#problem")

    def open(self, url):
        self.url = f"{url}/"
        self.page.goto(self.url)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text=PROMPT):
        self.message.fill(text)
        self.message.press("Enter")

    def wait(self):
        expect(self.button("Send")).to_be_visible()

    def bodies(self):
        return [request.post_data_json for request in self.requests if request.method == "POST"]

    def add_to_requests(self, fields):
        self.page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields))

    def forgive(self, cause):
        """Chromium logs every request that fails. Playwright hears of that only during a call, such as `title`."""
        eventually(lambda: self.page.title() and any(cause in error for error in self.errors))
        self.errors = [error for error in self.errors if cause not in error]

    def script_answers(self):
        self.page.evaluate(SCRIPTED_STREAM)

    def feed(self, *events):
        self.page.evaluate(FEED, "".join(f":\n\ndata: {json.dumps(it, ensure_ascii=False)}\n\n" for it in events))

    def end(self, *events):
        self.feed(*events)
        self.page.evaluate(FEED, "data: [DONE]\n\n")
        self.page.evaluate("stream.close()")
        self.wait()


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": None}]}


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need `chromium` on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def chat(browser, serve):
    """Every test also holds the page to its own origin and to a clean console. The servers outlive the tab."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        chat = Chat(context.new_page())
        yield chat
        assert chat.errors == []
        assert [request.url for request in chat.requests if not request.url.startswith(chat.url)] == []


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

    later = Chat(chat.page.context.new_page())
    later.open(chat.url.rstrip("/"))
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
    chat.open(serve(*SMALL, "-n", "3", key="sesame").url)
    problem = chat.page.locator("#key-problem")
    expect(chat.key).to_be_focused()
    expect(problem).to_contain_text("needs an API key")
    for key, words in [("sésame…", "ASCII"), ("wrong", "refused")]:
        chat.key.fill(key)
        chat.send()
        expect(problem).to_contain_text(words)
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

    walk("Shift+Tab", chat.button("Retry"), chat.button("Copy"), chat.field("Conversation"), chat.button("Settings"))
    keyboard.press("Enter")
    walk("Tab", chat.field("System prompt"), chat.field("Temperature"), chat.field("Max tokens"))
    keyboard.type("2")
    walk("Escape", chat.message)
    walk("Shift+Tab", chat.button("Retry"))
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
    expect(chat.page.get_by_role("link")).to_have_text(["picture"])
    assert chat.page.evaluate("window.pwned") is None
    # The policy would stop a later mistake too.
    assert chat.page.evaluate("() => { try { document.body.innerHTML = '<b>' } catch { return true } }")
    chat.forgive("TrustedHTML")


MARKDOWN = {
    "**a *b*** ~~c~~ `*d*`": "<p><strong>a <em>b</em></strong> <del>c</del> <code>*d*</code></p>",
    "***a*** *b **c** d*": "<p><strong><em>a</em></strong> <em>b <strong>c</strong> d</em></p>",
    r"2*3*4, a * b * c, a_b_c, __init__, \*d\*": "<p>2*3*4, a * b * c, a_b_c, __init__, *d*</p>",
    "## A\nb\nc\n\n---\n> d": "<h3>A</h3><p>b\nc</p><hr><blockquote><p>d</p></blockquote>",
    "3. a\n   - b\n\n4. c\n\nd": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>',
    "|a|b|\n|-|:-|\n|1|2 \\| 3|": "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>2 | 3</td></tr></table>",
    "````md\n```\n# a\n\n```\n````\nb": "<code>```\n# a\n\n```</code></pre></figure><p>b</p>",
    "1. a\n   ```\n   if b:\n       c": "<code>if b:\n    c</code></pre></figure></li></ol>",
    "[a](https://b.invalid/c_(d))": 'title="https://b.invalid/c_(d)" target="_blank" rel="noreferrer">a</a></p>',
}


def test_markdown_is_the_same_whole_or_by_the_letter_and_survives_repetition(serve, chat):
    chat.open(serve(*SMALL).url)
    render = """async (texts) => {
        const { showMarkdown } = await import("./page/markdown.js");
        const parent = document.createElement("div");
        for (const text of texts) showMarkdown(parent, text);
        return parent.innerHTML;
    }"""
    for text, html in MARKDOWN.items():
        whole = chat.page.evaluate(render, [text])
        assert html in whole
        assert chat.page.evaluate(render, [text[: end + 1] for end in range(len(text))]) == whole
    for unit in [">", "- + ", "*a ", "**a ", "[", "`", "| ", "1. "]:
        assert chat.page.evaluate(render, [unit * 10_000])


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
    chat.page.get_by_role("switch").uncheck()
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
    expect(chat.problem).to_contain_text(re.compile(r"too long.*256"))
    expect(chat.message).to_have_value(PROMPT * 50)
    expect(chat.answers).to_have_count(0)
    chat.forgive("400")

    chat.send()
    expect(chat.answers).to_have_text("Once upon a")
    expect(chat.problem).to_be_hidden()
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
