// Says so when the server has gone quiet. A stream that is only slow has a comment every 2 s.

import { byId } from "./dom.js";

/** In milliseconds. */
const PATIENCE = 7000;

/** Starts to wait for the server. Call `note` for each sign of life, and `end` when there is no more to wait for. */
export function watchSilence() {
  const notice = byId("silence");
  let timer;
  const end = () => {
    clearTimeout(timer);
    if (notice.textContent) notice.textContent = "";
  };
  const note = () => {
    end();
    timer = setTimeout(() => (notice.textContent = "The server is not responding. It may be loading a model, or be stuck."), PATIENCE);
  };
  note();
  return { note, end };
}
