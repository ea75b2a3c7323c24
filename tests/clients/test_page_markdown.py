"""The chat page's Markdown, beside markdown-it's CommonMark."""

import random
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from page import SMALL

REFERENCE = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
# Gives each text's nodes as XML. Shown by the letter, it must end as the same nodes.
RENDER = """async ([texts, byLetter]) => {
    const { showMarkdown } = await import("./page/markdown.js");
    return texts.map((text) => {
        const parent = document.createElement("div");
        for (let end = byLetter ? 1 : text.length; end <= text.length; end++) showMarkdown(parent, text.slice(0, end));
        return new XMLSerializer().serializeToString(parent).replace(/ xmlns="[^"]*"/, "");
    });
}"""

COMMONMARK = [
    "**a *b*** ~~c~~ `*d*` _e_ __f g__",
    "***a*** *b **c** d* **e**/**f** **G**one (*h*), **src/** and **.env**",
    r"\*a\* \# b\_c `` ` `` a * b * c, a_b_c",
    "## A ##\nb\nc\n\n---\n> d\ne\n> > f\n\nG\n===\nH\n---",
    "3. a\n   - b\n\n4. c\n\nd\n7. e",
    "- a\n* b\n\n1) c\n1. d\n-\n\n  e",
    "-\ta\n\n\tb\n\n\t\tc\td",
    "|a|b|\n|-|:-:|\n|1|2 \\| 3|\n|`4\\|5`|\n\ntext\na | b\n--: | -\nc | d",
    "````md\n```\n# a\n\n```\n````\nb\n~~~\nc",
    "1. a\n   ```\n   if b:\n       c\n   ```\n2. ```\n   - d\n\n   ```\n   > ```\n   >  e",
    "- ```\n  a\n- b",
    "    if a:\n\n        *b* = `c`\n\nd",
    '[a *b* [c]](https://d.invalid/e_(f) "g") <https://h.invalid>',
    "$5 and **a** $10, **$HOME** or **$PATH**",
    "- Price: $$\n- **a** ($$)\n- **b** ($$$)\n\nEcho $$ now\n# c",
    "Primes:\n- 2\n- 3\n\n**big dog**s",
]
WHOLE = [
    "x**2 + y**2",
    "(a+b)*(c+d)*(e+f)",
    "2*3*4 and a*b + c*d and (a)**(b)**(c) and |x|**2 + |y|**2 and 长*宽*高",
    "f(*args, **kwargs) + x**y",
    "COUNT(*) and COUNT(*), '*' or '*'",
    "*p = (char*)q; int *a, **b = c**2",
    "rm *.txt foo.* && ls **/*.js src/**/*.ts **/test/** *_test.go test_* */*",
    "ls *a*/*b* or *old*/*.log*",
    r"find -name \*.txt",
    r"C:\Users\*_old\#1 and \\server\share, ^\d+\.\(a\|b\)$",
    "__init__.py, __name__ == '__main__' and _a_b",
    r"$a_{i} *b* \{c\}_{j}$ and \(x *y* \, z\) and {a}_{i} + {b}_{j}",
    "$$\na\n- b\n+ *c*\n===\n# d \\\\\n> e\n$$",
    "So \\[\n1. \\_a \\\\[2pt]\n- b\n\\]",
    "\\begin{align*}\na &= *b* \\\\\n- c\n\\end{align*}",
    "$$\na\n\n+ b\n$$",
    "x = 10\n- 3y\n+ 2",
    "25\n+ 17\n----\n42",
    r"grep '\*'",
    "a\n=\nb\n>= c\n>>> d",
    "def f():\n    # a\n    return *b*, `c`, \\*d",
    "f[x](y) &amp; [1]: a ~b~ ****",
]


@pytest.fixture
def render(serve, chat):
    chat.open(serve(*SMALL).url)
    return lambda *texts, by_letter=False: [
        ElementTree.fromstring(it) for it in chat.page.evaluate(RENDER, [texts, by_letter])
    ]


def outline(element):
    """What a reader sees of some nodes, without the wrappers and the spaces in which the two parsers may differ."""
    if element.tag == "figcaption":
        return ""
    if element.tag == "pre":
        return f"<pre>{''.join(element.itertext())!r}</pre>"

    def words(text):
        return re.sub(r"\s+", " ", text or "")

    inner = words(element.text) + "".join(outline(child) + words(child.tail) for child in element)
    if element.tag in ("div", "figure", "thead", "tbody"):
        return shown(element)
    tag = {"s": "del", "h1": "h3", "h2": "h3"}.get(element.tag, element.tag)
    align = element.get("class") or element.get("style", "").removeprefix("text-align:")
    start = element.get("start", "1") if tag == "ol" else ""
    if tag in ("ul", "ol", "li", "blockquote", "table", "tr"):
        inner = shown(element)
    return f"<{tag} {align}{start}{element.get('href', '')}>{inner.strip()}</{tag}>"


def shown(element):
    return "".join(map(outline, element))


def expected(text):
    tokens = REFERENCE.parse(f"{text}\n")
    for token in tokens:
        # The page spaces tight lists and loose ones alike, and ends no listing with a line break.
        token.hidden = False
        token.content = token.content.removesuffix("\n")
    return shown(ElementTree.fromstring(f"<div>{REFERENCE.renderer.render(tokens, REFERENCE.options, {})}</div>"))


def random_spans(rng, marks=("*", "**", "_", "~~", "`", "[")):
    def span():
        mark = rng.choice([None, None, *marks])
        if mark in (None, "`"):
            return (mark or "").join(["", rng.choice(["fox", "a den", "it's", "42nd", "naïve"]), ""])
        inner = random_spans(rng, [it for it in marks if it != mark and not {it, mark} <= {"*", "**", "_"}])
        return f"[{inner}](https://a.invalid/b)" if mark == "[" else f"{mark}{inner}{mark}"

    return rng.choice([" ", ", ", " - "]).join(span() for _ in range(rng.randint(1, 2)))


def random_blocks(rng, depth=0):
    def within(first, later):
        return first + random_blocks(rng, depth + 1).replace("\n", f"\n{later}")

    def item(mark):
        return within(mark, " " * len(mark))

    leaves = [
        lambda: random_spans(rng),
        lambda: f"{random_spans(rng)}\n{random_spans(rng)}",
        lambda: f"{'#' * rng.randint(1, 2)} {random_spans(rng)}",
        lambda: "___",
        lambda: "```py\nif a:\n    - *b*\n\n# c\n```",
        lambda: f"\n| {random_spans(rng)} | b |\n|:-|-:|\n| c | {random_spans(rng)} |\n",
    ]
    containers = [
        lambda: within("> ", "> ") + "\n",
        lambda: "\n".join(item(mark) for mark in [rng.choice(["- ", "* ", "+   "])] * 2) + "\n",
        lambda: "\n" + rng.choice(["\n", "\n\n"]).join(item(f"{number}. ") for number in (9, 10)) + "\n",
    ]
    blocks = [rng.choice(leaves + containers * (depth < 3))() for _ in range(rng.randint(1, 3))]
    return rng.choice(["\n", "\n\n"]).join(blocks).strip("\n")


def test_it_agrees_with_commonmark(render):
    texts = COMMONMARK + [random_blocks(random.Random(seed)) for seed in range(300)]
    for text, nodes in zip(texts, render(*texts), strict=True):
        assert shown(nodes) == expected(text), text


def test_formulas_tex_globs_and_code_lose_no_character(render):
    for text, nodes in zip(WHOLE, render(*WHOLE), strict=True):
        assert "".join(nodes.itertext()) == text
    for text, nodes in zip(WHOLE[:11], render(*(f"- **So** {text} *there*" for text in WHOLE[:11])), strict=True):
        assert "".join(nodes.itertext()) == f"So {text} there"


def test_tables_and_fences_are_read_as_models_mean_them(render):
    table, prices, yaml, link, listing = render(
        "|a|b|\n|-|-|\n|`x || y`|$|z|$|more|",
        "|a|b|\n|-|-|\n|5$|6$|\n|7<br>8|",
        "- a\n  ```\nb:\n- c\n  ```",
        "See https://a.invalid/München_(b).",
        "1. a\n   ```\nif b:\n    c\n   ```\n2. d",
    )
    assert ["".join(cell.itertext()) for cell in table.iter("td")] == ["x || y", "$|z|$", "more"]
    assert [cell.text for cell in prices.iter("td")] == ["5$", "6$", "7", None]
    assert [code.text for code in yaml.iter("code")] == ["b:\n- c"]
    assert link.find("p/a").get("href") == "https://a.invalid/München_(b)"
    assert shown(listing) == expected("1. a\n   ```\n   if b:\n       c\n   ```\n2. d")


def test_it_is_the_same_by_the_letter_and_survives_repetition(render):
    texts = COMMONMARK + WHOLE
    for whole, streamed in zip(render(*texts), render(*texts, by_letter=True), strict=True):
        assert ElementTree.tostring(streamed) == ElementTree.tostring(whole)
    units = [">", "- + ", "*a ", "**a ", "[", "[a]", "`", "` ``", "| ", "1. ", "$", "\\[", "http://a(", "a\n", "> a\n"]
    for nodes in render(*(unit * 5000 + "a* " * 5000 for unit in units)):
        assert "".join(nodes.itertext()).count("a") >= 5000


def test_each_paragraph_has_its_direction_and_code_runs_from_the_left(serve, chat):
    chat.open(serve(*SMALL).url).script_answers()
    chat.send()
    chat.end({"choices": [{"delta": {"content": "Hello\n\n`ls` שלום\n\n- مرحبا\n\n```\nשלום\n```"}}]})
    directions = "(all) => all.map((it) => `${it.localName} ${getComputedStyle(it).direction}`).join()"
    found = chat.answers.locator("p, ul, code").evaluate_all(directions)
    assert found == "p ltr,p rtl,code ltr,ul rtl,p rtl,code ltr"
