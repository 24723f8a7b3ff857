// Chooses this tab's stored conversation. Its id is in the address, so it outlasts a reload and a closed tab.
//
// Only the page that opened a conversation last may write to it. localStorage has a note for each conversation,
// { owner, title, used }, as a page can check that just before it writes, without waiting.

import { randomId } from "../random.js";
import { change } from "./state.js";

export const FIRST = "1";

const PREFIX = "triton-omni-playground:";
const TITLE_LENGTH = 80;
const page = randomId();

let id = null;

const noteOf = (id) => JSON.parse(localStorage.getItem(PREFIX + id));

const notes = () =>
  Object.keys(localStorage)
    .filter((key) => key.startsWith(PREFIX))
    .map((key) => key.slice(PREFIX.length))
    .map((id) => ({ id, ...noteOf(id) }))
    .sort((one, other) => other.used - one.used);

// Returns the conversation that the address names, or else an unused one. Any other may belong to a tab that is
// asleep or shows another page for now, and a page cannot tell such a tab from a closed one.
export function chooseConversation() {
  const named = location.hash.match(/^#(\w{1,32})$/);
  if (named) return named[1];
  if (!noteOf(FIRST)) return FIRST;
  return notes().find(({ used }) => !used)?.id ?? randomId();
}

export function own(conversation) {
  localStorage.setItem(PREFIX + conversation, JSON.stringify({ used: 0, ...noteOf(conversation), owner: page }));
  id = conversation;
  history.replaceState(null, "", `#${id}`);
  listOthers();
}

// A missing note means that the user has cleared the site's data, not that another tab has taken over.
export const isOwner = () => (noteOf(id)?.owner ?? page) === page;

// A conversation without turns or a draft gets no title, and is not listed.
export function titleOf({ turns, prompt, pictures }) {
  const [start] = [...turns, { prompt, pictures }];
  return (start.prompt.trim() || (start.pictures[0]?.name ?? "")).slice(0, TITLE_LENGTH);
}

export function noteUse(title) {
  localStorage.setItem(PREFIX + id, JSON.stringify({ owner: page, title, used: Date.now() }));
}

function listOthers() {
  change({ others: notes().filter((note) => note.title && note.id !== id) });
}

window.onstorage = () => id && listOthers();
window.onhashchange = () => location.reload();
