// CommonMark's blocks, and GitHub's tables. It departs from them only where they would garble a formula or a listing.

import { CODE, MATH } from "./inline.js";

/** A model that repeats itself can nest quotes or lists without end. */
const MAX_DEPTH = 16;
/** In columns. It is also the indentation of code that has no fence. */
const TAB = 4;

/** How far ahead the end of a displayed formula is looked for. */
const FORMULA_LINES = 40;

const FENCE = /^(?:(`{3,})([^`]*)|(~{3,})(.*))$/;
const HEADING = /^(#{1,6})(?:[ \t]|$)/;
/** A shorter one is more likely the sign between two lines of a formula. */
const UNDERLINE = /^(?:={3,}|-{3,})[ \t]*$/;
const RULE = /^([-*_])(?:[ \t]*\1){2,}[ \t]*$/;
/** Neither a comparison nor Python's prompt. */
const QUOTE = /^>(?!=|>> )/;
const ITEM = /^(?:[-*+]|(\d{1,9})[.)])(?=[ \t]|$)/;
/** A line of a sum that is set one term below another. */
const ARITHMETIC = /^(?!.*\p{L}{3})(?!.*:$)(?:.*=|[^\p{L}]*\d[^\p{L}]*$|[-+*] )/u;
const COLUMN_RULE = /^(:?)-+(:?)$/;
const CODE_SPANS = new RegExp(CODE.source, "gu");
const CELL_PARTS = new RegExp(`${CODE.source}|${MATH.source}|\\\\.|(?<pipe>\\|)`, "gu");

/** What is left of a line once its containers have taken their marks, and the column at which that starts. */
class Line {
  constructor(text, column = 0) {
    this.text = text;
    this.column = column;
    this.rest = text.replace(/^[ \t]+/, "");
    let end = column;
    for (const space of text.slice(0, text.length - this.rest.length)) end = columnAfter(space, end);
    this.indent = end - column;
  }

  /** Without up to `columns` of its indentation. What remains of a tab becomes spaces. */
  outdented(columns) {
    const start = this.column + Math.min(columns, this.indent);
    let column = this.column;
    let taken = 0;
    while (column < start) column = columnAfter(this.text[taken++], column);
    return new Line(" ".repeat(column - start) + this.text.slice(taken), start);
  }

  /** Without its indentation and the `mark` that follows. */
  after(mark) {
    return new Line(this.rest.slice(mark.length), this.column + this.indent + mark.length);
  }
}

const columnAfter = (space, column) => column + (space === "\t" ? TAB - (column % TAB) : 1);

class Parser {
  /** The document, and the quotes and items that are open within it. */
  containers = [{ children: [] }];
  /** How many of those the current line belongs to. */
  depth = 1;
  /** The paragraph, table or code that the next line may continue. */
  leaf = null;

  constructor(lines) {
    this.lines = lines;
    for (this.index = 0; this.index < lines.length; this.index += 1) this.read(lines[this.index]);
  }

  read(text) {
    let line = new Line(text);
    // A listing's indentation is judged as a whole, so its lines lose only the marks of quotes for now.
    let unquoted = line;
    for (this.depth = 1; this.depth < this.containers.length; this.depth += 1) {
      const container = this.containers[this.depth];
      if (container.type === "quote") {
        if (line.indent >= TAB || !QUOTE.test(line.rest)) break;
        line = unquoted = line.after(">").outdented(1);
      } else {
        if (line.rest ? line.indent < container.margin : !container.children.length) break;
        line = line.outdented(container.margin);
      }
    }
    if (this.continueFence(line, unquoted) || this.continueVerbatim(line)) return;
    while (line.rest && line.indent < TAB) {
      if (this.startLeaf(line, unquoted)) return;
      const inner = this.depth <= MAX_DEPTH && this.startContainer(line);
      if (!inner) break;
      if (this.containers.at(-1).type === "quote") unquoted = inner;
      line = inner;
    }
    this.addText(line);
  }

  get isWithinAll() {
    return this.depth === this.containers.length;
  }

  get interruptsParagraph() {
    return this.isWithinAll && this.leaf?.type === "paragraph";
  }

  /** Whether the line leaves a quote that is open, or starts the next item of a list. */
  leavesContainer(line) {
    const sign = ITEM.exec(line.rest)?.[0].at(-1);
    return this.containers.slice(this.depth).some((it) => it.type === "quote" || it.sign === sign);
  }

  /** Models often indent an item's fences and not the code between them. Such code goes on to its closing fence. */
  continueFence(line, unquoted) {
    if (this.leaf?.type !== "fence") return false;
    if (!this.leaf.isOutdented && this.leavesContainer(line)) return false;
    this.leaf.isOutdented ||= !this.isWithinAll;
    const [, ticks, info, tildes, tildesInfo] = FENCE.exec(line.rest) ?? [];
    const isClosing = (ticks ?? tildes)?.startsWith(this.leaf.fence) && !(info ?? tildesInfo).trim();
    if (isClosing && line.indent < TAB) this.leaf = null;
    else this.leaf.lines.push(unquoted);
    return true;
  }

  /** Within indented code, a displayed formula or a sum, a line's first character is no mark. */
  continueVerbatim(line) {
    if (this.leaf?.type === "indented" && this.isWithinAll && (line.indent >= TAB || !line.rest)) {
      this.leaf.lines.push(line.outdented(TAB).text);
      return true;
    }
    if (this.leaf?.type !== "paragraph" || this.leavesContainer(line) || FENCE.test(line.rest)) return false;
    const end = this.leaf.formulaEnd;
    const isTerm = /^[-+*] |^-{3,}$/.test(line.rest) && ARITHMETIC.test(this.leaf.lines.at(-1));
    const isFormula = end && (line.rest || this.comesSoon(end, (next) => FENCE.test(next)));
    if (!isFormula && !(isTerm && !/\p{L}{3}/u.test(line.rest) && this.isWithinAll)) return false;
    this.continueParagraph(line);
    return true;
  }

  /** Whether one of the next lines has `mark`, before any that `isStop`. */
  comesSoon(mark, isStop) {
    const next = this.lines.slice(this.index + 1, this.index + 1 + FORMULA_LINES);
    return Boolean(next.find((line) => line.includes(mark) || isStop(line.trim()))?.includes(mark));
  }

  /** The line's indentation stays, since it may be code that no blank line set off. */
  continueParagraph(line) {
    const before = this.leaf.formulaEnd;
    const end = formulaEnd(line.rest, before);
    // Amid other text, two dollars may be a price or a shell's variable.
    const isOpen = end && (before || /^[$\\]/.test(line.rest) || this.comesSoon(end, (next) => !next));
    this.leaf.formulaEnd = isOpen ? end : undefined;
    this.leaf.lines.push(this.leaf.lines.length ? line.text : line.rest);
  }

  startLeaf(line, unquoted) {
    const fence = FENCE.exec(line.rest);
    const heading = HEADING.exec(line.rest);
    if (fence) {
      const margin = line.column + line.indent - unquoted.column;
      const info = (fence[2] ?? fence[4]).trim();
      this.leaf = this.add({ type: "fence", fence: fence[1] ?? fence[3], info, margin, lines: [] });
    } else if (heading) {
      const text = line.rest.slice(heading[1].length).trimEnd().replace(/[ \t]#+$/, "").trim();
      this.add({ type: "heading", level: heading[1].length, lines: [text] });
    } else if (this.interruptsParagraph && UNDERLINE.test(line.rest)) {
      Object.assign(this.leaf, { type: "heading", level: line.rest.startsWith("=") ? 1 : 2 });
      this.leaf = null;
    } else if (RULE.test(line.rest)) {
      this.add({ type: "rule" });
    } else {
      return this.interruptsParagraph && this.startTable(line);
    }
    return true;
  }

  /** The paragraph's last line becomes the head of a table, if this one has a rule for each of its cells. */
  startTable(line) {
    if (!/^[-|: \t]+$/.test(line.rest) || !line.rest.includes("|")) return false;
    const rules = cells(line.rest).map((cell) => COLUMN_RULE.exec(cell));
    const head = cells(this.leaf.lines.at(-1), rules.length);
    if (rules.includes(null) || head.length !== rules.length) return false;
    this.leaf.lines.pop();
    if (!this.leaf.lines.length) this.containers.at(-1).children.pop();
    const aligns = rules.map(([, left, right]) => (left && right ? "center" : right ? "right" : left ? "left" : ""));
    this.leaf = this.add({ type: "table", aligns, rows: [head] });
    return true;
  }

  /** Opens a quote or an item, and gives the rest of the line. */
  startContainer(line) {
    if (QUOTE.test(line.rest)) {
      this.enter(this.add({ type: "quote", children: [] }));
      return line.after(">").outdented(1);
    }
    const [mark, digits] = ITEM.exec(line.rest) ?? [];
    if (!mark) return null;
    const inner = line.after(mark);
    const number = digits && Number(digits);
    if (this.interruptsParagraph && (!inner.rest || (digits && number !== 1))) return null;

    const sign = mark.at(-1);
    const last = this.containers[this.depth - 1].children.at(-1);
    const list = last?.sign === sign ? last : this.add({ type: "list", sign, items: [] });
    const gap = inner.rest && inner.indent <= TAB ? inner.indent : 1;
    list.items.push({ type: "item", sign, number, margin: line.indent + mark.length + gap, children: [] });
    this.enter(list.items.at(-1));
    return inner.outdented(gap);
  }

  addText(line) {
    if (!line.rest) {
      this.close();
    } else if (this.leaf?.type === "paragraph") {
      this.continueParagraph(line);
    } else if (line.indent >= TAB) {
      this.leaf = this.add({ type: "indented", lines: [line.outdented(TAB).text] });
    } else if (this.leaf?.type === "table" && this.isWithinAll && line.rest.includes("|")) {
      this.leaf.rows.push(cells(line.rest, this.leaf.aligns.length));
    } else {
      this.leaf = this.add({ type: "paragraph", lines: [] });
      this.continueParagraph(line);
    }
  }

  /** Ends the leaf, and the containers that the line does not belong to. */
  close() {
    this.containers.length = this.depth;
    this.leaf = null;
  }

  add(block) {
    this.close();
    this.containers.at(-1).children.push(block);
    return block;
  }

  enter(container) {
    this.close();
    this.depth = this.containers.push(container);
  }
}

/** What ends the displayed formula that is open after `text`, if any is. `end` is that of the one open before it. */
function formulaEnd(text, end) {
  for (const [mark] of text.replace(CODE_SPANS, "").matchAll(/\$\$|\\[\\[\]]|\\(?:begin|end)\{[\w*]+\}/g)) {
    if (end) end = mark === end ? undefined : end;
    else if (mark === "$$") end = mark;
    else if (mark === "\\[") end = "\\]";
    else if (mark.startsWith("\\begin")) end = mark.replace("begin", "end");
  }
  return end;
}

/** A pipe within code or a formula divides no cells, unless the row needs it to fill its `columns`. */
function cells(row, columns = 0) {
  const text = row.trim().replace(/^\||(?<!\\)\|$/g, "");
  const pipes = [...text.matchAll(CELL_PARTS)].filter((part) => part.groups.pipe).map((part) => part.index);
  const careful = [-1, ...pipes].map((pipe, index) => text.slice(pipe + 1, pipes[index]));
  const plain = text.split(/(?<!\\)\|/);
  return (careful.length < columns && plain.length === columns ? plain : careful).map((cell) => cell.trim());
}

export function parseBlocks(text) {
  return new Parser(text.replace(/\r?\n$/, "").split(/\r?\n/)).containers[0].children;
}

/** The text of a block of code. Its lines all lose the same indentation, so that they keep their structure. */
export function listing({ type, lines, margin }) {
  if (type === "indented") return lines.slice(0, lines.findLastIndex((line) => line.trim()) + 1).join("\n");
  const common = lines.reduce((least, line) => (line.rest ? Math.min(least, line.indent) : least), margin);
  return lines.map((line) => line.outdented(common).text).join("\n");
}
