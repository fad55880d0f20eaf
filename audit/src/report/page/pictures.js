const WIDTH = 620;

/** A lane for each kind, each to its own scale, so that one sign of attack shows among a million requests. */
function drawTimeline({ milliseconds, intervals }) {
  const numbers = Object.keys(intervals).map(Number);
  if (numbers.length === 0) return html("p", { class: "quiet" }, "No decisions.");
  const first = Math.min(...numbers);
  const span = Math.max(Math.max(...numbers) - first + 1, 24);
  const [lane, tallest, step] = [88, 64, WIDTH / span];
  const timeOf = (interval) => new Date(interval * milliseconds).toISOString();
  const lanes = [["allowed", "Allowed"], ["denied", "Denied or failed"], ["attack", "Signs of attack"]];

  const drawn = lanes.map(([tone, title], index) => {
    const base = lane * (index + 1) - 6;
    const peak = Math.max(...numbers.map((interval) => intervals[interval][index]));
    const bars = numbers.filter((interval) => intervals[interval][index] > 0).map((interval) => {
      const count = intervals[interval][index];
      const height = Math.max(3, (tallest * count) / peak);
      const box = { x: (interval - first) * step, y: base - height, width: step * 0.8, height, rx: 1 };
      return svg("rect", box, svg("title", {}, `${dated(timeOf(interval))}: ${number(count)}`));
    });
    return svg("g", { class: tone },
      svg("text", { class: "lane", x: 0, y: base - tallest - 5 }, title),
      svg("text", { x: WIDTH, y: base - tallest - 5, "text-anchor": "end" }, `peak ${number(peak)}`),
      svg("line", { x1: 0, x2: WIDTH, y1: base, y2: base }),
      bars);
  });
  const ticks = ["start", "middle", "end"].map((anchor, index) => {
    const interval = Math.round((span * index) / 2);
    return svg("text", { x: interval * step, y: lane * 3 + 10, "text-anchor": anchor }, brief(timeOf(first + interval)));
  });
  const label = "Decisions over time. The table below gives each group's first and last time.";
  return svg("svg", { viewBox: `0 0 ${WIDTH} ${lane * 3 + 16}`, role: "img", "aria-label": label }, drawn, ticks);
}

/** Programs on the left and hosts on the right: first those of the gravest rows, then the busiest. */
function drawReach(rows, choose) {
  const [most, height, left, right] = [14, 280, 170, 400];
  const traffic = rows.filter((row) => row.host && row.sign !== "scrubbed_echo");
  if (traffic.length === 0) return html("p", { class: "quiet" }, "No traffic.");
  const busiest = [...traffic].sort((a, b) => b.count - a.count);
  const leading = (side) => {
    const gravest = [...new Set(traffic.map((row) => row[side]))].slice(0, most / 2);
    return [...new Set([...gravest, ...busiest.map((row) => row[side])])].slice(0, most);
  };
  const [programs, hosts] = [leading("who"), leading("host")];
  const firstCaller = (host) => programs.findIndex((who) => traffic.some((row) => row.host === host && row.who === who));
  hosts.sort((a, b) => firstCaller(a) - firstCaller(b));
  const y = (names, name) => ((names.indexOf(name) + 0.5) * height) / names.length;

  const links = new Map();
  for (const row of traffic.filter(({ who, host }) => programs.includes(who) && hosts.includes(host))) {
    // What was allowed and then stopped has a row of its own, and did not reach the host.
    const [key, count] = [JSON.stringify([row.who, row.host, row.class]), row.count - (row.failed ?? 0)];
    if (count > 0) links.set(key, { ...row, count: count + (links.get(key)?.count ?? 0) });
  }
  const paths = [...links.values()].reverse().map((link) => {
    const [from, to, middle] = [y(programs, link.who), y(hosts, link.host), (left + right) / 2];
    // Links between the same two names bow apart, so that none hides another.
    const twins = [...links.values()].filter(({ who, host }) => who === link.who && host === link.host);
    const bow = (twins.indexOf(link) - (twins.length - 1) / 2) * 8;
    const path = svg("path", {
      class: link.class,
      d: `M${left} ${from}C${middle} ${from + bow} ${middle} ${to + bow} ${right} ${to}`,
      "stroke-width": 1.6 + Math.log10(link.count) * 1.1,
      "stroke-dasharray": link.reason ? "5 3" : "none",
    }, svg("title", {}, `${link.who} to ${link.host}: ${number(link.count)} ${link.reason ? "stopped" : "allowed"}`));
    return { link, path };
  });

  const nodes = (names, side, x, direction, room) => names.map((name) => {
    const light = (on) => () => paths.forEach(({ link, path }) => path.classList.toggle("faded", on && link[side] !== name));
    const shown = name.length > room ? `\u2026${name.slice(1 - room)}` : name;
    return svg("g", {
      class: `node ${traffic.find((row) => row[side] === name).class}`,
      tabindex: 0, role: "button", "aria-label": `Filter by ${name}`,
      mouseenter: light(true), mouseleave: light(false), focus: light(true), blur: light(false),
      click: () => choose(name),
      keydown: (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        choose(name);
      },
    },
      svg("title", {}, name),
      svg("circle", { cx: x, cy: y(names, name), r: 4 }),
      svg("text", { x: x + 9 * direction, y: y(names, name) + 4, "text-anchor": direction < 0 ? "end" : "start" }, shown));
  });
  const all = (side) => new Set(traffic.map((row) => row[side])).size;
  const scope = `${programs.length} of ${counted(all("who"), "program")}, ${hosts.length} of ${counted(all("host"), "host")}`;
  return svg("svg", { viewBox: `0 0 ${WIDTH} ${height + 16}`, role: "group", "aria-label": "Programs and hosts" },
    paths.map(({ path }) => path), nodes(programs, "who", left, -1, 24), nodes(hosts, "host", right, 1, 32),
    svg("text", { x: WIDTH / 2, y: height + 12, "text-anchor": "middle" }, `${scope}. Dashed lines were stopped.`));
}

