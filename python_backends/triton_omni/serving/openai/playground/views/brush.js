// The dialog in which the user paints the mask of the next edit, and the button that opens it.

import { button, find, redraw } from "../dom.js";
import { overlay } from "../mask.js";
import { draftMask, editedPicture, nextContext } from "../state/conversation.js";
import { change, state } from "../state/state.js";
import { header } from "./files.js";

const DOUBLE_CLICK = { ms: 500, px: 8 };
const EXIF_ORIENTATION = /\x12\x01\x03\0\x01\0\0\0([\x01-\x08])|\x01\x12\0\x03\0\0\0\x01\0([\x01-\x08])/;
const XMP_ORIENTATION = /tiff:Orientation(?:="|>)([1-8])/;

const dialog = find("#brush");
const surface = find("#surface");
const size = find("#brush-size");

let opening = null; // the click that opened the dialog
let stroke = null; // the one that is being painted, with its `pointerId`

export const brushButton = Object.assign(button(open, "Brush"), { id: "open-brush", title: "Paint what may change" });

async function open(click) {
  const { name, url } = editedPicture(nextContext());
  const image = await header(url);
  if (!image || mayShowTurned(url)) {
    change({ problem: `This browser cannot show ${name} as the server reads it. To paint on it, add it as a PNG.` });
    return;
  }
  const { naturalWidth: width, naturalHeight: height } = image;
  opening = click;
  surface.style.setProperty("--shape", width / height);
  surface.firstElementChild.replaceWith(Object.assign(image, { alt: name }));
  change({ mask: { source: url, width, height, strokes: draftMask()?.strokes ?? [] }, problem: "" });
  dialog.showModal();
  showBrush();
}

// The server honours every orientation in a file's metadata. Browsers ignore XMP's, and some ignore a WebP's EXIF.
function mayShowTurned(url) {
  const file = atob(url.slice(url.indexOf(",") + 1));
  const exif = file.match(EXIF_ORIENTATION)?.slice(1).join("").charCodeAt(0);
  return exif ? exif > 1 && url.startsWith("data:image/webp") : file.match(XMP_ORIENTATION)?.[1] > 1;
}

export function showBrush() {
  if (!dialog.open) return;
  const mask = draftMask();
  if (!mask) return dialog.close(); // A paste or another tab has replaced the picture.
  const strokes = stroke ? [...mask.strokes, stroke] : mask.strokes;
  redraw(find("#painted"), [mask, stroke], () => [overlay({ ...mask, strokes })]);
  find("#undo").ariaDisabled = find("#clear").ariaDisabled = !mask.strokes.length;
}

const setStrokes = (strokes) => change({ mask: { ...state.mask, strokes } });

// The size is in hundredths of the picture's longer side.
const diameter = ({ width, height }) => Math.max((size.value * Math.max(width, height)) / 100, 2);

function pointOf({ clientX, clientY }) {
  const { left, top, width } = surface.getBoundingClientRect();
  return [clientX - left, clientY - top].map((offset) => ((offset * state.mask.width) / width).toFixed(1)).join(" ");
}

function showTip(x, y) {
  const { left, top, width } = surface.getBoundingClientRect();
  const across = (diameter(state.mask) * width) / state.mask.width;
  Object.assign(find("#tip").style, { left: `${x - left}px`, top: `${y - top}px`, width: `${across}px` });
}

const repeatsOpening = ({ timeStamp, x, y }) =>
  timeStamp - opening.timeStamp < DOUBLE_CLICK.ms && Math.hypot(x - opening.x, y - opening.y) < DOUBLE_CLICK.px;

surface.onpointerdown = (event) => {
  if (stroke || event.button !== 0 || repeatsOpening(event)) return;
  surface.setPointerCapture(event.pointerId);
  // A canvas draws nothing for a path without length, so a tap gets a short one.
  stroke = { pointerId: event.pointerId, size: diameter(state.mask), path: `M${pointOf(event)}h.01` };
  showBrush();
};
surface.onpointermove = (event) => {
  showTip(event.x, event.y);
  if (event.pointerId !== stroke?.pointerId) return;
  stroke = { ...stroke, path: `${stroke.path}L${pointOf(event)}` };
  showBrush();
};
surface.onpointerup = surface.onpointercancel = (event) => {
  if (event.pointerId !== stroke?.pointerId) return;
  const { pointerId, ...finished } = stroke;
  stroke = null;
  setStrokes([...state.mask.strokes, finished]);
};
size.oninput = () => {
  const { left, top, width, height } = surface.getBoundingClientRect();
  showTip(left + width / 2, top + height / 2);
};

find("#undo").onclick = () => setStrokes(state.mask.strokes.slice(0, -1));
find("#clear").onclick = () => setStrokes([]);
find("#close-brush").onclick = () => dialog.close();
dialog.onclose = () => {
  stroke = null;
  if (state.mask?.strokes.length === 0) change({ mask: null });
  find("#prompt").focus();
};
