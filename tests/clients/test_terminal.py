"""`ternion chat` and `ternion batch` in a real terminal, and Ctrl-C."""

import json
import os
import signal
import stat
import subprocess
from subprocess import PIPE

import pexpect
import pytest
from conftest import BINARY, STORY

UP, HOME, LEFT = "\x1b[A", "\x01", "\x1b[D"


def spawn(tmp_path, *arguments):
    environment = os.environ | {"TERM": "xterm", "XDG_STATE_HOME": str(tmp_path)}
    return pexpect.spawn(BINARY, list(arguments), env=environment, encoding="utf-8", timeout=60)


def status(child):
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus


def type_line(child, keys):
    child.expect("> ")
    child.send(keys + "\r")


def test_ctrl_c_stops_the_answer_or_the_line_but_not_the_chat(tmp_path):
    chat = spawn(tmp_path, "chat", "-m", STORY, "--logit-bias", "1=-inf,2=-inf")
    for _ in range(2):
        type_line(chat, "Tell me a story about a brave fox.")
        chat.expect(" the ")
        chat.sendintr()
        chat.expect(r"\[stopped\]")
    chat.expect("> ")
    chat.send("never sent")
    chat.sendintr()
    chat.expect(r"\n")
    chat.expect("> ")
    chat.sendeof()
    assert status(chat) == 0
    assert "never sent" not in (tmp_path / "ternion/history").read_text()


def test_score_shows_its_progress(tmp_path):
    text = tmp_path / "text"
    text.write_text("Once upon a time, there was a fox. " * 50)
    score = spawn(tmp_path, "score", "-m", STORY, "-f", str(text), "--chunk", "8")
    score.expect(r" 8/(\d+) tokens")
    total = int(score.match[1])
    score.expect(f"over {total + 1} tokens")
    assert status(score) == 0


def test_lines_are_edited_and_come_back_in_the_next_chat(tmp_path):
    history = tmp_path / "ternion/history"
    for keys, options, last_line in [
        (f"me a tle{LEFT}{LEFT}a{HOME}Tell ", [], "Tell me a tale"),
        (f"{UP} again", [], "Tell me a tale again"),
        ("a secret", ["--no-history"], "Tell me a tale again"),
    ]:
        chat = spawn(tmp_path, "chat", "-m", STORY, "-n", "5", *options)
        type_line(chat, keys)
        chat.expect("cached")
        chat.expect("> ")
        chat.sendeof()
        assert status(chat) == 0 and history.read_text().splitlines()[-1] == last_line
    assert stat.S_IMODE(history.stat().st_mode) == 0o600


def test_a_batch_shows_its_progress_and_goes_on_after_ctrl_c(tmp_path):
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text("".join(json.dumps({"id": it, "prompt": f"{it} foxes"}) + "\n" for it in range(1500)))
    arguments = ["batch", str(requests), "-o", str(results), "-m", STORY, "--max-batch", "4"]
    batch = spawn(tmp_path, *arguments)
    batch.expect(r" [1-9]\d*/1500")
    rival = spawn(tmp_path, *arguments)
    rival.expect("another batch is writing")
    batch.sendintr()
    batch.expect("interrupted")
    assert (status(batch), status(rival)) == (1, 1) and 0 < len(results.read_text().splitlines()) < 1500
    assert status(spawn(tmp_path, *arguments)) == 0
    assert sorted(json.loads(line)["id"] for line in results.read_text().splitlines()) == list(range(1500))


@pytest.mark.parametrize("command", [["generate", "-p", "A fox"], ["chat"]])
def test_ctrl_c_is_a_failure_with_a_message_where_nobody_types(command):
    endless = [BINARY, *command, "-m", STORY, "--logit-bias", "1=-inf,2=-inf"]
    # A job in the background would pass on that it ignores the signal. The small pipe keeps it from finishing.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    child = subprocess.Popen(endless, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0, pipesize=4096)
    signal.signal(signal.SIGINT, inherited)
    with child:
        child.stdin.write(b"A fox\n" * 100)
        child.stdout.read(1)
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=60)[1].endswith(b"error: interrupted\n") and child.returncode == 1


def test_lines_typed_ahead_are_kept_and_one_past_the_context_ends_nothing(tmp_path):
    chat = spawn(tmp_path, "chat", "-m", STORY, "-n", "5", "--ctx-size", "128")
    type_line(chat, "one\r" + "fox " * 200 + "\rthree")
    for expected in ["cached", "too long", "cached", "> "]:
        chat.expect(expected)
    chat.sendeof()
    assert status(chat) == 0


def test_run_with_no_prompt_is_a_chat_that_outlives_a_wrong_command(tmp_path):
    chat = spawn(tmp_path, "run", STORY, "-n", "3")
    for line, expected in [("/set top-k many", "error: "), ("/help", "/load FILE"), ("A story?", "cached")]:
        type_line(chat, line)
        chat.expect(expected)
    type_line(chat, "/bye")
    assert status(chat) == 0
