// What outlasts a reload. Storage may be full or forbidden, and then the page only forgets.

function slot(area, name) {
  // A proxy may have several servers under one origin.
  const key = `ternion:${location.pathname}:${name}`;
  return {
    load() {
      try {
        return JSON.parse(window[area].getItem(key));
      } catch {
        return null;
      }
    },
    save(value) {
      try {
        window[area].removeItem(key);
        window[area].setItem(key, JSON.stringify(value));
      } catch {
        // Nothing stale is left in its place.
      }
    },
  };
}

export const savedOptions = slot("localStorage", "options");
export const savedModel = slot("localStorage", "model");
// Whatever serves this port next can read its local storage, so what is private goes with the tab.
export const savedKey = slot("sessionStorage", "key");
export const savedChat = slot("sessionStorage", "chat");
