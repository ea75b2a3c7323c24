// Draws the conversation, and keeps its end in view unless the reader has scrolled away.

import { byId, copyOnClick } from "./dom.js";
import { showMarkdown } from "./markdown.js";

const NOTICES = {
  length: "The answer was cut off: it reached the most tokens allowed, or the end of the model's context.",
  stopped: "Stopped.",
};
/** In pixels. Scrolling down to within this of the end follows it again. */
const NEAR_END = 40;

const scroller = byId("scroller");
const transcript = byId("transcript");
const latest = byId("latest");
const articles = new WeakMap();
let isFollowing = true;
let lastTop = 0;

/** Shows just these exchanges, and scrolls to their end. */
export function show(exchanges) {
  const wanted = new Set(exchanges.map((exchange) => articles.get(exchange) ?? create(exchange)));
  for (const article of [...transcript.children]) if (!wanted.has(article)) article.remove();
  for (const article of wanted) if (!article.isConnected) transcript.append(article);
  setFollowing(true);
  follow();
}

/** Redraws an exchange that has changed. */
export function update(exchange) {
  noteScroll();
  draw(articles.get(exchange), exchange);
  follow();
}

/** What a screen reader should say of an exchange that has ended. */
export function spoken(exchange) {
  const article = articles.get(exchange);
  return `${article.querySelector(".answer").innerText}\n${article.querySelector(".notice").textContent}`;
}

export function onRetry(retry) {
  transcript.addEventListener("click", (event) => event.target.matches(".retry") && retry());
}

function create(exchange) {
  const article = byId("exchange").content.firstElementChild.cloneNode(true);
  article.querySelector(".prompt").textContent = exchange.prompt;
  copyOnClick(article.querySelector(".copy"), () => exchange.content);
  articles.set(exchange, article);
  draw(article, exchange);
  return article;
}

function draw(article, exchange) {
  const { content, reasoning, ending, problem } = exchange;
  const part = (name) => article.querySelector(`.${name}`);
  article.setAttribute("aria-busy", !ending);
  part("thinking").hidden = !reasoning.trim();
  showMarkdown(part("reasoning"), reasoning);
  showMarkdown(part("answer"), content);
  part("notice").textContent = problem ?? NOTICES[ending] ?? (ending && !content ? "The answer is empty." : "");
  part("notice").classList.toggle("problem", Boolean(problem));
  part("speed").textContent = speed(exchange);
}

function speed({ tokens, isCounted, tokensPerSecond, wait }) {
  if (!tokens) return "";
  const about = isCounted ? "" : "~";
  const first = wait < 1 ? `${Math.round(wait * 1000)} ms` : `${wait.toFixed(1)} s`;
  const count = `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
  return `${about}${tokensPerSecond.toFixed(1)} tokens/s · ${about}${count} · first in ${first}`;
}

function setFollowing(following) {
  isFollowing = following;
  latest.hidden = following;
}

function follow() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

/** Any move up is the reader's, however small, unless the text shrank under a view that is still at the end. */
function noteScroll() {
  const top = scroller.scrollTop;
  const below = scroller.scrollHeight - scroller.clientHeight - top;
  if (top !== lastTop) setFollowing(below < (top < lastTop ? 2 : NEAR_END));
  lastTop = top;
}

scroller.addEventListener("scroll", noteScroll);
new ResizeObserver(follow).observe(scroller);
latest.addEventListener("click", () => {
  setFollowing(true);
  follow();
  scroller.focus();
});
