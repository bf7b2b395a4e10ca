// Calls to the server, with the key. Addresses are relative, so a proxy may put the server under a prefix.

const STORED = "tensorgate-key";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The key lasts as long as the tab. */
export const key = {
  get: () => sessionStorage.getItem(STORED),
  set: (value) => sessionStorage.setItem(STORED, value),
  forget: () => sessionStorage.removeItem(STORED),
};

export const addressOf = (path) => new URL(`../${path}`, location).href;

/** A POST if there is a `body`: text, a file, or a form, which names its own type. */
export async function call(path, { body, type = "application/json", signal, secret = key.get() } = {}) {
  const headers = body === undefined || body instanceof FormData ? {} : { "content-type": type };
  // A header holds bytes, and the server compares them with the key's UTF-8.
  if (secret) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(secret))}`;
  const response = await fetch(addressOf(path), { method: body === undefined ? "GET" : "POST", headers, body, signal });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new Refusal(response.status, errorIn(reply) ?? `the server answered with status ${response.status}`);
}

export const read = async (path, options) => (await call(path, options)).json();

/** KServe's errors are strings, and OpenAI's are objects. */
export const errorIn = (reply) => reply.error?.message ?? reply.error;

/** The data of each server-sent event, as it comes. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, data] = ["", []];
  try {
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const lines = piece.value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) {
        if (line.startsWith("data:")) data.push(line.replace(/^data: ?|\r$/g, ""));
        else if (!line.trim() && data.length) yield data.splice(0).join("\n");
      }
    }
  } finally {
    reader.cancel().catch(() => {}); // a reader that leaves early ends the call
  }
}

/** Resolves to what was typed, or to null if the prompt was dismissed. */
export function askForKey(title, hint, error) {
  const dialog = document.getElementById("key-prompt");
  const form = dialog.querySelector("form");
  for (const [part, text] of Object.entries({ title, hint, error })) {
    document.getElementById(`key-${part}`).textContent = text ?? "";
  }
  dialog.showModal();
  return new Promise((resolve) => {
    let typed = null;
    form.onsubmit = (event) => {
      event.preventDefault();
      typed = form.elements.key.value.trim();
      dialog.close();
    };
    form.elements.cancel.onclick = () => dialog.close();
    dialog.onclose = () => {
      form.reset();
      resolve(typed);
    };
  });
}

/** Asks for the admin key if the server wants it, and does not keep it. */
export async function administer(path, body) {
  for (let secret; ; ) {
    try {
      return await read(path, { body, secret });
    } catch (error) {
      const wantsKey = [401, 403].includes(error.status) && !error.message.includes("--admin-key-file");
      if (!wantsKey) throw error;
      const hint = "This changes what is served. The key is used once, and not kept.";
      secret = await askForKey("Admin key", hint, secret && "That is not the admin key.");
      if (secret === null) return null;
    }
  }
}
