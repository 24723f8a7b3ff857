// Keeps the user's work in IndexedDB, as pictures would not fit localStorage, and the key in this tab alone.
// Each turn and each field is a record, so that a keystroke rewrites no picture and tabs keep each other's turns.

import { BLANK, change, onChange } from "./state.js";

const STORE = "work";

let database = null;
const unsaved = new Set(); // the keys of records

export async function restore() {
  try {
    change({ key: sessionStorage.getItem("api-key") ?? "" });
    onChange(({ key }, before) => key === before.key || sessionStorage.setItem("api-key", key));

    const opening = indexedDB.open("triton-omni-playground");
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    database = await resultOf(opening);
    const store = database.transaction(STORE).objectStore(STORE);
    const [keys, values] = await Promise.all([store.getAllKeys(), store.getAll()].map(resultOf));
    const fields = keys.map((key, index) => [key, values[index]]).filter(([key]) => key in BLANK);
    change({ ...Object.fromEntries(fields), turns: values.filter((_, index) => typeof keys[index] === "number") });
    onChange(saveChanges);
  } catch {
    change({ unsaved: "This browser lets the page store nothing, so a reload will lose your work." });
  }
}

export function erase() {
  change({ ...BLANK, turns: [], inspected: null, problem: "" });
  for (const key of unsaved) report(key, null);
  if (database) write("all", (store) => store.clear());
}

function saveChanges(now, before) {
  const fields = Object.keys(BLANK).filter((name) => now[name] !== before[name]);
  const turns = now.turns.filter((turn, index) => turn !== before.turns[index]);
  for (const name of fields) {
    // A full store refuses even an empty value, but lets a record go.
    const blank = now[name] === BLANK[name] || now[name]?.length === 0;
    write(name, (store) => (blank ? store.delete(name) : store.put(now[name], name)));
  }
  for (const turn of turns) write(turn.id, (store) => store.put(turn, turn.id));
}

async function write(key, operation) {
  try {
    await new Promise((resolve, reject) => {
      const transaction = database.transaction(STORE, "readwrite");
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
      operation(transaction.objectStore(STORE));
      transaction.commit(); // now, as the page may be about to go
    });
    report(key, null);
  } catch (error) {
    report(key, error?.name === "QuotaExceededError" ? "is full" : "has failed");
  }
}

function report(key, fault) {
  if (fault) {
    unsaved.add(key);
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
