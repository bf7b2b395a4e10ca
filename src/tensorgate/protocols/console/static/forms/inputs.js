// The fields of one input tensor: values with a shape that follows them, or files.

import { field, h, show } from "../dom.js";
import { number } from "../format.js";
import { choice, fieldRow, offer, textBox } from "./controls.js";
import { base64, filePicker, isJsonFile } from "./files.js";
import { pictureLayout, SCALES, toTensor } from "./pixels.js";
import { fittedShape, product, protocolOf, readValues } from "./values.js";

const MAX_VALUES = 2 ** 22;
const DATATYPES = "FP32 FP16 FP64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BOOL BYTES".split(" ");
const EXAMPLE_VALUES = { BOOL: "true", BYTES: "Hello" };
const GREY_FRAME = { type: "UINT8", shape: [224, 224, 3], value: "128" };
const AS_FILE = "The file, for the server to decode";

/** Call `fit` with the input's description before use, and whenever that may have changed. What was typed stays. */
export function inputFields(name) {
  const [type, encoding] = [choice(DATATYPES), choice([])];
  const shape = h("input", { class: "code", placeholder: "scalar", spellcheck: "false" });
  const values = textBox("", { rows: 2, class: "code" });
  const picker = filePicker("", { multiple: true, textBox: values, isText: (file) => isJsonFile(file) || !takesFiles() || isTable(file) });
  const [legend, note] = [h("legend", { class: "code name" }), h("p", { class: "quiet" })];
  const [typeField, encodingField] = [field("Type", type), field("Send it as", encoding)];
  const typed = fieldRow(typeField, field("Shape", shape), field("Values", values));
  const element = picker.takeDropsOn(h("fieldset", { class: "stack" }, legend, encodingField, typed, note));
  let [spec, isEdited, ownShape] = [null, false, null];

  const takesFiles = () => type.value === "BYTES" || encoding.length > 0;
  const isTable = (file) => type.value !== "BYTES" && /\.(?:csv|tsv|txt)$/i.test(file.name);
  const exampleShape = () => (spec.tag === "IMAGE" ? GREY_FRAME.shape : spec.example);

  function fit(latest) {
    if (JSON.stringify(latest) === JSON.stringify(spec)) return;
    spec = latest;
    offer(type, spec.datatype ? [spec.datatype] : DATATYPES);
    offer(encoding, encodings(spec));
    show(legend, name, spec.datatype && h("span", { class: "tag" }, spec.datatype), spec.optional && h("span", { class: "quiet" }, " optional"));
    values.placeholder = spec.optional ? "Left out" : "";
    if (!isEdited) {
      if (spec.tag === "IMAGE") type.value = GREY_FRAME.type;
      values.value = spec.optional ? "" : spec.tag === "IMAGE" ? GREY_FRAME.value : (EXAMPLE_VALUES[spec.datatype] ?? "1");
    }
    if (!takesFiles()) picker.hold([]);
    (encoding.length ? legend : note).after(picker.element);
    followValues();
    draw();
  }

  /** One value fills the shape, and a flat list keeps a shape that was typed for it. */
  function followValues() {
    let found = { shape: [] };
    try {
      if (values.value) found = readValues(values.value, type.value);
    } catch {
      if (shape.value) return; // they may be half typed
    }
    const keepsOwn = ownShape && (!found.shape.length || (found.shape.length === 1 && product(ownShape) === found.shape[0]));
    shape.value = (keepsOwn ? ownShape : found.shape.length ? fittedShape(found.shape, spec.dims) : exampleShape()).join(", ");
  }

  function draw() {
    const hasFiles = picker.files.length > 0;
    picker.prompt.textContent = `Choose or drop ${encoding.length ? "a picture" : takesFiles() ? "a file" : "a file of numbers, or a request"}`;
    picker.element.classList.toggle("slight", !encoding.length);
    [typed.hidden, typeField.hidden, encodingField.hidden] = [hasFiles, Boolean(spec.datatype), !hasFiles || encoding.length < 2];
    note.textContent = wholeRequest() ? "This is a whole request. It is sent as it is, in place of every field." : "";
  }

  function sizes() {
    const parts = shape.value.split(/[\s,x×()[\]]+/).filter(Boolean);
    return parts.every((part) => /^\d+$/.test(part)) ? parts.map(Number) : null;
  }

  function wholeRequest() {
    const protocol = !picker.files.length && protocolOf(values.value);
    return protocol ? { protocol, body: values.value } : null;
  }

  function fromValues() {
    const [wanted, found] = [sizes(), readValues(values.value, type.value)];
    if (!wanted) throw new Error("the shape must be sizes, such as 1, 3");
    const count = product(wanted);
    if (found.shape.length) return { shape: wanted, data: found.values };
    if (count > MAX_VALUES) throw new Error(`it would have ${number(count)} values; this form fills up to ${number(MAX_VALUES)}`);
    return { shape: wanted, data: Array(count).fill(found.values[0]) };
  }

  async function fromFiles({ files }) {
    if (!SCALES[encoding.value]) {
      const data = await Promise.all(files.map(base64));
      const asText = spec.datatype === "BYTES" && spec.dims;
      const column = asText && spec.dims.length === 2 && spec.dims[1] === 1;
      const sizes = column ? [files.length, 1] : fittedShape([files.length], asText || null);
      return { datatype: "BYTES", shape: sizes, parameters: { content_type: "base64" }, data };
    }
    const room = MAX_VALUES / files.length;
    const pictures = await Promise.all(files.map((file) => toTensor(file, pictureLayout(spec.dims), SCALES[encoding.value], room)));
    if (new Set(pictures.map((each) => each.shape.join())).size > 1) throw new Error("the pictures differ in size");
    const batch = spec.dims.length === 4 || files.length > 1 ? [files.length] : [];
    return { shape: [...batch, ...pictures[0].shape], data: pictures.flatMap((each) => each.values) };
  }

  /** As KServe's JSON has it, or null for an optional input that is left out. */
  async function tensor() {
    if (spec.optional && !values.value && !picker.files.length) return null;
    try {
      return { name, datatype: type.value, ...(picker.files.length ? await fromFiles(picker) : fromValues()) };
    } catch (error) {
      throw new Error(`Input ${name}: ${error.message}.`);
    }
  }

  shape.oninput = () => {
    ownShape = sizes();
  };
  values.oninput = type.oninput = () => {
    isEdited = true;
    followValues();
  };
  element.oninput = draw;
  return { element, fit, tensor, wholeRequest };
}

/** The ways to send a picture. The server decodes one for an input whose channels come last. */
function encodings({ tag, datatype, dims, layout: letters }) {
  if (tag === "IMAGE") return [AS_FILE];
  const layout = !["BYTES", "BOOL"].includes(datatype) && pictureLayout(dims);
  if (!layout) return [];
  const [asBytes, ...scaled] = Object.keys(SCALES);
  const decodes = dims.length === 4 && !layout.channelsFirst && letters !== "NCHW";
  return [...(decodes ? [AS_FILE] : []), ...(/^(?:FP|BF)/.test(datatype) ? scaled : []), asBytes];
}
