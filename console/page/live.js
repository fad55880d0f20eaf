// The console: keeps the state up to date from the API. Each part is asked for by itself, so that a slow one holds
// up no other. It asks for sums and not for the stream of records, which a busy fleet would fill.

import { hasToken, keepToken, Refusal, request, takeTokenFromUrl } from "./api.js";
import { start } from "./shell.js";
import { changed, FILTERS, scopeOf, state } from "./state.js";

const HIDDEN_PAUSE = 5000;
/** A time such as "the last hour" moves on though no record comes. */
const STALE_AFTER = 15_000;
/** A process that has been stopped, or a network that has gone, gives no error for a long while. */
const SILENT_AFTER = 6000;

/** @type {Live} */
const live = {
  status: "loading",
  heard: null,
  me: null,
  cells: [],
  questions: [],
  limits: [],
  policy: null,
  warnings: {},
  call: (method, path, body) => request(method, path, body).finally(wakeAll),
  signIn: (token) => {
    keepToken(token);
    restart();
    changed();
  },
  verify: () => {
    state.chains = null;
    wakeAll();
    changed();
  },
};

/** Counts changes of route and of token. An answer to an earlier one is dropped. */
let epoch = 0;
/** When each part was last asked for in full, and the overview's version then. @type {Map<string, [string, number]>} */
const versions = new Map();
const wakeUps = new EventTarget();

function wakeAll() {
  wakeUps.dispatchEvent(new Event("wake"));
}

function reload() {
  epoch += 1;
  versions.clear();
  [state.problem, live.policy] = [null, null];
  wakeAll();
}

function restart() {
  Object.assign(live, { status: hasToken() ? "loading" : "signed_out", me: null });
  reload();
}

const scopeQuery = () => FILTERS.map((name) => [name, scopeOf()[name]]).filter(([, value]) => value);

/** @param {string} part */
function freshVersion(part) {
  const [version, time = 0] = versions.get(part) ?? [];
  return Date.now() - time < STALE_AFTER ? version : undefined;
}

/** @param {unknown} error */
const isAbsent = (error) => error instanceof Refusal && [404, 409, 503].includes(error.status);

/** @type {(name: string, error: unknown) => void} */
function fail(name, error) {
  if (!(error instanceof Refusal)) live.status = "lost";
  else if (error.status === 401) {
    Object.assign(live, { status: "signed_out", me: null, cells: [], questions: [], limits: [] });
    Object.assign(state, { overview: null, story: null, problem: `It was refused: ${error.message}.` });
  } else if (name === "overview") Object.assign(state, { overview: null, problem: error.message });
  else if (error.status !== 400) live.warnings[name] = [error.message];
}

/**
 * Calls `ask` again and again. It gives what to do with its answer, or nothing if there is no news.
 * @type {(name: string, pause: number, ask: () => Promise<(() => void) | undefined>) => Promise<void>}
 */
async function follow(name, pause, ask) {
  let [isWoken, wake] = [false, () => {}];
  wakeUps.addEventListener("wake", () => {
    isWoken = true;
    wake();
  });
  for (;;) {
    const [asked, began] = [epoch, Date.now()];
    isWoken = false;
    try {
      const apply = live.status === "signed_out" ? undefined : await ask();
      if (apply && asked === epoch && live.status !== "signed_out") {
        delete live.warnings[name];
        apply();
        changed();
      }
    } catch (error) {
      if (asked === epoch) fail(name, error);
      changed();
    }
    if (isWoken) continue;
    await new Promise((resolve) => {
      wake = () => resolve(null);
      // A slow server is asked less often.
      setTimeout(wake, document.hidden ? HIDDEN_PAUSE : Math.max(pause, Math.min((Date.now() - began) / 2, 2000)));
    });
  }
}

async function askWhoAmI() {
  const silence = setTimeout(() => {
    fail("me", null);
    changed();
  }, SILENT_AFTER);
  const me = /** @type {Live["me"]} */ (await request("GET", ["me"]).finally(() => clearTimeout(silence)));
  live.heard = new Date().toISOString();
  return live.status === "live" && live.me ? undefined : () => Object.assign(live, { status: "live", me });
}

async function askForOverview() {
  const unless = state.overview && freshVersion("overview");
  const query = unless ? [...scopeQuery(), ["unless", unless]] : scopeQuery();
  const overview = /** @type {Overview | null} */ (await request("GET", ["overview"], undefined, query));
  if (!overview) return;
  return () => {
    Object.assign(state, { overview, problem: null });
    versions.set("overview", [overview.version, Date.now()]);
  };
}

/** @type {(name: "cells" | "questions" | "limits") => () => Promise<(() => void) | undefined>} */
const askForList = (name) => async () => {
  const answer = /** @type {Record<string, unknown[]>} */ (await request("GET", [name]));
  const [list, warnings] = [answer[name], answer.warnings?.map(String) ?? []];
  if (JSON.stringify([list, warnings]) === JSON.stringify([live[name], live.warnings[name]])) return;
  return () => Object.assign(live, { [name]: list, warnings: { ...live.warnings, [name]: warnings } });
};

/** @type {(path: string[], query?: string[][]) => Promise<unknown>} */
const unlessAbsent = (path, query) =>
  request("GET", path, undefined, query).catch((error) => (isAbsent(error) ? null : Promise.reject(error)));

async function askForStory() {
  const [name, version] = [state.route.story, state.overview?.version];
  if (!name || !version || freshVersion("story") === version) return;
  const story = /** @type {Story | null} */ (await unlessAbsent(["stories", name], scopeQuery()));
  return () => {
    state.story = story;
    versions.set("story", [version, Date.now()]);
  };
}

async function askForPolicy() {
  const [name = ""] = state.route.story.split("/");
  const isOpen = live.cells.some((cell) => cell.name === name && cell.state !== "closed");
  const policy = /** @type {PolicyInForce | null} */ (isOpen ? await unlessAbsent(["cells", name, "policy"]) : null);
  return JSON.stringify(policy) === JSON.stringify(live.policy) ? undefined : () => Object.assign(live, { policy });
}

/** It reads the whole log, so it is done once, and again when that is asked for. */
async function askForChains() {
  if (!state.route.story || state.chains) return;
  const answer = /** @type {{chains: Chain[]} | null} */ (await unlessAbsent(["stories", state.route.story, "chains"]));
  return answer ? () => Object.assign(state, { chains: answer.chains }) : undefined;
}

state.live = live;
state.footer = "Times are in UTC. Press / for the filters.";
start(() => (takeTokenFromUrl() || !hasToken() ? restart() : reload()));
document.addEventListener("visibilitychange", wakeAll);
follow("me", 1000, askWhoAmI);
follow("overview", 250, askForOverview);
follow("questions", 400, askForList("questions"));
follow("cells", 1000, askForList("cells"));
follow("limits", 2000, askForList("limits"));
follow("story", 100, askForStory);
follow("policy", 1000, askForPolicy);
follow("chains", 1000, askForChains);
