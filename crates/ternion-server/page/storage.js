// The small things that outlast a reload. Storage may be full or forbidden, and then the page only forgets.

/** A proxy may have several servers under one origin. */
export const SCOPE = `ternion:${location.pathname}`;

function slot(area, name) {
  const key = `${SCOPE}:${name}`;
  return {
    load() {
      try {
        return JSON.parse(window[area].getItem(key));
      } catch {
        return null;
      }
    },
    /** Gives false if the browser refuses, which leaves what was there. */
    save(value) {
      try {
        window[area].setItem(key, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}

/** What a new tab starts with. */
export const savedOptions = slot("localStorage", "options");
export const savedModel = slot("localStorage", "model");
export const savedKeeping = slot("localStorage", "keeping");
/** What this tab goes on with, whatever the others change. */
export const tabOptions = slot("sessionStorage", "options");
export const tabModel = slot("sessionStorage", "model");
export const tabChats = slot("sessionStorage", "chat");
// Whatever serves this port next can read its local storage, so the key goes with the tab.
export const tabKey = slot("sessionStorage", "key");
