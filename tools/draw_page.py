#!/usr/bin/env python3
"""Redraws the README's picture of the chat page, from a conversation with a real model.

    tools/draw_page.py target/release/ternion

It needs `chromium` on PATH, and the packages `playwright` and `pillow`.
"""

import argparse
import io
import re
import shutil
import subprocess
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PICTURE = Path(__file__).resolve().parents[1] / "docs/chat.png"
SETTINGS = {"System prompt": "You are a helpful assistant. Answer briefly.", "Temperature": "0", "Max tokens": "200"}
PROMPT = "Write a Python function that reverses a string."


def address(server: subprocess.Popen[str]) -> str:
    log = ""
    for line in server.stdout or []:
        if found := re.search(r"listening on (\S+)", line):
            return found[1]
        log += line
    raise SystemExit(f"the server did not start:\n{log}")


def photograph(chromium: str, url: str) -> bytes:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(viewport={"width": 1280, "height": 680}, device_scale_factor=1.25)
        page.goto(url)
        page.get_by_role("button", name="Settings").click()
        for label, value in SETTINGS.items():
            page.get_by_label(label).fill(value)
        page.get_by_label("Message").fill(PROMPT)
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Retry").wait_for(timeout=300_000)
        return bytes(page.screenshot())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    command = [parser.parse_args().binary, "serve", "-m", MODEL, "--port", "0"]
    chromium = shutil.which("chromium") or parser.error("`chromium` is not on PATH")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            picture = photograph(chromium, address(server))
        finally:
            server.kill()
    # A palette keeps the file small.
    Image.open(io.BytesIO(picture)).convert("RGB").quantize(256).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
