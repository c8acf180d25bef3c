// Calls the server. Paths are relative, so that the page also works under a proxy's prefix.
// The key stays in its field, and is stored nowhere.

import { find } from "./dom.js";
import { parse } from "./json.js";
import { Mistakes } from "./mistakes.js";

export const limits = await (await fetch("playground/limits.json")).json();

/** `location` is the path to the part of a job that is at fault, and `reason` what is wrong with it. */
class Refusal extends Error {
  constructor(status, document) {
    super(document?.error?.message ?? `The server replied with status ${status}.`);
    this.code = document?.error?.code;
    this.retryable = document?.error?.retryable;
    this.location = document?.detail?.[0].loc.slice(1) ?? [];
    this.reason = document?.detail?.[0].msg;
  }
}

/** Without a body it is a GET. */
export async function call(path, body, { signal, headers } = {}) {
  const key = find("key").value.trim();
  if (/[^!-~]/.test(key)) throw new Mistakes([find("key"), "An API key is printable ASCII without spaces."]);
  const isJson = body?.constructor === Object;
  const response = await fetch(`v1/${path}`, {
    method: body ? "POST" : "GET",
    body: isJson ? JSON.stringify(body) : body,
    headers: {
      ...headers,
      ...(key && { Authorization: `Bearer ${key}` }),
      ...(isJson && { "Content-Type": "application/json" }),
    },
    signal,
  }).catch(() => {
    const orFile = body && !isJson ? " Or a file is too large, or has changed." : "";
    throw new Error(`The server cannot be reached. Is it still running?${orFile}`);
  });
  if (response.ok) return parse(await response.text());
  if (response.status !== 401) throw new Refusal(response.status, await response.json().catch(() => null));
  find("key-row").hidden = false;
  throw new Mistakes([find("key"), key ? "The API key is wrong." : "This server needs an API key."]);
}

export function checkSize(file, remedy = "") {
  if (file.size <= limits.fileBytes) return;
  throw new Error(`the file is larger than the limit of ${limits.fileBytes / 2 ** 20} MiB${remedy}`);
}
