// The pictures. Each has a fixed number of marks, or small ones, so that it reads the same for 5 cells or 500.

import { svg } from "./dom.js";
import { counted, dated, number, timeAt, whoOf } from "./format.js";
import { quiet } from "./parts.js";
import { brief, linkTo } from "./state.js";

/** On a phone there is less of a picture, so that its text is not made smaller. */
const chartWidth = () => Math.max(300, Math.min(600, document.documentElement.clientWidth - 50));

/**
 * A lane for each kind, each to its own scale, so that one sign of attack shows among a million requests.
 * @param {Timeline} timeline
 */
export function timelineChart({ milliseconds, intervals }) {
  const numbers = Object.keys(intervals).map(Number);
  if (numbers.length === 0) return quiet("No decisions.");
  const [first, width, lane, tallest] = [Math.min(...numbers), chartWidth(), 72, 48];
  const span = Math.max(Math.max(...numbers) - first + 1, 24);
  const step = width / span;
  const lanes = Object.entries({ allowed: "Allowed", denied: "Denied or failed", attack: "Signs of attack" });
  const drawn = lanes.map(([tone, title], index) => {
    const base = lane * (index + 1) - 6;
    const counts = numbers.map((interval) => intervals[interval]?.[index] ?? 0);
    const peak = Math.max(...counts);
    const bars = numbers.map((interval, place) => {
      const count = counts[place] ?? 0;
      const height = Math.max(3, (tallest * count) / peak);
      const [since, until] = [timeAt(interval * milliseconds), timeAt((interval + 1) * milliseconds)];
      const box = { x: (interval - first) * step, y: base - height, width: step * 0.8, height, rx: 1 };
      const name = svg("title", {}, `${dated(since)}: ${number(count)}`);
      return count > 0 && svg("a", { href: linkTo({ since, until }), tabindex: -1 }, svg("rect", box, name));
    });
    return svg(
      "g",
      { class: tone },
      svg("text", { class: "lane", x: 0, y: base - tallest - 5 }, title),
      svg("text", { x: width, y: base - tallest - 5, "text-anchor": "end" }, `peak ${number(peak)}`),
      svg("line", { x1: 0, x2: width, y1: base, y2: base }),
      bars,
    );
  });
  const ticks = ["start", "middle", "end"].map((anchor, index) => {
    const interval = Math.round((span * index) / 2);
    const place = { x: interval * step, y: lane * 3 + 10, "text-anchor": anchor };
    return svg("text", place, brief(timeAt((first + interval) * milliseconds)));
  });
  const label = "Decisions over time. The tables give each group's first and last time.";
  return svg("svg", { viewBox: `0 0 ${width} ${lane * 3 + 16}`, role: "img", "aria-label": label }, drawn, ticks);
}

/** @typedef {{program: string, host: string, tone: string, count: number}} Link */

/** The gravest first. @param {Group[]} groups @returns {Link[]} */
function linksOf(groups) {
  /** @type {Map<string, Link>} */
  const links = new Map();
  for (const group of groups.filter((group) => group.host && whoOf(group) && group.sign !== "scrubbed_echo")) {
    const [program, host, tone] = [whoOf(group), group.host, group.class];
    const key = JSON.stringify([program, host, tone]);
    // What was allowed and then stopped has a group of its own, and did not reach the host.
    const count = group.count - group.failed + (links.get(key)?.count ?? 0);
    if (count > 0) links.set(key, { program, host, tone, count });
  }
  return [...links.values()];
}

/** Programs on the left and hosts on the right: first those of the gravest groups, then the busiest. @param {Group[]} groups */
export function reachChart(groups) {
  const all = linksOf(groups);
  if (all.length === 0) return quiet("No traffic.");
  const [most, width, height] = [12, chartWidth(), 214];
  const [left, right] = [width * 0.29, width * (width < 500 ? 0.54 : 0.64)];
  const busiest = all.toSorted((a, b) => b.count - a.count);
  /** @type {(side: "program" | "host", links: Link[]) => string[]} */
  const names = (side, links) => [...new Set(links.map((link) => link[side]))];
  const hosts = [...new Set([...names("host", all).slice(0, most / 2), ...names("host", busiest)])].slice(0, most);
  const toHosts = all.filter((link) => hosts.includes(link.host));
  const programs = names("program", toHosts).slice(0, most);
  const links = toHosts.filter((link) => programs.includes(link.program));
  /** @param {string} host */
  const firstCaller = (host) => programs.indexOf(links.find((link) => link.host === host)?.program ?? "");
  hosts.sort((a, b) => firstCaller(a) - firstCaller(b));
  /** @type {(names: string[], name: string) => number} */
  const y = (names, name) => ((names.indexOf(name) + 0.5) * height) / names.length;

  const paths = links.toReversed().map((link) => {
    const [from, to, middle] = [y(programs, link.program), y(hosts, link.host), (left + right) / 2];
    // Links between the same two names bow apart, so that none hides another.
    const twins = links.filter(({ program, host }) => program === link.program && host === link.host);
    const bow = (twins.indexOf(link) - (twins.length - 1) / 2) * 8;
    const word = link.tone === "allowed" ? "allowed" : "stopped or suspect";
    const attributes = {
      class: link.tone,
      d: `M${left} ${from}C${middle} ${from + bow} ${middle} ${to + bow} ${right} ${to}`,
      "stroke-width": 1.5 + Math.log10(link.count) * 0.7,
      "stroke-dasharray": link.tone === "allowed" ? "none" : "5 3",
    };
    return svg("path", attributes, svg("title", {}, `${link.program} to ${link.host}: ${number(link.count)} ${word}`));
  });
  /** @type {(names: string[], side: "program" | "host", x: number, direction: number) => Element[]} */
  const nodes = (names, side, x, direction) =>
    names.map((name) => {
      const room = Math.floor((direction < 0 ? x : width - x) / 6.8) - 1;
      const tone = all.find((link) => link[side] === name)?.tone;
      const place = { x: x + 9 * direction, y: y(names, name) + 4, "text-anchor": direction < 0 ? "end" : "start" };
      return svg(
        "a",
        { class: `node ${tone}`, href: linkTo({ [side]: name }), "aria-label": `Filter by ${name}`, "data-key": name },
        svg("title", {}, name),
        svg("circle", { cx: x, cy: y(names, name), r: 4 }),
        svg("text", place, name.length > room ? `…${name.slice(1 - room)}` : name),
      );
    });
  const shown = [
    `${programs.length} of ${counted(names("program", all).length, "program")}`,
    `${hosts.length} of ${counted(names("host", all).length, "host")}`,
  ];
  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height + 18}`, role: "group", "aria-label": "Programs and hosts" },
    svg("g", {}, paths),
    svg("g", {}, nodes(programs, "program", left, -1)),
    svg("g", {}, nodes(hosts, "host", right, 1)),
    svg("text", { x: width / 2, y: height + 14, "text-anchor": "middle" }, shown.join(", ")),
  );
}

/** @type {(fraction: number, tone: string) => Element} */
export const gauge = (fraction, tone) =>
  svg(
    "svg",
    { class: `gauge ${tone}`, "aria-hidden": "true" },
    svg("rect", { class: "track", width: "100%", height: "100%", rx: 4 }),
    svg("rect", { width: `${Math.min(100, fraction * 100)}%`, height: "100%", rx: 4 }),
  );
