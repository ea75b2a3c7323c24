// The conversation: sending, stopping, retrying, and what happens when a request fails.

import * as api from "./api.js";
import { announce, byId, isComposing } from "./dom.js";
import * as models from "./models.js";
import * as settings from "./settings.js";
import { savedChat } from "./storage.js";
import * as transcript from "./transcript.js";

/** In seconds. Tokens that arrive within less than this came together, and say nothing of the pace between them. */
const BURST = 0.05;

const message = byId("message");
const saved = savedChat.load();
/** Each is a prompt with its answer. That has no `ending` while it streams. */
let exchanges = saved?.exchanges ?? [];
/** The AbortController of the answer that is streaming. */
let running = null;

function send() {
  const prompt = message.value;
  if (running || !prompt.trim() || !settings.validate()) return;
  setDraft("");
  answer(prompt, exchanges, () => setDraft(message.value ? `${prompt}\n\n${message.value}` : prompt));
}

function retry() {
  if (running || !settings.validate()) return;
  message.focus();
  answer(exchanges.at(-1).prompt, exchanges.slice(0, -1));
}

function newChat() {
  running?.abort();
  exchanges = [];
  transcript.show(exchanges);
  showProblem("");
  if (getComputedStyle(message).visibility === "hidden") settings.setOpen(false);
  message.focus();
  announce("New chat.");
}

/** Answers `prompt` after `history`. If nothing comes of it, puts the chat back as it was and calls `takeBack`. */
async function answer(prompt, history, takeBack) {
  const before = exchanges;
  const exchange = { prompt, content: "", reasoning: "", tokens: 0 };
  exchanges = [...history, exchange];
  transcript.show(exchanges);
  showProblem("");
  announce("Answering.");
  setRunning(new AbortController());

  const messages = [...history.flatMap(messagesOf), { role: "user", content: prompt }];
  let failure = null;
  try {
    const chunks = api.chat({ model: models.chosen(), ...settings.request(messages) }, settings.key(), running.signal);
    exchange.ending = await receive(exchange, chunks);
  } catch (error) {
    failure = running.signal.aborted ? null : error;
    exchange.ending = failure ? "failed" : "stopped";
    exchange.problem = failure?.message;
    // After a chunk that made no sense, the server is still working.
    running.abort();
  }
  setRunning(null);

  // A new chat may have begun meanwhile.
  if (!exchanges.includes(exchange)) return;
  if (["failed", "stopped"].includes(exchange.ending) && !exchange.content && !exchange.reasoning) {
    exchanges = before;
    transcript.show(exchanges);
    takeBack?.();
    if (failure) report(failure);
    else announce("Stopped.");
  } else {
    transcript.update(exchange);
    announce(transcript.spoken(exchange));
  }
}

function messagesOf({ prompt, content, reasoning }) {
  return [
    { role: "user", content: prompt },
    { role: "assistant", content, ...(reasoning && { reasoning_content: reasoning }) },
  ];
}

/** Fills the exchange from its chunks, draws it at most once a frame, and gives the reason that it ended. */
async function receive(exchange, chunks) {
  const start = performance.now();
  let ending = "stop";
  let elapsed, frame;
  for await (const { choices, usage, model: name } of chunks) {
    const { delta, finish_reason: reason } = choices[0] ?? {};
    if (delta?.content || delta?.reasoning_content) {
      exchange.content += delta.content ?? "";
      exchange.reasoning += delta.reasoning_content ?? "";
      // A chunk is about one token. The true count comes last.
      exchange.tokens += 1;
      elapsed = (performance.now() - start) / 1000;
      exchange.wait ??= elapsed;
    }
    if (usage && elapsed) Object.assign(exchange, { tokens: usage.completion_tokens, isCounted: true });
    const decoding = elapsed - exchange.wait;
    exchange.tokensPerSecond = decoding > BURST ? (exchange.tokens - 1) / decoding : exchange.tokens / elapsed;
    ending = reason ?? ending;
    if (name) models.noteAnswerFrom(name);
    frame ??= requestAnimationFrame(() => {
      frame = null;
      transcript.update(exchange);
    });
  }
  return ending;
}

/** One button both sends and stops, so that it never loses the focus. */
function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
  byId("send").classList.toggle("stop", Boolean(running));
}

function setDraft(text) {
  message.value = text;
  fitDraft();
}

function fitDraft() {
  // The box keeps its height while the field is measured, or else the conversation would scroll.
  const box = message.parentElement;
  box.style.height = `${box.offsetHeight}px`;
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
  box.style.height = "";
}

function showProblem(text) {
  byId("problem").textContent = text;
}

function report(failure) {
  if (failure.status === 401) settings.askForKey(failure.message);
  else showProblem(failure.message);
  if (failure.code === "model_not_found") api.modelNames(settings.key()).then(models.offer, () => {});
}

/** Asks for the models' names, which also tries the key. */
async function connect() {
  const names = await api.modelNames(settings.key());
  models.offer(names);
  showProblem(names.length ? "" : "This server has no model that can chat.");
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
});
// The second half of a double click would stop what the first has sent.
byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || isComposing(event)) return;
  if (running) running.abort();
  else settings.setOpen(false);
});
byId("access").addEventListener("submit", (event) => {
  event.preventDefault();
  connect().then(
    () => settings.setOpen(false),
    (failure) => settings.askForKey(failure.message),
  );
});
message.addEventListener("input", fitDraft);
addEventListener("resize", fitDraft);
byId("new-chat").addEventListener("click", newChat);
transcript.onRetry(retry);

function save() {
  savedChat.save({ draft: message.value, exchanges: exchanges.map((it) => ({ ending: "stopped", ...it })) });
}
addEventListener("pagehide", save);
// A phone may discard a hidden tab with no further event.
document.addEventListener("visibilitychange", save);

setDraft(saved?.draft ?? message.value);
transcript.show(exchanges);
connect().catch(report);
