const KINDS = { attack: "sign of attack", missing_rule: "no rule", by_design: "by design", failed: "failed", allowed: "allowed" };
const PAGE = 50;

const rows = data.findings.map(({ group, ...rest }, rank) => {
  const row = { ...group, ...rest, rank, who: group.script ?? group.program, host: group.host ?? "" };
  const host = row.host.includes(":") ? `[${row.host}]` : row.host;
  row.target = row.port === undefined ? row.host : `${host}:${row.port}`;
  row.where = row.cells.length > 2 ? `${row.cells[0]} and others` : row.cells.join(", ");
  row.text = [row.program, row.who, row.target, row.why, row.rule, row.sign, ...row.cells].join(" ").toLowerCase();
  return row;
});

/** Each is its heading, the field that it sorts by, and its class. */
const COLUMNS = [
  ["Kind", "rank", ""], ["Count", "count", "number"], ["Program", "who", "name"], ["Host", "target", "name"],
  ["Reason", "why", "name"], ["Cells", "where", "name"], ["First", "first", "time"], ["Last", "last", "time"],
];
const view = { field: "rank", direction: 1, shown: PAGE };

function matching() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const [kind, cell, onlyNew] = [byId("kind").value, byId("cell").value, byId("new").checked];
  const isOfKind = (row) =>
    ({ "": true, denied: "reason" in row && row.class !== "failed" })[kind] ?? row.class === kind;
  const passes = (row) =>
    isOfKind(row) && (!cell || row.cells.includes(cell)) && (!onlyNew || row.new) && words.every((word) => row.text.includes(word));
  const { field, direction } = view;
  return rows.filter(passes).sort((a, b) => direction * ((a[field] > b[field]) - (a[field] < b[field])));
}

function drawRows(shown = PAGE) {
  const found = matching();
  view.shown = shown;
  byId("table").tBodies[0].replaceChildren(...found.slice(0, shown).map(drawRow));
  byId("matching").value = `${counted(found.length, "row")}, ${counted(sum(found, (row) => row.count), "record")}`;
  byId("more").hidden = found.length <= shown;
}

function drawRow(row) {
  let detail = null;
  const toggle = ({ target }) => {
    detail ??= drawDetail(row);
    if (detail.isConnected) detail.remove();
    else line.after(detail);
    target.setAttribute("aria-expanded", detail.isConnected);
  };
  const line = html("tr", {},
    td("time", badge(row.class, KINDS[row.class]), row.new && badge("new", "new")),
    td("number", number(row.count)), td("name", row.who), td("name", row.target),
    td("name", row.why, row.failed && html("span", { class: "quiet" }, `; ${number(row.failed)} then stopped`)),
    td("name", row.where), td("time", brief(row.first)), td("time", brief(row.last)),
    td("number", html("button", { type: "button", "aria-expanded": false, click: toggle }, row.remedy?.rule ? "Rule" : "Details")));
  return line;
}

function drawDetail(row) {
  const say = (label, text) => text && html("p", {}, html("b", {}, `${label} `), text);
  return html("tr", { class: "detail" }, html("td", { colspan: COLUMNS.length + 1 },
    say("Sign of attack:", row.meaning && `${row.meaning}.`),
    row.detail && html("p", {}, row.detail),
    say("Run by:", row.script && row.program),
    say("Rule:", row.rule),
    say("Cells:", row.cells.join(", ")),
    say("Traffic:", "bytes_out" in row && `${size(row.bytes_out)} out, ${size(row.bytes_in)} in, ${number(row.failed)} then refused or failed.`),
    say("No rule is suggested:", row.remedy?.none && `${row.remedy.none}.`),
    say("This would allow it.", row.remedy?.rule && "The cell chose these names, so add only what you recognise."),
    row.remedy?.rule && html("pre", {}, row.remedy.rule)));
}

function showOnly({ search = "", kind = "" }) {
  [byId("search").value, byId("kind").value, byId("cell").value] = [search, kind, ""];
  drawRows();
  byId("findings").focus();
}

function startFindings() {
  const headings = COLUMNS.map(([title, field, kind]) => {
    const sort = () => {
      view.direction = view.field === field ? -view.direction : field === "count" ? -1 : 1;
      view.field = field;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
      drawRows();
    };
    const heading = html("th", { class: kind === "number" ? kind : "" }, html("button", { type: "button", click: sort }, title));
    return heading;
  });
  headings[0].setAttribute("aria-sort", "ascending");
  byId("table").tHead.append(html("tr", {}, headings, html("th", { "aria-label": "Details" })));

  const option = ([value, text]) => html("option", { value }, text);
  fill(byId("kind"), {}, [["", "all"], ["denied", "any denial"], ...Object.entries(KINDS)].map(option));
  fill(byId("cell"), {}, [["", "all"], ...data.cells.map(({ name }) => [name, name])].map(option));
  byId("only-new").hidden = !rows.some((row) => "new" in row);
  for (const id of ["search", "kind", "cell", "new"]) byId(id).addEventListener("input", () => drawRows());
  byId("more").addEventListener("click", () => {
    const before = view.shown;
    drawRows(before * 2);
    byId("table").tBodies[0].rows[before].querySelector("button").focus();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    byId("search").focus();
  });
  drawRows();
}

