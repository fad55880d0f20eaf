// Numbers, sizes and times as people read them. Times are in UTC, as in the log.

const GROUPED = new Intl.NumberFormat("en-US");

/** @param {number} count */
export const number = (count) => GROUPED.format(count);

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} millisecond */
export const timeAt = (millisecond) => new Date(millisecond).toISOString();

/** @param {string} time */
export const dated = (time) => time.slice(0, 19).replace("T", " ");

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${" KMGT"[power]}iB` : `${bytes} B`;
}

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const units = { day: 86400e3, hour: 3600e3, minute: 60e3, second: 1e3 };
  const [unit, length] = Object.entries(units).find(([, length]) => milliseconds >= length) ?? ["millisecond", 1];
  return counted(Math.round(milliseconds / length), unit);
}

/** @type {(host: string, port: number | null | undefined) => string} */
export function endpoint(host, port) {
  if (port === null || port === undefined) return host;
  if (!host) return `port ${port}`;
  return host.includes(":") ? `[${host}]:${port}` : `${host}:${port}`;
}

/** What a rule's `programs` would name. @param {{program?: string, script?: string | null}} subject */
export const whoOf = (subject) => subject.script || subject.program || "";

/** @type {<T>(items: T[], amount: (item: T) => number) => number} */
export const sumOf = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
