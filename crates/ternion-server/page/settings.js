// The settings panel, and the request that it asks for.

import { byId } from "./dom.js";
import { savedKey, savedOptions } from "./storage.js";

const panel = byId("settings");
const toggle = byId("toggle-settings");
const options = byId("options");
const keyField = byId("key");
const fields = [...options.elements].filter((field) => field.name);
const numbers = [...byId("sampling").elements];
const property = (field) => (field.type === "checkbox" ? "checked" : "value");

export const key = () => keyField.value.trim();
export const isOpen = () => !panel.hidden;

export function setOpen(open) {
  const hadFocus = panel.contains(document.activeElement);
  panel.hidden = !open;
  toggle.setAttribute("aria-expanded", open);
  if (!open && hadFocus) byId("message").focus();
}

/** What is blank is left out, so that the server's default applies. */
export function request(messages) {
  const { system, enable_thinking: thinking } = options.elements;
  return {
    messages: system.value.trim() ? [{ role: "system", content: system.value }, ...messages] : messages,
    ...Object.fromEntries(numbers.filter((field) => field.value).map((field) => [field.name, field.valueAsNumber])),
    ...(!thinking.checked && { chat_template_kwargs: { enable_thinking: false } }),
  };
}

/** Whether every number is in its range. If not, the browser points to the first that is not. */
export function validate() {
  if (options.checkValidity()) return true;
  setOpen(true);
  return options.reportValidity();
}

/** Leads to the key's field, and says why. */
export function askForKey(reason) {
  showKeyProblem(reason);
  setOpen(true);
  keyField.focus();
  keyField.select();
}

export function showKeyProblem(problem) {
  byId("key-problem").textContent = problem;
  keyField.setAttribute("aria-invalid", Boolean(problem));
}

const saved = savedOptions.load() ?? {};
for (const field of fields) if (field.name in saved) field[property(field)] = saved[field.name];
keyField.value = savedKey.load() ?? "";

options.addEventListener("input", () => {
  savedOptions.save(Object.fromEntries(fields.map((field) => [field.name, field[property(field)]])));
});
keyField.addEventListener("input", () => {
  savedKey.save(key());
  showKeyProblem("");
});
toggle.addEventListener("click", () => setOpen(!isOpen()));
