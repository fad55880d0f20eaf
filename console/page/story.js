// One cell: what it ran, changed, looked up and sent, its policy, and its chain.

import { chainList, holderOf, labelLinks, stateBadge } from "./cells.js";
import { block, html } from "./dom.js";
import { counted, number, size } from "./format.js";
import { badge, button, fact, quiet, section, whileIdle } from "./parts.js";
import { act, brief, linkTo, may, state, toggle } from "./state.js";

const OPTIONAL_STEPS = { allowed: "Allowed traffic", activity: "Programs, files and lookups" };

/** @param {string} name */
function revokeControl(name) {
  const [holder, flag] = [holderOf(name), `revoke ${name}`];
  if (!holder || holder.state === "revoked") return null;
  if (!may("admin")) return quiet("An admin can revoke it.");
  if (!state.flags.has(flag)) {
    return button("Revoke…", () => toggle(flag, "keep"), { id: "revoke", class: "danger", "data-key": "ask" });
  }
  const revoke = async (/** @type {Live} */ live) => {
    const { cut } = /** @type {{cut: number}} */ (await live.call("POST", ["cells", holder.name, "revoke"]));
    state.flags.delete(flag);
    return `${holder.name} is revoked; ${counted(cut, "connection")} cut.`;
  };
  return html(
    "div",
    { class: "controls", role: "group", "aria-label": "Confirm" },
    holder.name === name ? "Cut it off for good?" : `Cut off every cell of ${holder.name} for good?`,
    button("Revoke", () => act(flag, revoke, "content"), {
      class: "danger primary",
      "data-steady": flag,
      ...whileIdle(flag),
    }),
    button("Cancel", () => toggle(flag, "revoke"), { id: "keep" }),
  );
}

export function storyHeading() {
  const name = state.route.story;
  const cell = state.overview?.cells.find((cell) => cell.name === name);
  const holder = holderOf(name);
  return html(
    "div",
    { class: "heading", "data-key": "heading" },
    html("a", { href: linkTo({ story: "" }) }, "← All cells"),
    html("h2", {}, name),
    (cell || holder) && stateBadge(cell ?? { name, labels: {}, is_open: true }),
    html("span", { class: "wide" }, labelLinks(cell?.labels ?? holder?.labels ?? {})),
    revokeControl(name),
  );
}

/** @param {Step} step */
function stepRow({ after, seq, time, tone, verb, who, what, note, outcome, times, sign }) {
  const sent = outcome && [outcome.status, `${size(outcome.bytes_out)} out`, `${size(outcome.bytes_in)} in`];
  const notes = [sign && !note.includes(sign) && sign, note, ...(sent ?? [])].filter(Boolean).join(", ");
  return html(
    "li",
    { class: tone, "data-key": after },
    html("time", { datetime: time, title: `Record ${seq}, ${time}` }, brief(time)),
    html("span", { class: "verb" }, badge(tone, verb)),
    html(
      "div",
      {},
      html("code", {}, what || who),
      times > 1 && html("b", {}, ` ×${number(times)}`),
      html("small", {}, " ", [what && who, notes].filter(Boolean).join(" · ")),
    ),
  );
}

/** @type {(count: number, before: Step | undefined, next: Step) => Element} */
function gapRow(count, before, next) {
  const href = linkTo({ since: before?.time ?? "", until: next.time });
  const way = state.live ? html("a", { href }, "Show that time") : html("code", {}, "cellgate log show");
  const text = [`${counted(count, "step")} left out. `, way, !state.live && " lists them all."];
  return html("li", { class: "gap", "data-key": `gap ${next.after}` }, text);
}

export function stepsSection() {
  const steps = state.story?.steps ?? [];
  const rows = steps.map((step, index) => {
    const before = steps[index - 1];
    const gap = step.after - (before ? before.after + before.times : 0);
    const isShown = !step.is_hidden && !state.flags.has(`hide ${step.tone}`);
    return [gap > 0 && gapRow(gap, before, step), isShown && stepRow(step)];
  });
  const switches = Object.entries(OPTIONAL_STEPS).map(([tone, text]) => {
    const box = { type: "checkbox", checked: !state.flags.has(`hide ${tone}`), change: () => toggle(`hide ${tone}`) };
    return html("label", { class: "check" }, html("input", box), text);
  });
  const toSign = () => {
    const signs = [...document.querySelectorAll("#steps li.attack:not(.attack + .attack)")];
    const next = signs.find((sign) => sign.getBoundingClientRect().top > innerHeight / 2 + 20) ?? signs[0];
    next?.setAttribute("tabindex", "-1");
    next?.scrollIntoView({ block: "center" });
    if (next instanceof HTMLElement) next.focus({ preventScroll: true });
  };
  const missing = state.live
    ? "Reading its log…"
    : "There were too many cells. Make a report with --cell for this one.";
  return section(
    "steps",
    "What it did",
    state.story && `${counted(state.story.total, "step")}, in order`,
    html("div", { class: "controls" }, switches, steps.some((step) => step.sign) && button("Go to a sign", toSign)),
    state.story ? html("ol", {}, rows) : quiet(missing),
  );
}

export function policySection() {
  const [policy, files] = [state.live?.policy, state.story?.policy ?? []];
  const named = files.map(([file, hash]) => html("code", { class: "line", title: `SHA-256 ${hash}` }, file));
  return section(
    "policy",
    "Policy",
    policy ? "in force" : "as its log names it",
    policy && block(policy.overview),
    html(
      "dl",
      {},
      fact("From", named.length > 0 ? named : "No file or preset."),
      fact("Notifies of", policy?.notifies.join(", ")),
      fact("Revokes for", policy?.revokes.join(", ")),
    ),
  );
}

export function chainsSection() {
  const { live, chains } = state;
  return section(
    "chains",
    state.route.story ? "Chain" : "Chains",
    live ? "verified from its first record" : "as verified when this page was made",
    chains ? chainList(chains) : quiet("Verifying…"),
    live && button("Verify again", live.verify, { class: "more" }),
  );
}
