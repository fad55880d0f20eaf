// Signs of attack and denials, in groups, and what can be done about each.

import { block, html } from "./dom.js";
import { counted, dated, endpoint, number, whoOf } from "./format.js";
import { amountColumn, badge, button, cellLink, fact, filterLink, quiet, section, table, whileIdle } from "./parts.js";
import { act, brief, changed, may, state, toggle } from "./state.js";

const KINDS = { missing_rule: "no rule", by_design: "by design", failed: "failed", allowed: "allowed" };

/** @param {Group} group */
export const isSettled = (group) => group.review !== null && group.review.changed === null;

/** @param {Group} group */
const isOpen = (group) => state.flags.has(`open ${group.id}`);

/** @type {(id: string) => string} */
function fieldValue(id) {
  const field = document.getElementById(id);
  return field instanceof HTMLInputElement || field instanceof HTMLSelectElement ? field.value : "";
}

/** @param {Group} group */
function unfold(group) {
  state.whole.delete(group.id);
  state.trials.delete(group.id);
  toggle(`open ${group.id}`);
  // A review is of the group in every cell, and covers just what this shows, whatever comes while a note is typed.
  if (isOpen(group)) {
    act(`load ${group.id}`, async (live) => {
      state.whole.set(group.id, /** @type {Group} */ (await live.call("GET", ["groups", group.id])));
      return null;
    });
  }
}

/** @param {Group} group */
function kindOf(group) {
  const name = group.class === "attack" ? (group.sign?.replaceAll("_", " ") ?? "") : KINDS[group.class];
  return [
    badge(isSettled(group) ? "plain" : group.class, name),
    group.new && badge("life", "new"),
    group.review?.changed && badge("life", "back"),
  ];
}

/** @param {Group} group */
function cellsOf({ cells, cell_count }) {
  const links = cells.slice(0, cell_count > 2 ? 1 : 2).map((name, index) => [index > 0 && ", ", cellLink(name)]);
  return [links, cell_count > 2 && html("span", { class: "quiet" }, ` +${number(cell_count - 1)}`)];
}

/** @param {Group} group */
const whatOf = (group) =>
  group.meaning
    ? filterLink("reason", group.sign ?? "", group.meaning)
    : html("code", {}, filterLink("reason", group.reason ?? "", group.why));

/** @type {Column<Group>[]} */
const GROUP_COLUMNS = [
  { title: "Kind", kind: "lead", content: kindOf },
  { ...amountColumn("Count", (group) => group.count), kind: "number lead" },
  { title: "Program", kind: "name", content: (group) => filterLink("program", whoOf(group)), order: whoOf },
  {
    title: "Host",
    kind: "name",
    content: (group) => filterLink("host", group.host, endpoint(group.host, group.port)),
    order: (group) => group.host,
  },
  { title: "Reason", kind: "words early", content: whatOf, order: (group) => group.why },
  { title: "Cells", kind: "name", content: cellsOf, order: (group) => group.cells[0] ?? "" },
  { title: "Last", kind: "time early", content: (group) => brief(group.last), order: (group) => group.last },
  {
    title: "",
    kind: "end",
    content: (group) =>
      button(may("approver") && !isSettled(group) ? "Review" : "Details", () => unfold(group), {
        id: `unfold-${group.id}`,
        "aria-expanded": String(isOpen(group)),
      }),
  },
];

/** @param {Review} review */
function reviewText({ ruling, time, approver, reviewer, note, changed }) {
  const who = reviewer && reviewer !== approver ? `${reviewer} (${approver})` : approver;
  const done = `${ruling === "allowed" ? "Made a rule" : "Reviewed"} by ${who} at ${dated(time)}.`;
  return [done, changed && html("b", {}, ` It is back, since ${changed}.`), note && block(note, "note")];
}

/** @type {(group: Group, whole: Group, list: string) => Content} */
function reviewForm(group, whole, list) {
  const path = ["groups", group.id, "review"];
  /** @type {(method: string, body: object | undefined, text: string) => void} */
  const send = (method, body, text) => {
    const work = async (/** @type {Live} */ live) => {
      await live.call(method, path, body);
      state.flags.delete(`open ${group.id}`);
      return text;
    };
    act(group.id, work, list);
  };
  if (isSettled(group)) {
    return button("Take the review back", () => send("DELETE", undefined, "It is open again."), whileIdle(group.id));
  }
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    const [note, name] = [fieldValue(`note-${group.id}`), fieldValue(`name-${group.id}`)];
    send("PUT", { note, name, until: whole.last }, "Marked as reviewed. It comes back only if it changes.");
  };
  const name = state.live?.me?.name.replace(/^token:/, "");
  return [
    html(
      "form",
      { submit },
      html("label", { class: "wide" }, "Note", html("input", { id: `note-${group.id}`, maxlength: 2000 })),
      html("label", {}, "Your name", html("input", { id: `name-${group.id}`, maxlength: 100, value: name })),
      html("button", { class: "primary", ...whileIdle(group.id) }, "Mark as reviewed"),
    ),
    quiet(`That covers all ${number(whole.count)} in ${counted(whole.cell_count, "cell")}, whatever the filters.`),
  ];
}

/** @type {(group: Group, list: string) => Content} */
function ruleForm(group, list) {
  const [trial, path] = [state.trials.get(group.id), ["groups", group.id, "rule"]];
  const preview = () =>
    act(group.id, async (live) => {
      const cell = fieldValue(`for-${group.id}`);
      state.trials.set(group.id, { .../** @type {RuleTrial} */ (await live.call("POST", path, { cell })), cell });
      return null;
    });
  const forget = () => state.trials.delete(group.id) && changed();
  const cells = group.cells.map((name) => html("option", { value: name, "data-key": name }, name));
  const choice = html(
    "div",
    { class: "controls" },
    html("label", {}, "For", html("select", { id: `for-${group.id}`, change: forget }, cells)),
    button("Preview the rule", preview, whileIdle(group.id)),
  );
  if (!trial) return choice;
  const add = async (/** @type {Live} */ live) => {
    const added = /** @type {RuleTrial} */ (await live.call("POST", path, { cell: trial.cell, confirm: trial.rule }));
    state.flags.delete(`open ${group.id}`);
    return [`The rule is added for ${trial.cell}.`, ...added.warnings].join(" ");
  };
  return [
    choice,
    html(
      "div",
      { class: "trial" },
      html("div", {}, html("h3", {}, "What the policy would open"), block(trial.diff || "Nothing new.", "diff")),
      html("div", {}, html("h3", {}, "What would have gone differently"), block(trial.replay, "replay")),
    ),
    trial.warnings.map((warning) => quiet(warning)),
    button(`Add the rule for ${trial.cell}`, () => act(group.id, add, list), {
      class: "primary",
      "data-steady": `rule ${group.id}`,
      ...whileIdle(group.id),
    }),
  ];
}

/** @type {(group: Group, list: string) => Content} */
function detailOf(group, list) {
  const whole = state.whole.get(group.id);
  const more = group.cell_count - group.cells.length;
  const rule = state.trials.get(group.id)?.rule ?? group.remedy?.rule;
  const caution = quiet("The cell chose these names, so add only what you recognise.");
  const canAdd = may("admin") && !isSettled(group);
  return [
    html(
      "dl",
      {},
      fact("What", [html("code", { class: "line" }, group.why), group.detail]),
      fact("When", `From ${dated(group.first)} to ${dated(group.last)} UTC`),
      fact("Cells", [group.cells.map((name) => [cellLink(name), " "]), more > 0 && `and ${number(more)} more`]),
      fact("Run by", group.script && group.program),
      fact("Decided by", group.rule),
      fact(
        "Requests",
        group.requests.length > 0 && group.requests.map((line) => html("code", { class: "line" }, line)),
      ),
      fact("Review", group.review && reviewText(group.review)),
      fact("Rule", group.remedy?.none && `None is offered: ${group.remedy.none}.`),
      fact("Rule", rule && [block(rule, "rule"), caution, canAdd && ruleForm(group, list)]),
      fact("Or", may("approver") && whole && rule && reviewForm(group, whole, list)),
      fact("Next", may("approver") && whole && !rule && reviewForm(group, whole, list)),
      fact("Next", state.live && !may("approver") && "Your token can only read. An approver can review this."),
    ),
  ];
}

/** @type {(id: string, groups: Group[], none: string) => Content} */
function groupList(id, groups, none) {
  const flag = `reviewed ${id}`;
  const isWanted = (/** @type {Group} */ group) => !state.flags.has("only new") || group.new !== false;
  const [open, settled] = [groups.filter((it) => !isSettled(it) && isWanted(it)), groups.filter(isSettled)];
  /** @type {(name: string, items: Group[]) => Content} */
  const listed = (name, items) =>
    table(
      `${id}-${name}`,
      GROUP_COLUMNS,
      items,
      (group) => group.id,
      (group) => isOpen(group) && detailOf(group, id),
    );
  return [
    open.length > 0 ? listed("open", open) : quiet(settled.length > 0 ? "All have been reviewed." : none),
    settled.length > 0 &&
      button(`${number(settled.length)} reviewed`, () => toggle(flag), {
        class: "more",
        "data-key": "reviewed",
        "aria-expanded": String(state.flags.has(flag)),
      }),
    settled.length > 0 && state.flags.has(flag) && listed("reviewed", settled),
  ];
}

/** @param {Overview} overview */
export function signsSection({ groups, totals }) {
  const signs = groups.filter((group) => group.class === "attack");
  const list = groupList("signs", signs, "None. A sign is a reason to look, and would be listed here first.");
  const node = section("signs", "Signs of attack", totals.signs > 0 && "the gravest first", list);
  node.classList.toggle("alarmed", totals.signs > 0);
  return node;
}

/** @param {Overview} overview */
export function denialsSection({ groups, groups_left_out }) {
  const denials = groups.filter((group) => group.class !== "attack" && group.class !== "allowed");
  const onlyNew = html("input", { type: "checkbox", change: () => toggle("only new") });
  return section(
    "denials",
    "Denials",
    "and failures, by program, host and reason",
    groups.some((group) => group.new !== null) && html("label", { class: "check" }, onlyNew, "New only"),
    groupList("denials", denials, "Nothing else was denied."),
    groups_left_out > 0 && quiet(`${counted(groups_left_out, "smaller group")} left out. A filter brings them in.`),
  );
}
