// Small conveniences over the document.

export const byId = (id) => document.getElementById(id);

/** Children that are strings become text, never markup. */
export function element(tag, properties, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

/** Has a screen reader say it. A new node is spoken even if its words are the same as the last. */
export function announce(text) {
  const words = element("span", {}, [text]);
  byId("announcer").replaceChildren(words);
  // Left there, an answer would be found twice by whoever reads or searches the page.
  setTimeout(() => words.remove(), 20_000);
}

/** Enter and Escape belong to the input method while it composes. Safari marks the last of them only by its code. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Enter with no Shift, and not as the input method's. */
export const isSubmitKey = (event) => event.key === "Enter" && !event.shiftKey && !isComposing(event);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Makes these the children of `parent`. Those that are in order already stay put, and so keep the focus. */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  for (const [index, child] of children.entries()) {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  }
}

/** Makes a text area as high as its text. */
export function fit(field) {
  // Its parent keeps its height while the field is measured, or else the conversation would scroll.
  const box = field.parentElement;
  box.style.height = `${box.offsetHeight}px`;
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
  box.style.height = "";
}

export function showProblem(text) {
  byId("problem").textContent = text;
}

/** Copies `text`, and has the button that asked for that say how it went. */
export async function copyFrom(button, text) {
  const outcome = (await copy(text)) ? "Copied" : "Not copied";
  button.textContent = outcome;
  announce(outcome);
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP from another machine, a page has only the older way.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return isCopied;
  }
}
