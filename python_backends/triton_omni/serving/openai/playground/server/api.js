// Calls this server's OpenAI routes. An error from the server has its `status`, `code`, `param` and `message`.

import { state } from "../state/state.js";

export const BASE_URL = new URL("../../v1", import.meta.url).href;

async function call(route, options) {
  const headers = { ...options.headers, ...(state.key && { Authorization: `Bearer ${state.key}` }) };
  const response = await fetch(`${BASE_URL}/${route}`, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const { status } = response;
  throw Object.assign(new Error(), body?.error ?? { code: "unknown", message: `HTTP status ${status}` }, { status });
}

export const listModels = async (signal) => (await (await call("models", { signal })).json()).data;

export async function* streamChat(request, signal) {
  const response = await call("chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...request, stream: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = read.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw Object.assign(new Error(), chunk.error);
      yield chunk;
    }
  }
  throw new TypeError("The connection ended before the answer did."); // as fetch does if the connection breaks
}
