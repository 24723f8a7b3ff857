// Runs one request at a time. Streamed updates stay in `state.running`, and only the outcome is stored in the turn.

import { count } from "../dom.js";
import { randomId } from "../random.js";
import { requestOf, resultName, withFileNames } from "../state/conversation.js";
import { change, state } from "../state/state.js";
import { streamChat } from "./api.js";

const GIVE_UP_S = 60;
const PREVIEWS = 3;
// This lets the server reuse the KV of this page's earlier turns, for this page alone.
const CACHE_SCOPE = randomId();

let controller = null;

export const cancel = () => controller?.abort();

export async function run(request) {
  const turn = { id: Math.max(Date.now(), (state.turns.at(-1)?.id ?? 0) + 1), ...request };
  const resultBefore = state.result;
  const running = { id: turn.id, status: "Waiting", thought: "", answer: "" };
  change({ turns: [...state.turns, turn], running, inspected: null, problem: "" });

  const outcome = await stream(turn);
  const ended = { ...turn, thought: state.running.thought, answer: state.running.answer, ...outcome };
  const turns = state.turns.map((other) => (other === turn ? ended : other));
  const userChoseAnother = ![resultBefore, null].includes(state.result);
  const follows = ended.info && turns.includes(ended) && !userChoseAnother;
  change({ turns, running: null, ...(follows && { result: turn.id }) });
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
    const previews = turn.modality === "image" && { previews: PREVIEWS };
    const request = { ...requestOf(turn), ...previews, prompt_cache_key: CACHE_SCOPE };
    for await (const chunk of streamChat(request, controller.signal)) {
      silentS = 0;
      change({ running: { ...state.running, ...newsIn(chunk, state.running) } });
    }
    const { info, url } = state.running;
    return { ending: "Done", info, picture: url && { name: `${resultName(turn)}.png`, url } };
  } catch (thrown) {
    const error = controller.signal.reason ?? thrown;
    if (error.name === "AbortError") return { ending: "Cancelled" };
    const message = error instanceof TypeError ? "The connection to the server failed." : error.message;
    return { ending: "Failed", error: withFileNames(message, turn) };
  } finally {
    clearInterval(watchdog);
  }
}

function newsIn({ choices: [{ delta }], queue, progress, preview, info }, { thought, answer }) {
  const news = info ? { info } : {};
  if (delta.role) news.status = "Queued";
  if (queue) news.status = `Queued behind ${count(queue.position, "picture")}`;
  if (delta.reasoning_content) Object.assign(news, { status: "Thinking", thought: thought + delta.reasoning_content });
  if (typeof delta.content === "string") Object.assign(news, { status: "Answering", answer: answer + delta.content });
  else if (delta.content) news.url = delta.content[0].image_url.url;
  if (preview) news.preview = preview.url;
  if (progress) {
    // The server counts updates. The Steps setting counts points in time, and the first of those is the noise.
    news.status = `Denoising, step ${progress.step + 1} of ${progress.steps + 1}`;
    news.progress = progress.step / progress.steps;
  }
  return news;
}
