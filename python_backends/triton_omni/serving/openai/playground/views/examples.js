// Prompts that suit the loaded model. Those that edit or ask are offered while the composer shows a picture.

const draw = (prompt, think = false) => ({ verb: think ? "Think" : "Draw", prompt, think, modality: "image" });
const edit = (prompt) => ({ verb: "Edit", prompt, think: false, modality: "image", needsPicture: true });
const ask = (prompt) => ({ verb: "Ask", prompt, think: false, modality: "text", needsPicture: true });
const interleave = (prompt) => ({ verb: "Interleave", prompt, think: false, modality: "interleaved" });

const DEMO = [
  edit("make it blue"),
  ask("what shape is this?"),
  draw("a red circle"),
  draw("a triangle the color of grass", true),
  interleave("draw any circle and name its color"),
];

const FULL = [
  edit("Turn it into a watercolour painting"),
  ask("Describe this picture in detail."),
  draw("A lighthouse on a cliff at dusk, 35 mm film"),
  draw("The animal on California's flag, eating breakfast", true),
];

export const examplesFor = (model) => (model.demo_notice ? DEMO : FULL);
