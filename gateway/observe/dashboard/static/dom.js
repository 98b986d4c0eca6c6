// Every element is made here. Strings only ever become text nodes, never markup.

/** `spec` is a tag and its classes, as in "p.muted". Children that are null or false are skipped. */
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export function titled(title, element) {
  element.title = title;
  return element;
}

/** Gives the style sheet a length between 0 and 1, as `--share`. */
export function sized(part, whole, element) {
  element.style.setProperty("--share", whole ? Math.min(1, part / whole) : 0);
  return element;
}

export function empty(heading, advice) {
  return el("div.empty", el("strong", heading), el("p", advice));
}
