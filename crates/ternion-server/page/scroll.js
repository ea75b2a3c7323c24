// Keeps the conversation's end in view, unless the reader has scrolled away.

import { byId } from "./dom.js";

/** In pixels. Scrolling down to within this of the end follows it again. */
const NEAR_END = 40;

const scroller = byId("scroller");
const latest = byId("latest");
let isFollowing = true;
let lastTop = 0;
/** Text that moved between a button's press and its release would take the click away. */
let isPressed = false;

export function keepingEndInView(change) {
  noteScroll();
  change();
  follow();
}

export function scrollToEnd() {
  setFollowing(true);
  follow();
}

function setFollowing(following) {
  isFollowing = following;
  latest.hidden = following;
}

function follow() {
  if (isFollowing && !isPressed) scroller.scrollTop = scroller.scrollHeight;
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
scroller.addEventListener("pointerdown", (event) => (isPressed = event.button === 0 && event.target !== scroller));
for (const release of ["pointerup", "pointercancel"]) addEventListener(release, () => (isPressed = false));
// An image takes its room only once it has loaded.
scroller.addEventListener("load", follow, { capture: true });
new ResizeObserver(follow).observe(scroller);
latest.addEventListener("click", () => {
  scrollToEnd();
  scroller.focus();
});
