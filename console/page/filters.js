// The filters: their fields, and what they mean for whatever the server has not filtered already.

import { html } from "./dom.js";
import { whoOf } from "./format.js";
import { button } from "./parts.js";
import { FILTERS, linkTo, scopeOf, state, toggle } from "./state.js";

const AGES = { "15m": "15 minutes", "1h": "hour", "24h": "24 hours", "7d": "7 days" };
const MAX_SUGGESTIONS = 100;

/** A whole name in any case, where `*` stands for any text. @type {(pattern: string, names: string[]) => boolean} */
function matches(pattern, names) {
  const [first = "", ...pieces] = pattern.toLowerCase().split("*");
  const last = pieces.pop();
  /** @param {string} name */
  const fits = (name) => {
    if (last === undefined) return name === first;
    let place = first.length;
    for (const piece of pieces) {
      const found = name.indexOf(piece, place);
      if (found < 0) return false;
      place = found + piece.length;
    }
    return name.startsWith(first) && name.slice(place).endsWith(last);
  };
  return !pattern || names.some((name) => name && fits(name.toLowerCase()));
}

/** @type {(name: string, labels: Labels) => boolean} */
export function hasCell(name, labels) {
  const { cell, label } = scopeOf();
  const hasLabel = !label || Object.entries(labels).some(([key, value]) => `${key}=${value}` === label);
  return hasLabel && matches(cell, [name, ...name.split("/")]);
}

/** @param {{program?: string, script?: string | null, host?: string, reason?: string | null, sign?: string | null}} it */
export function hasSubject(it) {
  const { program, host, reason } = scopeOf();
  const programs = [it.program ?? "", it.script ?? ""].flatMap((path) => [path, path.split("/").pop() ?? ""]);
  const isOfReason = !reason || [it.reason, it.sign].includes(reason.toLowerCase());
  return isOfReason && matches(program, programs) && matches(host, [it.host ?? ""]);
}

/** As the API reads a time. NaN if it is none. @type {(text: string, now: number) => number} */
export function millisecondOf(text, now) {
  /** @type {Record<string, number>} */
  const lengths = { s: 1e3, m: 60e3, h: 3600e3, d: 86400e3 };
  const [, count, unit = ""] = /^(\d+)([smhd])$/.exec(text) ?? [];
  if (count) return now - Number(count) * (lengths[unit] ?? 0);
  if (!/^\d{4}-\d\d-\d\d/.test(text)) return Number.NaN;
  return Date.parse(text.length > 10 && !/(Z|[+-]\d\d:\d\d)$/.test(text) ? `${text.replace(" ", "T")}Z` : text);
}

/** @param {Event} event */
const typed = ({ target }) =>
  target instanceof HTMLInputElement || target instanceof HTMLSelectElement ? target.value.trim() : "";

/** @param {Partial<Route>} change */
const go = (change) => location.assign(linkTo(change));

/** @type {(filter: keyof Route, title: string, example: string, suggestions: (string | null)[]) => Element} */
function field(filter, title, example, suggestions) {
  const values = [...new Set(suggestions)].filter((value) => value).slice(0, MAX_SUGGESTIONS);
  return html(
    "label",
    { "data-key": filter, class: state.route[filter] && "set" },
    title,
    html("input", {
      id: `filter-${filter}`,
      type: "text",
      value: state.route[filter],
      placeholder: example,
      list: `known-${filter}`,
      autocapitalize: "none",
      spellcheck: "false",
      change: (event) => go({ [filter]: typed(event) }),
    }),
    html(
      "datalist",
      { id: `known-${filter}` },
      values.toSorted().map((value) => html("option", { value })),
    ),
  );
}

function timeFields() {
  const { since, until } = state.route;
  const isRange = Boolean(until || (since && !Object.hasOwn(AGES, since))) || state.flags.has("range");
  const chosen = isRange ? "range" : since;
  const ages = Object.entries(AGES).map(([value, text]) => [value, `${state.live ? "Last" : "Final"} ${text}`]);
  const options = [["", "All"], ...ages, ["range", "Between…"]].map(([value, text]) =>
    html("option", { value, selected: value === chosen }, text),
  );
  /** @param {Event} event */
  const choose = (event) => {
    const value = typed(event);
    if ((value === "range") !== state.flags.has("range")) toggle("range");
    if (value !== "range") go({ since: value, until: "" });
  };
  return [
    html(
      "label",
      { "data-key": "time", class: (since || until) && "set" },
      "Time",
      html("select", { value: chosen, change: choose }, options),
    ),
    isRange && [field("since", "From", "2026-01-31 09:30, or 90m", []), field("until", "To", "now", [])],
  ];
}

export function filterBar() {
  const { groups = [], cells = [] } = state.overview ?? {};
  const names = cells.map((cell) => cell.name);
  const labels = cells.flatMap((cell) => Object.entries(cell.labels).map(([key, value]) => `${key}=${value}`));
  const hosts = groups.map((group) => group.host);
  const reasons = groups.flatMap((group) => [group.reason, group.sign]);
  const set = FILTERS.filter((filter) => state.route[filter]);
  const clear = () => {
    state.flags.delete("range");
    go(Object.fromEntries(FILTERS.map((filter) => [filter, ""])));
  };
  const isOpen = state.flags.has("filters");
  return html(
    "search",
    { id: "filters", "data-key": "filters", class: isOpen && "open" },
    button(set.length ? `Filters: ${set.join(", ")}` : "Filters", () => toggle("filters"), {
      class: "narrow-only",
      "data-key": "unfold",
      "aria-expanded": String(isOpen),
    }),
    !state.route.story && [field("cell", "Cell", "name or ci-*", names), field("label", "Label", "key=value", labels)],
    field("program", "Program", "name or path", groups.map(whoOf)),
    field("host", "Host", "*.example.com", hosts),
    field("reason", "Reason", "or a sign", reasons),
    timeFields(),
    set.length > 0 && button("Clear", clear),
  );
}
