// The message that is being written, with its images, and the button that sends it or stops the answer.

import { byId, element, fit, isSubmitKey, showProblem } from "./dom.js";

/** The server's limit for a file. */
const MOST_BYTES = 32 << 20;
/** In milliseconds. A click that comes this soon after Stop has become Send was aimed at Stop. */
const REACTION = 700;

const message = byId("message");
const button = byId("send");
const picker = byId("files");
/** The `content` and `images` of the conversation that is shown. */
let draft = { content: message.value, images: [] };
let isRunning = false;
let wasPressedAsStop = false;
let reaction;
let edits = 0;

export const focus = () => message.focus();
export const isEmpty = () => !draft.content.trim() && !draft.images.length;

/** Shows a conversation's draft, and keeps that up to date from now on. */
export function show(next = draft) {
  draft = next;
  if (message.value !== draft.content) message.value = draft.content;
  byId("attachments").replaceChildren(...draft.images.map(thumbnail));
  fit(message);
}

/** Empties the draft, and gives what it had. */
export function take() {
  const taken = { ...draft };
  show(Object.assign(draft, { content: "", images: [] }));
  return taken;
}

/** Puts a message that came to nothing before whatever has been written in `target` since. */
export function putBack(target, { content, images }) {
  target.content = [content, target.content].filter(Boolean).join("\n\n");
  target.images = [...images, ...target.images];
  show();
}

/** One button both sends and stops, so that it never loses the focus. */
export function setRunning(running) {
  isRunning = running;
  button.textContent = running ? "Stop" : "Send";
  button.classList.toggle("stop", running);
  clearTimeout(reaction);
  button.ariaDisabled = running ? null : "true";
  reaction = setTimeout(() => (button.ariaDisabled = null), REACTION);
}

/** The box has the focus before the page has `started`. An Enter waits for that, unless the user types on meanwhile. */
export function listen({ send, stop, started }) {
  const sendWhenStarted = async () => {
    const before = edits;
    await started;
    if (edits === before) send();
  };
  button.addEventListener("pointerdown", () => (wasPressedAsStop = isRunning));
  button.addEventListener("click", (event) => {
    // The second half of a double click would stop what the first has sent.
    if (event.detail > 1) return;
    if (isRunning) stop();
    else if (!button.ariaDisabled && !(event.detail && wasPressedAsStop)) sendWhenStarted();
  });
  message.addEventListener("keydown", (event) => {
    if (!isSubmitKey(event)) return;
    event.preventDefault();
    sendWhenStarted();
  });
}

function thumbnail(url, index) {
  const remove = element("button", { type: "button", ariaLabel: `Remove image ${index + 1}` }, ["×"]);
  remove.addEventListener("click", () => {
    draft.images = draft.images.toSpliced(index, 1);
    show();
    focus();
  });
  return element("li", {}, [element("img", { src: url, alt: `Image ${index + 1}` }), remove]);
}

async function attach(files) {
  const target = draft;
  const problems = [];
  for (const file of files) {
    const url = file.size <= MOST_BYTES && (await readImage(file));
    if (url) target.images = [...target.images, url];
    else problems.push(`${file.name} ${file.size > MOST_BYTES ? "is larger than 32 MiB" : "is not an image that can be read"}.`);
  }
  showProblem(problems.join(" "));
  show();
  focus();
}

/** Gives a data URL. The file is known by its contents, as it will be on the server. */
async function readImage(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) return null;
  return element("img", { src: reader.result }).decode().then(() => reader.result, () => null);
}

message.addEventListener("input", () => {
  draft.content = message.value;
  edits += 1;
  fit(message);
});
addEventListener("resize", () => fit(message));
byId("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach([...picker.files]);
  picker.value = "";
});
message.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // A spreadsheet or a word processor adds a picture of the text that was copied.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
