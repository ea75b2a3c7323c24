// Shows Markdown as nodes. HTML in it stays text, and an image is only a link.

import { listing, parseBlocks } from "./blocks.js";
import { copyFrom } from "./dom.js";
import { parseInline } from "./inline.js";
import { node, patch } from "./patch.js";

const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;

/** For each parent, the blocks that it shows and their nodes. */
const shown = new WeakMap();

export function showMarkdown(parent, text) {
  const before = shown.get(parent) ?? { sources: [], nodes: [] };
  const blocks = parseBlocks(text);
  const sources = blocks.map((block) => JSON.stringify(block));
  const nodes = blocks.map((block, at) => (sources[at] === before.sources[at] ? before.nodes[at] : describe(block)));
  patch(parent, before.nodes, nodes);
  shown.set(parent, { sources, nodes });
}

function describe(block) {
  switch (block.type) {
    case "paragraph":
      return node("p", { dir: "auto" }, spans(block));
    case "heading":
      // The page has the first two levels, and answers begin with either of theirs.
      return node(`h${Math.min(Math.max(block.level + 1, 3), 6)}`, { dir: "auto" }, spans(block));
    case "rule":
      return node("hr");
    case "quote":
      return container("blockquote", {}, block.children.map(describe));
    case "list":
      return list(block);
    case "table":
      return table(block);
    default:
      return code(block);
  }
}

const spans = ({ lines }) => parseInline(lines.map((line) => line.trimEnd()).join("\n"));

/** `dir="auto"` passes over children that have a direction of their own, so a container is given its first letter's. */
function container(tag, properties, children) {
  const dir = RIGHT_TO_LEFT.test(firstLetter(children) ?? "") ? "rtl" : "ltr";
  return node(tag, { ...properties, dir }, children);
}

function firstLetter(children) {
  for (const child of children) {
    if (["code", "figure", "span"].includes(child.tag)) continue;
    const letter = child.tag ? firstLetter(child.children) : /\p{L}/u.exec(child)?.[0];
    if (letter) return letter;
  }
}

/** An item keeps the number that it was given, unless that only repeats the one before. */
function list({ items }) {
  const children = items.map(({ number, children }, at) => {
    const isGiven = at > 0 && number !== items[at - 1].number;
    return node("li", isGiven ? { value: number } : {}, children.map(describe));
  });
  const start = items[0].number;
  return start === undefined ? container("ul", {}, children) : container("ol", { start }, children);
}

/** Cells beyond the head's are shown too. */
function table({ aligns, rows }) {
  const cell = (tag, text, align) => node(tag, { dir: "auto", className: align }, parseInline(text, { isCell: true }));
  const row = (cells, index) => {
    const columns = [...(cells.length > aligns.length ? cells : aligns).keys()];
    return node("tr", {}, columns.map((at) => cell(index ? "td" : "th", cells[at] ?? "", aligns[at] ?? "")));
  };
  return container("div", { className: "table", tabIndex: 0 }, [node("table", {}, rows.map(row))]);
}

function code(block) {
  const copy = node("button", { type: "button", className: "quiet" }, ["Copy"]);
  return node("figure", { dir: "ltr" }, [
    node("figcaption", {}, [node("span", {}, [block.info ?? ""]), copy]),
    node("pre", { tabIndex: 0 }, [node("code", {}, [listing(block)])]),
  ]);
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("figcaption button")) copyFrom(target, target.closest("figure").querySelector("code").textContent);
});
