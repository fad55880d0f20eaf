// What several views are made of.

import { html } from "./dom.js";
import { number } from "./format.js";
import { changed, linkTo, state } from "./state.js";

const FIRST_ROWS = 12;

/** @type {(tone: string, text: string) => Element} */
export const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);

/** @type {(...content: Content[]) => Element} */
export const quiet = (...content) => html("p", { class: "quiet" }, content);

/** @type {(label: string, content: Content) => Content} */
export const fact = (label, content) => content && [html("dt", {}, label), html("dd", {}, content)];

/** @param {string} name */
export const cellLink = (name) => html("a", { href: linkTo({ story: name }) }, name);

/** @type {(filter: keyof Route, value: string, text?: string) => Content} */
export const filterLink = (filter, value, text = value) =>
  value ? html("a", { class: "filter", href: linkTo({ [filter]: value }), title: `Only ${value}` }, text) : text;

/** @type {(id: string, title: string, note: Content, ...content: Content[]) => Element} */
export const section = (id, title, note, ...content) =>
  html(
    "section",
    { id, "data-key": id, tabindex: -1, "aria-label": title },
    html("h2", {}, title, note && html("small", {}, " ", note)),
    content,
  );

/**
 * It is `aria-disabled` and not `disabled`, so that it keeps the focus while its work is under way.
 * @type {(text: Content, click: (event: Event) => void, attributes?: Attributes) => Element}
 */
export function button(text, click, attributes = {}) {
  /** @param {Event} event */
  const ifEnabled = (event) => {
    const node = event.currentTarget;
    if (node instanceof Element && node.getAttribute("aria-disabled") !== "true") click(event);
  };
  return html("button", { type: "button", click: ifEnabled, ...attributes }, text);
}

/** For a button that calls the API. @type {(key: string) => Attributes} */
export const whileIdle = (key) => ({
  "aria-disabled": (state.flags.has(`busy ${key}`) || state.live?.status !== "live") && "true",
});

/**
 * The leading rows, in their own order until a heading is pressed. `below` gives what an open row has under it.
 * @template T
 * @param {string} id
 * @param {Column<T>[]} columns
 * @param {T[]} items
 * @param {(item: T) => string} keyOf
 * @param {(item: T) => Content} [below]
 */
export function table(id, columns, items, keyOf, below) {
  const view = state.tables.get(id) ?? { shown: FIRST_ROWS, column: -1, direction: 1 };
  state.tables.set(id, view);
  const order = columns[view.column]?.order;
  /** @type {(a: T, b: T) => number} */
  const compare = (a, b) => (order ? view.direction * (Number(order(a) > order(b)) - Number(order(a) < order(b))) : 0);
  const headings = columns.map((column, index) => {
    const sort = () => {
      const first = column.kind.includes("number") || column.kind.includes("time") ? -1 : 1;
      Object.assign(view, { column: index, direction: view.column === index ? -view.direction : first });
      changed();
    };
    const sorted = view.column === index && (view.direction > 0 ? "ascending" : "descending");
    const title = column.title || html("span", { class: "unseen" }, "Actions");
    return html("th", { class: column.kind, "aria-sort": sorted }, column.order ? button(title, sort) : title);
  });
  const rows = items
    .toSorted(compare)
    .slice(0, view.shown)
    .map((item) => {
      const cells = columns.map(({ title, kind, content }) =>
        html("td", { class: kind, "data-title": title }, content(item)),
      );
      const detail = below?.(item);
      const spanning = detail && html("td", { colspan: columns.length }, detail);
      return [
        html("tr", { "data-key": keyOf(item) }, cells),
        spanning && html("tr", { class: "detail", "data-key": `below ${keyOf(item)}` }, spanning),
      ];
    });
  const more = () => {
    view.shown *= 4;
    changed(view.shown >= items.length ? id : undefined);
  };
  return [
    html(
      "table",
      { id, "data-key": id, tabindex: -1 },
      html("thead", {}, html("tr", {}, headings)),
      html("tbody", {}, rows),
    ),
    items.length > view.shown && button(`Show more of ${number(items.length)}`, more, { class: "more" }),
  ];
}

/** @type {<T>(title: string, amount: (item: T) => number, spell?: (amount: number) => string) => Column<T>} */
export const amountColumn = (title, amount, spell = number) => ({
  title,
  kind: "number",
  content: (item) => html("span", { class: amount(item) ? "" : "zero" }, spell(amount(item))),
  order: amount,
});
