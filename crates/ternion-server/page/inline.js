// CommonMark's spans. Models write formulas, globs and TeX with no quoting, so a mark counts only where it can hardly be one of those.

import { node } from "./patch.js";

// Each span's length is bounded, so that marks that never close take linear time.
export const CODE = /(?<!`)(?<ticks>`+)(?!`)(?<code>[^]{1,2000}?)(?<!`)\k<ticks>(?!`)/u;
export const MATH = anyOf(
  /\$\$[^]{1,2000}?\$\$/u,
  /\\\[[^]{1,2000}?\\\]/u,
  /\\\(.{1,1000}?\\\)/u,
  /\\begin\{(?<environment>[\w*]+)\}[^]{0,2000}?\\end\{\k<environment>\}/u,
  // Neither prices nor a shell's variables.
  /\$(?!\s)[^$`\n]{1,1000}(?<![\s\\])\$(?!\w)/u,
);
const LABEL = /(?:[^[\]]|\[[^[\]]{0,200}\]){1,1000}/u.source;
const ADDRESS = /https?:\/\/(?:[^\s()<>]|\([^\s()]{0,200}\)){1,2000}/u.source;
const TOKEN = anyOf(
  /(?<=\n)(?<indented>(?: {4}| {0,3}\t).*)/u,
  CODE,
  new RegExp(`(?<math>${MATH.source})`, "u"),
  /\\(?<escaped>[!-/:-@[-`{-~])/u,
  new RegExp(`!?\\[(?<label>${LABEL})\\]\\((?<target>${ADDRESS})(?: +"[^"\\n]{0,200}")?\\)`, "u"),
  /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/u,
  /\b(?<bare>https?:\/\/(?:[\w\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}~!#$%&*+,./:;=?@'-]|\([\w%,.-]{0,200}\)){1,2000}(?<![.,:;!?'*_~]))/u,
  /(?<lineBreak><br ?\/?>)/u,
  /(?<dunder>\b__[a-z\d]\w{0,100}__\b)/u,
  /(?<run>\*+|_+|~+)/u,
);
const MAX_OPENERS = 32;
const LONGEST_EMPHASIS = 2000;

/** These scripts set no space around a word. */
const UNSPACED = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\p{sc=Thai}ー\u3000-\u303f\uff00-\uffef]/u;
const BEFORE_A_WORD = /[\s\p{Ps}\p{Pi}"'—–*_~，。：；]/u;
const AFTER_A_WORD = /[\s\p{Pe}\p{Pf}"'—–*_~，。：；.,;:!?…-]/u;

function anyOf(...patterns) {
  return new RegExp(patterns.map((pattern) => pattern.source).join("|"), "gu");
}

/** In a table's cell, a pipe may be escaped even within code, and `<br>` is the only way to break a line. */
export function parseInline(text, { isCell = false, isLabel = false } = {}) {
  // Beside a TeX command or a Windows path, a backslash is more likely meant than an escape.
  const keepsBackslashes = /\\[a-z]/i.test(text);
  const nodes = [];
  const openers = [];
  let end = 0;
  for (const match of text.matchAll(TOKEN)) {
    const { code, math, escaped, label, target, bracketed, bare, lineBreak, run } = match.groups;
    const address = target ?? bracketed ?? bare;
    nodes.push(text.slice(end, match.index));
    end = match.index + match[0].length;
    if (code) {
      nodes.push(node("code", { dir: "ltr" }, [codeText(isCell ? code.replaceAll("\\|", "|") : code)]));
    } else if (math) {
      nodes.push(node("span", { className: "math", dir: "ltr" }, [math]));
    } else if (escaped) {
      const isPattern = /^\*(?:\.\w|['"])/.test(text.slice(end - 1, end + 2));
      const isMark = "*_`~#$".includes(escaped) && !keepsBackslashes && !isPattern;
      nodes.push(isMark || (isCell && escaped === "|") ? escaped : match[0]);
    } else if (address && !isLabel) {
      const words = label ? parseInline(label, { isCell, isLabel: true }) : [address];
      nodes.push(node("a", { href: address, title: address, target: "_blank", rel: "noreferrer" }, words));
    } else if (lineBreak && isCell) {
      nodes.push(node("br"));
    } else if (run) {
      addRun(nodes, openers, { text, start: match.index, end });
    } else {
      nodes.push(match[0]);
    }
  }
  return [...nodes, text.slice(end)];
}

function codeText(code) {
  const text = code.replaceAll("\n", " ");
  return text.startsWith(" ") && text.endsWith(" ") && text.trim() ? text.slice(1, -1) : text;
}

/** Closes what a run of marks can, and leaves the rest of it as text, which a later run may take as its opener. */
function addRun(nodes, openers, { text, start, end }) {
  const mark = text[start];
  const run = { mark, start, end, left: end - start, before: text[start - 1] ?? " ", after: text[end] ?? " " };
  const isQuoted = run.before === run.after && `"'`.includes(run.before);
  const isMark = !isQuoted && (mark === "~" ? run.left === 2 : run.left <= 3);
  while (isMark && run.left) {
    const index = openers.findLastIndex((opener) => opener.mark === mark);
    const opener = openers[index];
    if (!opener || start - opener.end > LONGEST_EMPHASIS) break;
    const count = Math.min(opener.left, run.left, 2);
    if (!closes(run, count, text.slice(opener.end, start))) break;
    const tag = mark === "~" ? "del" : count === 2 ? "strong" : "em";
    nodes.push(node(tag, {}, nodes.splice(opener.place + 1)));
    opener.left -= count;
    run.left -= count;
    nodes[opener.place] = mark.repeat(opener.left);
    openers.length = opener.left ? index + 1 : index;
  }
  if (isMark && run.left && opens(run, openers.at(-1))) openers.push({ ...run, place: nodes.length });
  if (openers.length > MAX_OPENERS) openers.shift();
  nodes.push(mark.repeat(run.left));
}

/** A mark that follows an operand is an operator, and one before a dot or a slash belongs to a glob. `previous` is the last opener. */
function opens({ start, end, before, after }, previous) {
  // As in `*_test.go`, where the star has opened nothing.
  if (before === "*" && previous?.end !== start) return false;
  if (end - start === 1) return BEFORE_A_WORD.test(before) && !/[\s\p{Pe},;:./=?_-]/u.test(after);
  return (UNSPACED.test(before) || !/[\p{L}\p{N}\p{Pe}]/u.test(before)) && !/[\s\p{Pe},;]/u.test(after);
}

/** Whether `count` of a run's marks end the emphasis of `inner`. */
function closes({ mark, start, end, before, after }, count, inner) {
  if (/[\s\p{Ps}]/u.test(before)) return false;
  const isGlob = /^[./]/.test(inner) && !(count === 2 && /[\p{L}\p{N}]/u.test(before));
  if (isGlob || /\*\/\*/.test(inner)) return false;
  if (end - start === 1) {
    const isWithinBrackets = inner.lastIndexOf("(") > inner.lastIndexOf(")");
    return AFTER_A_WORD.test(after) && before !== "/" && !isWithinBrackets;
  }
  const isWordsStart = mark === "*" && /^[\p{L} ]+:?$/u.test(inner) && !/\d/.test(after);
  return isWordsStart || UNSPACED.test(after) || !/[\p{L}\p{N}\p{Ps}]/u.test(after);
}
