// Brings a part of the document up to date in place, so that what the reader has selected, scrolled or pressed stays.

import { element } from "./dom.js";

/** The description of an element. Children that are strings are text, and neighbouring ones are joined. */
export function node(tag, properties = {}, parts = []) {
  const children = [];
  for (const part of parts) {
    if (typeof part === "string" && typeof children.at(-1) === "string") children.push(children.pop() + part);
    else if (part) children.push(part);
  }
  return { tag, properties, children };
}

/** Changes the children of `parent`, which `before` describes, into those that `after` does. */
export function patch(parent, before, after) {
  const shown = [...parent.childNodes];
  for (const [index, wanted] of after.entries()) {
    const old = before[index];
    if (old === wanted) continue;
    if (!old) parent.append(build(wanted));
    else if (!isAlike(old, wanted)) shown[index].replaceWith(build(wanted));
    else if (wanted.tag) patch(shown[index], old.children, wanted.children);
    else if (wanted.startsWith(old)) shown[index].appendData(wanted.slice(old.length));
    else shown[index].data = wanted;
  }
  for (const extra of shown.slice(after.length)) extra.remove();
}

const isAlike = (one, other) => one.tag === other.tag && JSON.stringify(one.properties) === JSON.stringify(other.properties);

function build(wanted) {
  return wanted.tag ? element(wanted.tag, wanted.properties, wanted.children.map(build)) : wanted;
}
