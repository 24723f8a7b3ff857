// The composer's settings. The form's own constraints check them.

import { element, find, redraw } from "../dom.js";
import { change, state } from "../state/state.js";

const inputs = [...find("#settings").querySelectorAll("input, select, textarea")];

function applies(input, modality) {
  const chosen = Boolean(state.settings.lora);
  const offered = { lora: chosen || state.adapters.length > 0, lora_scale: chosen }[input.name] ?? true;
  return offered && (input.parentElement.dataset.for ?? modality).includes(modality);
}

export function showSettings() {
  const { settings, model, modality } = state;
  // An adapter that the server no longer lists stays selected, so that the user gets an error, not the base model.
  const adapters = [...new Set(["", ...state.adapters, settings.lora ?? ""])];
  redraw(find("[name=lora]"), adapters, () => adapters.map((value) => element("option", { value }, value || "none")));
  if (model) find("[name=num_inference_steps]").max = model.max_steps;
  for (const input of inputs) {
    const value = settings[input.name] ?? "";
    if (input.value !== value) input.value = value;
    input.parentElement.hidden = !applies(input, modality);
  }
  find("#settings").hidden = !state.showsSettings;
  find("#show-settings").ariaExpanded = state.showsSettings;
  find("#show-settings").classList.toggle("changed", inputs.some((input) => input.value && applies(input, modality)));
}

// Returns the request's fields. If a value is invalid, it shows the user which and returns null.
export function checkedSettings(modality) {
  const used = inputs.filter((input) => applies(input, modality));
  const invalid = used.find((input) => !input.validity.valid);
  if (invalid) {
    change({ modality, showsSettings: true, problem: adviceOn(invalid) });
    invalid.focus();
    return null;
  }
  const typed = ({ name, type }) => [name, type === "number" ? Number(state.settings[name]) : state.settings[name]];
  return Object.fromEntries(used.filter(({ name }) => state.settings[name]).map(typed));
}

function adviceOn({ parentElement, min, max, step }) {
  const kind = step === "any" ? "a number" : "a whole number";
  const [least, most] = [min, max].map((limit) => Number(limit).toLocaleString("en"));
  return `Set ${parentElement.textContent.trim()} to ${kind} from ${least} to ${most}, or leave it empty.`;
}

find("#settings").oninput = ({ target }) =>
  change({ settings: { ...state.settings, [target.name]: target.value }, problem: "" });
find("#show-settings").onclick = () => change({ showsSettings: !state.showsSettings });
