// The Markdown that models commonly write, built as nodes. HTML in it stays text, and an image is only a link.

import { copyOnClick, element } from "./dom.js";

/** A model that repeats itself can nest quotes or lists without end. */
const MAX_DEPTH = 8;

const FENCE = /^(\s*)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;

// Each span's length is bounded, so that marks that never close take linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#[\]])/,
    /(?<!`)(?<ticks>`+)(?<code>[^`].{0,999}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]\n]{1,999})\]\((?<url>https?:\/\/(?:[^\s()]|\([^\s()]*\)){1,2000})\)/,
    /\*\*(?<strong>\S.{0,999}?)(?<=\S)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)(?<=\S)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,999}?)(?<=[^\s*_])\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

const sources = new WeakMap();

/** Shows `text` in `parent`. Blocks that have not changed keep their nodes, and so the reader's selection. */
export function showMarkdown(parent, text) {
  let node = parent.firstChild;
  for (const { source, build } of blocks(text.split(/\r?\n/), 0)) {
    if (node && sources.get(node) === source) {
      node = node.nextSibling;
    } else {
      sources.set(parent.insertBefore(build(), node), source);
    }
  }
  while (node?.nextSibling) node.nextSibling.remove();
  node?.remove();
}

function* blocks(lines, depth) {
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start += 1;
      continue;
    }
    const [end, make] = blockAt(lines, start, depth);
    const own = lines.slice(start, end);
    yield { source: own.join("\n"), build: () => make(own, depth) };
    start = end;
  }
}

/** Where the block that starts here ends, and the function that builds it. */
function blockAt(lines, start, depth) {
  const first = lines[start];
  const until = (isPast) => {
    let end = start + 1;
    while (end < lines.length && !isPast(lines[end], end)) end += 1;
    return end;
  };
  const startsTable = (at) => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

  if (FENCE.test(first)) return [until((line) => closes(first, line)) + 1, code];
  if (HEADING.test(first)) return [start + 1, heading];
  if (RULE.test(first)) return [start + 1, () => element("hr")];
  if (QUOTE.test(first) && depth < MAX_DEPTH) return [until((line) => !QUOTE.test(line)), quote];
  if (ITEM.test(first) && depth < MAX_DEPTH) {
    return [until((line) => !isBlank(line) && indent(line) <= indent(first) && !isSibling(first, line)), list];
  }
  if (startsTable(start)) return [until((line) => !line.includes("|")), table];
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));
  return [until((line, at) => isBlank(line) || startsBlock(line) || startsTable(at)), paragraph];
}

const isBlank = (line) => !line.trim();
const indent = (line) => line.search(/\S|$/);
const outdent = (line, most) => line.slice(Math.min(indent(line), most));
const nested = (lines, depth) => Array.from(blocks(lines, depth + 1), (block) => block.build());

function closes(opening, line) {
  const closing = FENCE.exec(line);
  return closing && isBlank(closing[3]) && closing[2].startsWith(FENCE.exec(opening)[2]);
}

function isSibling(first, line) {
  const item = ITEM.exec(line);
  return item && !RULE.test(line) && indent(line) <= indent(first) + 1 && !item[2] === !ITEM.exec(first)[2];
}

function code([opening, ...lines]) {
  if (lines.length && closes(opening, lines.at(-1))) lines.pop();
  const text = lines.map((line) => outdent(line, indent(opening))).join("\n");
  const copy = copyOnClick(element("button", { type: "button", className: "quiet" }, ["Copy"]), () => text);
  return element("figure", { dir: "ltr" }, [
    element("figcaption", {}, [element("span", {}, [FENCE.exec(opening)[3].trim()]), copy]),
    element("pre", { tabIndex: 0 }, [element("code", {}, [text])]),
  ]);
}

function heading([line]) {
  const [, marks, text] = HEADING.exec(line);
  // The page has the first two levels, and answers begin with either of theirs.
  return element(`h${Math.min(Math.max(marks.length + 1, 3), 6)}`, {}, spans(text));
}

function quote(lines, depth) {
  const inner = lines.map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, nested(inner, depth));
}

function list(lines, depth) {
  const items = [];
  let margin;
  for (const line of lines) {
    if (!items.length || isSibling(lines[0], line)) {
      margin = ITEM.exec(line)[0].length;
      items.push([line.slice(margin)]);
    } else {
      items.at(-1).push(outdent(line, margin));
    }
  }
  const children = items.map((item) => element("li", {}, nested(item, depth)));
  const start = ITEM.exec(lines[0])[2];
  return start ? element("ol", { start }, children) : element("ul", {}, children);
}

function table([head, , ...body]) {
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, spans(cell.trim()))));
  };
  const rows = [row("th", head), ...body.map((line) => row("td", line))];
  return element("div", { className: "table", tabIndex: 0 }, [element("table", {}, rows)]);
}

function paragraph(lines) {
  return element("p", {}, spans(lines.join("\n")));
}

function* spans(text, depth = 0) {
  let end = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(SPAN) : []) {
    yield text.slice(end, match.index);
    yield span(match.groups, depth + 1);
    end = match.index + match[0].length;
  }
  yield text.slice(end);
}

function span(groups, depth) {
  const { escaped, code, label, url } = groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (url) return element("a", { href: url, title: url, target: "_blank", rel: "noreferrer" }, spans(label, depth));
  const tag = ["strong", "del", "em"].find((name) => groups[name]);
  return element(tag, {}, spans(groups[tag], depth));
}
