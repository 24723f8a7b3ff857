// Writes a request as a curl command or a Python program. Both read the API key from the environment.

const KEY_VARIABLE = "TRITON_OMNI_API_KEY";

// JSON's escapes mean the same in Python. Characters that steer a terminal or reorder text are escaped too.
const quoted = (text) =>
  JSON.stringify(text).replace(
    /[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

function literal(value, language, indent = "") {
  if (typeof value === "string") return quoted(value);
  if (typeof value === "boolean" && language === "python") return value ? "True" : "False";
  if (typeof value !== "object") return String(value);
  const inner = indent + (language === "python" ? "    " : "  ");
  const isList = Array.isArray(value);
  const items = Object.entries(value).map(
    ([key, item]) => (isList ? "" : `${quoted(key)}: `) + literal(item, language, inner),
  );
  const [open, close] = isList ? "[]" : "{}";
  const oneLine = open + items.join(", ") + close;
  if (indent && oneLine.length <= 56 && !oneLine.includes("\n")) return oneLine;
  return `${open}\n${inner}${items.join(`,\n${inner}`)}\n${indent}${close}`;
}

// A quoted here-document expands nothing and has no length limit, and no line of JSON can end it.
export function curl(request, { baseUrl, needsKey, name }) {
  const draws = request.modality !== "text";
  const decoding =
    request.modality === "image"
      ? [`  base64 -d > ${name}.png`]
      : ["  cat -n | while read -r n data; do", `    echo "$data" | base64 -d > ${name}-$n.png`, "  done"];
  // No text in the reply can match, as its quotes are escaped.
  const saving = [`grep -o '"url":"data:[^"]*' \\`, `  ${name}.json | cut -d, -f2 |`, ...decoding];
  return [
    `curl '${baseUrl.replaceAll("'", "%27")}/chat/completions' \\`,
    ...(needsKey ? [`  -H "Authorization: Bearer $${KEY_VARIABLE}" \\`] : []),
    "  -H 'Content-Type: application/json' \\",
    ...(draws ? [`  -o ${name}.json \\`] : []),
    `  -sS --fail-with-body -d @- <<'JSON'${draws ? " &&" : ""}`,
    literal(request, "json"),
    "JSON",
    ...(draws ? saving : []),
    "",
  ].join("\n");
}

export function python(request, { baseUrl, needsKey, name }) {
  const { model, messages, ...extra } = request;
  const draws = request.modality !== "text";
  const fields = Object.entries({ model, messages, extra_body: extra });
  const reading = {
    text: ["print(message.content)"],
    image: [
      'data = message.content[0]["image_url"]["url"].partition(",")[2]',
      `Path("${name}.png").write_bytes(base64.b64decode(data))`,
    ],
    interleaved: [
      "pictures = 0",
      "for part in message.content:",
      '    if part["type"] == "text":',
      '        print(part["text"])',
      "    else:",
      "        pictures += 1",
      '        data = part["image_url"]["url"].partition(",")[2]',
      `        Path(f"${name}-{pictures}.png").write_bytes(base64.b64decode(data))`,
    ],
  };
  return [
    ...(draws ? ["import base64"] : []),
    ...(needsKey ? ["import os"] : []),
    ...(draws ? ["from pathlib import Path"] : []),
    "from openai import OpenAI",
    "",
    "client = OpenAI(",
    `    base_url=${quoted(baseUrl)},`,
    `    api_key=${needsKey ? `os.environ["${KEY_VARIABLE}"]` : '"unused"'},`,
    ")",
    "message = client.chat.completions.create(",
    ...fields.map(([field, value]) => `    ${field}=${literal(value, "python", "    ")},`),
    ").choices[0].message",
    ...reading[request.modality],
    "",
  ].join("\n");
}

export const withShortPictures = (request) =>
  JSON.parse(JSON.stringify(request), (key, value) =>
    key === "url" || key === "mask" ? `${value.slice(0, 14)}…` : value,
  );
