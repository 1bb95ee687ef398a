// Strings become text nodes or attribute values here, never markup.

export const byId = (id) => document.getElementById(id);

export const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);

export const svg = (tag, ...rest) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

function fill(element, { style = {}, ...attributes } = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  Object.assign(element.style, style); // the content security policy forbids the attribute
  element.append(...children);
  return element;
}

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const percent = (share) => `${100 * share}%`;
