// Events change the state in state/state.js. The views show every change, and state/storage.js saves it.

import { find } from "./dom.js";
import { watchServer } from "./server/connection.js";
import { cancel } from "./server/request.js";
import { followTabs, runningOf } from "./state/following.js";
import { onChange, state } from "./state/state.js";
import { restore } from "./state/storage.js";
import { showBrush } from "./views/brush.js";
import { showComposer } from "./views/composer.js";
import { showHeader } from "./views/header.js";
import { showInspector } from "./views/inspector.js";
import { showThread } from "./views/thread.js";

function show() {
  showHeader();
  showComposer();
  showBrush();
  showThread();
  showInspector();
}

document.onkeydown = ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing || find("dialog[open]")) return;
  state.turns.filter(runningOf).forEach(({ id }) => cancel(id));
};

// A control acts once on a double click. The page may have changed after the first click, so the second one would
// hit whatever has moved under the pointer. Undo stays in its place, and is pressed in quick succession.
const CONTROLS = "button:not(#undo), a, summary, .switch, .toggle";
let beganOnControl = false;
function ignoreRepeatedClick(event) {
  if (event.detail === 1) beganOnControl = Boolean(event.target.closest(CONTROLS));
  if (event.detail < 2 || !beganOnControl) return;
  event.preventDefault();
  event.stopPropagation();
}
for (const type of ["mousedown", "click"]) document.addEventListener(type, ignoreRepeatedClick, true);

await restore();
onChange(show);
show();
followTabs();
watchServer();
