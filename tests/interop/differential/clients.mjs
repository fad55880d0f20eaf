// Fetches each case in cases.json with one client, and prints what it got.
import { readFileSync } from "node:fs";
import http2 from "node:http2";
import { crc32, gunzipSync } from "node:zlib";

const SHOWN = ["etag", "x-amz-checksum-crc32", "content-range", "x-seen", "x-119"];

function summary(status, isWhole, pieces, header) {
  const body = Buffer.concat(pieces);
  const shown = JSON.stringify(SHOWN.map((name) => header(name) ?? null));
  return `${status} ${isWhole ? "whole" : "broken"} ${body.length} ${crc32(body).toString(16)} ${shown}`;
}

async function withFetch({ method, headers, upload }, url) {
  let response;
  const pieces = [];
  try {
    response = await fetch(url, { method, headers, body: upload ? Buffer.alloc(upload) : undefined });
    for await (const piece of response.body ?? []) pieces.push(piece);
  } catch {
    // On an error, fetch discards whatever it has not yet handed over.
    return summary(response?.status ?? 0, false, [], (name) => response?.headers.get(name));
  }
  return summary(response.status, true, pieces, (name) => response.headers.get(name));
}

function withHttp2({ method, headers, upload }, url, session) {
  return new Promise((resolve) => {
    let head = {};
    let pieces = [];
    const stream = session.request({ ":method": method, ":path": url.pathname, ...headers, ...(upload && { "content-length": upload }) });
    const finish = (isWhole) => {
      if (headers["accept-encoding"] === "gzip" && head["content-encoding"]) pieces = [gunzipSync(Buffer.concat(pieces))];
      resolve(summary(head[":status"] ?? 0, isWhole, pieces, (name) => head[name]));
      pieces = [];
      head = {};
    };
    stream.on("response", (received) => (head = received));
    stream.on("data", (piece) => pieces.push(piece));
    stream.on("end", () => finish(!stream.rstCode));
    stream.on("error", () => finish(false));
    stream.end(upload ? Buffer.alloc(upload) : undefined);
  });
}

for (const one of JSON.parse(readFileSync("cases.json"))) {
  const url = new URL(`https://${one.name}.api.test:${one.port}/${one.name}`);
  const session = process.argv[2] === "node-http2" && http2.connect(url.origin, { maxSessionMemory: 100 }).on("error", () => {});
  const results = [];
  for (let time = 0; time < one.times; time++) {
    results.push(await (session ? withHttp2(one, url, session) : withFetch(one, url)));
    // fetch frees its connection for the next request only after a moment.
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
  if (session) session.destroy();
  console.log(one.port, one.name, results.join(" | "));
}
process.exit(0);
