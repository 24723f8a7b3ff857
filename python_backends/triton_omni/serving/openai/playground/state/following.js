// Shows the replies that other tabs are receiving. Such a tab answers each time that it is asked, so it sends nothing
// while it is alone, and its silence means that it has closed.

import { change, onChange, state } from "./state.js";
import { hearTabs, tellTabs } from "./tabs.js";

const PAUSE_MS = 200;
const SILENCE_MS = 3000;

const silences = {};
let pause = null;

const ask = () => tellTabs("ask");

export function followTabs() {
  hearTabs("ask", () => state.running && tellTabs("running", state.running));
  hearTabs("running", (running) => {
    const show = (news) => change({ elsewhere: { ...state.elsewhere, [running.id]: news } });
    show(running);
    clearTimeout(silences[running.id]);
    silences[running.id] = setTimeout(show, SILENCE_MS, null);
    clearTimeout(pause);
    pause = setTimeout(ask, PAUSE_MS);
  });
  // Tabs that have no reason to ask yet learn of a request here.
  onChange(({ running }, before) => running && !before.running && tellTabs("running", running));
  ask();
}

// Returns what has arrived of a turn's reply, if this tab or another is receiving it.
export function runningOf({ id, ending }) {
  if (state.running?.id === id) return state.running;
  return ending ? null : (state.elsewhere[id] ?? null);
}
