// Keeps the user's work in IndexedDB, as pictures would not fit localStorage. The API key stays in this tab alone.
// Each conversation is a database. Each turn and each field is a record, so that a keystroke rewrites no picture,
// and no tab overwrites another's turn. A tab tells the others which record it has written, and they read it again.

import { BLANK, change, onChange, state } from "./state.js";
import { FIRST, hearTabs, joinConversation, noteUse, tellTabs, titleOf } from "./tabs.js";

const DATABASE = "triton-omni-playground";
const STORE = "work";
const ALL = "all"; // stands for every record's key

let database = null; // a promise
const unsaved = new Set(); // the keys of the records that could not be written
const reads = new Set(); // for each read under way, the keys that this tab has written since it began

export async function restore() {
  try {
    change({ key: sessionStorage.getItem("api-key") ?? "" });
    onChange(({ key }, before) => key === before.key || sessionStorage.setItem("api-key", key));

    const id = joinConversation();
    const opening = indexedDB.open(id === FIRST ? DATABASE : `${DATABASE}:${id}`);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    database = resultOf(opening);
    hearTabs("written", load);
    await load(ALL);
    note();
    onChange(save);
    // A page hears nothing while the browser keeps it for the Back button.
    window.onpageshow = ({ persisted }) => persisted && load(ALL);
  } catch {
    database = null;
    change({ unsaved: "This browser lets the page store nothing, so a reload will lose your work." });
  }
}

export function erase() {
  change({ ...BLANK, turns: [], inspected: null, problem: "" });
  for (const key of unsaved) report(key, null);
  if (database) write(ALL, (store) => store.clear());
}

// Reads one record, or all of them, into the state. This tab's newer and unsaved values stay.
async function load(wanted) {
  const newer = new Set(unsaved);
  reads.add(newer);
  const store = (await database).transaction(STORE).objectStore(STORE);
  const range = wanted === ALL ? null : wanted;
  const [keys, values] = await Promise.all([store.getAllKeys(range), store.getAll(range)].map(resultOf));
  reads.delete(newer);
  if (newer.has(ALL)) return;

  const isRead = (key) => [ALL, key].includes(wanted) && !newer.has(key);
  const fields = Object.keys(BLANK).filter(isRead);
  const stored = values.filter((_, index) => typeof keys[index] === "number" && isRead(keys[index])).map(withParts);
  const turns = [...state.turns.filter(({ id }) => !isRead(id)), ...stored].sort((one, other) => one.id - other.id);
  const read = Object.fromEntries(fields.map((name) => [name, values[keys.indexOf(name)] ?? BLANK[name]]));
  change({ ...read, turns, loads: state.loads + 1 });
}

// An earlier release stored a reply as `answer` or `picture`.
const withParts = ({ answer, picture, ...turn }) => ({ parts: [answer, picture].filter(Boolean), ...turn });

function save(now, before) {
  if (now.loads !== before.loads) return;
  const fields = Object.keys(BLANK).filter((name) => now[name] !== before[name]);
  const turns = now.turns === before.turns ? [] : now.turns.filter((turn) => !before.turns.includes(turn));
  for (const name of fields) {
    // A full store refuses to write even an empty value, but still deletes a record.
    const blank = now[name] === BLANK[name] || now[name]?.length === 0;
    write(name, (store) => (blank ? store.delete(name) : store.put(now[name], name)));
  }
  for (const turn of turns) write(turn.id, (store) => store.put(turn, turn.id));
  if (fields.length || turns.length || now.turns.length < before.turns.length) note();
}

function note() {
  try {
    noteUse(titleOf(state));
  } catch (error) {
    if (!unsaved.has("note")) report("note", error);
  }
}

async function write(key, operation) {
  for (const newer of reads) newer.add(key);
  try {
    const transaction = (await database).transaction(STORE, "readwrite");
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
      operation(transaction.objectStore(STORE));
      transaction.commit(); // Commit at once, as the page may be about to close.
    });
    report(key, null);
    tellTabs("written", key);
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
