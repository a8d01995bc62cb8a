// Whatever comes from the server goes into the page as text, never as HTML.
export const $ = (id) => document.getElementById(id);

export function createElement(name, properties = {}, ...children) {
  const node = Object.assign(document.createElement(name), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const createButton = (text, onclick, properties = {}) => createElement("button", { type: "button", onclick, ...properties }, text);

export function createChip(content, name, remove) {
  const removeButton = remove && createButton("×", remove, { ariaLabel: `Remove ${name}` });
  return createElement("span", { className: "chip" }, ...[content].flat().map((part) => (part.nodeType ? part : createElement("span", {}, part))), removeButton);
}

export function setMessage(id, message) {
  Object.assign($(id), { textContent: message || "", hidden: !message });
}

export const getDisplayName = (record) => record.title ?? record.id.split(/[\\/]/).at(-1);

export const formatLabel = (name) => name.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase());

export function formatValue(value) {
  if (Array.isArray(value)) return value.map(formatValue).join(", ");
  if (value && typeof value === "object") return Object.entries(value).map(([name, inner]) => `${name}: ${formatValue(inner)}`).join(", ");
  if (typeof value === "boolean") return value ? "Yes" : "No";
  const date = new Date(String(value).match(/^\d{4}-\d\d-\d\dT\d\d:\d\d/)?.[0]); // as written, in its own zone
  return isNaN(date) ? String(value ?? "") : date.toLocaleString(undefined, { dateStyle: "long", timeStyle: "short" });
}
