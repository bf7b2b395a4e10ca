// Builds elements. A string always becomes a text node, so nothing that the server says can be markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

export const h = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Changes only what differs, so that focus and selected text outlast each refresh. */
export function show(target, ...children) {
  match(target, h("div", {}, children));
}

function match(target, model) {
  const wanted = [...model.childNodes];
  while (target.childNodes.length > wanted.length) target.lastChild.remove();
  wanted.forEach((node, index) => {
    const old = target.childNodes[index];
    if (!old) target.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node.nodeType === Node.TEXT_NODE) {
      if (old.data !== node.data) old.data = node.data;
    } else {
      for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      old.onclick = node.onclick;
      match(old, node);
    }
  });
}

export const card = (title, ...children) => h("section", { class: "card" }, h("h2", {}, title), children);

export const field = (label, control) => h("label", {}, label, control);

export const pill = (state, text = state) => h("span", { class: "pill", "data-state": state }, text);

export const problem = (text) => text && h("p", { class: "problem" }, text);

export const pageOf = (name) => `#${encodeURIComponent(name)}`;

/** A column is `[heading, class]`, and a row has one cell for each. */
export function table(columns, rows) {
  const row = (tag, cells) => h("tr", {}, cells.map((cell, at) => h(tag, { class: columns[at][1] }, cell)));
  const head = h("thead", {}, row("th", columns.map(([heading]) => heading)));
  return h("div", { class: "scrolls" }, h("table", {}, head, h("tbody", {}, rows.map((cells) => row("td", cells)))));
}
