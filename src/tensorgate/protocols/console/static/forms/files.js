// Files on their way in and out: picking or dropping them, reading them, and saving an answer.

import { h, problem, show } from "../dom.js";
import { bytes } from "../format.js";

const MAX_FILE_BYTES = 256 * 2 ** 20;
const MAX_TEXT_BYTES = 16 * 2 ** 20;
const SIGNATURES = [
  [/^\x89PNG/, "image/png"],
  [/^\xff\xd8\xff/, "image/jpeg"],
  [/^GIF8[79]a/, "image/gif"],
  [/^RIFF....WEBP/s, "image/webp"],
  [/^RIFF....WAVE/s, "audio/wav"],
  [/^(?:ID3[\x02-\x04]|\xff[\xf2\xf3\xfb])/, "audio/mpeg"],
  [/^OggS\0/, "audio/ogg"],
  [/^fLaC[\0\x80]/, "audio/flac"],
];

const addresses = new FinalizationRegistry((address) => URL.revokeObjectURL(address));

/** Gives the element an address for the blob, which lasts as long as the element. */
function linked(element, attribute, blob) {
  element[attribute] = URL.createObjectURL(blob);
  // Not the element itself: Chromium collects the object for an element on the page if no script has added to it.
  element.lifetime = {};
  addresses.register(element.lifetime, element[attribute]);
  return element;
}

/** A picture or a player. Null for any other blob. */
export function media(blob, label) {
  if (blob.type.startsWith("image/")) return linked(h("img", { alt: label }), "src", blob);
  return /^(?:audio|video)\//.test(blob.type) ? linked(h("audio", { controls: true, "aria-label": label }), "src", blob) : null;
}

/** The bytes as a blob, with a type if they begin as a picture or a recording does. */
export function sniffed(content) {
  const start = String.fromCharCode(...content.subarray(0, 12));
  return new Blob([content], { type: SIGNATURES.find(([pattern]) => pattern.test(start))?.[1] });
}

export const downloadLink = (label, blob, name) => linked(h("a", { download: name }, label), "href", blob);

export const extensionOf = ({ type }) => ({ "audio/mpeg": "mp3" })[type] ?? /^(?:image|audio)\/(\w+)/.exec(type)?.[1] ?? "bin";

export const fromBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. If it has changed, choose it again.`));
    reader.readAsDataURL(file);
  });
}

export const base64 = async (file) => (await dataUrl(file)).split(",")[1] ?? "";

export const isJsonFile = (file) => /\.json$/i.test(file.name);

/** Windows's tools may have saved it as UTF-16. */
async function textOf(file) {
  const content = new Uint8Array(await file.arrayBuffer());
  return new TextDecoder({ "255,254": "utf-16le", "254,255": "utf-16be" }[content.subarray(0, 2)] ?? "utf-8").decode(content);
}

/**
 * A control that holds `files`, and gives an input event when they change. A file for which `isText` is true goes
 * into `textBox` instead.
 */
export function filePicker(label, { accept, multiple, textBox, isText = isJsonFile } = {}) {
  const input = h("input", { type: "file", accept, multiple, onchange: () => take([...input.files]) });
  const [chosen, failure] = [h("div", { class: "chosen" }), h("div", { role: "alert" })];
  const prompt = h("span", {}, label);
  const element = h("div", { class: "picker" }, h("label", { class: "drop" }, prompt, input), chosen, failure);
  const picker = { element, prompt, files: [], hold, takeDropsOn };

  function hold(files) {
    picker.files = files;
    const entry = (file) => {
      const onclick = () => {
        hold(files.filter((other) => other !== file));
        input.focus();
      };
      const remove = h("button", { type: "button", "aria-label": `Remove ${file.name}`, onclick }, "Remove");
      const caption = h("span", { class: "name" }, file.name, " ", h("span", { class: "quiet" }, bytes(file.size)));
      return h("div", {}, media(file, file.name), caption, remove);
    };
    chosen.replaceChildren(...files.map(entry));
    element.dispatchEvent(new Event("input", { bubbles: true }));
  }

  async function take(files) {
    input.value = "";
    if (!files.length) return;
    const isTyped = textBox && isText(files[0]);
    const limit = isTyped ? MAX_TEXT_BYTES : MAX_FILE_BYTES;
    const large = files.find(({ size }) => size > limit);
    show(failure, large && problem(`${large.name} has ${bytes(large.size)}; this form takes up to ${bytes(limit)}.`));
    if (large) return;
    if (!isTyped) return hold(multiple ? files : files.slice(0, 1));
    textBox.value = await textOf(files[0]);
    hold([]);
    textBox.dispatchEvent(new Event("input", { bubbles: true }));
  }

  /** Lets files be dropped or pasted anywhere in `area`, and returns that. */
  function takeDropsOn(area) {
    area.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
    area.ondrop = area.onpaste = (event) => {
      const { files, types } = event.dataTransfer ?? event.clipboardData;
      // Cells that are copied from a spreadsheet come with a picture of themselves.
      if (!files.length || (event.type === "paste" && types.includes("text/plain"))) return;
      event.preventDefault();
      event.stopPropagation();
      take([...files]);
    };
    return area;
  }

  takeDropsOn(element);
  return picker;
}
