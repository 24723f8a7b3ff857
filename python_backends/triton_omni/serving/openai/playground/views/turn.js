// One request and its reply, as they appear in the conversation.

import { button, count, duration, element, find, redraw, say } from "../dom.js";
import { maskedThumbnail } from "../mask.js";
import { cancel } from "../server/request.js";
import { editedPicture, exchanges, isText, without } from "../state/conversation.js";
import { runningOf } from "../state/following.js";
import { canSend, change, inspectedTurn, state } from "../state/state.js";
import { prepare, send } from "./composer.js";

const TINY_SIDE = 128;
const TAG = /(<\/?(?:think|answer)>|<image_(?:start|end)>)/;
const STYLES = { "<think>": "reasoning", "<answer>": "conclusion", "</think>": "", "</answer>": "" };

export function newTurnNode(turn) {
  const node = find("#turn").content.firstElementChild.cloneNode(true);
  const earlier = exchanges(turn.earlier).length;
  const notes = [earlier && `after ${count(earlier, "earlier exchange")}`, turn.mask && "with a mask"];
  say(node.querySelector(".follows"), notes.filter(Boolean).join(", "));
  const sources = turn.mask && !turn.pictures.length ? [editedPicture(turn)].filter(Boolean) : turn.pictures;
  node.querySelector(".sources").append(...sources.map((each, index) => maskedThumbnail(each, !index && turn.mask)));
  node.querySelector(".prompt").append(turn.prompt);
  return node;
}

export function showTurn(node, turn) {
  const inner = (selector) => node.querySelector(selector);
  const running = runningOf(turn);
  const { thought = "", parts } = running ?? turn;
  node.classList.toggle("inspected", turn === inspectedTurn());

  inner(".thought").hidden = !thought;
  if (inner(".thought p").textContent !== thought) {
    inner(".thought p").textContent = thought;
    inner(".thought p").scrollTop = inner(".thought p").scrollHeight;
  }
  showParts(inner(".parts"), parts.filter(Boolean), turn);
  say(inner(".error"), turn.error ?? "");
  inner(".cause").hidden = !turn.cause;
  say(inner(".cause p"), turn.cause ?? "");

  const dropped = turn.info?.dropped_images?.length;
  say(inner(".dropped"), dropped ? `To make room, the server left out ${count(dropped, "earlier picture")}.` : "");

  inner("progress").hidden = !running;
  if (running?.progress) inner("progress").value = running.progress;
  else inner("progress").removeAttribute("value");
  const status = state.connection === "lost" ? "The server is not answering" : running?.status;
  say(inner(".state"), running ? status : outcome(turn));
  redraw(inner(".actions"), [turn.ending, !running], () => (running ? [cancelButton(turn)] : actions(turn)));
  inner(".again")?.setAttribute("aria-disabled", !canSend());
}

// Each part keeps its element, so that a preview stays on screen until the next picture has been decoded.
function showParts(list, parts, turn) {
  parts.forEach((part, index) => {
    const className = isText(part) ? "answer" : "drawing";
    if (list.children[index]?.className !== className) {
      const node = isText(part)
        ? element("p", { className, dir: "auto" })
        : element("div", { className }, element("div", { className: "frame" }));
      list.insertBefore(node, list.children[index] ?? null);
    }
    const node = list.children[index];
    if (isText(part)) redraw(node, [part], () => (turn.modality === "interleaved" ? styled(part) : [part]));
    else showPicture(node, part, index, turn);
  });
  while (list.children.length > parts.length) list.lastChild.remove();
}

// The tags that interleaving fine-tunes write are shown as styles. The turn keeps the exact text.
function styled(text) {
  let className = "";
  return text.split(TAG).flatMap((piece, index) => {
    if (index % 2) className = STYLES[piece] ?? className;
    return index % 2 || !piece.trim() ? [] : element("span", { className }, piece.trim());
  });
}

function showPicture(node, { name, url }, index, turn) {
  const frame = node.firstChild;
  const largest = state.model?.max_side;
  const { width = largest, height = largest } = turn.info?.request ?? { ...turn.mask, ...turn.settings };
  const className = Math.max(width, height) <= TINY_SIDE ? "tiny" : "";
  const image = { src: url, alt: name ? turn.prompt : "Preview", className };
  redraw(frame, Object.values(image), () => (url ? [Object.assign(frame.firstChild ?? element("img"), image)] : []));
  // A lone picture's buttons are among the turn's.
  if (name && turn.modality === "interleaved" && frame === node.lastChild) {
    node.append(element("div", { className: "uses" }, ...pictureActions(turn, { name, url }, index)));
  }
}

function outcome({ info, parts, ending = "Interrupted" }) {
  if (!info) return ending;
  const { modality, width, height, temperature, lora } = info.request;
  const draws = !parts.every(isText);
  const facts = draws ? [`${width}×${height}`] : [];
  const { drawn } = info;
  if (draws && drawn && (drawn.width !== width || drawn.height !== height)) {
    facts.push(`drawn at ${drawn.width}×${drawn.height}`);
  }
  if (modality !== "image") facts.push(count(info.usage.completion_tokens, "token"));
  const endsWithPicture = modality === "interleaved" && draws && !isText(parts.at(-1));
  if (info.finish_reason === "length") facts.push(`stopped at ${endsWithPicture ? "Max pictures" : "Max tokens"}`);
  if (lora) facts.push(`adapter ${lora}`);
  if (draws || temperature > 0) facts.push(`seed ${info.seed}`);
  return [...facts, duration(info.timings_ms.total)].join(" · ");
}

const action = (label, title, onclick, className = "") => Object.assign(button(onclick, label), { title, className });

const cancelButton = ({ id }) => action("Cancel", "Stop the work on the server", () => cancel(id), "cancel");

function actions(turn) {
  const [first] = turn.parts;
  const forPicture = turn.modality === "image" && first ? pictureActions(turn, first, 0) : [];
  const inspect = action("Inspect", "Show its spans, its time and its request", () => {
    change({ inspected: turn.id });
    find("#inspector").scrollIntoView({ block: "nearest" });
  });
  if (!turn.info) {
    const revise = () => prepare({ ...revising(turn), ...masking(turn) });
    const again = () => send({ ...turn, think: turn.settings.think });
    return [
      ...forPicture,
      action("Try again", "Send it again, with the settings as they are now", again, "again"),
      action("Revise", "Add its prompt and pictures to the draft", revise),
      inspect,
    ];
  }
  const goOn = action("Continue", "Use the whole conversation up to here", () => prepare({ earlier: turn.id }));
  return [...forPicture, goOn, inspect];
}

function pictureActions({ id }, picture, resultPart) {
  const using = () =>
    state.pictures.length ? { pictures: withDraftPictures([picture]) } : { result: id, resultPart, earlier: null };
  return [
    action("Edit it", "Use this picture as a source", () => prepare({ modality: "image", ...using() })),
    action("Ask", "Ask about this picture", () => prepare({ modality: "text", ...using() })),
    element("a", { className: "button", href: picture.url, download: picture.name }, "Save"),
  ];
}

const withDraftPictures = (pictures) => [...state.pictures, ...without(pictures, state.pictures)];

// A mask applies to the first picture, so the turn's go first. A mask that the draft already has stays.
function masking(turn) {
  if (!turn.mask || state.mask?.strokes.length) return {};
  const pictures = [...turn.pictures, ...without(state.pictures, turn.pictures)];
  return { pictures, mask: { ...turn.mask, source: editedPicture(turn)?.url } };
}

const revising = ({ prompt, pictures, earlier, modality, settings }) => ({
  prompt: state.prompt.includes(prompt) ? state.prompt : [state.prompt, prompt].filter(Boolean).join("\n"),
  pictures: withDraftPictures(pictures),
  earlier: earlier ?? state.earlier,
  result: null,
  modality,
  think: Boolean(settings.think),
});
