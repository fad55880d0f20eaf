// The cells, what they have used, and their logs' chains.

import { gauge } from "./charts.js";
import { html } from "./dom.js";
import { hasCell } from "./filters.js";
import { counted, number, size, sumOf, whoOf } from "./format.js";
import { amountColumn, badge, cellLink, filterLink, quiet, section, table } from "./parts.js";
import { brief, linkTo, state } from "./state.js";

/** With fewer, the table shows them all. */
const FEWEST_ON_MAP = 13;
/** @type {Record<string, string>} */
const STATE_TONES = { running: "allowed", revoked: "attack", closed: "failed" };
const CHAIN_STATES = {
  broken: ["attack", "not verified"],
  unclosed: ["denied", "never closed"],
  elsewhere: ["plain", "on another gateway"],
  running: ["allowed", "intact so far"],
  intact: ["allowed", "intact"],
};

/** The cells of a paired machine are open or cut off with it. @param {string} name */
export const holderOf = (name) => state.live?.cells.find((cell) => cell.name === name.split("/")[0]);

/** @param {CellOnRecord} cell */
const stateOf = ({ name, is_open }) => holderOf(name)?.state ?? (is_open ? "open" : "ended");

/** @param {CellOnRecord} cell */
export function stateBadge(cell) {
  const node = badge(STATE_TONES[stateOf(cell)] ?? "plain", stateOf(cell));
  const why = stateOf(cell) === "open" ? "Its log has no end, and nothing here holds it" : holderOf(cell.name)?.message;
  if (why) node.setAttribute("title", why);
  return node;
}

/** @param {Labels} labels */
export const labelLinks = (labels) =>
  Object.entries(labels).map(([key, value]) =>
    html("a", { class: "label", href: linkTo({ story: "", label: `${key}=${value}` }) }, `${key}=${value}`),
  );

/** A square for each cell. The table has the same, for a keyboard or a screen reader. @param {CellTotals[]} cells */
function cellMap(cells) {
  const squares = cells.map((cell) => {
    const tone = cell.signs ? "attack" : cell.denied ? "denied" : "allowed";
    const title = `${cell.name}: ${stateOf(cell)}, ${counted(cell.signs, "sign")}, ${number(cell.denied)} denied`;
    const kind = `${tone} ${stateOf(cell) === "ended" && !cell.signs ? "faint" : ""}`;
    return html("a", { class: kind, href: linkTo({ story: cell.name }), title, tabindex: -1, "data-key": cell.name });
  });
  const meanings = { attack: "shows a sign", denied: "had a denial", allowed: "had none", "plain faint": "has ended" };
  const key = Object.entries(meanings).map(([tone, text]) => html("span", {}, html("i", { class: tone }), text));
  return html(
    "div",
    { "aria-hidden": "true" },
    html("div", { class: "map" }, squares),
    html("p", { class: "key" }, key),
  );
}

/** @param {Overview} overview */
export function cellsSection({ cells, cells_left_out }) {
  /** @type {Column<CellTotals>[]} */
  const columns = [
    { title: "Cell", kind: "name lead", content: (cell) => cellLink(cell.name), order: (cell) => cell.name },
    { title: "State", kind: "lead", content: stateBadge, order: stateOf },
    { title: "Labels", kind: "words", content: (cell) => labelLinks(cell.labels) },
    {
      ...amountColumn("Signs", (cell) => cell.signs),
      content: (cell) => (cell.signs ? badge("attack", number(cell.signs)) : html("span", { class: "zero" }, "0")),
    },
    amountColumn("Denied", (cell) => cell.denied),
    amountColumn("Allowed", (cell) => cell.allowed),
    amountColumn("Out", (cell) => cell.bytes_out, size),
    amountColumn("In", (cell) => cell.bytes_in, size),
    amountColumn("Tokens", (cell) => cell.tokens_in + cell.tokens_out),
    { title: "Last", kind: "time", content: (cell) => brief(cell.last ?? ""), order: (cell) => cell.last ?? "" },
  ];
  return section(
    "cells",
    "Cells",
    "choose one for its story",
    cells.length >= FEWEST_ON_MAP && cellMap(cells),
    table("cell-table", columns, cells, (cell) => cell.name),
    cells_left_out > 0 && quiet(`${counted(cells_left_out, "quieter cell")} left out. A filter brings them in.`),
  );
}

/** @param {Overview} overview */
export function limitsSection({ cells, cells_left_out }) {
  if (!state.live) return null;
  const names = new Set(cells.map((cell) => cell.name.split("/")[0]));
  /** @param {Limit} limit */
  const isShown = ({ cell }) => names.has(cell) || (cells_left_out > 0 && hasCell(cell, holderOf(cell)?.labels ?? {}));
  /** @param {Limit} limit */
  const share = ({ used, total }) => (used === null || total === 0 ? 1 : used / total);
  const limits = state.live.limits.filter(isShown).sort((a, b) => share(b) - share(a) || a.name.localeCompare(b.name));
  /** @param {Limit} limit */
  const spent = ({ used, total, unit, per }) => {
    const amounts = unit === "bytes" ? [size(used ?? 0), size(total)] : [number(used ?? 0), `${number(total)} ${unit}`];
    return used === null ? "its count cannot be read" : `${amounts.join(" of ")}${per ? ` per ${per}` : ""}`;
  };
  /** @type {Column<Limit>[]} */
  const columns = [
    { title: "Cell", kind: "name lead", content: (limit) => cellLink(limit.cell) },
    {
      title: "Limit",
      kind: "name",
      content: ({ name, shared_by }) => [name, shared_by && html("span", { class: "quiet" }, ` by ${shared_by}`)],
    },
    {
      title: "Spent",
      kind: "spent",
      content: (it) => [
        gauge(share(it), share(it) >= 1 ? "attack" : share(it) >= 0.8 ? "denied" : "allowed"),
        spent(it),
      ],
    },
  ];
  const key = (/** @type {Limit} */ limit) => JSON.stringify([limit.cell, limit.name, limit.unit]);
  const none = quiet("No open cell here has a ", html("code", {}, "[[limit]]"), " with a total, or an upload limit.");
  const content = limits.length > 0 ? table("limit-table", columns, limits, key) : none;
  return section("limits", "Limits", "as they stand now, the most spent first", content);
}

/** @type {(groups: Group[], keys: (group: Group) => string[][]) => {key: string[], groups: Group[]}[]} */
function gathered(groups, keys) {
  /** @type {Map<string, {key: string[], groups: Group[]}>} */
  const found = new Map();
  for (const group of groups.filter((group) => group.class === "allowed")) {
    for (const key of keys(group)) {
      const entry = found.get(JSON.stringify(key)) ?? { key, groups: [] };
      entry.groups.push(group);
      found.set(JSON.stringify(key), entry);
    }
  }
  return [...found.values()];
}

/** @typedef {ReturnType<typeof gathered>[number]} Gathered */

/** @type {(title: string, place: number, filter?: keyof Route) => Column<Gathered>} */
const keyColumn = (title, place, filter) => ({
  title,
  kind: place ? "name" : "name lead",
  content: ({ key }) => (filter ? filterLink(filter, key[place] ?? "") : key[place]),
});

/** @type {(field: "count" | "bytes_out" | "bytes_in") => (entry: Gathered) => number} */
const totalOf = (field) => (entry) => sumOf(entry.groups, (group) => group[field]);

/** @param {Overview} overview */
export function secretsSection({ groups }) {
  const uses = gathered(groups, (it) =>
    (it.secret ? it.secret.split(",") : []).map((name) => [name, whoOf(it), it.host]),
  );
  const names = [keyColumn("Secret", 0), keyColumn("Program", 1, "program"), keyColumn("Host", 2, "host")];
  const columns = [...names, amountColumn("Uses", totalOf("count"))];
  const listed = table("secret-table", columns, uses, ({ key }) => JSON.stringify(key));
  return section("secrets", "Which secret went where", null, uses.length > 0 ? listed : quiet("No secret was used."));
}

/** @param {Overview} overview */
export function hostsSection({ groups }) {
  const hosts = gathered(groups, (it) => [[it.host]]).sort((a, b) => totalOf("bytes_out")(b) - totalOf("bytes_out")(a));
  const columns = [
    keyColumn("Host", 0, "host"),
    amountColumn("Allowed", totalOf("count")),
    amountColumn("Out", totalOf("bytes_out"), size),
    amountColumn("In", totalOf("bytes_in"), size),
  ];
  const listed = table("host-table", columns, hosts, ({ key }) => JSON.stringify(key));
  return section("hosts", "Bytes by host", null, hosts.length > 0 ? listed : quiet("Nothing was allowed."));
}

/** The worst first. @param {Chain[]} chains */
export function chainList(chains) {
  const order = Object.keys(CHAIN_STATES);
  const sorted = chains.toSorted((a, b) => order.indexOf(a.state) - order.indexOf(b.state));
  /** @type {Column<Chain>[]} */
  const columns = [
    {
      title: "Verdict",
      kind: "words",
      content: (chain) => {
        const [tone = "", text = ""] = CHAIN_STATES[chain.state];
        const lines = chain.verdict.slice(0, tone === "allowed" && chains.length > 1 ? 1 : undefined);
        return [html("p", {}, badge(tone, text), " ", html("code", {}, chain.log)), lines.map((line) => quiet(line))];
      },
    },
  ];
  return table("chain-table", columns, sorted, (chain) => chain.log);
}
