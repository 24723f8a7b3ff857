// Events change the state in state.js, and every change is shown by the four views and kept by the store.

import { showComposer } from "./composer.js";
import { watchServer } from "./connection.js";
import { showHeader } from "./header.js";
import { showInspector } from "./inspector.js";
import { cancel } from "./request.js";
import { onChange } from "./state.js";
import { restore } from "./storage.js";
import { showThread } from "./thread.js";

function show() {
  showHeader();
  showComposer();
  showThread();
  showInspector();
}

document.onkeydown = ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing) cancel();
};

await restore();
onChange(show);
show();
watchServer();
