// The conversations that a tab knows: those in the archive, and what it alone holds, which outlasts only a reload.

import * as archive from "./archive.js";
import { Conversation } from "./conversation.js";
import { showProblem } from "./dom.js";
import { savedKeeping, tabChats } from "./storage.js";

/** By id: the archive's summaries, and the conversations that this tab has opened. */
let archived = new Map();
const opened = new Map();
const listeners = [];
/** Other tabs can change the switch, so storage has the last word wherever it works. */
let isKeepingHere = true;

export const isKeeping = () => savedKeeping.load() ?? isKeepingHere;
export const has = (conversation) => opened.get(conversation.id) === conversation;
export const onChange = (listener) => listeners.push(listener);
const tell = () => listeners.forEach((listener) => listener());

export function setKeeping(keeping) {
  isKeepingHere = keeping;
  savedKeeping.save(keeping);
  tell();
}

/** Summaries, from the latest. */
export function list() {
  const all = new Map(archived);
  for (const { id, name, summary, messages, isPrivate } of opened.values()) {
    const updated = Math.max(summary.updated, archived.get(id)?.updated ?? 0);
    if (messages.size) all.set(id, { ...summary, updated, isPrivate, name: name ?? archived.get(id)?.name });
  }
  return [...all.values()].sort((a, b) => b.updated - a.updated);
}

/** The conversation that has no message yet. There is one at a time, so that its draft is found again. */
export function blank() {
  const empty = [...opened.values()].findLast((it) => !it.messages.size) ?? new Conversation();
  opened.set(empty.id, empty);
  return empty;
}

export async function open(id) {
  if (archived.has(id) && !opened.has(id)) {
    const { leaf, updated } = archived.get(id);
    const messages = await archive.messages(id);
    if (!opened.has(id)) opened.set(id, new Conversation({ id, leaf, updated }, messages));
  }
  return opened.get(id);
}

/** Whoever reads an answer from storage cannot know whether it will go on. */
const asStored = (message) => (message.role === "assistant" ? { ending: "unfinished", ...message } : message);
const unsavedMessages = ({ unsaved, messages }) => [...unsaved].map((id) => asStored(messages.get(id)));

function reportUnsaved(error) {
  showProblem(`The browser did not keep this conversation, so export it before you close the tab. ${error.message}`);
}

/** Writes what is new in a conversation to the archive, unless the user has switched that off. */
export async function save(conversation) {
  conversation.isPrivate ||= !isKeeping();
  if (conversation.isPrivate || !has(conversation)) return tell();
  const messages = unsavedMessages(conversation);
  try {
    await archive.put(conversation.summary, messages);
    for (const { id, ending } of messages) if (ending !== "unfinished") conversation.unsaved.delete(id);
    if (conversation.name !== undefined) await archive.set(conversation.id, "name", conversation.name);
    conversation.name = undefined;
  } catch (error) {
    reportUnsaved(error);
  }
  await refresh();
}

/** Keeps a private conversation after all. */
export function keep(id) {
  opened.get(id).isPrivate = false;
  return save(opened.get(id));
}

const isKept = ({ id, isPrivate }) => archived.has(id) && !isPrivate && isKeeping();

/** Remembers which versions are shown. */
export function noteBranch(conversation) {
  if (isKept(conversation)) save(conversation);
}

/** What was entered in this tab, or else in another, or else what the last answer was given. */
export function systemOf(conversation) {
  return conversation.system ?? archived.get(conversation.id)?.system ?? conversation.path().at(-1)?.system;
}

export function setSystem(conversation, text) {
  conversation.system = text;
  if (isKept(conversation)) archive.set(conversation.id, "system", text).catch(reportUnsaved);
}

export async function rename(id, name) {
  if (archived.has(id)) await archive.set(id, "name", name);
  else opened.get(id).name = name;
  await refresh();
}

export async function remove(ids) {
  for (const id of ids) opened.delete(id);
  await archive.remove(ids);
  await refresh();
}

async function refresh() {
  archived = await archive.summaries();
  tell();
}

/** Leaves to the next page in this tab what the archive lacks. */
export function saveTab() {
  const chats = [...opened.values()].map((conversation) => {
    const { id, name, leaf, updated, system, isPrivate, draft, edits } = conversation;
    return { id, name, leaf, updated, system, isPrivate, draft, edits, messages: unsavedMessages(conversation) };
  });
  if (tabChats.save({ version: 2, chats })) return;
  // Session storage holds a few megabytes, which one photograph can exceed.
  const textOf = (message) => ({ ...message, images: [] });
  const texts = chats.map((chat) => ({ ...chat, draft: textOf(chat.draft), messages: chat.messages.map(textOf) }));
  tabChats.save({ version: 2, chats: texts });
}

/** The first version had one conversation, private to its tab, as a list of prompts with their answers. */
function fromVersion1({ draft, exchanges }) {
  const conversation = blank();
  conversation.draft.content = draft;
  conversation.isPrivate = exchanges.length > 0;
  for (const { prompt, ...answer } of exchanges) {
    const question = conversation.add(conversation.leaf, { role: "user", content: prompt });
    conversation.add(question.id, { role: "assistant", ...answer });
  }
  return conversation;
}

/** Reads the archive, and what the last page in this tab left. Gives a conversation that has no address yet, if any. */
export async function restore() {
  // With no archive, each attempt to save says so.
  await archive.open().catch(() => {});
  await refresh();
  const saved = tabChats.load();
  if (saved?.exchanges) return fromVersion1(saved);
  for (const chat of saved?.chats ?? []) if (!(await archive.wasRemoved(chat.id))) await restoreChat(chat);
}

async function restoreChat({ messages, draft, edits, ...fields }) {
  const conversation = new Conversation(fields, await archive.messages(fields.id));
  const size = ({ content, reasoning }) => content.length + reasoning.length;
  for (const message of messages) {
    // If this tab is a duplicate, the original may have gone on.
    const kept = conversation.messages.get(message.id);
    if (kept && (kept.ending !== "unfinished" || size(kept) > size(message))) continue;
    conversation.messages.set(message.id, message.ending === "unfinished" ? { ...message, ending: "stopped" } : message);
    conversation.unsaved.add(message.id);
  }
  opened.set(conversation.id, Object.assign(conversation, { draft, edits: { ...edits } }));
  if (conversation.unsaved.size) await save(conversation);
}

addEventListener("storage", tell);
archive.onChange(({ messages, removed }) => {
  for (const id of removed) opened.delete(id);
  for (const message of messages) {
    const conversation = opened.get(message.conversation);
    const known = conversation?.messages.get(message.id);
    if (known) Object.assign(known, message);
    else conversation?.messages.set(message.id, message);
  }
  refresh();
});
