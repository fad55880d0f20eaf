// What the API gives, and what the page keeps. Times are RFC 3339, in UTC.

type Class = "attack" | "missing_rule" | "by_design" | "failed" | "allowed";
type Role = "reader" | "approver" | "admin";
type Labels = Record<string, string>;

interface Traffic {
  records: number;
  bytes_out: number;
  bytes_in: number;
  tokens_in: number;
  tokens_out: number;
}

interface Totals extends Traffic {
  allowed: number;
  denied: number;
  failed: number;
  signs: number;
  first: string | null;
  last: string | null;
}

interface Review {
  ruling: "reviewed" | "allowed";
  time: string;
  approver: string;
  reviewer: string | null;
  note: string;
  changed: string | null;
}

interface Group extends Traffic {
  id: string;
  class: Class;
  sign: string | null;
  program: string;
  script: string;
  host: string;
  port: number | null;
  reason: string | null;
  secret: string;
  rule: string;
  detail: string;
  why: string;
  meaning: string | null;
  requests: string[];
  remedy: { rule?: string; none?: string } | null;
  review: Review | null;
  new: boolean | null;
  count: number;
  failed: number;
  first: string;
  last: string;
  cells: string[];
  cell_count: number;
}

interface CellOnRecord {
  name: string;
  labels: Labels;
  is_open: boolean;
}

interface CellTotals extends CellOnRecord, Totals {}

interface Timeline {
  milliseconds: number;
  /** Allowed, denied or failed, and signs, by the interval's number since 1970. */
  intervals: Record<string, number[]>;
}

interface Overview {
  version: string;
  notices: string[];
  totals: Totals;
  timeline: Timeline;
  groups: Group[];
  groups_left_out: number;
  cells: CellTotals[];
  cells_left_out: number;
}

interface Step {
  after: number;
  times: number;
  seq: number;
  time: string;
  tone: string;
  verb: string;
  who: string;
  what: string;
  note: string;
  program?: string;
  host?: string;
  reason?: string;
  sign?: string;
  outcome?: { status: number | null; bytes_out: number; bytes_in: number };
  /** In a report, for a step that a filter hides. */
  is_hidden?: boolean;
}

interface Story {
  total: number;
  steps: Step[];
  policy: [string, string][];
}

interface Chain {
  log: string;
  state: "intact" | "running" | "unclosed" | "broken" | "elsewhere";
  verdict: string[];
}

interface OpenCell {
  name: string;
  state: string;
  labels: Labels;
  source: string;
  message: string | null;
  connections: number;
}

interface Question {
  id: string;
  kind: string;
  summary: string;
  cell?: string;
  machine?: string;
  program?: string;
  script?: string | null;
  tainted?: string | null;
  host?: string;
  port?: number;
  method?: string | null;
  path?: string | null;
  action?: string | null;
  preview?: string[];
  rule?: string;
  secret?: string | null;
  count?: number;
  waiting?: number;
}

interface Limit {
  cell: string;
  name: string;
  unit: string;
  used: number | null;
  total: number;
  per: string | null;
  shared_by: string | null;
}

interface PolicyInForce {
  overview: string;
  notifies: string[];
  revokes: string[];
}

interface RuleTrial {
  rule: string;
  diff: string;
  replay: string;
  warnings: string[];
  is_added: boolean;
}

/** The part of the state that is in the URL. What is not set is empty. */
type Route = Record<"story" | "cell" | "label" | "program" | "host" | "reason" | "since" | "until", string>;

/** What only the console has. */
interface Live {
  status: "loading" | "live" | "lost" | "signed_out";
  /** When the last answer came. */
  heard: string | null;
  me: { name: string; role: Role } | null;
  cells: OpenCell[];
  questions: Question[];
  limits: Limit[];
  policy: PolicyInForce | null;
  /** By the listing that gave them. */
  warnings: Record<string, string[]>;
  call: (method: string, path: string[], body?: object) => Promise<unknown>;
  signIn: (token: string) => void;
  verify: () => void;
}

interface State {
  route: Route;
  overview: Overview | null;
  story: Story | null;
  chains: Chain[] | null;
  /** Why there is nothing to show, such as a filter that makes no sense. */
  problem: string | null;
  live: Live | null;
  footer: string;
  /** What came of the last thing that was done. */
  said: { text: string; is_failure: boolean } | null;
  /** The keys of what has been switched on: open rows, questions to confirm, hidden kinds of step. */
  flags: Set<string>;
  tables: Map<string, { shown: number; column: number; direction: number }>;
  /** By the id of a group: the group in all cells, and the rule that is being looked at. */
  whole: Map<string, Group>;
  trials: Map<string, RuleTrial & { cell: string }>;
}

type Content = Node | string | false | null | undefined | Content[];
type Attributes = Record<string, string | number | boolean | null | undefined | ((event: Event) => void)>;

interface Column<T> {
  title: string;
  kind: string;
  content: (item: T) => Content;
  /** Without this, it cannot be sorted by. */
  order?: (item: T) => number | string;
}

interface ReportData {
  version: string;
  notices: string[];
  intervals: number[];
  /** The gravest first. */
  signs: string[];
  groups: Group[];
  cells: (CellOnRecord & { logs: number[] })[];
  /** A cell and a group by their places, the first and last millisecond, and then the sums. */
  rows: [number, number | null, number, number, number, number, number, number, number, number, number][];
  stories: [string, Story][];
  chains: Chain[];
}
