// Chooses this tab's conversation, and carries messages between the tabs that show it.
//
// The conversation's id is in the address, so it outlasts a reload and a closed tab. localStorage has a note for each
// conversation, { title, used }, so that a page can list them without opening their databases.

import { randomId } from "../random.js";
import { change } from "./state.js";

export const FIRST = "1";

const PREFIX = "triton-omni-playground:";
const TITLE_LENGTH = 80;
const listeners = {};

let id = null;
let channel = null;

const notes = () =>
  Object.keys(localStorage)
    .filter((key) => key.startsWith(PREFIX))
    .map((key) => ({ id: key.slice(PREFIX.length), ...JSON.parse(localStorage.getItem(key)) }))
    .sort((one, other) => other.used - one.used);

// Joins the conversation that the address names, or else the one that was used last, and returns its id.
export function joinConversation() {
  const named = location.hash.match(/^#(\w{1,32})$/)?.[1];
  // An earlier release kept one conversation and no note. It gets listed once it has been opened.
  const latest = localStorage.getItem(PREFIX + FIRST) ? notes()[0].id : FIRST;
  id = named === "new" ? randomId() : (named ?? latest);
  history.replaceState(null, "", `#${id}`);
  listOthers();
  channel = new BroadcastChannel(PREFIX + id);
  channel.onmessage = ({ data: [topic, content] }) => listeners[topic]?.(content);
  return id;
}

export const tellTabs = (topic, content) => channel?.postMessage([topic, content]);

export function hearTabs(topic, listener) {
  listeners[topic] = listener;
}

// A conversation without turns or a draft gets no title, and is not listed.
export function titleOf({ turns, prompt, pictures }) {
  const [start] = [...turns, { prompt, pictures }];
  return (start.prompt.trim() || (start.pictures[0]?.name ?? "")).slice(0, TITLE_LENGTH);
}

export function noteUse(title) {
  localStorage.setItem(PREFIX + id, JSON.stringify({ title, used: Date.now() }));
}

function listOthers() {
  change({ others: notes().filter((note) => note.title && note.id !== id) });
}

window.onstorage = () => id && listOthers();
window.onhashchange = () => location.reload();
