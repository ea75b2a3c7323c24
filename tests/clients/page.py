"""Drives the chat page in headless Chromium."""

import json
import shutil

import pytest
from conftest import FOX, STORY, eventually
from playwright.sync_api import expect, sync_playwright

SMALL = ("-m", STORY, "--alias", "tales", "--max-batch", "1", "--threads", "1")
CHAT = "**/v1/chat/completions"
PROMPT = FOX[0]["content"]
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
        self.prompts, self.chats = page.locator(".prompt"), page.locator("#chat-list a")

    def open(self, url):
        self.url = f"{url}/"
        self.page.goto(self.url)
        return self

    def other_tab(self):
        return Chat(self.page.context.new_page()).open(self.url.rstrip("/"))

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text=PROMPT):
        self.message.fill(text)
        self.message.press("Enter")

    def wait(self):
        expect(self.button("Send")).to_be_visible()

    def ask(self, text=PROMPT):
        """Sends a message, and waits for the whole answer."""
        answers = self.answers.count()
        self.send(text)
        expect(self.page.locator("article[aria-busy=false]")).to_have_count(answers + 1)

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


def launch_options():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need `chromium` on PATH"
    return {"executable_path": chromium, "args": ["--disable-gpu", "--disable-quic"]}


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def browser(playwright):
    return playwright.chromium.launch(**launch_options())


@pytest.fixture
def chat(browser, serve):
    """Every test also holds the page to its own origin and to a clean console. The servers outlive the tab."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        chat = Chat(context.new_page())
        yield chat
        assert chat.errors == []
        assert [request.url for request in chat.requests if not request.url.startswith(chat.url)] == []
