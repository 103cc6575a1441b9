// Builds elements. A string always becomes a text node, so nothing that is shown is ever parsed.

/** `tag` may have classes, as in "p.muted". An attribute such as `onclick` takes a function. */
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = ["svg", "path"].includes(name)
    ? document.createElementNS("http://www.w3.org/2000/svg", name)
    : document.createElement(name);
  if (classes.length) element.classList.add(...classes);
  for (const [attribute, value] of Object.entries(attributes)) {
    if (attribute.startsWith("on")) element.addEventListener(attribute.slice(2), value);
    else if (attribute === "style") {
      for (const [property, to] of Object.entries(value)) element.style.setProperty(property, to);
    } else if (value !== false && value != null) element.setAttribute(attribute, value);
  }
  return fill(element, ...children);
}

/** Children that are false, null or empty are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const heading = (level, title, note, ...controls) =>
  h("div.heading", {},
    h("div", {}, h(level, {}, title), note && h("p.muted", {}, note)),
    h("div.controls", {}, controls));

export const empty = (title, advice) =>
  h("div.empty", {}, h("strong", {}, title), h("p", {}, advice));

export const problem = (error) => h("p.problem", { role: "alert" }, error.message);

export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);

export const facts = (pairs) =>
  h("dl.facts", {}, Object.entries(pairs).map(([term, value]) =>
    value && h("div", {}, h("dt", {}, term), h("dd", {}, value))));

export const select = (attributes, options) =>
  h("select", attributes, options.map(([value, label]) => h("option", { value }, label)));

/** Calls `changed` once typing has paused. */
export function searchBox(label, changed) {
  return h("input", { type: "search", placeholder: label, "aria-label": label, oninput: afterTyping(changed) });
}

export function afterTyping(act) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(act, 200);
  };
}

/**
 * A column is its title, a function from a row to its cell, and its classes: "number" if it holds
 * those, and "minor" if a narrow window can do without it.
 */
export function table(label, columns, rows) {
  const shown = columns.filter(Boolean);
  const titles = shown.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title));
  const cells = (row) => shown.map(([, cell, kind]) => h("td", { class: kind }, cell(row)));
  return h("div.card.scrolls", {},
    h("table", { "aria-label": label },
      h("thead", {}, h("tr", {}, titles)),
      h("tbody", {}, rows.map((row) => h("tr", {}, cells(row))))));
}
