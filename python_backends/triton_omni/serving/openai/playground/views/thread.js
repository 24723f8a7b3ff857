// The list of turns. Its end stays in view, unless the reader has scrolled away from it.

import { find, redraw } from "../dom.js";
import { state } from "../state/state.js";
import { newTurnNode, showTurn } from "./turn.js";

const NEAR_END_PX = 8;

const thread = find("#thread");
const list = find("#turns");
let followsEnd = true;
let lastTop = 0;

export function showThread() {
  const { turns } = state;
  find("#welcome").hidden = turns.length > 0;
  const hadFocus = list.contains(document.activeElement);
  // Turns are only ever appended, or erased all at once.
  redraw(list, [turns[0]?.id], () => []);
  for (const turn of turns.slice(list.children.length)) {
    list.append(newTurnNode(turn));
    followsEnd = true;
  }
  turns.forEach((turn, index) => showTurn(list.children[index], turn));
  if (hadFocus && !list.contains(document.activeElement)) find("#prompt").focus();
}

// New content also moves the end out of view, so only scrolling up stops the automatic scrolling.
thread.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = thread;
  followsEnd = scrollHeight - scrollTop - clientHeight < NEAR_END_PX || (followsEnd && scrollTop >= lastTop);
  lastTop = scrollTop;
};

const sizes = new ResizeObserver(() => {
  if (!followsEnd || !state.turns.length) return;
  thread.scrollTop = thread.scrollHeight;
  lastTop = thread.scrollTop;
});
sizes.observe(thread);
sizes.observe(list);
