// The forms of OpenAI's routes, but for chat.

import { field, h } from "../dom.js";
import { counted } from "../format.js";
import { choice, fieldRow, linesOf, numberBox, numberIn, offer, parametersField, requiredFile, textBox } from "./controls.js";
import { filePicker, fromBase64, sniffed } from "./files.js";
import { isRecord, stringify } from "./json.js";
import { callForm } from "./runner.js";
import { fileView, folded, jsonBlock, ranking, records } from "./views.js";

const AUDIO_FORMATS = ["mp3", "wav", "flac", "opus", "aac"];

/** `request()` gives a call whose `fields` go with the model's name and the parameters. A file makes it multipart. */
function openAiForm(model, controls, settings, request) {
  const parameters = parametersField();
  return callForm([controls, fieldRow(settings, parameters.element)], () => {
    const { fields, ...call } = request();
    const all = { model: model.name, ...fields, ...parameters.read() };
    if (!Object.values(all).some((value) => value instanceof File)) return { ...call, body: stringify(all) };
    const body = new FormData();
    for (const [name, value] of Object.entries(all)) {
      for (const each of [value ?? []].flat()) body.append(name, isRecord(each) ? stringify(each) : each);
    }
    return { ...call, body };
  });
}

export function completionForm(model) {
  const prompt = textBox("Once upon a time", { rows: 4 });
  const [limit, temperature] = [numberBox(64, { min: 1 }), numberBox(0.7, { min: 0, max: 2, step: "any" })];
  return openAiForm(model, field("Prompt", prompt), [field("Max tokens", limit), field("Temperature", temperature)], () => {
    const [element, written] = [h("div", { class: "stack" }), []];
    function view({ choices }) {
      for (const { index, text, finish_reason: reason } of choices) {
        written[index] ??= element.appendChild(h("p", { class: "prose" }));
        written[index].append(text, reason === "length" ? h("span", { class: "quiet" }, " … cut at the limit") : "");
      }
      return element;
    }
    const fields = { prompt: prompt.value, max_tokens: numberIn(limit), temperature: numberIn(temperature), stream: true };
    return { path: "v1/completions", fields, streams: true, view };
  });
}

export function embeddingForm(model) {
  const box = textBox("A cat sleeps on the sofa.\nThe kitten is having a nap.\nInterest rates rose again.");
  return openAiForm(model, field("Texts, one a line", box), null, () => {
    const texts = linesOf(box);
    function view(answer) {
      const vectors = answer.data.map(({ embedding }) => embedding);
      if (!Array.isArray(vectors[0])) return jsonBlock(answer);
      const row = (vector, at) => ({ Text: texts[at], "Cosine to the first": cosine(vector, vectors[0]).toFixed(4) });
      const title = `${counted(vectors.length, "vector")} of ${counted(vectors[0].length, "number")}`;
      return h("div", { class: "stack" }, records(vectors.map(row)), folded(title, () => jsonBlock(vectors)));
    }
    return { path: "v1/embeddings", fields: { input: texts }, view };
  });
}

function cosine(first, second) {
  const dot = (a, b) => a.reduce((sum, value, at) => sum + value * b[at], 0);
  return dot(first, second) / Math.sqrt(dot(first, first) * dot(second, second));
}

export function rerankForm(model) {
  const query = textBox("Where do cats sleep?", { rows: 1 });
  const box = textBox("Interest rates rose again.\nA cat sleeps on the sofa.\nDogs like long walks.");
  return openAiForm(model, [field("Query", query), field("Documents, one a line", box)], null, () => {
    const documents = linesOf(box);
    const view = ({ results }) => ranking(results.map(({ index, relevance_score: score }) => [documents[index], score]));
    return { path: "v1/rerank", fields: { query: query.value, documents }, view };
  });
}

export function transcriptionForm(model) {
  const picker = filePicker("Choose or drop a recording", { accept: "audio/*,video/*" });
  const [task, language] = [choice(["Transcribe", "Translate to English"]), h("input", { placeholder: "Detect it" })];
  function view({ text, segments }) {
    const timed = segments?.map(({ start, end, text }) => ({ "From, s": start, "To, s": end, Text: text }));
    return h("div", { class: "stack" }, h("p", { class: "prose" }, text), timed && folded("With times", () => records(timed)));
  }
  const form = openAiForm(model, picker.element, [field("Task", task), field("Language", language)], () => ({
    path: `v1/audio/${task.selectedIndex ? "translations" : "transcriptions"}`,
    fields: { file: requiredFile(picker, "a recording"), language: language.value || undefined, response_format: "verbose_json" },
    view,
  }));
  picker.takeDropsOn(form.element);
  return form;
}

export function speechForm(model) {
  const [text, voice, format] = [textBox("The night train leaves at ten."), choice([]), choice(AUDIO_FORMATS)];
  const [voiceField, speed] = [field("Voice", voice), numberBox(1, { min: 0.25, max: 4, step: "any" })];
  const form = openAiForm(model, field("Text", text), [voiceField, field("Speed", speed), field("Format", format)], () => ({
    path: "v1/audio/speech",
    fields: { input: text.value, voice: voice.selectedIndex ? voice.value : undefined, speed: numberIn(speed), response_format: format.value },
    saveAs: `speech.${format.value}`,
    view: (blob) => fileView(blob, "speech"),
  }));
  function update() {
    offer(voice, ["The model's", ...model.description.voices]);
    voiceField.hidden = model.description.voices.length < 2;
  }
  return { ...form, update };
}

export function imageForm(model) {
  const prompt = textBox("A lighthouse at dusk, in watercolour", { rows: 2 });
  const original = filePicker("Choose or drop a picture to edit, or leave this empty", { accept: "image/*" });
  const mask = filePicker("Choose or drop a mask, to paint only its white or transparent parts", { accept: "image/*" });
  const size = h("input", { placeholder: "The model's", pattern: "\\d+x\\d+|auto", title: "Such as 512x512" });
  const [steps, seed] = [numberBox(null, { min: 1, placeholder: "The model's" }), numberBox(null, { min: 0, placeholder: "Random" })];

  function request() {
    const [image] = original.files;
    const settings = { size: size.value || undefined, num_inference_steps: numberIn(steps), seed: numberIn(seed) };
    return {
      path: `v1/images/${image ? "edits" : "generations"}`,
      fields: { prompt: prompt.value, image, mask: image && mask.files[0], ...settings },
      view: (answer) => h("div", { class: "stack" }, (answer.data ?? [answer]).map(generatedPicture)),
    };
  }

  function update() {
    original.element.hidden = !model.description.edits_pictures && !original.files.length;
    mask.element.hidden = !original.files.length;
  }

  original.element.oninput = update;
  const settings = [field("Size", size), field("Steps", steps), field("Seed", seed)];
  return { ...openAiForm(model, [field("Prompt", prompt), original.element, mask.element], settings, request), update };
}

function generatedPicture({ b64_json: encoded, seed, nsfw_content_detected: isBlocked }) {
  const notes = [seed != null && `Seed ${seed}`, isBlocked && "The model's safety checker made it black"];
  return fileView(sniffed(fromBase64(encoded)), "image", notes.filter(Boolean));
}
