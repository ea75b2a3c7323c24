// The panels beside the conversation. On a narrow screen, one at a time takes its place.

import { byId } from "./dom.js";

const NAMES = ["chats", "settings"];
/** As in the style sheet. */
const narrow = matchMedia("(max-width: 46rem)");
const fitsBoth = matchMedia("(min-width: 60rem)");

export function setOpen(name, open) {
  if (open && !fitsBoth.matches) NAMES.filter((other) => other !== name).forEach((other) => setOpen(other, false));
  const hadFocus = byId(name).contains(document.activeElement);
  byId(name).hidden = !open;
  byId(`toggle-${name}`).setAttribute("aria-expanded", open);
  if (!open && hadFocus) byId("message").focus();
}

export function revealConversation() {
  if (narrow.matches) NAMES.forEach((name) => setOpen(name, false));
}

for (const name of NAMES) byId(`toggle-${name}`).addEventListener("click", () => setOpen(name, byId(name).hidden));
fitsBoth.addEventListener("change", () => setOpen("chats", fitsBoth.matches));
setOpen("chats", fitsBoth.matches);
