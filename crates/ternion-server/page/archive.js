// The conversations that the browser keeps, in IndexedDB.
//
// Each message is a record, which only the tab that made it writes, and a name or a system prompt is another. So tabs
// never overwrite each other. No write waits for a read, since the last one is made as the tab closes.

import { SCOPE } from "./storage.js";

/** Each has at most one record for a conversation. Of one that was deleted, only the id stays, in `removed`. */
const BY_ID = ["summary", "name", "system", "removed"];
const STORES = [...BY_ID, "messages"];
const otherTabs = new BroadcastChannel(SCOPE);
let database;

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

export async function open() {
  const request = indexedDB.open(SCOPE, 1);
  request.onupgradeneeded = () => {
    for (const store of BY_ID) request.result.createObjectStore(store, { keyPath: "id" });
    request.result.createObjectStore("messages", { keyPath: ["conversation", "id"] });
  };
  database = await result(request);
}

/** An array sorts after every string. */
const messagesOf = (id) => IDBKeyRange.bound([id], [id, []]);

async function read(store, range) {
  return database ? result(database.transaction(store).objectStore(store).getAll(range)) : [];
}

export async function summaries() {
  const [all, names, systems] = await Promise.all([read("summary"), read("name"), read("system")]);
  const byId = new Map(all.map((summary) => [summary.id, summary]));
  for (const record of [...names, ...systems]) Object.assign(byId.get(record.id) ?? {}, record);
  return byId;
}

export const wasRemoved = async (id) => (await read("removed", id)).length > 0;

export const messages = (id) => read("messages", messagesOf(id));

/** Changes the stores together, and then tells the other tabs the `news`. */
async function write(news, change) {
  if (!database) throw new Error("this page may not use its storage");
  const transaction = database.transaction(STORES, "readwrite");
  change(Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)])));
  transaction.commit();
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  otherTabs.postMessage(news);
}

export function put(summary, messages) {
  return write({ messages }, (stores) => {
    stores.summary.put(summary);
    for (const message of messages) stores.messages.put(message);
  });
}

/** Sets a conversation's `name` or its `system` prompt. */
export const set = (id, field, value) => write({}, (stores) => stores[field].put({ id, [field]: value }));

export async function remove(ids) {
  if (!database) return;
  await write({ removed: ids }, (stores) => {
    for (const id of ids) {
      for (const store of BY_ID) stores[store].delete(id);
      stores.removed.put({ id });
      stores.messages.delete(messagesOf(id));
    }
  });
}

/** `listener` gets the `messages` that another tab has written, and the ids of the conversations that it has `removed`. */
export function onChange(listener) {
  otherTabs.onmessage = ({ data }) => listener({ messages: [], removed: [], ...data });
}
