// Says what to do about a failed request, by the page's own labels. The server's message gives only the numbers.

import { count } from "../dom.js";
import { exchanges, messagesOf, picturesIn } from "../state/conversation.js";

const AGAIN = "press Try again";
const SHUTTING_DOWN = `The server is shutting down. When it is back, ${AGAIN}.`;
const LABELS = {
  negative_prompt: "Negative prompt",
  draw_marker: "Draw marker",
  max_pictures: "Max pictures",
  max_tokens: "Max tokens",
};
// What can be wrong with a file, by a mark in the server's message.
const FILE_FAULTS = [
  [/ is damaged/, "is damaged"],
  [/pixels|bytes long|more memory|too slow/, "is too large for this server"],
  [/ HDR /, "is an HDR picture, which the server cannot read"],
  [/./, "is a kind of picture that the server cannot read"],
];

const either = (choices) => new Intl.ListFormat("en", { type: "disjunction" }).format(choices.filter(Boolean));
const inSettings = (advice) => `In Settings, ${advice}, then ${AGAIN}.`;
const revise = (advice) => `Press Revise, and ${advice}.`;

export function explain(error, turn) {
  const { status, code, message } = error;
  if (error instanceof TypeError) return `The connection to the server failed. When it is back, ${AGAIN}.`;
  if (status === 400 || status === 413 || code === "invalid_argument") return refusal(error, turn);
  if (status === 401) return `The server needs its API key. Enter it at the top of the page, then ${AGAIN}.`;
  if (status === 403) return forbidden(error);
  if (status === 408) return `The upload stalled. Check your connection, then ${AGAIN}.`;
  if (code && /shutting down|drain_timeout_s/.test(message)) return SHUTTING_DOWN;
  if (code === "timeout") return `It took longer than the server allows. ${inSettings(lessWork(turn))}`;
  if (code === "overloaded") {
    const sooner = /deadline/.test(message) ? ` To be served sooner, ${lessWork(turn)} in Settings.` : "";
    return `The server is busy with other requests. Wait a moment, then ${AGAIN}.${sooner}`;
  }
  if (code === "unavailable") return `The server is not ready. When the status at the top turns green, ${AGAIN}.`;
  if (code) return `The server failed, and your request is not at fault. Wait a moment, then ${AGAIN}.`;
  return message;
}

export const forbidden = ({ code }) =>
  ["forbidden_host", "forbidden_origin"].includes(code)
    ? "The server has no API key, so it refuses this address. Open the page at localhost or the server's IP address, " +
      "with the server's own port. To use a proxy, start the server with --api-key."
    : "The server refuses requests from this address. Open the page at the server's own address.";

function lessWork({ modality, settings }) {
  const drawing = modality === "text" ? [] : ["Steps", "Width", "Height"];
  const writing = (modality !== "image" || settings.think) && "Max tokens";
  return `lower ${either([modality === "interleaved" && "Max pictures", ...drawing, writing])}`;
}

function refusal({ status, param, message }, turn) {
  const limit = Number(message.match(/the limit, .*?, is (\d+)/)?.[1]);
  const [, turnIndex, partIndex] = param?.match(/^messages\[(\d+)\]\.content\[(\d+)\]/) ?? [];
  const file = messagesOf(turn)[turnIndex]?.parts[partIndex]?.name;
  if (file) {
    const [, fault] = FILE_FAULTS.find(([mark]) => mark.test(message));
    const isEarlier = !turn.pictures.some(({ name }) => name === file);
    return `${file} ${fault}. ${revise(`remove ${isEarlier ? "the exchanges" : "it"} with ×`)}`;
  }
  if (param === "max_pictures") return tooManyRounds(message, turn);
  if (param === "num_inference_steps") return inSettings(`set Steps to ${limit.toLocaleString("en")} or fewer`);
  if (param === "lora") return `The server no longer has that adapter. ${inSettings("choose another Adapter")}`;
  if (param === "mask") {
    return /ask for another size/.test(message)
      ? `The result cannot have this picture's size. ${inSettings("set Width and Height")}`
      : `The server cannot use this mask. ${revise("clear it under Brush")}`;
  }
  if (param === "negative_prompt" || param === "draw_marker") {
    return `${LABELS[param]} is too long. ${inSettings("shorten it")}`;
  }
  if (param === "images") {
    const uses = `This uses ${count(picturesIn(turn).length, "picture")}`;
    return `${uses}, and the server takes ${limit}. ${revise(either(removals(turn)))}`;
  }
  if (status === 413 || limit) return `This is more than the server can take at once. ${shorter(turn, message)}`;
  return `The server refused this request. ${revise("check the prompt, the pictures and Settings")}`;
}

// The message ends with values that would fit, either one at a time or together.
function tooManyRounds(message, turn) {
  const fitting = [...message.matchAll(/(?<!not even )(max_pictures|max_tokens) (\d+)/g)];
  const changes = fitting.map(([, name, value]) => `${LABELS[name]} to ${value}`);
  const advice = changes.length
    ? inSettings(`set ${changes.join(/would fit with/.test(message) ? " and " : " or ")}`)
    : shorter(turn, "");
  return `The answer could grow longer than the server can hold. ${advice}`;
}

const removals = ({ pictures, earlier }) => [
  exchanges(earlier).length > 0 && "remove the exchanges with ×",
  pictures.length > 0 && "remove a picture with ×",
];

function shorter(turn, message) {
  const { think, system } = turn.settings;
  const settings = either([
    system && "shorten System prompt",
    think && /max_tokens/.test(message) && "lower Max tokens",
  ]);
  return revise(either([...removals(turn), "shorten the prompt"])) + (settings && ` Or ${settings} in Settings.`);
}
