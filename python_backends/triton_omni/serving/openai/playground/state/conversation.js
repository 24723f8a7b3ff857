// Decides which pictures and earlier turns a request uses, and builds the request.

import { finishedTurn, state } from "./state.js";

const RESULT_NAME_LENGTH = 40;

// The next request uses what the user added or chose to continue, or else the last result.
// If that result is a picture, it is sent alone. If it is an answer, the exchanges that led to it are sent too.
export function nextContext() {
  const { pictures, earlier } = state;
  const result = finishedTurn(state.result);
  if (pictures.length || finishedTurn(earlier) || !result) return { pictures, earlier };
  return result.picture ? { pictures: [result.picture], earlier: null } : { pictures: [], earlier: result.id };
}

// Returns the turn with that id and the turns that it continues, oldest first.
export function exchanges(id) {
  const turn = finishedTurn(id);
  return turn ? [...exchanges(turn.earlier), turn] : [];
}

export const picturesIn = ({ pictures, earlier }) => [
  ...exchanges(earlier).flatMap((turn) => [...turn.pictures, turn.picture ?? []].flat()),
  ...pictures,
];

const picturePart = ({ url }) => ({ type: "image_url", image_url: { url } });

const asked = ({ prompt, pictures }) => ({
  role: "user",
  content: pictures.length ? [...pictures.map(picturePart), { type: "text", text: prompt }] : prompt,
});

const replied = ({ picture, answer }) => ({ role: "assistant", content: picture ? [picturePart(picture)] : answer });

export function requestOf(turn) {
  const history = exchanges(turn.earlier).flatMap((earlier) => [asked(earlier), replied(earlier)]);
  return { model: "bagel", messages: [...history, asked(turn)], modalities: [turn.modality], ...turn.settings };
}

// The server calls a picture by its place in the request, and the user knows it by its name.
export function withFileNames(message, turn) {
  const byMessage = [...exchanges(turn.earlier), turn].flatMap(({ pictures, picture }) => [pictures, [picture]]);
  const place = /^messages\[(\d+)\]\.content\[(\d+)\]/;
  return message.replace(place, (field, index, part) => byMessage[index]?.[part]?.name ?? field);
}

// Returns a file name without an extension, which needs no quotes in a shell. The id makes it unique.
export function resultName({ id, prompt }) {
  const words = prompt.toLowerCase().slice(0, RESULT_NAME_LENGTH).match(/[a-z0-9]+/g) ?? [];
  return ["bagel", ...words, id.toString(36)].join("-");
}
