const attacks = rows.filter((row) => row.class === "attack");

function drawHeadline() {
  const tile = (tone, figure, label, click) =>
    html("button", { type: "button", class: `tile ${tone}`, click }, html("b", {}, figure), " ", label);
  const ofKind = (tone, count, label) => tile(count ? tone : "plain", number(count), label, () => showOnly({ kind: tone }));
  const intact = data.chains.filter((chain) => chain.intact).length;
  const secrets = new Set(data.secrets.map((use) => use.secret)).size;
  byId("headline").append(
    ofKind("attack", attacks.length, attacks.length === 1 ? "sign of attack" : "signs of attack"),
    ofKind("denied", data.counts.denied, "denied"),
    ofKind("allowed", data.counts.allowed, "allowed"),
    ofKind("failed", data.counts.failed, "failed"),
    tile("life", number(secrets), secrets === 1 ? "secret used" : "secrets used", () => byId("uses").focus()),
    tile(intact === data.chains.length ? "allowed" : "attack", `${number(intact)} of ${number(data.chains.length)}`,
      "logs verified", () => byId("chains").focus()));
}

function drawNotices() {
  const notices = [
    data.damaged_lines && `${counted(data.damaged_lines, "line")} could not be read: see Chains.`,
    data.missing.length && `The counts are not complete. ${data.missing[0]}`,
    data.missing.length > 1 && `(And ${counted(data.missing.length - 1, "more gap")}: see Chains.)`,
    data.merged && "There were too many names to keep. Counts are exact, and the rest are under (others).",
    data.left_out && `The table leaves out its ${counted(data.left_out, "smallest row")}.`,
  ].filter(Boolean);
  if (notices.length) byId("notices").append(html("p", { class: "notice" }, notices.join(" ")));
}

function drawSteps(cell) {
  if (!cell.steps) return html("p", { class: "quiet" }, "There were too many cells. Make a report with --cell for this one.");
  let expected = 0;
  const lines = cell.steps.flatMap((run) => {
    const gap = run.after - expected;
    expected = run.after + run.times;
    const left = `${counted(gap, "step")} left out; cellgate log show lists them all`;
    return [
      gap > 0 && html("tr", {}, html("td", { class: "quiet", colspan: 6 }, left)),
      html("tr", { class: `step-${run.tone}` },
        td("time number", String(run.seq)), td("time", brief(run.time)), td("", badge(run.tone, run.verb)),
        td("name", run.who), td("name", run.what),
        td("quiet", run.note, run.times > 1 && html("b", {}, ` \u00d7${number(run.times)}`))),
    ];
  });
  const heading = ["Record", "Time", "Step", "Program", "Object", "Notes"].map((title) => html("th", {}, title));
  return html("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": `Steps of ${cell.name}` },
    html("table", {}, html("thead", {}, html("tr", {}, heading)), html("tbody", {}, lines)));
}

/** Steps are drawn when their cell is opened. */
function drawCells() {
  const signs = new Map();
  for (const name of attacks.flatMap((row) => row.cells)) signs.set(name, (signs.get(name) ?? 0) + 1);
  const weight = (cell) => signs.get(cell.name) ?? 0;
  const cells = [...data.cells].sort((a, b) => weight(b) - weight(a) || b.counts.denied - a.counts.denied);
  for (const cell of cells) {
    const { first, last, allowed, denied } = cell.counts;
    const toggle = ({ target }) => target.children.length === 1 && target.append(drawSteps(cell));
    byId("cells").append(html("details", { toggle }, html("summary", {},
      html("b", {}, cell.name),
      weight(cell) && badge("attack", `${counted(weight(cell), "sign")} of attack`),
      denied && badge("denied", `${number(denied)} denied`),
      badge("allowed", `${number(allowed)} allowed`),
      html("span", { class: "time" }, `${brief(first)} to ${brief(last)}`))));
  }
  if (cells.length === 1) byId("cells").querySelector("details").open = true;
}

function drawChains() {
  for (const chain of [...data.chains].sort((a, b) => a.intact - b.intact)) {
    const state = chain.intact ? badge("allowed", "intact") : badge("attack", "not verified");
    byId("chains").append(html("details", chain.intact && data.chains.length > 1 ? {} : { open: "" },
      html("summary", {}, state, html("span", { class: "name" }, chain.log)),
      chain.verdict.map((line) => html("p", {}, line))));
  }
}

function drawUses() {
  byId("secrets").append(table([
    ["Secret", "name", (use) => use.secret], ["Program", "name", (use) => use.program],
    ["Host", "name", (use) => use.host], ["Uses", "number", (use) => number(use.uses)],
  ], data.secrets));
  byId("hosts").append(table([
    ["Host", "name", (host) => host.host], ["Decisions", "number", (host) => number(host.count)],
    ["Out", "number", (host) => size(host.bytes_out)], ["In", "number", (host) => size(host.bytes_in)],
  ], data.hosts));
}

function interval(milliseconds) {
  const units = [[86400e3, "day"], [3600e3, "hour"], [60e3, "minute"], [1e3, "second"], [1, "millisecond"]];
  const [length, unit] = units.find(([length]) => milliseconds >= length);
  return counted(milliseconds / length, unit);
}

const { records, first, last } = data.counts;
byId("scope").append(records
  ? `${counted(records, "record")} of ${counted(data.cells.length, "cell")}, from ${dated(first)} to ${dated(last)} UTC`
  : "No records.");
byId("made").append(`Made by cellgate ${data.version}. This page loads nothing.`);
byId("interval").append(`each bar is ${interval(data.timeline.milliseconds)}`);
byId("theme").addEventListener("click", () => {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = isDark ? "light" : "dark";
});
drawNotices();
drawHeadline();
byId("timeline").append(drawTimeline(data.timeline));
byId("reach").append(drawReach(rows, (search) => showOnly({ search })));
startFindings();
drawUses();
drawCells();
drawChains();
