// The settings panel, and the fields of a request that it asks for.

import { isKeeping } from "./conversations.js";
import { byId } from "./dom.js";
import { setOpen } from "./panels.js";
import { savedOptions, tabKey, tabOptions } from "./storage.js";

/** What a retry samples with, where it would otherwise give the same answer. */
const VARIED = { temperature: 0.8, top_k: 40, top_p: 0.95 };

const form = byId("options");
const keyField = byId("key");
const fields = [...form.elements].filter((field) => field.name);
const numbers = [...byId("sampling").elements];
const property = (field) => (field.type === "checkbox" ? "checked" : "value");
/** What the user last entered, by name. */
const entered = tabOptions.load() ?? savedOptions.load() ?? {};

export const key = () => keyField.value.trim();
export const system = () => form.elements.system.value;
export const onSystemChange = (listener) => form.elements.system.addEventListener("input", listener);

/** Shows a conversation's own system prompt, or else the one that was last entered. */
export function showSystem(text) {
  const wanted = text ?? entered.system ?? "";
  if (system() !== wanted) form.elements.system.value = wanted;
}

/** What is blank is left out, so that the server's default applies. */
export function options() {
  return {
    ...Object.fromEntries(numbers.filter((field) => field.value).map((field) => [field.name, field.valueAsNumber])),
    ...(!form.elements.enable_thinking.checked && { chat_template_kwargs: { enable_thinking: false } }),
  };
}

/** Options that give another answer than `options` has already given some `times`. A seed of -1 is a random one. */
export function varied(options, times) {
  const seed = "seed" in options ? (options.seed + times) % Number.MAX_SAFE_INTEGER : -1;
  return options.temperature ? { ...options, seed } : { ...VARIED, ...options, temperature: VARIED.temperature, seed };
}

/** Whether every number is in its range. If not, the browser points to the first that is not. */
export function validate() {
  if (form.checkValidity()) return true;
  setOpen("settings", true);
  return form.reportValidity();
}

/** Leads to the key's field, and says why. */
export function askForKey(reason) {
  showKeyProblem(reason);
  setOpen("settings", true);
  keyField.focus();
  keyField.select();
  byId("key-problem").scrollIntoView({ block: "nearest" });
}

function showKeyProblem(problem) {
  byId("key-problem").textContent = problem;
  keyField.setAttribute("aria-invalid", Boolean(problem));
}

for (const field of fields) if (field.name in entered) field[property(field)] = entered[field.name];
keyField.value = tabKey.load() ?? "";
tabOptions.save(entered);

form.addEventListener("input", ({ target }) => {
  const change = { [target.name]: target[property(target)] };
  tabOptions.save(Object.assign(entered, change));
  if (target.name === "system" && !isKeeping()) return;
  // The other fields are as whichever tab changed them last.
  savedOptions.save({ ...savedOptions.load(), ...change });
});
keyField.addEventListener("input", () => {
  tabKey.save(key());
  showKeyProblem("");
});
