// Decides which pictures and earlier turns a request uses, and builds the request.

import { maskFile } from "../mask.js";
import { change, findTurn, finishedTurn, onChange, state } from "./state.js";

const RESULT_NAME_LENGTH = 40;

export const isText = (part) => typeof part === "string";

// The next request uses what the user added or chose to continue, or else the last result.
// If that result is a picture, it is sent alone. If it is an answer, the exchanges that led to it are sent too.
export function nextContext() {
  const { pictures, earlier, resultPart } = state;
  const result = findTurn(state.result);
  if (pictures.length || finishedTurn(earlier) || !result) return { pictures, earlier };
  const picture = result.parts[resultPart ?? (result.modality === "image" ? 0 : -1)];
  return picture ? { pictures: [picture], earlier: null } : { pictures: [], earlier: result.id };
}

// Returns the turn with that id and the turns that it continues, oldest first.
export function exchanges(id) {
  const turn = finishedTurn(id);
  return turn ? [...exchanges(turn.earlier), turn] : [];
}

export const picturesIn = ({ pictures, earlier }) => [
  ...exchanges(earlier).flatMap((turn) => [...turn.pictures, ...turn.parts.filter((part) => !isText(part))]),
  ...pictures,
];

// The server applies a mask to this picture.
export const editedPicture = (request) => request.pictures[0] ?? picturesIn(request).at(-1);

export const draftMask = () => (state.mask?.source === editedPicture(nextContext())?.url && state.mask) || null;

// A mask goes with its picture. The tab that removed the picture drops it, as the others read one field at a time.
onChange(({ mask, loads }, before) => mask && loads === before.loads && !draftMask() && change({ mask: null }));

export const without = (pictures, others) => pictures.filter(({ url }) => !others.some((other) => other.url === url));

// Returns the request's messages, each as a role and a list of parts.
export function messagesOf(turn) {
  const asked = ({ prompt, pictures }) => ({ role: "user", parts: [...pictures, prompt] });
  const replied = ({ parts }) => ({ role: "assistant", parts });
  const { system } = turn.settings;
  return [
    ...(system ? [{ role: "system", parts: [system] }] : []),
    ...exchanges(turn.earlier).flatMap((earlier) => [asked(earlier), replied(earlier)]),
    asked(turn),
  ];
}

const apiPart = (part) =>
  isText(part) ? { type: "text", text: part } : { type: "image_url", image_url: { url: part.url } };

const apiMessage = ({ role, parts }) => ({ role, content: parts.every(isText) ? parts.join("") : parts.map(apiPart) });

export function requestOf(turn) {
  const { system, ...inputs } = turn.settings;
  const mask = turn.mask && { mask: maskFile(turn.mask) };
  return { model: "bagel", messages: messagesOf(turn).map(apiMessage), modality: turn.modality, ...mask, ...inputs };
}

// Returns a file name without an extension, which needs no quotes in a shell. The id makes it unique.
export function resultName({ id, prompt }) {
  const words = prompt.toLowerCase().slice(0, RESULT_NAME_LENGTH).match(/[a-z0-9]+/g) ?? [];
  return ["bagel", ...words, id.toString(36)].join("-");
}
