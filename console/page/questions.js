// Held requests: what each would do, and the answer to it.

import { html } from "./dom.js";
import { hasCell, hasSubject, millisecondOf } from "./filters.js";
import { counted, endpoint } from "./format.js";
import { badge, button, cellLink, fact, quiet, section, whileIdle } from "./parts.js";
import { act, may, state } from "./state.js";

/** @type {Record<string, [string, object]>} */
const EXTENTS = {
  once: ["this once", {}],
  minutes: ["for 10 minutes", { seconds: 600 }],
  always: ["for the cell's life", { always: true }],
};

/** Those that pass the filters. They are of the present, so a time that has ended has none. */
export function shownQuestions() {
  const { cells = [], questions = [] } = state.live ?? {};
  const isPast = millisecondOf(state.route.until, Date.now()) < Date.now();
  return questions.filter((question) => {
    const name = question.cell ?? question.machine ?? "";
    const labels = cells.find((cell) => cell.name === name)?.labels ?? {};
    const isOfCell = hasCell(name, labels) || state.route.story.startsWith(`${name}/`);
    return !isPast && isOfCell && hasSubject({ ...question, reason: "awaiting_approval" });
  });
}

/** @param {Question} question */
function answerForm({ id, kind }) {
  if (!may("approver")) return quiet("Your token can only read. An approver can answer this.");
  /** @type {(verb: string, done: string) => () => void} */
  const answer = (verb, done) => () => {
    const choice = document.getElementById(`extent-${id}`);
    const [extent, body] = EXTENTS[choice instanceof HTMLSelectElement ? choice.value : "once"] ?? [];
    const send = async (/** @type {Live} */ live) => {
      await live.call("POST", ["questions", id, verb], body);
      return `${done} ${extent}.`;
    };
    act(id, send, "content");
  };
  const refuse = button("Refuse", answer("reject", "Refused"), { "data-key": "refuse", ...whileIdle(id) });
  if (kind !== "traffic") {
    const command = html("code", {}, `cellgate approve ${id} --policy FILE`);
    return html("div", { class: "controls" }, refuse, quiet("A machine needs a policy: ", command));
  }
  const extents = Object.entries(EXTENTS).map(([value, [text]]) => html("option", { value }, text));
  return html(
    "div",
    { class: "controls" },
    button("Approve", answer("approve", "Approved"), { class: "primary", "data-steady": id, ...whileIdle(id) }),
    refuse,
    html("select", { id: `extent-${id}`, "aria-label": "How long the answer holds" }, extents),
  );
}

/** What the cell chose comes last, so that it cannot push the destination out of sight. @param {Question} question */
function questionCard(question) {
  const { id, cell, host = "", method, path, preview = [], waiting, count = 0 } = question;
  const held = waiting ? badge("life", "held now") : badge("plain", "its next attempt");
  const heading = cell
    ? [cellLink(cell), " asks for ", html("code", {}, endpoint(host, question.port)), " ", held]
    : [`Machine ${question.machine} asks ${question.summary}`];
  const facts = html(
    "dl",
    {},
    fact("Secret", question.secret && html("b", {}, question.secret)),
    fact("Rule", question.rule && `${question.rule}, tried ${counted(count, "time")}`),
    fact("Tainted", question.tainted),
    fact("Program", question.program && html("code", {}, question.program, " ", question.script)),
    fact("Request", method && html("code", {}, `${method} ${path}`)),
    fact("Action", question.action && html("code", {}, question.action)),
  );
  const lines = preview.map((line) => html("span", { class: "line" }, line));
  return html(
    "article",
    { class: "question", "data-key": id },
    html("div", {}, html("h3", {}, heading), facts),
    lines.length > 0 && html("pre", { class: "preview", tabindex: 0, "aria-label": "What it would send" }, lines),
    answerForm(question),
  );
}

export function questionsSection() {
  const [questions, most] = [shownQuestions(), 20];
  if (questions.length === 0) return null;
  return section(
    "questions",
    "Waiting for an answer",
    "nothing is sent until it is approved",
    questions.slice(0, most).map(questionCard),
    questions.length > most && quiet(`${counted(questions.length - most, "more question")} will follow these.`),
  );
}
