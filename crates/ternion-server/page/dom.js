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

export function copyOnClick(button, text) {
  button.addEventListener("click", async () => {
    const outcome = (await copy(text())) ? "Copied" : "Not copied";
    button.textContent = outcome;
    announce(outcome);
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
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
