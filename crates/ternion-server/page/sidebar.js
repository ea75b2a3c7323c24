// The list of conversations: opening, renaming, exporting and deleting them, and the switch that stops keeping them.

import { asRequest } from "./conversation.js";
import * as conversations from "./conversations.js";
import { announce, arrange, byId, element, fromTemplate, isComposing, showProblem } from "./dom.js";
import { revealConversation } from "./panels.js";

const keeping = byId("keeping");
const rows = new Map();

const titleOf = ({ name, title }) => name || title;
const reportFailure = (error) => showProblem(`The browser did not make this change. ${error.message}`);

export function show(currentId) {
  const summaries = conversations.list();
  const shown = summaries.map((summary) => {
    const row = rows.get(summary.id) ?? create(summary.id);
    const link = row.querySelector("a");
    if (link.title !== titleOf(summary)) link.textContent = link.title = titleOf(summary);
    link.ariaCurrent = summary.id === currentId ? "page" : null;
    row.classList.toggle("private", Boolean(summary.isPrivate));
    row.querySelector(".keep").hidden = !summary.isPrivate || !conversations.isKeeping();
    return row;
  });
  arrange(byId("chat-list"), shown);
  byId("delete-all").hidden = !summaries.length;
  keeping.checked = conversations.isKeeping();
}

function create(id) {
  const row = fromTemplate("chat-row");
  const link = row.querySelector("a");
  link.href = `#${id}`;
  link.addEventListener("click", revealConversation);
  row.querySelector(".keep").addEventListener("click", () => {
    link.focus();
    conversations.keep(id);
  });
  row.querySelector(".rename").addEventListener("click", () => rename(id, link));
  row.querySelector(".export").addEventListener("click", () => download(id, link.title).catch(reportFailure));
  row.querySelector(".delete").addEventListener("click", () => remove([id], `“${link.title}”`));
  rows.set(id, row);
  return row;
}

function rename(id, link) {
  if (link.hidden) return;
  const field = element("input", { value: link.title, ariaLabel: "Name", dir: "auto", maxLength: 200 });
  field.addEventListener("keydown", (event) => {
    if (!["Enter", "Escape"].includes(event.key) || isComposing(event)) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === "Escape") field.value = link.title;
    link.hidden = false;
    link.focus();
  });
  field.addEventListener("blur", () => {
    link.hidden = false;
    field.remove();
    if (field.value !== link.title) conversations.rename(id, field.value.trim()).catch(reportFailure);
  });
  link.hidden = true;
  link.after(field);
  field.select();
  field.focus();
}

/** `messages` is the branch that is shown, as a request has it. `versions` has the whole tree, if there is more to it. */
async function download(id, title) {
  const conversation = await conversations.open(id);
  const path = conversation.path();
  const versions = conversation.messages.size > path.length ? [...conversation.messages.values()] : undefined;
  const text = JSON.stringify({ title, messages: asRequest(conversations.systemOf(conversation), path), versions }, null, 2);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: `${title.replace(/\.+$/, "")}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function remove(ids, what) {
  if (!confirm(`Delete ${what}? This cannot be undone.`)) return;
  conversations.remove(ids).then(() => announce("Deleted."), reportFailure);
  byId("toggle-chats").focus();
}

byId("delete-all").addEventListener("click", () => remove(conversations.list().map(({ id }) => id), "all conversations"));
keeping.checked = conversations.isKeeping();
keeping.addEventListener("change", () => conversations.setKeeping(keeping.checked));
