// The form for KServe's infer route, with a group of fields for each input of the chosen signature.

import { field, h } from "../dom.js";
import { choice, fieldRow, offer, parametersField } from "./controls.js";
import { inputFields } from "./inputs.js";
import { stringify } from "./json.js";
import { outputsView, textOrBlob } from "./outputs.js";
import { callForm } from "./runner.js";

const USUAL_SIGNATURE = "serving_default";
const NO_SEQUENCE = "None";
const STEPS = {
  Start: { starts: true, next: "Continue" },
  Continue: { next: "Continue" },
  End: { ends: true, next: "Start" },
  "Start and end": { starts: true, ends: true, next: "Start and end" },
};

export function tensorForm(model) {
  const [signature, place, parameters, sequence] = [choice([]), h("div", { class: "stack" }), parametersField(), sequenceField()];
  const signatureField = field("Signature", signature);
  const everyInput = new Map(); // by name, also those of other versions and signatures
  const binary = new Set(); // the outputs that have turned out not to be text
  let inputs = [];

  const chosen = () => model.description.signatures[signature.value];

  function update() {
    const names = Object.keys(model.description.signatures);
    offer(signature, names.toSorted((a, b) => (b === USUAL_SIGNATURE) - (a === USUAL_SIGNATURE)));
    signatureField.hidden = names.length < 2;
    inputs = chosen().inputs.map((spec) => {
      if (!everyInput.has(spec.name)) everyInput.set(spec.name, inputFields(spec.name));
      everyInput.get(spec.name).fit(spec);
      return everyInput.get(spec.name);
    });
    const elements = inputs.map(({ element }) => element);
    const areInPlace = elements.length === place.children.length && elements.every((each, at) => each === place.children[at]);
    if (!areInPlace) place.replaceChildren(...elements);
    sequence.fit(model.description);
  }

  async function request({ asCode }) {
    const [{ streams }, { outputs }] = [model.description, chosen()];
    const path = model.path(streams ? "/infer_stream" : "/infer");
    const whole = inputs.map((input) => input.wholeRequest()).find(Boolean);
    if (whole?.protocol === "tensorflow") return { path: model.path(":predict", "v1"), body: whole.body };
    if (whole) return { path, streams, body: whole.body, view: (reply) => outputsView(reply, outputs) };

    const step = sequence.step();
    const named = signature.value === USUAL_SIGNATURE ? {} : { signature_name: signature.value };
    const all = { ...named, ...step?.parameters, ...parameters.read() };
    // Bytes may be a file, which JSON holds only as base64.
    const encoded = outputs.filter(({ name, datatype }) => datatype === "BYTES" && (!asCode || binary.has(name))).map(({ name }) => name);
    const wanted = outputs.map(({ name }) => ({ name, parameters: encoded.includes(name) ? { content_type: "base64" } : undefined }));
    const body = stringify({
      parameters: Object.keys(all).length ? all : undefined,
      inputs: (await Promise.all(inputs.map((input) => input.tensor()))).filter(Boolean),
      outputs: encoded.length ? wanted : undefined,
    });
    function view(reply) {
      for (const { name, data } of reply.outputs) {
        if (encoded.includes(name) && data.some((value) => textOrBlob(value) instanceof Blob)) binary.add(name);
      }
      return outputsView(reply, outputs, encoded);
    }
    return { path, streams, body, view, answered: step?.answered };
  }

  signature.oninput = update;
  return { ...callForm([place, fieldRow(signatureField, sequence.element, parameters.element)], request), update };
}

/** Says where a call stands in a sequence, and moves on once it has been answered. */
function sequenceField() {
  const select = choice([]);
  const element = field("Sequence", select);
  const newId = () => 1 + Math.floor(Math.random() * 2 ** 52);
  let [open, next] = [null, newId()];
  return {
    element,
    fit({ stateful, reads_sequences: mayBe }) {
      offer(select, [...(stateful ? [] : [NO_SEQUENCE]), ...Object.keys(STEPS)]);
      element.hidden = !stateful && !mayBe;
    },
    step() {
      if (element.hidden || select.value === NO_SEQUENCE) return null;
      const { starts, ends, next: following } = STEPS[select.value];
      if (!starts && !open) throw new Error("No sequence is open. Start one first.");
      const id = starts ? next : open;
      return {
        parameters: { sequence_id: id, sequence_start: starts, sequence_end: ends },
        answered() {
          [open, next, select.value] = [ends ? null : id, newId(), following];
        },
      };
    },
  };
}
