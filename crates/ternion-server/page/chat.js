// The conversation that is shown: sending, stopping, retrying and editing, and what happens when a request fails.

import * as api from "./api.js";
import * as composer from "./composer.js";
import { asRequest } from "./conversation.js";
import * as conversations from "./conversations.js";
import { announce, byId, isComposing, showProblem } from "./dom.js";
import * as models from "./models.js";
import * as panels from "./panels.js";
import { scrollToEnd } from "./scroll.js";
import * as settings from "./settings.js";
import * as sidebar from "./sidebar.js";
import { watchSilence } from "./silence.js";
import * as transcript from "./transcript.js";

/** In seconds. Tokens that arrive within less than this came together, and say nothing of the pace between them. */
const BURST = 0.05;
/** In milliseconds: how much of an answer a crash of the browser can lose. */
const SAVE_INTERVAL = 1000;

let current = null;
/** The `controller` of the answer that is streaming, and its `conversation`, which need not be the one that is shown. */
let running = null;

const canAsk = () => !running && settings.validate();
const stop = () => running?.controller.abort();

function send() {
  if (composer.isEmpty() || !canAsk()) return;
  const conversation = current;
  const fields = composer.take();
  const parent = conversation.path().at(-1)?.id ?? null;
  // A conversation that is left with no message is not listed, and New chat may have made another meanwhile.
  ask(parent, fields, () => composer.putBack((parent ? conversation : conversations.blank()).draft, fields));
}

/** Gives false if it cannot be sent now. */
function edit(question, content) {
  if (!canAsk()) return false;
  composer.focus();
  ask(question.parent, { content, images: question.images }, () => transcript.edit(question, content));
  return true;
}

function retry(answer) {
  if (!canAsk()) return;
  composer.focus();
  ask(answer.parent, null);
}

/**
 * Adds an answer after `parent`, and before it a question with these `fields` if there are any. If nothing comes of it,
 * puts the conversation back as it was and calls `takeBack`.
 */
async function ask(parent, fields, takeBack) {
  const conversation = current;
  const { leaf, updated, isPrivate } = conversation;
  conversation.isPrivate ||= !conversations.isKeeping();
  const question = fields && conversation.add(parent, { role: "user", ...fields });
  const history = conversation.pathTo(question?.id ?? parent);
  const asked = { model: models.chosen(), system: settings.system(), options: settings.options() };
  const isAlike = ({ model, system, options }) => JSON.stringify({ model, system, options }) === JSON.stringify(asked);
  const repeats = conversation.after(history.at(-1).id).filter((it) => isAlike(it) && it.ending !== "failed").length;
  const answer = conversation.add(history.at(-1).id, { role: "assistant", content: "", reasoning: "", ...asked });

  running = { conversation, controller: new AbortController() };
  composer.setRunning(true);
  showProblem("");
  announce("Answering.");
  draw();
  scrollToEnd();
  const options = repeats ? settings.varied(asked.options, repeats) : asked.options;
  const failure = await stream(answer, { model: asked.model, messages: asRequest(asked.system, history), ...options });
  running = null;
  composer.setRunning(false);

  if (["failed", "stopped"].includes(answer.ending) && !answer.content && !answer.reasoning) {
    for (const message of question ? [question, answer] : [answer]) conversation.remove(message);
    Object.assign(conversation, { leaf, updated, isPrivate });
    draw();
    takeBack?.();
    if (failure && conversation !== current) showProblem(`Another chat got no answer. ${failure.message}`);
    else if (failure) report(failure, history.length);
    else announce("Stopped.");
  } else {
    draw();
    conversations.save(conversation);
    if (conversation === current) announce(transcript.spoken(answer));
  }
}

/** Fills the answer, and gives the failure that ended it, if any. */
async function stream(answer, request) {
  const { controller, conversation } = running;
  const silence = watchSilence();
  const saving = setInterval(() => answer.tokens && conversations.save(conversation), SAVE_INTERVAL);
  try {
    const chunks = api.chat(request, settings.key(), { signal: controller.signal, onSign: silence.note });
    answer.ending = await receive(answer, chunks);
    return null;
  } catch (error) {
    const failure = controller.signal.aborted ? null : error;
    answer.ending = failure ? "failed" : "stopped";
    answer.problem = failure?.message;
    // After a chunk that made no sense, the server is still working.
    controller.abort();
    return failure;
  } finally {
    silence.end();
    clearInterval(saving);
  }
}

/** Adds the chunks to the answer, draws it at most once a frame, and gives the reason that it ended. */
async function receive(answer, chunks) {
  const start = performance.now();
  let ending = "stop";
  let elapsed, frame;
  for await (const { choices, usage, model: name } of chunks) {
    const { delta, finish_reason: reason } = choices[0] ?? {};
    if (delta?.content || delta?.reasoning_content) {
      answer.content += delta.content ?? "";
      answer.reasoning += delta.reasoning_content ?? "";
      // A chunk is about one token. The true count comes last.
      answer.tokens = (answer.tokens ?? 0) + 1;
      elapsed = (performance.now() - start) / 1000;
      answer.wait ??= elapsed;
    }
    if (usage && elapsed) Object.assign(answer, { tokens: usage.completion_tokens, isCounted: true });
    const decoding = elapsed - answer.wait;
    answer.tokensPerSecond = decoding > BURST ? (answer.tokens - 1) / decoding : answer.tokens / elapsed;
    ending = reason ?? ending;
    if (name) models.noteAnswerFrom(name);
    frame ??= requestAnimationFrame(() => {
      frame = null;
      transcript.update(answer);
    });
  }
  return ending;
}

/** `messages` is how many the request had, but for the system prompt. */
function report(failure, messages) {
  if (failure.status === 401) settings.askForKey(failure.message);
  else if (failure.code === "context_length_exceeded") showProblem(tooLong(failure.message, messages));
  else showProblem(failure.message);
  if (failure.code === "model_not_found") api.modelNames(settings.key()).then(models.offer, () => {});
}

function tooLong(cause, messages) {
  if (messages > 1) return `The chat is too long for the model: ${cause}. Shorten the message, or start a new chat.`;
  const remedy = settings.system().trim() ? "Shorten it, or the system prompt." : "Shorten it.";
  return `The message is too long for the model: ${cause}. ${remedy}`;
}

/** Asks for the models' names, which also tries the key. */
async function connect() {
  const silence = watchSilence();
  const names = await api.modelNames(settings.key()).finally(silence.end);
  models.offer(names);
  if (!names.length) showProblem("This server has no model that can chat.");
}

function draw() {
  transcript.show(current, Boolean(running));
  sidebar.show(current.id);
  settings.showSystem(conversations.systemOf(current));
  const address = current.messages.size ? `#${current.id}` : "";
  if (location.hash !== address) history.replaceState(null, "", address || location.pathname + location.search);
}

function switchTo(conversation) {
  if (conversation === current) return;
  current = conversation;
  composer.show(current.draft);
  showProblem("");
  draw();
  scrollToEnd();
}

/** What has been typed so far belongs to no conversation, so it comes along. */
function switchWithDraft(conversation) {
  const unsent = composer.take();
  switchTo(conversation);
  composer.putBack(current.draft, unsent);
}

/** A redraw may have put the old address back before the event comes, so only the event knows the new one. */
async function followAddress({ newURL }) {
  const id = new URL(newURL).hash.slice(1);
  const conversation = await conversations.open(id);
  switchTo(conversation ?? conversations.blank());
  if (id && !conversation) showProblem("This browser does not have that conversation.");
}

function newChat() {
  stop();
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  switchTo(conversations.blank());
  panels.revealConversation();
  composer.focus();
  announce("New chat.");
}

function selectVersion({ id }) {
  current.leaf = id;
  draw();
  conversations.noteBranch(current);
}

async function start() {
  const conversation = (await conversations.restore()) ?? (await conversations.open(location.hash.slice(1)));
  switchWithDraft(conversation ?? conversations.blank());
}

const started = start();
composer.listen({ send, stop, started });
await started;
transcript.listen({ retry, edit, selectVersion });
settings.onSystemChange(() => conversations.setSystem(current, settings.system()));
conversations.onChange(() => {
  if (running && !conversations.has(running.conversation)) stop();
  if (conversations.has(current)) draw();
  else switchWithDraft(conversations.blank());
});
byId("new-chat").addEventListener("click", newChat);
addEventListener("hashchange", followAddress);
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || isComposing(event)) return;
  if (running) return stop();
  panels.setOpen("settings", false);
  panels.revealConversation();
});
byId("access").addEventListener("submit", (event) => {
  event.preventDefault();
  showProblem("");
  connect().then(
    () => panels.setOpen("settings", false),
    (failure) => settings.askForKey(failure.message),
  );
});
addEventListener("pagehide", () => {
  conversations.saveTab();
  if (running) conversations.save(running.conversation);
});
// A phone may discard a hidden tab with no further event.
document.addEventListener("visibilitychange", conversations.saveTab);
connect().catch(report);
