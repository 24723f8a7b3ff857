// Shows the server's status, the form for the API key, and the conversations that the browser has stored.

import { count, element, find, redraw, say } from "../dom.js";
import { connect } from "../server/connection.js";
import { state } from "../state/state.js";
import { erase } from "../state/storage.js";
import { titleOf } from "../state/tabs.js";

const STATUSES = {
  connecting: "Connecting",
  starting: "Starting",
  restarting: "Restarting",
  draining: "Shutting down",
  locked: "Needs an API key",
  forbidden: "Refused",
  lost: "No connection",
};
const NOTICES = {
  starting: "The server is starting.",
  restarting: "A part of the server has failed, and it is restarting.",
  draining: "The server is shutting down. It finishes the requests that it has, and takes no new ones.",
};

export function showHeader() {
  const { connection, model } = state;
  find("#status").dataset.connection = connection;
  say(find("#status"), STATUSES[connection] ?? describe(model));
  say(find("#server-notice"), { ...NOTICES, forbidden: state.refusal }[connection] ?? "");
  say(find("#unsaved"), state.unsaved);
  find("#erase").hidden = false;
  find("#new").hidden = !(state.turns.length || titleOf(state));
  showOthers(state.others);
  showKeyForm(connection === "locked");
  showDemoNotice(model?.demo_notice ?? "");
}

const describe = ({ demo_notice, max_side }) =>
  `${demo_notice ? "Demo model" : "BAGEL"}, up to ${max_side}×${max_side}`;

function showOthers(others) {
  const link = ({ id, title }) => element("a", { href: `#${id}`, dir: "auto" }, title);
  find("#others").hidden = !others.length;
  say(find("#others summary"), `This browser keeps ${count(others.length, "other conversation")}`);
  redraw(find("#others nav"), others.flatMap(({ id, title }) => [id, title]), () => others.map(link));
}

function showKeyForm(shown) {
  const appears = shown && find("#key-form").hidden;
  find("#key-form").hidden = !shown;
  say(find("#key-error"), state.keyProblem || (shown && state.key ? "The server refused that key." : ""));
  if (appears) find("#key").focus();
}

// The flag gets a line of its own, as a browser would break it between its two dashes.
function showDemoNotice(notice) {
  const [words, flag] = notice.split(/(?=--)/);
  find("#demo-notice").hidden = !notice;
  redraw(find("#demo-notice"), [notice], () => [words, element("code", {}, flag ?? "")]);
}

find("#key-form").onsubmit = (event) => {
  event.preventDefault();
  connect(find("#key").value.trim());
  if (state.keyProblem) return find("#key").select();
  find("#key").value = "";
  find("#prompt").focus();
};

find("#erase").onclick = () => {
  if (!confirm("Erase this conversation, with its pictures, settings and draft, from this browser?")) return;
  erase();
  find("#prompt").focus();
};
