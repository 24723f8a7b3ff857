// The form in which the next request is put together, and the examples above it.

import { button, count, element, find, redraw, say } from "../dom.js";
import { maskedThumbnail } from "../mask.js";
import { run } from "../server/request.js";
import { draftMask, exchanges, nextContext, picturesIn, without } from "../state/conversation.js";
import { canSend, change, findTurn, state } from "../state/state.js";
import { brushButton } from "./brush.js";
import { examplesFor } from "./examples.js";
import { addFiles } from "./files.js";
import { checkedSettings, showSettings } from "./settings.js";

const PLACEHOLDERS = {
  Draw: "Describe a picture",
  Edit: "Say what to change",
  Ask: "Ask a question",
};

const form = find("#composer");
const prompt = find("#prompt");

// Starts a request with the form's settings, and returns whether it could.
// What the request uses leaves the draft, so that the next request uses the result.
export function send({ prompt, pictures, earlier, mask, modality, think }) {
  const settings = canSend() && checkedSettings(modality);
  if (!settings) return false;
  const thinks = think && modality !== "interleaved";
  const { source, ...painted } = mask ?? {};
  const masked = modality === "image" && mask?.strokes.length > 0 && { mask: painted };
  run({ prompt, pictures, earlier, ...masked, modality, settings: { ...(thinks && { think }), ...settings } });
  change({
    pictures: without(state.pictures, pictures),
    ...(earlier === state.earlier && { earlier: null }),
    ...(masked && mask.strokes === state.mask?.strokes && { mask: null }),
  });
  return true;
}

const drafted = () => ({ ...nextContext(), mask: draftMask() });

// Changes the draft and focuses the prompt, as the button that was pressed may disappear and lose the focus.
export function prepare(changes) {
  change({ problem: "", ...changes });
  prompt.focus();
}

export function showComposer() {
  const hasPicture = picturesIn(nextContext()).length > 0;
  const verb = state.modality !== "image" ? "Ask" : hasPicture ? "Edit" : "Draw";
  form.hidden = false;
  document.body.classList.toggle("dropping", state.dropping);
  if (prompt.value !== state.prompt) prompt.value = state.prompt;
  prompt.placeholder = PLACEHOLDERS[verb];
  form.elements.modality.value = state.modality;
  find("#think").checked = state.think;
  find(".toggle").hidden = state.modality === "interleaved";
  say(find("#send"), verb);
  say(find("#composer-error"), state.problem);
  const { pictures, earlier, result, resultPart, turns, mask, modality } = state;
  redraw(find("#context"), [pictures, earlier, result, resultPart, turns, mask, modality], context);
  brushButton.classList.toggle("used", draftMask()?.strokes.length > 0);

  const examples = state.model ? examplesFor(state.model) : [];
  redraw(find("#examples"), examples, () => examples.map(exampleButton));
  const buttons = find("#examples").children;
  examples.forEach(({ needsPicture }, index) => (buttons[index].hidden = needsPicture && !hasPicture));
  // Unlike `disabled`, this lets a button keep the focus.
  for (const sender of form.querySelectorAll("#send, #examples button")) sender.ariaDisabled = !canSend();
  showSettings();
}

function context() {
  const { pictures, earlier } = nextContext();
  const chips = pictures.map((picture, index) => {
    const [about, label, removal] = state.pictures.length
      ? ["", `Remove ${picture.name}`, { pictures: pictures.filter((_, other) => other !== index) }]
      : [`The result of “${findTurn(state.result).prompt}”`, "Remove the result", { result: null }];
    return chip([picture], about, label, removal, index === 0);
  });
  const history = exchanges(earlier);
  if (history.length) {
    const about = `${count(history.length, "exchange")}, up to “${history.at(-1).prompt}”`;
    const shown = picturesIn({ pictures: [], earlier });
    const endsWithEdited = shown.length > 0 && !pictures.length;
    chips.unshift(chip(shown, about, "Remove the exchanges", { earlier: null, result: null }, endsWithEdited));
  }
  if (chips.length) return ["Uses", ...chips, state.pictures.length ? "" : newPictureButton()];
  return state.turns.length ? ["Uses no picture and no earlier turn"] : [];
}

function newPictureButton() {
  const start = () => prepare({ modality: "image", earlier: null, result: null });
  return Object.assign(button(start, "New picture"), { title: "Draw from the prompt alone" });
}

function chip(pictures, about, ariaLabel, removal, endsWithEdited) {
  const words = about && element("span", { className: "about" }, about);
  const cross = Object.assign(button(() => prepare(removal), "×"), { ariaLabel });
  const paintable = endsWithEdited && state.modality === "image";
  const mask = paintable && draftMask();
  const shown = pictures.map((picture, index) => maskedThumbnail(picture, index === pictures.length - 1 && mask));
  return element("span", { className: "chip" }, ...shown, words, paintable ? brushButton : "", cross);
}

function exampleButton(example) {
  const use = () => send({ ...example, ...(example.needsPicture ? drafted() : { pictures: [], earlier: null }) });
  return button(use, element("b", {}, example.verb), " ", example.prompt);
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (!state.prompt.trim() && !state.pictures.length) prompt.focus();
  else if (send({ ...state, ...drafted() })) change({ prompt: "", earlier: null });
};
prompt.oninput = () => change({ prompt: prompt.value });
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) form.requestSubmit(); // A key that is held down was aimed at the button that had the focus.
};
find("#modalities").oninput = ({ target }) => change({ modality: target.value });
find("#think").oninput = ({ target }) => change({ think: target.checked });

find("#attach").onclick = () => find("#files").click();
find("#files").onchange = ({ target }) => {
  addFiles([...target.files]);
  target.value = ""; // This lets the user choose the same file again.
};
document.onpaste = ({ clipboardData: { files } }) => {
  if (files.length) addFiles([...files]);
};
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  change({ dropping: true });
};
document.ondragleave = ({ relatedTarget }) => change({ dropping: state.dropping && relatedTarget !== null });
document.ondrop = (event) => {
  change({ dropping: false });
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  addFiles([...event.dataTransfer.files]);
};
