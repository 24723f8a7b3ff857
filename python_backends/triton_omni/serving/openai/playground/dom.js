// Helpers that build elements from nodes and strings. They never parse markup, so text cannot inject any.

export const find = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (onclick, ...children) => element("button", { type: "button", onclick }, ...children);

export function say(node, text) {
  // Setting the same text again would end a selection, and make a screen reader repeat an alert.
  if (node.textContent !== text) node.textContent = text;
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
