#!/usr/bin/env python3
"""Write what transformers makes of the tests' chat templates and expressions.

usage: render_templates.py crates/ternion-text/tests/data    (needs transformers)
"""

import json
import sys
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>")
CONVERSATIONS = [
    [("user", " a<b ")],
    [("system", "Réponds en 日本語 🦊\n"), ("user", '\u3000"Привет"\r\n\nx\x1f\n')],
    [("user", "2+2?"), ("assistant", "<think>\nAdd.\n</think>\n\n4"), ("user", "3+3?"), ("assistant", "So</think>6")],
    [("user", "a"), ("user", "")],
    [("system", "Only rules")],
]


def render(source: str, turns: list[tuple[str, str]]) -> dict[str, str]:
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        text = TOKENIZER.apply_chat_template(messages, chat_template=source, add_generation_prompt=True, tokenize=False)
    except TemplateError as error:
        return {"refusal": str(error)}
    return {"text": str(text)}


if __name__ == "__main__":
    data = Path(sys.argv[1])
    cases = [
        {"file": path.name, "turns": turns, **render(path.read_text("utf-8"), turns)}
        for path in sorted(data.glob("templates/*.jinja"))
        for turns in CONVERSATIONS
    ] + [
        {"source": source, "turns": CONVERSATIONS[0], **render(source, CONVERSATIONS[0])}
        for source in (data / "snippets.txt").read_text("utf-8").splitlines()
    ]
    (data / "rendered.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
