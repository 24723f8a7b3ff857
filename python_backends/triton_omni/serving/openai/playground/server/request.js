// Runs one request at a time. Streamed updates stay in `state.running`. The turn gets the reply so far before and
// after each picture, so that a reload loses no finished part, and at the end.

import { count } from "../dom.js";
import { randomId, randomWord } from "../random.js";
import { isText, requestOf, resultName } from "../state/conversation.js";
import { change, findTurn, finishedTurn, onChange, state } from "../state/state.js";
import { hearTabs, tellTabs } from "../state/tabs.js";
import { streamChat } from "./api.js";
import { explain } from "./failures.js";

const GIVE_UP_S = 60;
const PREVIEWS = 3;
// This lets the server reuse the KV of this page's earlier turns, for this page alone.
const CACHE_SCOPE = randomId();

let controller = null;

export function cancel(id) {
  if (id === state.running?.id) controller.abort();
  else tellTabs("cancel", id);
}

hearTabs("cancel", (id) => id === state.running?.id && cancel(id));
// Any tab may erase the conversation.
onChange(({ running }) => running && !findTurn(running.id) && cancel(running.id));

export async function run(request) {
  // Ids give the turns their order. The step is random, so that two tabs that send at once choose different ones.
  const id = (state.turns.at(-1)?.id ?? 0) + 1 + randomWord();
  const turn = { id, ...request, thought: "", parts: [] };
  const chosen = () => state.result && `${state.result} ${state.resultPart}`;
  const [chosenBefore, maskBefore] = [chosen(), state.mask];
  const running = { id, status: "Waiting", thought: "", parts: turn.modality === "image" ? [{}] : [] };
  change({ turns: [...state.turns, turn], running, inspected: null, problem: "" });

  const outcome = await stream(turn);
  change({ turns: withReply(turn, outcome), running: null });
  const userChoseAnother = ![chosenBefore, null].includes(chosen());
  // The new result would replace the picture that the user has painted on meanwhile.
  const userPainted = ![maskBefore, null].includes(state.mask) && !state.pictures.length;
  if (finishedTurn(id) && !userChoseAnother && !userPainted) change({ result: id, resultPart: null });
}

function withReply(turn, outcome) {
  const { thought, parts } = state.running;
  const replied = { ...turn, thought, parts: parts.filter((part) => isText(part) || part?.name), ...outcome };
  return state.turns.map((other) => (other.id === turn.id ? replied : other));
}

async function stream(turn) {
  controller = new AbortController();
  // A request may wait long in the queue, so silence counts only while the poll also fails.
  let silentS = 0;
  const watchdog = setInterval(() => {
    silentS = state.connection === "lost" ? silentS + 1 : 0;
    if (silentS >= GIVE_UP_S) controller.abort(new Error(`The server has not answered for ${GIVE_UP_S} seconds.`));
  }, 1000);
  try {
    const previews = turn.modality !== "text" && { previews: PREVIEWS };
    const request = { ...requestOf(turn), ...previews, prompt_cache_key: CACHE_SCOPE };
    for await (const chunk of streamChat(request, controller.signal)) {
      silentS = 0;
      const beginsPicture = (chunk.queue || chunk.progress) && !state.running.progress;
      change({ running: { ...state.running, ...newsIn(chunk, state.running, turn) } });
      if (beginsPicture || chunk.modality === "image") change({ turns: withReply(turn) });
    }
    return { ending: "Done", info: state.running.info };
  } catch (thrown) {
    const error = controller.signal.reason ?? thrown;
    if (error.name === "AbortError") return { ending: "Cancelled" };
    return { ending: "Failed", error: explain(error, turn), cause: error.code ? error.message : "" };
  } finally {
    clearInterval(watchdog);
  }
}

// Parts are kept at the server's indices, which skip an empty text. Only an interleaved answer has several.
function newsIn({ choices: [{ delta }], modality, part, queue, progress, preview, info }, running, turn) {
  const { thought, parts } = running;
  const interleaved = turn.modality === "interleaved";
  const index = interleaved ? part : 0;
  const withPart = (content) => Object.assign([...parts], { [index]: content });
  if (info) return { info };
  if (queue) return { status: `Queued behind ${count(queue.position, "picture")}` };
  if (preview) return { parts: withPart({ url: preview.url }) };
  if (progress) {
    // The server counts updates. The Steps setting counts points in time, and the first of those is the noise.
    const status = `Denoising, step ${progress.step + 1} of ${progress.steps + 1}`;
    return { status, progress: progress.step / progress.steps, parts: withPart(parts[index] ?? {}) };
  }
  if (modality === "image") {
    const [{ image_url: { url } }] = delta.images ?? delta.content;
    const name = `${resultName(turn)}${interleaved ? `-${(index + 1) / 2}` : ""}.png`;
    return { status: "Answering", progress: 0, parts: withPart({ name, url }) };
  }
  const news = delta.role ? { status: "Queued" } : {};
  if (delta.reasoning_content) Object.assign(news, { status: "Thinking", thought: thought + delta.reasoning_content });
  if (!delta.content) return news;
  return { ...news, status: "Answering", parts: withPart((parts[index] ?? "") + delta.content) };
}
