// The report: fills the state from the data in its own file.

import { hasCell, hasSubject, millisecondOf } from "./filters.js";
import { recount } from "./recount.js";
import { start } from "./shell.js";
import { state } from "./state.js";

/** @type {ReportData} */
const data = JSON.parse(document.getElementById("data")?.textContent ?? "");
/** A time ago counts back from here, since a report is read long after it was made. */
const lastTime = data.rows.reduce((last, row) => Math.max(last, row[3]), 0);

function loadReport() {
  const { story: name, since, until } = state.route;
  const [from, to] = [
    since ? millisecondOf(since, lastTime) : -Infinity,
    until ? millisecondOf(until, lastTime) : Infinity,
  ];
  /** @param {number} time */
  const hasTime = (time) => time >= from && time < to;
  const isUsable = !Number.isNaN(from) && !Number.isNaN(to);
  state.problem = isUsable ? null : "Write a time ago (30s, 90m, 12h, 7d), or one in UTC (2026-01-31 09:30).";
  state.overview = isUsable ? recount(data, hasTime) : null;

  const logs = new Set(data.cells.filter((cell) => hasCell(cell.name, cell.labels)).flatMap((cell) => cell.logs));
  const isOfAllCells = !name && !state.route.cell && !state.route.label;
  state.chains = data.chains.filter((_, log) => isOfAllCells || logs.has(log));

  const story = data.stories.find(([cell]) => cell === name)?.[1];
  /** @param {Step} step */
  const isIn = (step) => hasSubject({ ...step, script: step.who }) && hasTime(Date.parse(step.time));
  state.story = story ? { ...story, steps: story.steps.map((step) => ({ ...step, is_hidden: !isIn(step) })) } : null;
}

state.footer = `Made by cellgate ${data.version}. This page loads nothing. Press / for the filters.`;
start(loadReport);
