"""What the chat page keeps: conversations, their versions and images, and the settings of several tabs."""

import base64
import contextlib
import io
import json
import subprocess

import pytest
from conftest import BINARY, FOX, STORY, eventually
from page import CHAT, PROMPT, SMALL, Chat, delta, launch_options
from PIL import Image
from playwright.sync_api import expect

KEEP = "Keep chats in this browser"
SHORT = (*SMALL, "-n", "3")
# Gives a file to the page as a paste or a drop does.
HAND_OVER = """(field, [kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "picture.png", { type: "image/png" }));
    const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
    field.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


@pytest.fixture
def start_browser(playwright, tmp_path):
    """Each start is a new process with the same profile."""

    @contextlib.contextmanager
    def start(url):
        with playwright.chromium.launch_persistent_context(tmp_path / "profile", **launch_options()) as context:
            chat = Chat(context.new_page()).open(url)
            yield chat
            assert chat.errors == []

    return start


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(file, "PNG")
    return file.getvalue()


def export(chat):
    with chat.page.expect_download() as download:
        chat.button("Export").click()
    return download.value.path()


def test_conversations_their_names_and_versions_outlast_the_browser(serve, start_browser):
    url = serve(*SMALL, "-n", "40").url
    with start_browser(url) as chat:
        chat.button("Settings").click()
        chat.field("System prompt").fill("Be brief.")
        chat.ask()
        first = chat.answers.inner_text()
        chat.button("Retry").click()
        expect(chat.page.locator(".reply[aria-busy=false] .count")).to_have_text("2 / 2")
        second = chat.answers.inner_text()
        assert second != first
        chat.button("Rename").click()
        chat.page.keyboard.type("<b>Foxes\n")
        chat.button("New chat").click()
        chat.field("System prompt").fill("Be kind.")
        chat.script_answers()
        chat.send("A cat?")
        chat.feed(delta(content="Half a"))
        expect(chat.other_tab().chats).to_have_text(["A cat?", "<b>Foxes"])

    with start_browser(url) as chat:
        chat.chats.first.click()
        expect(chat.answers).to_have_text("Half a")
        expect(chat.page.locator(".notice")).to_contain_text("unfinished")
        chat.chats.last.click()
        expect(chat.answers).to_have_text(second, use_inner_text=True)
        chat.button("Previous version").click()
        expect(chat.answers).to_have_text(first, use_inner_text=True)
        chat.ask("More.")
        system, _, answer, _ = chat.bodies()[0]["messages"]
        assert (system["content"], answer["content"].split()) == ("Be brief.", first.split())
        expect(chat.chats).to_have_text(["<b>Foxes", "A cat?"])

        chat.page.once("dialog", lambda dialog: dialog.dismiss())
        chat.button("Delete").click()
        expect(chat.answers).to_have_count(2)
        chat.page.once("dialog", lambda dialog: dialog.accept())
        chat.button("Delete").click()
        expect(chat.answers).to_have_count(0)
        expect(chat.field("System prompt")).to_have_value("Be kind.")

    with start_browser(url) as chat:
        expect(chat.chats).to_have_text(["A cat?"])


def test_with_the_switch_off_a_conversation_outlasts_only_a_reload(serve, start_browser):
    url = serve(*SHORT).url
    with start_browser(url) as chat:
        chat.ask("Kept")
        other = chat.other_tab()
        other.field(KEEP).uncheck()
        expect(chat.field(KEEP)).not_to_be_checked()
        chat.ask("Private")
        chat.button("New chat").click()
        chat.ask("Secret")
        chat.page.reload()
        expect(chat.prompts).to_have_text(["Secret"])
        chat.chats.last.click()
        expect(chat.prompts).to_have_text(["Kept", "Private"])

    with start_browser(url) as chat:
        expect(chat.chats).to_have_text(["Kept"])
        expect(chat.field(KEEP)).not_to_be_checked()
        chat.chats.click()
        expect(chat.prompts).to_have_text(["Kept"])
        chat.page.once("dialog", lambda dialog: dialog.accept())
        chat.button("Delete all").click()
        expect(chat.chats).to_have_count(0)
        chat.page.reload()
        expect(chat.page).to_have_title("tales · Ternion")
        expect(chat.chats).to_have_count(0)


def test_an_edit_adds_a_branch_and_the_export_has_all_and_loads_in_the_terminal(serve, chat, tmp_path):
    chat.open(serve(*SHORT).url).ask()
    chat.ask("More.")
    chat.page.route(CHAT, lambda route: route.fulfill(status=429), times=1)
    chat.button("Edit").first.click()
    editor = chat.field("Edited message").first
    editor.fill("A cat?")
    chat.page.reload()
    expect(editor).to_have_value("A cat?")
    editor.press("Enter")
    expect(chat.problem).to_contain_text("busy")
    expect(editor).to_have_value("A cat?")
    chat.forgive("429")
    chat.button("Ask again").click()
    expect(chat.prompts).to_have_text(["A cat?"])
    chat.wait()
    assert chat.bodies()[-1]["messages"] == [{"role": "user", "content": "A cat?"}]
    chat.button("Previous version").click()
    chat.page.reload()
    expect(chat.prompts).to_have_text([PROMPT, "More."])

    expect(editor).to_be_hidden()

    chat.button("Settings").click()
    chat.field("System prompt").fill("Revised")
    path = export(chat)
    exported = json.loads(path.read_text())
    system = {"role": "system", "content": "Revised"}
    assert exported["messages"][:3] == [system, *FOX, {"role": "assistant", "content": "Once upon a"}]
    assert (len(exported["messages"]), len(exported["versions"])) == (5, 6)
    typed = f"/load {path}\n/save {tmp_path / 'again.json'}\n"
    subprocess.run([BINARY, "chat", STORY], input=typed, text=True, check=True)
    assert json.loads((tmp_path / "again.json").read_text())["messages"] == exported["messages"]


def test_a_retry_samples_only_if_nothing_else_has_changed(serve, chat):
    chat.open(serve(*SHORT).url).button("Settings").click()
    chat.field("Seed").fill("7")
    chat.ask()
    for version, temperature in enumerate([None, None, "0", None, "0.3", None], start=2):
        if temperature:
            chat.field("Temperature").fill(temperature)
        chat.button("Retry").click()
        expect(chat.page.locator(".reply[aria-busy=false] .count")).to_have_text(f"{version} / {version}")
    asked = [(body.get("temperature"), body["seed"]) for body in chat.bodies()]
    assert asked == [(None, 7), (0.8, 8), (0.8, 9), (0, 7), (0.8, 8), (0.3, 7), (0.3, 8)]


def test_two_tabs_keep_their_own_settings_and_each_others_messages(serve, chat):
    chat.open(serve(*SHORT).url).ask()
    other = chat.other_tab()
    other.chats.click()
    for tab, label, value in [(chat, "System prompt", "Be brief."), (other, "Top-k", "5")]:
        tab.button("Settings").click()
        tab.field(label).fill(value)
    later = chat.other_tab()
    expect(later.field("System prompt")).to_have_value("Be brief.")
    expect(later.field("Top-k")).to_have_value("5")
    other.field("System prompt").fill("Be kind.")
    chat.page.reload()
    expect(chat.field("System prompt")).to_have_value("Be brief.")

    for tab in (chat, other):
        tab.script_answers()
        tab.send("At once")
    chat.end(delta(content="One"))
    other.end(delta(content="Two"))
    later.chats.click()
    expect(later.answers.last).to_have_text("Two")
    later.button("Previous version").click()
    expect(later.answers.last).to_have_text("One")
    expect(chat.answers.last).to_have_text("One")

    other.page.once("dialog", lambda dialog: dialog.accept())
    other.button("Delete").click()
    expect(chat.answers).to_have_count(0)
    assert other.errors == later.errors == []


def test_an_answer_goes_on_behind_another_conversation_and_each_has_its_draft(serve, chat):
    chat.open(serve(*SHORT).url).ask("First")
    chat.message.fill("A draft")
    chat.button("New chat").click()
    chat.script_answers()
    chat.send("Second")
    chat.chats.last.click()
    expect(chat.message).to_have_value("A draft")
    chat.end(delta(content="Meanwhile"))
    expect(chat.answers).to_have_text("Once upon a")
    chat.page.go_back()
    expect(chat.answers).to_have_text("Meanwhile")
    expect(chat.message).to_be_empty()
    # A redraw comes between the click and its event.
    chat.chats.last.evaluate("(link) => { link.click(); dispatchEvent(new Event('storage')); }")
    expect(chat.message).to_have_value("A draft")


def test_what_the_first_release_stored_still_loads(serve, chat):
    url = serve(*SHORT).url
    options = {"system": "Be brief.", "temperature": "0.5", "top_k": "", "enable_thinking": False}
    exchange = {"prompt": "Hello", "content": "Hi", "reasoning": "", "tokens": 1, "ending": "stop"}
    exchange |= {"wait": 0.1, "tokensPerSecond": 10, "isCounted": True}
    saved = {"draft": "And?", "exchanges": [exchange]}
    chat.page.add_init_script(f"localStorage['ternion:/:options'] = JSON.stringify({json.dumps(options)})")
    chat.page.add_init_script(f"sessionStorage['ternion:/:chat'] = JSON.stringify({json.dumps(saved)})")
    chat.open(url)
    expect(chat.answers).to_have_text("Hi")
    chat.button("Send").click()
    (body,) = eventually(lambda: chat.page.title() and chat.bodies())
    assert [message["content"] for message in body["messages"]] == ["Be brief.", "Hello", "Hi", "And?"]
    assert (body["temperature"], body["chat_template_kwargs"]) == (0.5, {"enable_thinking": False})


def test_without_storage_the_page_works_and_says_what_it_cannot_keep(serve, chat):
    chat.page.add_init_script("indexedDB.open = () => { throw new Error('forbidden') }")
    chat.open(serve(*SHORT).url).ask()
    expect(chat.problem).to_contain_text("export it")
    assert len(json.loads(export(chat).read_text())["messages"]) == 2


def test_images_come_by_button_paste_or_drop_and_outlast_the_browser(serve, start_browser):
    url = serve(*SHORT).url
    files = [png(colour) for colour in ("red", "green", "blue", "black")]
    with start_browser(url) as chat:
        attached = chat.page.locator("#attachments img")
        with chat.page.expect_file_chooser() as chooser:
            chat.button("Add images").click()
        named = [("a.png", files[0]), ("notes.png", b"text"), ("b", files[1])]
        chooser.value.set_files([{"name": name, "mimeType": "image/png", "buffer": it} for name, it in named])
        expect(chat.problem).to_contain_text("notes.png is not an image")
        for count, kind in [(3, "paste"), (4, "drop")]:
            chat.message.evaluate(HAND_OVER, [kind, list(files[count - 1])])
            expect(attached).to_have_count(count)
        chat.button("Remove image 2").click()

        # This model cannot see, so its refusal shows that the server took them for images.
        chat.send()
        expect(chat.problem).to_contain_text("400: this model reads only text")
        expect(attached).to_have_count(3)
        chat.forgive("400")
        chat.script_answers()
        chat.send()
        chat.end(delta(content="Squares."))
        *images, text = chat.page.evaluate("sent")[0]["messages"][0]["content"]
        assert [base64.b64decode(it["image_url"]["url"].split(",")[1]) for it in images] == [files[0], *files[2:]]
        assert text == {"type": "text", "text": PROMPT}
        expect(chat.other_tab().chats).to_have_count(1)

    with start_browser(url) as chat:
        chat.chats.click()
        expect(chat.page.locator(".images img")).to_have_count(3)
        expect(chat.page.locator(".images img").last).to_have_js_property("naturalWidth", 8)


def test_a_private_conversation_is_kept_only_when_asked(serve, chat):
    chat.open(serve(*SHORT).url).field(KEEP).uncheck()
    chat.button("Settings").click()
    chat.field("System prompt").fill("A secret")
    chat.ask("Private")
    other = chat.other_tab()
    other.field(KEEP).check()
    expect(chat.field(KEEP)).to_be_checked()
    chat.ask("More")
    expect(chat.page.get_by_text("Not kept")).to_be_visible()
    other.ask("Public")
    expect(other.chats).to_have_text(["Public"])
    assert other.bodies()[0]["messages"] == [{"role": "user", "content": "Public"}]
    chat.button("Keep").click()
    expect(other.chats).to_have_text(["Public", "Private"])
    other.chats.last.click()
    expect(other.prompts).to_have_text(["Private", "More"])
    chat.field("System prompt").fill("Revised")
    expect(other.field("System prompt")).to_have_value("Revised")


def test_an_unanswered_message_survives_new_chat_and_a_deleted_chat_stays_deleted(serve, chat):
    chat.open(serve(*SHORT).url)
    chat.page.route(CHAT, lambda route: None)
    chat.send("Waiting")
    chat.button("New chat").click()
    expect(chat.message).to_have_value("Waiting")
    chat.message.press("Enter")
    expect(chat.chats).to_have_text(["Waiting"])
    chat.page.goto("about:blank")
    other = chat.other_tab()
    other.page.once("dialog", lambda dialog: dialog.accept())
    other.button("Delete all").click()
    expect(other.page.get_by_role("status")).to_have_text("Deleted.")
    chat.page.go_back()
    expect(chat.page).to_have_title("tales · Ternion")
    expect(chat.chats).to_have_count(0)
