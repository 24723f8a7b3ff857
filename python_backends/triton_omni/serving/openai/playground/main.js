// Joins the composer, the conversation and the inspector, and keeps track of the server.

import { hasKey, readModel, setKey } from "./api.js";
import { Composer } from "./composer.js";
import { button, element, find, say } from "./dom.js";
import { examplesFor } from "./examples.js";
import { inspect } from "./inspector.js";
import { Turn } from "./turn.js";

const RETRY_MS = 1000;
const NEAR_END_PX = 80;

const thread = find("#thread");
let model = null; // while the server answers
let running = null; // the AbortController of the request in flight
let latestPicture = null;
let retry = null;

const composer = new Composer({ onSubmit: send, onChange: refresh });

function refresh() {
  find("#send").disabled = !model || running !== null;
  find("#send").hidden = running !== null;
  find("#cancel").hidden = running === null;
  const examples = model ? examplesFor(model, composer.hasPicture || latestPicture !== null) : [];
  find("#examples").replaceChildren(...examples.map(exampleButton));
}

function exampleButton({ verb, prompt, needsPicture, modality, think }) {
  const use = () => {
    const fresh = { pictures: needsPicture ? [latestPicture] : [], earlier: null };
    composer.set({ text: prompt, modality, think, ...(needsPicture && composer.hasContext ? {} : fresh) });
    find("#send").click();
  };
  return Object.assign(button(use, element("b", {}, verb), " ", prompt), { disabled: running !== null });
}

async function connect() {
  clearTimeout(retry);
  let status;
  try {
    model = await readModel();
    status = `${model.demo_notice ? "Demo model" : "BAGEL"}, up to ${model.max_side}×${model.max_side}`;
    showNotice(model.demo_notice ?? "");
    for (const side of ["width", "height"]) find(`[name=${side}]`).max = model.max_side;
    find("#key-form").hidden = true;
  } catch (error) {
    model = null;
    status = { 401: "Needs an API key", 403: "Refused", 503: "Starting" }[error.status] ?? "No connection";
    if (error.status === 401) askForKey();
    else if (error.status === 403) say(find("#composer-error"), error.message);
    else retry = setTimeout(connect, RETRY_MS);
  }
  find("#status").textContent = status;
  find("#status").classList.toggle("ready", model !== null);
  refresh();
}

// The flag gets a line of its own, as a browser would break it between its two dashes.
function showNotice(notice) {
  const [words, flag] = notice.split(/(?=--)/);
  say(find("#demo-notice"), words);
  if (flag) find("#demo-notice").append(element("code", {}, flag));
}

function askForKey() {
  find("#key-form").hidden = false;
  find("#key-error").hidden = !hasKey();
  find("#key").focus();
}

async function send(draft) {
  if (running || !model) return;
  const turn = new Turn(draft);
  running = new AbortController();
  latestPicture = draft.pictures.at(-1) ?? latestPicture;
  composer.set({ text: "", pictures: [], earlier: null });
  find("#welcome").hidden = true;
  thread.append(turn.node);
  thread.scrollTop = thread.scrollHeight;
  select(turn);

  const error = await turn.run(running.signal, following);
  const cancelled = running.signal.aborted;
  running = null;
  latestPicture = turn.picture ?? latestPicture;
  await turn.part(".frame img")?.decode().catch(() => {});
  // A conversation goes on until the user ends it, unless they have begun to put something else together.
  const goesOn = turn.info && (draft.earlier || draft.modality === "text") && !composer.hasContext;
  following(() => {
    turn.part(".actions").append(...actions(turn, draft));
    composer.set(goesOn ? { earlier: turn } : {});
  }, true);
  select(turn);
  if (error && !cancelled) connect();
}

function actions(turn, draft) {
  const next = (label, changes, title) => {
    const prepare = () => {
      composer.set({ pictures: [], earlier: null, ...changes });
      find("#prompt").focus();
    };
    return Object.assign(button(prepare, label), { title });
  };
  const details = button(() => {
    select(turn);
    find("#inspector").scrollIntoView({ block: "nearest" });
  }, "Inspect");
  if (!turn.info) {
    const { prompt: text, pictures, earlier, modality } = draft;
    return [next("Try again", { text, pictures, earlier, modality }, "Put this request back in the form"), details];
  }
  const goOn = next("Continue", { earlier: turn }, "Send the conversation so far with the next prompt");
  if (!turn.picture) return [goOn, details];
  const pictures = [turn.picture];
  return [
    next("Edit it", { pictures, modality: "image" }, "Use this picture alone as the source"),
    next("Ask", { pictures, modality: "text" }, "Ask about this picture alone"),
    goOn,
    element("a", { className: "button", href: turn.picture, download: `bagel-${turn.info.seed}.png` }, "Save"),
    details,
  ];
}

function select(turn) {
  for (const node of thread.querySelectorAll(".turn")) node.classList.toggle("inspected", node === turn.node);
  inspect(turn);
}

// Keep the end in view through a change, unless the reader has scrolled away from it.
function following(change, always = false) {
  const atEnd = thread.scrollHeight - thread.scrollTop - thread.clientHeight < NEAR_END_PX;
  change();
  if (atEnd || always) thread.scrollTop = thread.scrollHeight;
}

find("#cancel").onclick = () => running?.abort();
document.onkeydown = ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing) running?.abort();
};
find("#key-form").onsubmit = (event) => {
  event.preventDefault();
  setKey(find("#key").value.trim());
  find("#key").value = "";
  connect();
};

composer.refresh();
connect();
