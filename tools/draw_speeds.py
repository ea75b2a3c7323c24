#!/usr/bin/env python3
"""Prints the chart of docs/performance.md, from the tables of that page."""

import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"
COLUMNS = ["Prefill", "llama.cpp", "Ratio", "Decode", "llama.cpp", "Ratio", "Share of the limit"]
# In pixels.
WIDTH, LEFT, LIMIT, BAR, ROW, HEADING = 760, 190, 670, 14, 40, 30
OURS, THEIRS = "#1f6feb", "#9aa4af"


class Row(NamedTuple):
    device: str
    shape: str
    ours: str
    theirs: str
    share: float


def rows() -> Iterator[Row]:
    """Those for one sequence that have both engines."""
    section = device = ""
    for line in PAGE.read_text("utf-8").splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if line.startswith("## "):
            section, device = line[3:], ""
        elif cells[1:] == COLUMNS:
            device = section if cells[0] == "Shape" else f"Two threads of an {cells[0].split(',')[0]}"
        elif device and len(cells) == 8 and all(cells) and re.fullmatch(r"`.*bits|`.*ternary", cells[0]):
            yield Row(device, cells[0].replace("`", ""), cells[4], cells[5], int(cells[7].rstrip("%")) / 100)


def number(text: str) -> float:
    return float(text.replace(",", ""))


def label(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(text)}</text>'


def bar(x: float, y: float, width: float, colour: str, text: str) -> str:
    box = f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR}" rx="2" fill="{colour}"/>'
    return box + label(x + width + 6, y + BAR - 3, text)


def main() -> None:
    bold, y, device = ' font-weight="600"', 62, ""
    parts = [label(16, 26, "Decode of one sequence, in tokens a second", bold + ' font-size="15"')]
    parts += [bar(LEFT, 40, BAR, OURS, "Ternion"), bar(LEFT + 90, 40, BAR, THEIRS, "llama.cpp")]
    parts.append(label(WIDTH - 16, 51, "the limit of memory bandwidth", ' text-anchor="end"'))
    for row in rows():
        if row.device != device:
            device, y = row.device, y + HEADING
            parts.append(label(16, y - 10, device, bold))
        limit = number(row.ours) / row.share
        parts.append(label(28, y + BAR + 4, row.shape))
        for offset, speed, colour in (0, row.ours, OURS), (BAR + 2, row.theirs, THEIRS):
            parts.append(bar(LEFT, y + offset, (LIMIT - LEFT) * number(speed) / limit, colour, speed))
        parts.append(f'<path d="M{LIMIT} {y}v{2 * BAR + 2}" stroke="#1f2328" stroke-width="2"/>')
        parts.append(label(LIMIT + 8, y + BAR + 4, f"{float(f'{limit:.2g}'):,.0f}"))
        y += ROW
    style = 'font-family="system-ui, sans-serif" font-size="12" fill="#1f2328"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 8}" {style}>')
    print('<rect width="100%" height="100%" rx="6" fill="#fff"/>', *parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
