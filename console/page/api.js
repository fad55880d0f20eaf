// Calls the API. The token is sent in a header and never as a cookie, so no other site's request can carry it.

const TOKEN = "cellgate token";
const PATIENCE_MILLISECONDS = 120_000;

/** An answer that says why. Any other error means that none came. */
export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** It is kept for this tab alone. @param {string} token */
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN));

/** Takes a token out of the URL, so that the rest can be passed on. Says whether there was one. */
export function takeTokenFromUrl() {
  const given = new URLSearchParams(location.hash.slice(1));
  const token = given.get("token");
  if (token === null) return false;
  keepToken(token);
  given.delete("token");
  history.replaceState(null, "", `#${given}`);
  return true;
}

/**
 * Null if the answer has no body.
 * @type {(method: string, path: string[], body?: object, query?: string[][]) => Promise<unknown>}
 */
export async function request(method, path, body, query = []) {
  const token = encodeURIComponent(sessionStorage.getItem(TOKEN) ?? "");
  const response = await fetch(`v1/${path.map(encodeURIComponent).join("/")}?${new URLSearchParams(query)}`, {
    method,
    headers: { authorization: `Bearer ${token}`, ...(body && { "content-type": "application/json" }) },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(PATIENCE_MILLISECONDS),
  });
  const answer = response.status === 204 ? null : await response.json();
  if (!response.ok) throw new Refusal(response.status, String(answer.message));
  return answer;
}
