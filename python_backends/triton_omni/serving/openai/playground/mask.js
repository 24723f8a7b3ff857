// Draws a mask's strokes, for the page and for the server.
//
// A mask is { width, height, strokes }, in the upright pixels of its picture. A stroke is { size, path }, with an SVG
// path. Strokes are stored in place of pixels, as they are small, and can be undone after a reload.

import { element, thumbnail } from "./dom.js";

function svg(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// It covers a picture, and is cropped as a thumbnail is.
export function overlay({ width, height, strokes }) {
  const viewBox = `0 0 ${width} ${height}`;
  const node = svg("svg", { class: "strokes", viewBox, preserveAspectRatio: "xMidYMid slice" });
  node.append(...strokes.map(({ size, path }) => svg("path", { d: path, "stroke-width": size })));
  return node;
}

export const maskedThumbnail = (picture, mask) =>
  mask ? element("span", { className: "masked" }, thumbnail(picture), overlay(mask)) : thumbnail(picture);

const files = new WeakMap();

// Returns a PNG's data URL. Its alpha is 0 where the user painted, and 255 elsewhere.
export function maskFile(mask) {
  if (files.has(mask)) return files.get(mask);
  const { width, height, strokes } = mask;
  const context = element("canvas", { width, height }).getContext("2d", { willReadFrequently: true });
  context.lineCap = context.lineJoin = "round";
  for (const { size, path } of strokes) {
    context.lineWidth = size;
    context.stroke(new Path2D(path));
  }
  // A canvas smooths edges, and the server would keep every pixel that is only partly covered.
  const pixels = context.getImageData(0, 0, width, height);
  const { data } = pixels;
  for (let alpha = 3; alpha < data.length; alpha += 4) data[alpha] = data[alpha] < 128 ? 255 : 0;
  context.putImageData(pixels, 0, 0);
  files.set(mask, context.canvas.toDataURL());
  return files.get(mask);
}
