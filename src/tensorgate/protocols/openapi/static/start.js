// Fetches the document, asking for the key if it needs one, and hands both to Swagger UI.

const STORED = "tensorgate-key"; // as in the console, so that one entry serves both
const form = document.getElementById("key");
const problem = document.getElementById("problem");

// A form shows an unset field as empty or as null, and the viewer would send that as the field's text.
function withoutUnsetFields(request) {
  if (request.body instanceof FormData) {
    const set = [...request.body].filter(([, value]) => value !== "" && value !== "null");
    request.body = new FormData();
    for (const [name, value] of set) request.body.append(name, value);
  }
  return request;
}

async function show(key) {
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const token = key && String.fromCharCode(...new TextEncoder().encode(key));
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(`../openapi.json${location.search}`, { headers });
  const spec = await response.json();
  form.hidden = response.status !== 401;
  problem.textContent = response.ok ? "" : spec.error;
  if (!response.ok) return;
  if (key) sessionStorage.setItem(STORED, key);
  const viewer = SwaggerUIBundle({
    spec: { ...spec, servers: [{ url: new URL("..", location).href.slice(0, -1) }] },
    dom_id: "#viewer",
    validatorUrl: null,
    requestInterceptor: withoutUnsetFields,
    tryItOutEnabled: true,
    displayRequestDuration: true,
    defaultModelsExpandDepth: 0,
    // Colouring a picture's worth of numbers would freeze the tab.
    syntaxHighlight: false,
    onComplete: () => token && viewer.preauthorizeApiKey("key", token),
  });
}

const start = (key) => show(key).catch((error) => (problem.textContent = `cannot reach the server: ${error.message}`));

form.addEventListener("submit", (event) => {
  event.preventDefault();
  start(form.elements.key.value.trim());
});
start(sessionStorage.getItem(STORED));
