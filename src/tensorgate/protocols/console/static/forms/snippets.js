// A call written out for curl and for Python. Neither ever holds the key.

import { addressOf, key } from "../api.js";
import { h } from "../dom.js";
import { downloadLink } from "./files.js";
import { parseIfJson, stringify } from "./json.js";

const LONGEST_INLINE = 2000;
const KEY_VARIABLE = "API_KEY";
const PYTHON_WORDS = { true: "True", false: "False", null: "None" };

const forShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const forPython = (value) => stringify(value, (each) => PYTHON_WORDS[each] ?? String(each));

/** `language` is "curl" or "Python". A long body is left to a file, which is offered beside the code. */
export function snippet(language, call) {
  const { body, type = "application/json" } = call;
  const isLong = typeof body === "string" && body.length > LONGEST_INLINE;
  const file = isLong && new File([body], type === "text/csv" ? "request.csv" : "request.json");
  const code = { curl, Python: python }[language]({ ...call, type, body: file || body });
  const text = h("pre", { tabindex: 0, "aria-label": `The call in ${language}` }, code);
  async function onclick({ target }) {
    getSelection().selectAllChildren(text);
    await navigator.clipboard?.writeText(code); // only a secure origin has one
    target.textContent = navigator.clipboard ? "Copied" : "Selected";
  }
  const copy = h("button", { type: "button", onclick }, "Copy");
  return h("div", { class: "snippet" }, text, h("div", { class: "actions" }, copy, file && downloadLink(`Download ${file.name}`, file, file.name)));
}

function curl({ path, body, type, streams, saveAs }) {
  const lines = [`curl ${streams ? "-N " : ""}${forShell(addressOf(path))}`];
  if (key.get()) lines.push(`-H "Authorization: Bearer $${KEY_VARIABLE}"`);
  if (body instanceof FormData) {
    for (const [name, value] of body) {
      const isFile = value instanceof File;
      lines.push(isFile ? `-F ${forShell(`${name}=@${JSON.stringify(value.name)}`)}` : `--form-string ${forShell(`${name}=${value}`)}`);
    }
  } else {
    lines.push(`-H ${forShell(`Content-Type: ${type}`)}`);
    lines.push(body instanceof File ? `--data-binary ${forShell(`@${body.name}`)}` : `--data-raw ${forShell(body)}`);
  }
  if (saveAs) lines.push(`-o ${forShell(saveAs)}`);
  return lines.join(" \\\n  ");
}

function python({ path, body, type, streams, saveAs }) {
  const opened = ({ name }) => `open(${forPython(name)}, "rb")`;
  const json = typeof body === "string" && type === "application/json" ? parseIfJson(body) : undefined;
  const headers = key.get() ? [`"Authorization": f"Bearer {os.environ['${KEY_VARIABLE}']}"`] : [];
  const given = [forPython(addressOf(path))];
  if (body instanceof FormData) {
    const files = [...body].filter(([, value]) => value instanceof File);
    given.push(`data=${forPython(Object.fromEntries([...body].filter(([, value]) => !(value instanceof File))))}`);
    given.push(`files={${files.map(([name, file]) => `${forPython(name)}: ${opened(file)}`).join(", ")}}`);
  } else if (json != null && !/NaN|Infinity/.test(body)) {
    given.push(`json=${forPython(json)}`);
  } else {
    headers.push(`"Content-Type": ${forPython(type)}`);
    given.push(`data=${body instanceof File ? opened(body) : `${forPython(body)}.encode()`}`);
  }
  if (headers.length) given.push(`headers={${headers.join(", ")}}`);
  if (streams) given.push("stream=True");
  let ending = "print(reply.text)";
  if (streams) ending = "for line in reply.iter_lines():\n    print(line.decode())";
  if (saveAs) ending = `reply.raise_for_status()\nwith open(${forPython(saveAs)}, "wb") as file:\n    file.write(reply.content)`;
  const lines = given.map((argument) => `    ${argument.replaceAll("\n", "\n    ")},\n`).join("");
  return `${key.get() ? "import os\n\n" : ""}import requests\n\nreply = requests.post(\n${lines})\n${ending}`;
}
