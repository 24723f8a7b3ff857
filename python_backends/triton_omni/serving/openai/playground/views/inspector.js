// Shows one request's spans, its timings, and the code that sends it again.

import { count, duration, element, find, redraw, say } from "../dom.js";
import { BASE_URL } from "../server/api.js";
import { requestOf, resultName } from "../state/conversation.js";
import { change, inspectedTurn, state } from "../state/state.js";
import { curl, python, withShortPictures } from "./snippets.js";

const KINDS = { text: "Text", vae: "Image (VAE)", vit: "Image (ViT)", thought: "Thought" };
const STAGES = { ar: "AR", dit: "DiT" };
const PHASES = {
  read: ["Read input"],
  queue: ["Queue"],
  prefill: ["Prefill"],
  decode: ["Decode", "ar"],
  transfer: ["KV transfer"],
  denoise: ["Denoise", "dit"],
  preview: ["Previews", "dit"],
  vae: ["VAE", "dit"],
};

export function showInspector() {
  const turn = inspectedTurn();
  const info = turn?.info;
  redraw(find("#spans"), [info], () => (info ? chain(info, null) : []));
  say(find("#span-summary"), info ? summary(info.spans) : "");
  redraw(find("#timings"), [info], () => (info ? timings(info.timings_ms) : []));
  say(find("#time-summary"), info ? `${duration(info.timings_ms.total)} in all` : "");
  const rounds = turn?.modality === "interleaved" && info ? info.rounds : [];
  redraw(find("#rounds"), [info], () => rounds.map((each, index) => round(each, index, info.parts)));
  redraw(find("#code"), [turn, state.language, state.key], () => (turn ? [code(turn, withShortPictures)] : []));
  find(`[name=language][value=${state.language}]`).checked = true;
  find("#copy").disabled = !turn;
}

function summary(spans) {
  const computed = spans.reduce((sum, span) => sum + span.tokens, 0);
  const saved = spans.reduce((sum, span) => sum + span.tokens * (span.branches.length - 1), 0);
  return count(computed, "token") + (saved ? `, ${saved.toLocaleString("en")} saved by sharing` : "");
}

// Only a fork is indented, so that a long conversation stays narrow.
function chain(info, start) {
  const rows = [];
  for (let index = start; ; ) {
    const children = [...info.spans.keys()].filter((child) => info.spans[child].parent === index);
    rows.push(row(info, index));
    if (children.length !== 1) {
      const forks = children.map((child) => element("li", {}, ...chain(info, child)));
      return forks.length ? [...rows, element("ul", {}, ...forks)] : rows;
    }
    index = children[0];
  }
}

function row(info, index) {
  const span = info.spans[index];
  const tags = (span?.branches ?? Object.keys(info.branches)).map((name) => element("code", {}, name));
  const node = element("div", { className: "span" }, element("b", {}, span ? KINDS[span.kind] : "Start"));
  if (span) {
    node.dataset.stage = span.stage;
    node.append(
      element("span", { className: "stage", title: "The stage that computed it" }, STAGES[span.stage]),
      element("span", { className: "size" }, count(span.tokens, "token")),
    );
  }
  node.append(element("span", { className: "branches" }, ...tags));
  return node;
}

// The rows add up to the total. Phases can overlap and some time is in none, and only the balance is known.
function timings(milliseconds) {
  const rows = Object.entries(PHASES)
    .filter(([phase]) => milliseconds[phase] > 0)
    .map(([phase, [label, stage]]) => ({ label, stage, ms: milliseconds[phase] }));
  const rest = rows.reduce((left, { ms }) => left - ms, milliseconds.total);
  const longest = Math.max(...Object.values(milliseconds));
  return [...rows, { label: rest < 0 ? "Overlap" : "Other", ms: rest }].flatMap(({ label, stage, ms }) => {
    const fill = element("div");
    fill.style.width = `${Math.min((100 * Math.abs(ms)) / longest, 100)}%`;
    if (stage) fill.dataset.stage = stage;
    return [
      element("span", {}, label),
      element("div", { className: "bar" }, fill),
      element("span", { className: "time" }, (ms < 0 ? "−" : "") + duration(Math.abs(ms))),
    ];
  });
}

function round({ parts, timings_ms, branches }, index, kinds) {
  const made = parts.map((part) => (kinds[part] === "image" ? "picture" : "text")).join(" and ");
  const sizes = Object.entries(branches).map(([name, { tokens }]) =>
    element("span", {}, element("code", {}, name), ` ${count(tokens, "token")}`),
  );
  const total = element("span", { className: "time" }, duration(timings_ms.total));
  return element(
    "details",
    {},
    element("summary", {}, `Round ${index + 1}: ${made}`, total),
    element("div", { className: "timings" }, ...timings(timings_ms)),
    element("p", { className: "branches" }, ...sizes),
  );
}

function code(turn, adapt = (request) => request) {
  const request = adapt({ ...requestOf(turn), ...(turn.info && { seed: turn.info.seed }) });
  const write = state.language === "curl" ? curl : python;
  return write(request, { baseUrl: BASE_URL, needsKey: state.key !== "", name: resultName(turn) });
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page from another machine over plain HTTP has no clipboard API.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    return document.execCommand("copy");
  }
}

find("#languages").oninput = ({ target }) => change({ language: target.value });

find("#copy").onclick = async ({ target }) => {
  target.textContent = (await copy(code(inspectedTurn()))) ? "Copied" : "Not copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
};
