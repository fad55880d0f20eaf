"use strict";
// Every string from a log reaches the page through `append` or `setAttribute`, and so stays text.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);
const td = (kind, ...children) => html("td", { class: kind }, ...children);

/** Each column is its heading, its class, and a function from an item to its content. */
function table(columns, items) {
  if (items.length === 0) return html("p", { class: "quiet" }, "None.");
  const heading = columns.map(([title, kind]) => html("th", { class: kind === "number" ? kind : "" }, title));
  const row = (item) => html("tr", {}, columns.map(([, kind, content]) => td(kind, content(item))));
  return html("table", {}, html("thead", {}, html("tr", {}, heading)), html("tbody", {}, items.map(row)));
}

const number = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const dated = (time) => time.slice(0, 19).replace("T", " ");
const isOneDay = data.counts.first?.slice(0, 10) === data.counts.last?.slice(0, 10);
const brief = (time) => (isOneDay ? time.slice(11, 19) : dated(time));

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${" KMGT"[power]}iB` : `${bytes} B`;
}

