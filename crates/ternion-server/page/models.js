// The model that answers. With several, the header has a list to choose from.

import { byId } from "./dom.js";
import { savedModel, tabModel } from "./storage.js";

const label = byId("model");
const list = byId("models");

export const chosen = () => list.value || undefined;

export function offer(names) {
  const wanted = chosen() ?? tabModel.load() ?? savedModel.load();
  list.replaceChildren(...names.map((name) => new Option(name, name, false, name === wanted)));
  label.hidden = names.length > 1;
  list.hidden = !label.hidden;
  show();
}

/** A server with one model answers to any name, and may have been restarted with another. */
export function noteAnswerFrom(name) {
  if (list.hidden && name !== chosen()) offer([name]);
}

function show() {
  if (chosen()) tabModel.save(chosen());
  label.textContent = label.title = chosen() ?? "";
  document.title = chosen() ? `${chosen()} · Ternion` : "Ternion";
}

list.addEventListener("change", () => {
  savedModel.save(chosen());
  show();
});
