// The list of turns. Its end stays in view, unless the reader has scrolled away from it.

import { find } from "../dom.js";
import { findTurn, state } from "../state/state.js";
import { newTurnNode, showTurn } from "./turn.js";

const NEAR_END_PX = 8;

const thread = find("#thread");
const list = find("#turns");
const nodes = new Map(); // by the turn's id
let followsEnd = true;
let lastTop = 0;
let lastWidth = 0;

export function showThread() {
  const { turns } = state;
  find("#welcome").hidden = turns.length > 0;
  const hadFocus = list.contains(document.activeElement);
  for (const [id, node] of nodes) if (!findTurn(id) && nodes.delete(id)) node.remove();
  turns.forEach((turn, index) => {
    if (!nodes.has(turn.id)) {
      // Another tab's turn may belong before this tab's last one, and does not move the reader.
      nodes.set(turn.id, list.insertBefore(newTurnNode(turn), list.children[index] ?? null));
      followsEnd ||= turn.id === state.running?.id || nodes.size === 1;
    }
    showTurn(nodes.get(turn.id), turn);
  });
  if (hadFocus && !list.contains(document.activeElement)) find("#prompt").focus();
}

// New content also moves the end out of view, so only scrolling up stops the automatic scrolling.
thread.onscroll = () => {
  if (thread.clientWidth !== lastWidth) return; // the browser scrolled, as a new width moved the content
  const { scrollTop, scrollHeight, clientHeight } = thread;
  followsEnd = scrollHeight - scrollTop - clientHeight < NEAR_END_PX || (followsEnd && scrollTop >= lastTop);
  lastTop = scrollTop;
};

const sizes = new ResizeObserver(() => {
  lastWidth = thread.clientWidth;
  if (!followsEnd || !state.turns.length) return;
  thread.scrollTop = thread.scrollHeight;
  lastTop = thread.scrollTop;
});
sizes.observe(thread);
sizes.observe(list);
