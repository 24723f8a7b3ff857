// Keeps the user's work in IndexedDB, as pictures would not fit localStorage. The API key stays in this tab alone.
// Each conversation is a database. Each turn and each field is a record, so that a keystroke rewrites no picture.

import { randomId } from "../random.js";
import { BLANK, change, onChange, state } from "./state.js";
import { chooseConversation, FIRST, isOwner, noteUse, own, titleOf } from "./tabs.js";

const DATABASE = "triton-omni-playground";
const STORE = "work";
const EMPTY = { ...BLANK, turns: [] };

let database = null; // a promise
const unsaved = new Set(); // the keys of the records that could not be written

export async function restore() {
  try {
    change({ key: sessionStorage.getItem("api-key") ?? "" });
    onChange(({ key }, before) => key === before.key || sessionStorage.setItem("api-key", key));

    open(chooseConversation());
    const store = (await database).transaction(STORE).objectStore(STORE);
    const [keys, values] = await Promise.all([store.getAllKeys(), store.getAll()].map(resultOf));
    const fields = keys.map((key, index) => [key, values[index]]).filter(([key]) => key in BLANK);
    change({ ...Object.fromEntries(fields), turns: values.filter((_, index) => typeof keys[index] === "number") });
    if (titleOf(state) && isOwner()) noteUse(titleOf(state));
    onChange(save);
  } catch {
    database = null;
    change({ unsaved: "This browser lets the page store nothing, so a reload will lose your work." });
  }
}

export function erase() {
  change({ ...EMPTY, inspected: null, problem: "" });
  for (const key of unsaved) report(key, null);
  if (database && isOwner()) write("all", (store) => store.clear());
}

function open(id) {
  own(id);
  const opening = indexedDB.open(id === FIRST ? DATABASE : `${DATABASE}:${id}`);
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
  database = resultOf(opening);
}

// If another tab has opened this conversation, this tab continues in a copy of it.
function save(now, before) {
  const displaced = !isOwner();
  try {
    if (displaced) open(randomId());
    saveChanges(now, displaced ? EMPTY : before);
  } catch (error) {
    if (!unsaved.has("note")) report("note", error);
  }
}

function saveChanges(now, before) {
  const fields = Object.keys(BLANK).filter((name) => now[name] !== before[name]);
  const turns = now.turns.filter((turn, index) => turn !== before.turns[index]);
  for (const name of fields) {
    // A full store refuses to write even an empty value, but still deletes a record.
    const blank = now[name] === BLANK[name] || now[name]?.length === 0;
    write(name, (store) => (blank ? store.delete(name) : store.put(now[name], name)));
  }
  for (const turn of turns) write(turn.id, (store) => store.put(turn, turn.id));
  if (fields.length || turns.length || now.turns.length < before.turns.length) noteUse(titleOf(now));
}

async function write(key, operation) {
  try {
    const transaction = (await database).transaction(STORE, "readwrite");
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
      operation(transaction.objectStore(STORE));
      transaction.commit(); // Commit at once, as the page may be about to close.
    });
    report(key, null);
  } catch (error) {
    report(key, error ?? new Error("aborted"));
  }
}

function report(key, error) {
  if (error) {
    unsaved.add(key);
    const fault = error.name === "QuotaExceededError" ? "is full" : "has failed";
    const advice = "Save the pictures that you want, then start afresh.";
    change({ unsaved: `The browser's storage ${fault}, so a reload will lose your latest work. ${advice}` });
  } else if (unsaved.delete(key) && !unsaved.size) {
    change({ unsaved: "" });
  }
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
