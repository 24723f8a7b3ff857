// All that the page knows. Values are replaced, never altered, so the view and the store compare by identity.
//
// A picture is { name, url }, with `opaque` if this browser cannot display it.
// A turn is a request, { id, prompt, pictures, earlier, modality, settings }, and once that has ended also
// { ending, thought, answer } and either { info, picture } or { error }. It continues the turn `earlier`, if any.

// What survives a reload, beside the turns.
export const BLANK = {
  prompt: "",
  pictures: [], // that the user added
  earlier: null, // the id of the turn that the user chose to continue
  result: null, // the id of the turn that a follow-up uses
  modality: "image",
  think: false,
  settings: {}, // as typed, by the name of the input
  showsSettings: false,
  language: "curl",
};

export let state = {
  ...BLANK,
  turns: [],
  inspected: null, // a turn's id; by default the last turn
  running: null, // { id, status, thought, answer, progress, preview, url, info }
  dropping: false, // a file is being dragged over the page
  problem: "", // with what was put into the composer
  unsaved: "", // why the store lacks something
  others: [], // this browser's other conversations, as { id, title }

  key: "",
  keyProblem: "",
  connection: "connecting", // or ready, starting, locked, forbidden, lost
  refusal: "", // the server's words, if forbidden
  model: null, // its card, as last seen
  adapters: [],
};

const listeners = [];

export function change(changes) {
  const before = state;
  state = { ...before, ...changes };
  for (const listener of listeners) listener(state, before);
}

export const onChange = (listener) => listeners.push(listener);

// A full store may have kept a turn's id as `result` or `earlier`, but not its reply.
export const finishedTurn = (id) => state.turns.find((turn) => turn.id === id && turn.info);

export const inspectedTurn = () => state.turns.find(({ id }) => id === state.inspected) ?? state.turns.at(-1);

export const canSend = () => state.connection === "ready" && !state.running;
