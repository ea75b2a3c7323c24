// Draws a conversation's branch: each question with its answer, and the controls for their versions.

import { arrange, byId, copyFrom, element, fit, fromTemplate, isComposing, isSubmitKey } from "./dom.js";
import { showMarkdown } from "./markdown.js";
import { keepingEndInView } from "./scroll.js";

const NOTICES = {
  length: "The answer was cut off: it reached the most tokens allowed, or the end of the model's context.",
  stopped: "Stopped.",
  unfinished: "The answer is unfinished.",
};

const transcript = byId("transcript");
/** By message. Each also knows the `versions` of its message. */
const views = new WeakMap();
/** What the controls do: `retry`, `edit` and `selectVersion`. */
let actions;

export function listen(listeners) {
  actions = listeners;
}

export function show(conversation, isRunning) {
  const path = conversation.path();
  const hasSeveralModels = new Set([...conversation.messages.values()].map((it) => it.model).filter(Boolean)).size > 1;
  keepingEndInView(() => {
    for (const message of path) {
      const view = views.get(message) ?? create(message, conversation.edits);
      view.versions = conversation.after(message.parent);
      drawVersions(view, message);
      if (message.role === "user") continue;
      view.part("author").textContent = hasSeveralModels ? (message.model ?? "") : "";
      drawAnswer(view, message);
    }
    transcript.classList.toggle("running", isRunning);
    arrange(transcript, path.map((message) => views.get(message).article));
    // After a reload, an edit goes on where it was left.
    for (const question of path.filter((it) => it.id in conversation.edits && !isBeingEdited(it))) {
      openEditor(question, conversation.edits[question.id]);
    }
  });
}

/** Redraws an answer that has changed. */
export function update(answer) {
  keepingEndInView(() => drawAnswer(views.get(answer), answer));
}

/** What a screen reader should say of an answer that has ended. */
export function spoken(answer) {
  const { part } = views.get(answer);
  return `${part("answer").innerText}\n${part("notice").textContent}`;
}

/** Puts a field with this text in a question's place. */
export function edit(question, content) {
  openEditor(question, content).focus();
}

const isBeingEdited = (question) => views.get(question).article.classList.contains("editing");

function openEditor(question, content) {
  const { article, part, edits } = views.get(question);
  const field = part("editor").querySelector("textarea");
  article.classList.add("editing");
  field.value = edits[question.id] = content;
  fit(field);
  return field;
}

function create(message, edits) {
  const article = fromTemplate(message.role === "user" ? "question" : "reply");
  const part = (name) => article.querySelector(`.${name}`);
  const view = { article, part, edits, versions: [] };
  views.set(message, view);
  part("versions").replaceWith(fromTemplate("version-controls"));
  for (const [name, step] of Object.entries({ previous: -1, next: 1 })) {
    part(name).addEventListener("click", () => {
      const version = view.versions[view.versions.indexOf(message) + step];
      if (!version) return;
      actions.selectVersion(version);
      views.get(version).part(name).focus();
    });
  }
  if (message.role === "user") {
    fillQuestion(view, message);
  } else {
    part("copy").addEventListener("click", () => copyFrom(part("copy"), message.content));
    part("retry").addEventListener("click", () => actions.retry(message));
  }
  return view;
}

function fillQuestion({ article, part, edits }, question) {
  const images = question.images ?? [];
  part("prompt").textContent = question.content;
  part("images").append(...images.map((src, index) => element("img", { src, alt: `Image ${index + 1}` })));

  const field = part("editor").querySelector("textarea");
  const close = () => {
    article.classList.remove("editing");
    delete edits[question.id];
  };
  const submit = () => {
    if ((field.value.trim() || images.length) && actions.edit(question, field.value)) close();
  };
  const cancel = () => {
    close();
    part("edit").focus();
  };
  part("edit").addEventListener("click", () => edit(question, question.content));
  part("submit").addEventListener("click", submit);
  part("cancel").addEventListener("click", cancel);
  field.addEventListener("input", () => {
    edits[question.id] = field.value;
    fit(field);
  });
  field.addEventListener("keydown", (event) => {
    if (isSubmitKey(event)) {
      event.preventDefault();
      submit();
    } else if (event.key === "Escape" && !isComposing(event)) {
      event.stopPropagation();
      cancel();
    }
  });
}

function drawVersions({ part, versions }, message) {
  const index = versions.indexOf(message);
  part("versions").hidden = versions.length < 2;
  part("count").textContent = `${index + 1} / ${versions.length}`;
  // A button that was disabled outright would lose the focus.
  part("previous").ariaDisabled = index === 0;
  part("next").ariaDisabled = index === versions.length - 1;
}

function drawAnswer(view, answer) {
  const { content, reasoning, ending, problem, tokens } = answer;
  const { article, part } = view;
  const state = [content.length, reasoning.length, ending, tokens].join();
  if (view.state === state) return;
  view.state = state;
  article.setAttribute("aria-busy", !ending);
  part("thinking").hidden = !reasoning.trim();
  showMarkdown(part("reasoning"), reasoning);
  showMarkdown(part("answer"), content);
  part("notice").textContent = problem ?? NOTICES[ending] ?? (ending && !content ? "The answer is empty." : "");
  part("notice").classList.toggle("problem", Boolean(problem));
  part("speed").textContent = speed(answer);
}

function speed({ tokens, isCounted, tokensPerSecond, wait }) {
  if (!tokens) return "";
  const about = isCounted ? "" : "~";
  const first = wait < 1 ? `${Math.round(wait * 1000)} ms` : `${wait.toFixed(1)} s`;
  const count = `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
  return `${about}${tokensPerSecond.toFixed(1)} tokens/s · ${about}${count} · first in ${first}`;
}
