// Polls the server's list of models, as nothing else shows that the server has stopped or hangs.

import { change, state } from "../state/state.js";
import { listModels } from "./api.js";
import { forbidden } from "./failures.js";

const PAUSE_MS = 2000;
const TIMEOUT_MS = 4000;
const BY_STATUS = { 401: "locked", 403: "forbidden" };

let pause = null;

export async function watchServer() {
  const { key } = state;
  const found = await ask();
  if (key !== state.key) return; // The key has changed, and `connect` has started another poll.
  change(found);
  clearTimeout(pause);
  pause = setTimeout(watchServer, PAUSE_MS);
}

export function connect(key) {
  if (/^[!-~]+$/.test(key)) {
    change({ key, keyProblem: "", connection: "connecting" });
    watchServer();
  } else {
    change({ keyProblem: "A key has only ASCII letters, digits and punctuation, and no spaces." });
  }
}

async function ask() {
  try {
    const cards = await listModels(AbortSignal.timeout(TIMEOUT_MS));
    const adapters = cards.filter((card) => card.parent).map((card) => card.id);
    return { connection: "ready", model: cards.find((card) => !card.parent), adapters };
  } catch (error) {
    return { connection: error.state ?? BY_STATUS[error.status] ?? "lost", refusal: forbidden(error) };
  }
}
