// A report has no server, so this does the sums of `audit/src/board/overview.rs` from the rows in its file.

import { hasCell, hasSubject } from "./filters.js";
import { timeAt } from "./format.js";
import { isSettled } from "./groups.js";

const MAX_BARS = 120;
const CLASSES = ["attack", "missing_rule", "by_design", "failed", "allowed"];

/** @typedef {ReportData["rows"][number]} Row */

/** @returns {Traffic} */
const noTraffic = () => ({ records: 0, bytes_out: 0, bytes_in: 0, tokens_in: 0, tokens_out: 0 });

/** @returns {Totals} */
const noTotals = () => ({ ...noTraffic(), allowed: 0, denied: 0, failed: 0, signs: 0, first: null, last: null });

/** @type {(sum: Traffic & {first: string | null, last: string | null}, row: Row) => void} */
function addTraffic(sum, [, , first, last, records, , , bytesOut, bytesIn, tokensIn, tokensOut]) {
  sum.records += records;
  sum.bytes_out += bytesOut;
  sum.bytes_in += bytesIn;
  sum.tokens_in += tokensIn;
  sum.tokens_out += tokensOut;
  const [from, to] = [timeAt(first), timeAt(last)];
  if (!sum.first || from < sum.first) sum.first = from;
  if (!sum.last || to > sum.last) sum.last = to;
}

/** Whether its decisions allowed, denied or failed. @param {Group | undefined} group */
function decisionOf(group) {
  if (group?.class === "allowed" || group?.class === "failed") return group.class;
  return group?.reason ? "denied" : null;
}

/** @type {(data: ReportData, rows: Row[]) => Timeline} */
function timelineOf({ groups, intervals }, rows) {
  const decided = rows.filter((row) => row[5] > 0);
  const times = decided.map((row) => row[2]).sort((a, b) => a - b);
  const span = (times.at(-1) ?? 0) - (times[0] ?? 0);
  /** @type {Timeline} */
  const timeline = { milliseconds: intervals.find((it) => Math.floor(span / it) < MAX_BARS) ?? span, intervals: {} };
  for (const [, place, first, , , count] of decided) {
    const [group, interval] = [groups[place ?? -1], Math.floor(first / timeline.milliseconds)];
    const decision = decisionOf(group);
    const lanes = [decision === "allowed", decision === "denied" || decision === "failed", group?.class === "attack"];
    const earlier = timeline.intervals[interval];
    timeline.intervals[interval] = lanes.map((isIn, lane) => (earlier?.[lane] ?? 0) + (isIn ? count : 0));
  }
  return timeline;
}

/** The gravest first. @type {(data: ReportData, rows: Row[]) => Group[]} */
function groupsOf(data, rows) {
  /** @type {Map<Group, {group: Group, cells: Set<string>}>} */
  const parts = new Map();
  for (const row of rows) {
    const [whole, cell] = [data.groups[row[1] ?? -1], data.cells[row[0]]];
    if (!whole || !cell) continue;
    const part = parts.get(whole) ?? { group: { ...whole, first: "", last: "" }, cells: new Set() };
    parts.set(whole, part);
    addTraffic(part.group, row);
    part.group.count += row[5];
    part.group.failed += row[6];
    part.cells.add(cell.name);
  }
  /** @param {Group} group */
  const gravity = (group) =>
    CLASSES.indexOf(group.class) * 100 + data.signs.indexOf(group.sign ?? "") * 2 + Number(!group.secret);
  return [...parts.values()]
    .map(({ group, cells }) => ({ ...group, cells: [...cells].sort().slice(0, 50), cell_count: cells.size }))
    .sort((a, b) => gravity(a) - gravity(b) || b.count - a.count || a.first.localeCompare(b.first));
}

/** @type {(data: ReportData, hasTime: (millisecond: number) => boolean) => Overview} */
export function recount(data, hasTime) {
  const [cellsIn, groupsIn] = [data.cells.map((it) => hasCell(it.name, it.labels)), data.groups.map(hasSubject)];
  const isRestIn = hasSubject({});
  const rows = data.rows.filter(([cell, group, first]) => {
    return cellsIn[cell] && (group === null ? isRestIn : groupsIn[group]) && hasTime(first);
  });
  const totals = noTotals();
  /** @type {Map<string, CellTotals>} */
  const cells = new Map();
  /** @type {Map<Group, Set<CellTotals>>} */
  const signs = new Map();
  for (const row of rows) {
    const [onRecord, group] = [data.cells[row[0]], data.groups[row[1] ?? -1]];
    if (!onRecord) continue;
    const cell = Object.assign(cells.get(onRecord.name) ?? noTotals(), onRecord);
    cells.set(cell.name, cell);
    const decision = decisionOf(group);
    for (const sum of [totals, cell]) {
      addTraffic(sum, row);
      if (decision) sum[decision] += row[5];
    }
    if (group?.class === "attack" && !isSettled(group)) signs.set(group, (signs.get(group) ?? new Set()).add(cell));
  }
  totals.signs = signs.size;
  for (const cell of [...signs.values()].flatMap((set) => [...set])) cell.signs += 1;
  /** @type {(a: CellTotals, b: CellTotals) => number} */
  const gravestFirst = (a, b) => b.signs - a.signs || b.denied - a.denied || (b.last ?? "").localeCompare(a.last ?? "");
  return {
    version: data.version,
    notices: data.notices,
    totals,
    timeline: timelineOf(data, rows),
    groups: groupsOf(data, rows),
    groups_left_out: 0,
    cells: [...cells.values()].sort(gravestFirst),
    cells_left_out: 0,
  };
}
