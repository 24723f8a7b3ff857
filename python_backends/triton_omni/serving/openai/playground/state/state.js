// The page's whole state. Values are replaced, never altered, so the views and the storage compare by identity.
//
// A picture is { name, url }, with `opaque` if this browser cannot display it.
// A turn is a request, { id, prompt, pictures, earlier, modality, settings }, and its reply, { thought, parts }.
// Each part is a text or a picture. A turn that has ended also has `ending`, and then `info` if it is complete, or
// { error, cause } if it failed. It continues the turn `earlier`, if any, and an edit may have a `mask`.

// These fields are stored, as are the turns, and all tabs on a conversation share them.
export const BLANK = {
  prompt: "",
  pictures: [], // the pictures that the user added
  earlier: null, // the id of the turn that the user chose to continue
  result: null, // the id of the turn that a follow-up uses
  resultPart: null, // the index of the picture that the user chose among that turn's parts
  mask: null, // as in mask.js, with the URL of the picture that it was painted on as `source`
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
  running: null, // { id, status, progress, thought, parts, info }; a picture without a name is still being drawn
  elsewhere: {}, // the same for the turns that other tabs run, by id
  dropping: false, // a file is being dragged over the page
  problem: "", // what is wrong with the composer's input
  loads: 0, // counts the changes that came from the storage, which need no saving
  unsaved: "", // why some work could not be saved
  others: [], // this browser's other conversations, as { id, title }

  key: "",
  keyProblem: "",
  connection: "connecting", // or ready, starting, restarting, draining, locked, forbidden, lost
  refusal: "", // what to do, if `connection` is forbidden
  model: null, // the base model's entry in the last list of models
  adapters: [],
};

const listeners = [];

export function change(changes) {
  const before = state;
  state = { ...before, ...changes };
  for (const listener of listeners) listener(state, before);
}

export const onChange = (listener) => listeners.push(listener);

export const findTurn = (id) => state.turns.find((turn) => turn.id === id);

// If the storage was full, it may have kept a turn's id as `result` or `earlier` but lost the turn's reply.
export const finishedTurn = (id) => state.turns.find((turn) => turn.id === id && turn.info);

export const inspectedTurn = () => findTurn(state.inspected) ?? state.turns.at(-1);

export const canSend = () => state.connection === "ready" && !state.running;
