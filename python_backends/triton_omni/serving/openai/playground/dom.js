// Elements are built from nodes and strings, never from markup, so text stays text.

export const find = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (onclick, ...children) => element("button", { type: "button", onclick }, ...children);

export function say(node, text) {
  if (node.textContent !== text) node.textContent = text; // or a selection would end, and an alert be read again
  node.hidden = !text;
}

const drawnFrom = new WeakMap();

// Replaces a node's children only if one of `inputs` has changed, so that they keep the focus and their pixels.
export function redraw(node, inputs, children) {
  const before = drawnFrom.get(node);
  if (before?.length === inputs.length && before.every((input, index) => input === inputs[index])) return;
  drawnFrom.set(node, inputs);
  node.replaceChildren(...children());
}

export const thumbnail = ({ name, url, opaque }) =>
  opaque ? element("span", { className: "file" }, name) : element("img", { src: url, alt: name, title: name });

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const duration = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(2)} s`);
