// Adds pictures to the next request. A file is judged by its bytes and the server's limits, not by its name.

import { count } from "../dom.js";
import { change, state } from "../state/state.js";

// A file that the browser cannot display is damaged, unless its format is one that some browsers lack.
const FORMATS = [
  { type: "image/png", start: /^\x89PNG/ },
  { type: "image/jpeg", start: /^\xff\xd8\xff/ },
  { type: "image/webp", start: /^RIFF.{4}WEBP/s },
  { type: "image/gif", start: /^GIF8[79]a/ },
  { type: "image/bmp", start: /^BM/ },
  { type: "image/tiff", start: /^(II[*+]\0|MM\0[*+])/, mayBeOpaque: true },
  { type: "image/avif", start: /^.{4}ftypavi[fs]/s, mayBeOpaque: true },
  { type: "image/heic", start: /^.{4}ftyp(he[iv][cxms]|m[is]f1)/s, mayBeOpaque: true },
];

export async function addFiles(files) {
  const problems = [];
  for (const file of files) {
    try {
      attach(await readPicture(file));
    } catch (error) {
      problems.push(`${file.name} ${error instanceof DOMException ? "cannot be read. Add it again" : error.message}.`);
    }
  }
  change({ problem: problems.join(" ") });
}

function attach(picture) {
  const most = state.model?.max_images;
  if (state.pictures.length >= most) {
    throw new Error(`is one too many: a request takes ${count(most, "picture")}. Remove one with × first`);
  }
  change({ pictures: [...state.pictures, picture] });
}

async function readPicture(file) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer()));
  const format = FORMATS.find((format) => format.start.test(start));
  if (!format) throw new Error("is not a PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF or HEIC picture. Add one of those");
  checkLimit(file.size, state.model?.max_image_bytes, "byte");

  const url = await asDataUrl(file.slice(0, file.size, format.type));
  const image = await header(url);
  if (image) checkLimit(image.naturalWidth * image.naturalHeight, state.model?.max_image_pixels, "pixel");
  // Only the server can tell a JPEG that lacks just its end marker from one that is cut short.
  const displays = image !== null && (format.type === "image/jpeg" || (await decodesWhole(file)));
  if (!displays && !format.mayBeOpaque) throw new Error("is damaged. Add another copy");
  return { name: file.name, url, opaque: !displays };
}

// The limit is undefined until the server has stated it. The file then passes here, and the server checks it.
function checkLimit(amount, limit, unit) {
  if (amount > limit) {
    throw new Error(`has ${count(amount, unit)}, and the server takes ${count(limit, unit)}. Add a smaller copy`);
  }
}

function asDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

export function header(src) {
  return new Promise((resolve) => {
    const image = Object.assign(new Image(), { src, onload: () => resolve(image), onerror: () => resolve(null) });
  });
}

// An <img> cannot tell this, as it shows whatever there is of a truncated file.
async function decodesWhole(file) {
  const bitmap = await createImageBitmap(file).catch(() => null);
  bitmap?.close();
  return bitmap !== null;
}
