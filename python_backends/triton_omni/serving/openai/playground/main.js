// Events change the state in state/state.js. The four views show every change, and state/storage.js saves it.

import { watchServer } from "./server/connection.js";
import { cancel } from "./server/request.js";
import { onChange } from "./state/state.js";
import { restore } from "./state/storage.js";
import { showComposer } from "./views/composer.js";
import { showHeader } from "./views/header.js";
import { showInspector } from "./views/inspector.js";
import { showThread } from "./views/thread.js";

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
