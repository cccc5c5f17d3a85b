// The node's HTTP API. Paths are relative, so a proxy may serve the page under a prefix.

const KEY = "covey-key-v1";

/** A node answers a GET within three seconds, even when its coordinator does not. */
const REQUEST_TIMEOUT_MS = 8000;

/** The node answered with an error status. */
export class ApiError extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The API key or the admin token that the user has given, if any. */
export function storedKey() {
  return sessionStorage.getItem(KEY) ?? "";
}

/** @param {string} key An empty key forgets the stored one. */
export function storeKey(key) {
  sessionStorage.setItem(KEY, key);
}

/**
 * @param {string} path
 * @param {RequestInit} options
 * @param {string} [key]
 */
async function call(path, options, key = storedKey()) {
  const headers = new Headers(key ? { authorization: `Bearer ${key}` } : {});
  const response = await fetch(path, { ...options, headers }).catch((cause) => {
    throw new Error("this node does not answer", { cause });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `the node answered ${response.status}`;
  throw new ApiError(response.status, message);
}

/**
 * @param {string} path
 * @param {string} [key]
 */
export async function get(path, key) {
  return (await call(path, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }, key)).json();
}

/**
 * @param {string} path
 * @param {object} body
 * @param {AbortSignal} [signal]
 */
export function post(path, body, signal) {
  return call(path, { method: "POST", body: JSON.stringify(body), signal });
}

/**
 * Yields the JSON objects of a stream of lines or of server-sent events. An error is thrown.
 * @param {Response} response
 */
export async function* messages(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (reader) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines.map((line) => line.replace(/^data: /, ""))) {
      if (!line.startsWith("{")) continue;
      const message = JSON.parse(line);
      if (message.error) throw new Error(message.error.message);
      yield message;
    }
  }
}
