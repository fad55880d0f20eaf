// Puts the views together, and draws them whenever the state changes.

import { cellsSection, hostsSection, limitsSection, secretsSection } from "./cells.js";
import { reachChart, timelineChart } from "./charts.js";
import { html, patch, visible } from "./dom.js";
import { filterBar } from "./filters.js";
import { counted, dated, duration, number } from "./format.js";
import { denialsSection, signsSection } from "./groups.js";
import { button, quiet, section } from "./parts.js";
import { questionsSection, shownQuestions } from "./questions.js";
import { changed, changes, FILTERS, routeInUrl, state } from "./state.js";
import { chainsSection, policySection, stepsSection, storyHeading } from "./story.js";

const STATUSES = { loading: "Connecting", live: "Live", lost: "Disconnected", signed_out: "Signed out" };
/** A button that grants something takes no click until it has stayed in one place for this long. */
const STEADY_MILLISECONDS = 500;
const SAID_MILLISECONDS = 8000;

/** @type {Map<string, {place: string, since: number}>} */
let steady = new Map();

/** @param {string} id */
function jumpTo(id) {
  const target = document.getElementById(id) ?? document.getElementById("content");
  target?.scrollIntoView();
  target?.focus();
}

function switchTheme() {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = isDark ? "light" : "dark";
}

function scopeLine() {
  if (!state.overview) return "\u00a0";
  const { totals, cells, cells_left_out } = state.overview;
  if (!totals.first || !totals.last) return "No records";
  const what = `${counted(totals.records, "record")} of ${counted(cells.length + cells_left_out, "cell")}`;
  return `${what}, from ${dated(totals.first)} to ${dated(totals.last)} UTC`;
}

function header() {
  const { live } = state;
  return html(
    "header",
    {},
    html("h1", {}, "cellgate ", html("span", {}, live ? "console" : "report")),
    html("p", { id: "scope" }, scopeLine()),
    html(
      "div",
      { class: "controls" },
      live?.me && html("span", { class: "quiet wide-only" }, `${live.me.name}, ${live.me.role}`),
      live && html("span", { id: "status", class: live.status, role: "status" }, STATUSES[live.status]),
      button("Light / dark", switchTheme),
    ),
  );
}

/** @param {Chain[]} chains @returns {[string, string, string]} */
function chainFigure(chains) {
  const intact = chains.filter((chain) => chain.state === "intact" || chain.state === "running").length;
  const isBroken = chains.some((chain) => chain.state === "broken");
  const label = chains.some((chain) => chain.state === "running") ? "logs intact so far" : "logs verified";
  const tone = isBroken ? "attack" : intact < chains.length ? "denied" : "allowed";
  return [tone, `${number(intact)} of ${number(chains.length)}`, label];
}

/** @param {Overview} overview */
function tiles({ totals, groups, cells, cells_left_out }) {
  /** @type {(target: string, tone: string, figure: string, label: string) => Element} */
  const tile = (target, tone, figure, label) =>
    button([html("b", {}, figure), " ", label], () => jumpTo(target), { class: `tile ${tone}` });
  /** @type {(target: string, tone: string, count: number, one: string, many?: string) => Element} */
  const ofCount = (target, tone, count, one, many = one) =>
    tile(target, count ? tone : "plain", number(count), count === 1 ? one : many);
  const used = groups.filter((group) => group.class === "allowed" && group.secret);
  const secrets = new Set(used.flatMap((group) => group.secret.split(","))).size;
  return html(
    "div",
    { id: "headline", "data-key": "headline" },
    ofCount("signs", "attack", totals.signs, "sign of attack", "signs of attack"),
    state.live && ofCount("questions", "life", shownQuestions().length, "question waiting", "questions waiting"),
    ofCount("denials", "denied", totals.denied, "denied"),
    ofCount("hosts", "allowed", totals.allowed, "allowed"),
    ofCount("denials", "failed", totals.failed, "failed"),
    state.live && !state.route.story
      ? ofCount("cells", "text", cells.length + cells_left_out, "cell", "cells")
      : ofCount("secrets", "life", secrets, "secret used", "secrets used"),
    !state.live && tile("chains", ...chainFigure(state.chains ?? [])),
  );
}

/** @type {(key: string, title: string, ...content: Content[]) => Element} */
const emptyState = (key, title, ...content) =>
  html("div", { class: "empty", "data-key": key }, html("h2", {}, title), content);

/** @param {Live} live */
function signInForm(live) {
  const field = { id: "token", type: "password", autocomplete: "off", required: true };
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    const token = document.getElementById("token");
    if (token instanceof HTMLInputElement) live.signIn(token.value.trim());
  };
  return emptyState(
    "sign in",
    "This page needs a token",
    state.problem && html("p", { class: "problem", role: "alert" }, state.problem),
    quiet("Open the link that ", html("code", {}, "cellgate console"), " printed, or paste a token from"),
    quiet(html("code", {}, "cellgate token create NAME --role approver")),
    html(
      "form",
      { submit },
      html("label", {}, "Token", html("input", field)),
      html("button", { class: "primary" }, "Sign in"),
    ),
  );
}

function nothingToShow() {
  if (state.route.story || FILTERS.some((filter) => state.route[filter])) {
    const advice = ["A filter takes a whole name. Write ", html("code", {}, "*"), " for any text, or clear it."];
    return emptyState("unmatched", "No record passes these filters", quiet(advice));
  }
  if (!state.live) return emptyState("empty", "These logs hold no record", quiet("Name others, or run a cell first."));
  const command = html("code", {}, "cellgate run --preset pypi -- pip download requests");
  return emptyState("empty", "No cell has run yet", quiet("Start one, and it appears here at once:"), quiet(command));
}

/** @type {(key: string, kind: string, ...content: Content[]) => Element} */
const grid = (key, kind, ...content) => html("div", { class: kind, "data-key": key }, content);

/** @param {Overview} overview */
function charts({ timeline, groups }) {
  const bars = `each bar is ${duration(timeline.milliseconds)}`;
  return grid(
    "charts",
    "pair",
    section("timeline", "Timeline", bars, timelineChart(timeline)),
    section("reach", "Which program reached which host", "dashed if stopped or suspect", reachChart(groups)),
  );
}

/** @param {Overview} overview */
function views(overview) {
  if (overview.totals.records === 0 && shownQuestions().length === 0) return nothingToShow();
  const urgent = [tiles(overview), signsSection(overview), questionsSection()];
  const usage = grid("usage", "pair", secretsSection(overview), hostsSection(overview));
  if (state.route.story) {
    const beside = grid("beside", "stack", chainsSection(), policySection(), limitsSection(overview));
    return [urgent, grid("story", "story", stepsSection(), beside), denialsSection(overview), usage];
  }
  const rest = [denialsSection(overview), cellsSection(overview), limitsSection(overview), usage];
  return [urgent, charts(overview), rest, !state.live && chainsSection()];
}

function notices() {
  const { live, overview, problem } = state;
  const lost = live?.status === "lost" && [
    html("b", {}, "cellgate does not answer. "),
    live.heard && `What you see is from ${live.heard.slice(11, 19)} UTC. `,
    "This page keeps trying. If the console or the gateway has stopped, start it again; a new console has a new link.",
  ];
  const all = [lost, problem, ...(overview?.notices ?? []), ...new Set(Object.values(live?.warnings ?? {}).flat())];
  return all.map((text) => text && html("p", { class: "notice", role: "alert" }, text));
}

function mainContent() {
  const { live, overview, problem } = state;
  if (live?.status === "signed_out") return signInForm(live);
  const loading = emptyState("loading", "Reading the logs…", quiet("A million records take a second or two."));
  const content = overview ? views(overview) : !problem && live?.status !== "lost" && loading;
  return [
    state.route.story && storyHeading(),
    filterBar(),
    notices(),
    html("div", { id: "content", "data-key": "content", class: `stack ${live?.status}`, tabindex: -1 }, content),
  ];
}

/** A cell can move the page under the pointer, by raising a sign or a question just before a click. */
function holdUnsteadyButtons() {
  const [now, earlier] = [performance.now(), steady];
  steady = new Map();
  for (const node of document.querySelectorAll("[data-steady]")) {
    const [key, box] = [node.getAttribute("data-steady") ?? "", node.getBoundingClientRect()];
    const place = `${Math.round((box.top + scrollY) / 8)} ${Math.round((box.left + scrollX) / 8)}`;
    const known = earlier.get(key);
    const since = known?.place === place ? known.since : now;
    steady.set(key, { place, since });
    if (now - since < STEADY_MILLISECONDS) node.setAttribute("aria-disabled", "true");
    if (since === now) setTimeout(changed, STEADY_MILLISECONDS + 10);
  }
}

/** @param {Element} root */
function draw(root) {
  const { live, said, route, overview } = state;
  const [signs, questions] = [overview?.totals.signs ?? 0, shownQuestions().length];
  const page = html(
    "div",
    {},
    button("Skip to the signs", () => jumpTo("signs"), { class: "skip" }),
    header(),
    html("main", { class: "stack" }, mainContent()),
    html("footer", {}, state.footer),
    html("p", { id: "said", role: "status", class: said?.is_failure ? "attack" : "allowed" }, said?.text),
    live &&
      html("p", { class: "unseen", role: "status" }, `${counted(signs, "sign")}, ${counted(questions, "question")}`),
  );
  patch(root, page);
  holdUnsteadyButtons();
  const name = `${route.story ? `${route.story} · ` : ""}cellgate ${live ? "console" : "report"}`;
  document.title = visible(live && signs + questions > 0 ? `(${signs + questions}) ${name}` : name);
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
  event.preventDefault();
  state.flags.add("filters");
  changed(state.route.story ? "filter-program" : "filter-cell");
}

/** `load` fills the state for its route: now, and whenever that changes. @param {() => void} load */
export function start(load) {
  const root = document.getElementById("page");
  if (!root) return;
  /** @type {State["said"]} */
  let announced = null;
  changes.addEventListener("change", (event) => {
    draw(root);
    if (event instanceof CustomEvent && event.detail)
      document.getElementById(event.detail)?.focus({ preventScroll: true });
    const { said } = state;
    if (said === announced) return;
    announced = said;
    setTimeout(() => {
      if (state.said === said) state.said = null;
      changed();
    }, SAID_MILLISECONDS);
  });
  addEventListener("hashchange", () => {
    const earlier = state.route.story;
    state.route = routeInUrl();
    const isOtherPage = earlier !== state.route.story;
    if (isOtherPage) Object.assign(state, { overview: null, story: null, chains: null });
    load();
    changed(isOtherPage ? "content" : undefined);
    if (isOtherPage) scrollTo(0, 0);
  });
  addEventListener("resize", () => changed());
  addEventListener("keydown", onKey);
  load();
  changed();
}
