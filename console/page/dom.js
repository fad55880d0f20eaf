// Every string reaches the page as a text node or as an attribute's value, and so stays text.

/** A browser would obey an override of direction, and hide a control, as a terminal does. */
const DECEPTIVE = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const SHOWN_ATTRIBUTES = ["title", "aria-label"];

/** @type {WeakMap<Node, Record<string, (event: Event) => void>>} */
const handlers = new WeakMap();

/** @param {string} text */
export const visible = (text) => text.replace(DECEPTIVE, (found) => `\\u{${found.codePointAt(0)?.toString(16)}}`);

/** @param {Event} event */
function dispatch(event) {
  if (event.currentTarget instanceof Node) handlers.get(event.currentTarget)?.[event.type]?.(event);
}

/** @type {(node: Element, own: Record<string, (event: Event) => void>) => void} */
function listen(node, own) {
  handlers.set(node, own);
  for (const type of Object.keys(own)) node.addEventListener(type, dispatch);
}

/** @type {(node: Element, content: Content) => void} */
function append(node, content) {
  if (Array.isArray(content)) for (const part of content) append(node, part);
  else if (content) node.append(typeof content === "string" ? visible(content) : content);
}

/** @type {(node: Element, attributes: Attributes, content: Content) => Element} */
function fill(node, attributes, content) {
  /** @type {Record<string, (event: Event) => void>} */
  const own = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") own[name] = value;
    else if (value === true) node.setAttribute(name, "");
    else if (value !== false && value !== null && value !== undefined) {
      node.setAttribute(name, SHOWN_ATTRIBUTES.includes(name) ? visible(String(value)) : String(value));
    }
  }
  listen(node, own);
  append(node, content);
  return node;
}

/** @type {(tag: string, attributes: Attributes, ...content: Content[]) => Element} */
export const html = (tag, attributes, ...content) => fill(document.createElement(tag), attributes, content);

/** @type {(tag: string, attributes: Attributes, ...content: Content[]) => Element} */
export const svg = (tag, attributes, ...content) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, content);

/**
 * Text of cellgate's own, whose line breaks are meant.
 * @type {(text: string, kind?: string) => Element}
 */
export function block(text, kind = "") {
  const node = html("pre", { class: kind });
  node.append(text.trimEnd().split("\n").map(visible).join("\n"));
  return node;
}

/** @param {Node} node */
const identity = (node) => `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;

/**
 * Makes `parent`'s children like those of `wanted`, and keeps each node that it can. So the focus, a selection and a
 * half-typed note outlast an update. A node with a `data-key` only ever stands for the one thing.
 * @type {(parent: Element, wanted: Element) => void}
 */
export function patch(parent, wanted) {
  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  for (const node of parent.childNodes) {
    const like = spare.get(identity(node));
    if (like) like.push(node);
    else spare.set(identity(node), [node]);
  }
  const nodes = [...wanted.childNodes].map((node) => {
    const kept = spare.get(identity(node))?.shift();
    if (kept instanceof Element && node instanceof Element) update(kept, node);
    else if (kept && kept.nodeValue !== node.nodeValue) kept.nodeValue = node.nodeValue;
    return kept ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  // A node that is moved loses the focus, so the others move around the one that has it.
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place || (node.parentNode === parent && node.contains(document.activeElement))) {
      place = node.nextSibling;
    } else parent.insertBefore(node, place);
  }
}

/** @type {(kept: Element, wanted: Element) => void} */
function update(kept, wanted) {
  const isNewValue = kept.getAttribute("value") !== wanted.getAttribute("value");
  for (const name of kept.getAttributeNames()) if (!wanted.hasAttribute(name)) kept.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (kept.getAttribute(name) !== value) kept.setAttribute(name, value);
  }
  listen(kept, handlers.get(wanted) ?? {});
  patch(kept, wanted);
  const isField = kept instanceof HTMLInputElement || kept instanceof HTMLSelectElement;
  if (isField && isNewValue) kept.value = wanted.getAttribute("value") ?? "";
}
