// All that the page knows. Whoever changes it calls `changed`, and the views are drawn again.

import { dated } from "./format.js";

/** @type {(keyof Route)[]} */
export const FILTERS = ["cell", "label", "program", "host", "reason", "since", "until"];
/** @type {Role[]} */
const ROLES = ["reader", "approver", "admin"];

/** @type {State} */
export const state = {
  route: routeInUrl(),
  overview: null,
  story: null,
  chains: null,
  problem: null,
  live: null,
  footer: "",
  said: null,
  flags: new Set(),
  tables: new Map(),
  whole: new Map(),
  trials: new Map(),
};

export const changes = new EventTarget();

/** @param {string} [focus] The id of an element that is to have the focus afterwards. */
export const changed = (focus) => changes.dispatchEvent(new CustomEvent("change", { detail: focus }));

/** It is in the fragment, which a file on a disk can have too. @returns {Route} */
export function routeInUrl() {
  const given = new URLSearchParams(location.hash.slice(1));
  const entries = ["story", ...FILTERS].map((name) => [name, given.get(name)?.trim() ?? ""]);
  return /** @type {Route} */ (Object.fromEntries(entries));
}

/** The link to the present view with these changes. @param {Partial<Route>} change */
export function linkTo(change) {
  const set = Object.entries({ ...state.route, ...change }).filter(([, value]) => value);
  return `#${new URLSearchParams(set)}`;
}

/** The filters that apply. A story is of one cell, whatever its labels. @returns {Route} */
export const scopeOf = () => (state.route.story ? { ...state.route, cell: state.route.story, label: "" } : state.route);

/** @type {(flag: string, focus?: string) => void} */
export function toggle(flag, focus) {
  if (!state.flags.delete(flag)) state.flags.add(flag);
  changed(focus);
}

/** @param {Role} role */
export const may = (role) => ROLES.indexOf(state.live?.me?.role ?? "reader") >= ROLES.indexOf(role);

/** Without the date, if every record that is shown has the same one. @param {string} time */
export function brief(time) {
  const { first, last } = state.overview?.totals ?? {};
  return first?.slice(0, 10) === last?.slice(0, 10) ? time.slice(11, 19) : dated(time).slice(5);
}

/**
 * Does something through the API, once at a time, and says what came of it.
 * @type {(key: string, work: (live: Live) => Promise<string | null>, focus?: string) => Promise<void>}
 */
export async function act(key, work, focus) {
  const busy = `busy ${key}`;
  if (!state.live || state.flags.has(busy)) return;
  toggle(busy);
  try {
    const text = await work(state.live);
    state.said = text === null ? null : { text, is_failure: false };
  } catch (error) {
    state.said = { text: `That failed: ${error instanceof Error ? error.message : error}`, is_failure: true };
  }
  toggle(busy, state.said?.is_failure ? undefined : focus);
}
