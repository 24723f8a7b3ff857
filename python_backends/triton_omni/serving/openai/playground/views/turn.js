// One request and its reply, as they appear in the conversation.

import { button, count, duration, element, find, redraw, say, thumbnail } from "../dom.js";
import { cancel } from "../server/request.js";
import { exchanges } from "../state/conversation.js";
import { canSend, change, inspectedTurn, state } from "../state/state.js";
import { prepare, send } from "./composer.js";

const TINY_SIDE = 128;

export function newTurnNode(turn) {
  const node = find("#turn").content.firstElementChild.cloneNode(true);
  const earlier = exchanges(turn.earlier).length;
  say(node.querySelector(".follows"), earlier ? `after ${count(earlier, "earlier exchange")}` : "");
  node.querySelector(".sources").append(...turn.pictures.map(thumbnail));
  node.querySelector(".prompt").append(turn.prompt);
  return node;
}

export function showTurn(node, turn) {
  const part = (selector) => node.querySelector(selector);
  const running = state.running?.id === turn.id ? state.running : null;
  const { thought = "", answer = "" } = running ?? turn;
  node.classList.toggle("inspected", turn === inspectedTurn());

  const url = turn.picture?.url ?? running?.preview;
  part(".frame").hidden = !(turn.picture || (running && turn.modality === "image"));
  redraw(part(".frame"), [url, turn], () => (url ? [picture(part(".frame img"), url, turn)] : []));
  part(".thought").hidden = !thought;
  if (part(".thought p").textContent !== thought) {
    part(".thought p").textContent = thought;
    part(".thought p").scrollTop = part(".thought p").scrollHeight;
  }
  say(part(".answer"), answer);
  say(part(".error"), turn.error ?? "");

  part("progress").hidden = !running;
  if (running?.progress) part("progress").value = running.progress;
  const status = state.connection === "lost" ? "The server is not answering" : running?.status;
  say(part(".state"), running ? status : outcome(turn));
  redraw(part(".actions"), [turn, !running], () => (running ? [cancelButton()] : actions(turn)));
  part(".again")?.setAttribute("aria-disabled", !canSend());
}

// Reusing the element keeps the last preview on screen until the next picture has been decoded.
function picture(shown, src, turn) {
  const { width = state.model.max_side, height = state.model.max_side } = turn.info?.request ?? turn.settings;
  const className = Math.max(width, height) <= TINY_SIDE ? "tiny" : "";
  return Object.assign(shown ?? element("img"), { src, alt: turn.picture ? turn.prompt : "Preview", className });
}

function outcome({ info, picture, ending = "Interrupted" }) {
  if (!info) return ending;
  const { width, height, temperature, lora } = info.request;
  const facts = [picture ? `${width}×${height}` : count(info.usage.completion_tokens, "token")];
  if (info.finish_reason === "length") facts.push("stopped at the token limit");
  if (lora) facts.push(`adapter ${lora}`);
  if (picture || temperature > 0) facts.push(`seed ${info.seed}`);
  return [...facts, duration(info.timings_ms.total)].join(" · ");
}

function cancelButton() {
  // The second click of a double click was aimed at the button that was here before, so it is ignored.
  return Object.assign(button(({ detail }) => detail > 1 || cancel(), "Cancel"), { className: "cancel" });
}

function actions(turn) {
  const action = (label, title, onclick, className = "") => Object.assign(button(onclick, label), { title, className });
  const inspect = action("Inspect", "Show its spans, its time and its request", () => {
    change({ inspected: turn.id });
    find("#inspector").scrollIntoView({ block: "nearest" });
  });
  if (!turn.info) {
    const again = () => send({ ...turn, think: turn.settings.think });
    return [
      action("Try again", "Send it again, with the settings as they are now", again, "again"),
      action("Revise", "Add its prompt and pictures to the draft", () => prepare(revising(turn))),
      inspect,
    ];
  }
  const goOn = action("Continue", "Use the whole conversation up to here", () => prepare({ earlier: turn.id }));
  if (!turn.picture) return [goOn, inspect];
  return [
    action("Edit it", "Use this picture as a source", () => prepare({ modality: "image", ...using(turn) })),
    action("Ask", "Ask about this picture", () => prepare({ modality: "text", ...using(turn) })),
    goOn,
    element("a", { className: "button", href: turn.picture.url, download: turn.picture.name }, "Save"),
    inspect,
  ];
}

const withDraftPictures = (pictures) => [
  ...state.pictures,
  ...pictures.filter(({ url }) => !state.pictures.some((added) => added.url === url)),
];

const using = ({ id, picture }) =>
  state.pictures.length ? { pictures: withDraftPictures([picture]) } : { result: id, earlier: null };

const revising = ({ prompt, pictures, earlier, modality, settings }) => ({
  prompt: state.prompt.includes(prompt) ? state.prompt : [state.prompt, prompt].filter(Boolean).join("\n"),
  pictures: withDraftPictures(pictures),
  earlier: earlier ?? state.earlier,
  result: null,
  modality,
  think: Boolean(settings.think),
});
