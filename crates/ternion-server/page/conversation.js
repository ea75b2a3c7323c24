// A conversation is a tree of messages. A retry or an edit adds a version beside the old one, so nothing is replaced.
//
// A message is {id, conversation, parent, created, role, content}. A user's also has `images`, as data URLs. An answer has
// `reasoning`, the `model`, `system` and `options` that it was asked with, its speed, and an `ending` once it has ended.

const LONGEST_TITLE = 80;

/** `randomUUID` is only for secure pages. */
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export class Conversation {
  messages = new Map();
  /** The ids of the messages that only this tab has, as they now are. */
  unsaved = new Set();
  draft = { content: "", images: [] };
  /** By the id of a question that is being edited: the text so far. */
  edits = {};

  /**
   * `leaf` is a message of the branch that is shown. `name` and `system` are what this tab has set, if anything. It
   * `isPrivate` once it has grown with keeping switched off, and stays so until the user asks to keep it.
   */
  constructor({ id = newId(), leaf = null, updated = 0, name, system, isPrivate = false } = {}, messages = []) {
    Object.assign(this, { id, leaf, updated, name, system, isPrivate });
    for (const message of messages) this.messages.set(message.id, message);
  }

  /** What the list of conversations needs. The title stands in for a name. */
  get summary() {
    const words = this.path()[0]?.content.trim().replace(/\s+/g, " ") || "An image";
    const title = [...words.slice(0, 2 * LONGEST_TITLE)].slice(0, LONGEST_TITLE).join("");
    return { id: this.id, title, leaf: this.leaf, updated: this.updated };
  }

  /** Adds a message after the one with the id `parent`, or at the start if that is null, and shows its branch. */
  add(parent, fields) {
    this.updated = Math.max(Date.now(), this.updated + 1);
    const message = { ...fields, id: newId(), conversation: this.id, parent, created: this.updated };
    this.messages.set(message.id, message);
    this.unsaved.add(message.id);
    this.leaf = message.id;
    return message;
  }

  remove({ id }) {
    this.messages.delete(id);
    this.unsaved.delete(id);
  }

  /** The versions of the message that follows `parent`, from the oldest. */
  after(parent) {
    return [...this.messages.values()].filter((it) => it.parent === parent).sort((a, b) => a.created - b.created);
  }

  /** From the start to the message with this id. */
  pathTo(id) {
    const path = [];
    for (let at = this.messages.get(id); at; at = this.messages.get(at.parent)) path.push(at);
    return path.reverse();
  }

  /** The messages that are shown: those up to the leaf, and then the newest version of each. */
  path() {
    const path = this.pathTo(this.leaf);
    for (let next; (next = this.after(path.at(-1)?.id ?? null).at(-1)); ) path.push(next);
    return path;
  }
}

/** Messages as a request has them. */
export function asRequest(system, path) {
  const messages = path.map(({ role, content, images, reasoning }) => {
    if (!images?.length) return { role, content, ...(reasoning && { reasoning_content: reasoning }) };
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
  });
  return system?.trim() ? [{ role: "system", content: system }, ...messages] : messages;
}
