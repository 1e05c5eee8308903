// Requests to the server. Paths are relative, so the page also works under a proxy's prefix.

import { $ } from "./dom.js";

const KEY = "omni-api-key";
let asking = null;

/** The response, once its headers are in. A refusal is thrown with the server's message and its `status`. */
export async function request(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      options.signal?.throwIfAborted();
      throw new Error("The server cannot be reached.");
    });
    const { ok, status } = response;
    if (ok) return response;
    const body = await response.json().catch(() => null);
    const message = body?.error?.message ?? `The server answered with status ${status}.`;
    if (status === 401) asking ??= askForKey(key ? message : "").finally(() => (asking = null));
    if (status !== 401 || !(await asking)) throw Object.assign(new Error(message), { status });
  }
}

export const get = async (path, signal) => (await request(path, { signal })).json();

export function post(path, body, signal) {
  if (body instanceof FormData) return request(path, { method: "POST", body, signal });
  const headers = { "content-type": "application/json" };
  return request(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

/** The fields that have a value, as a multipart body. */
export function form(fields) {
  const body = new FormData();
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values ?? ""].flat()) if (value !== "") body.append(name, value);
  }
  return body;
}

/** The objects in a stream of server-sent events. One that holds an error is thrown. */
export async function* events(response, signal) {
  const [reader, decoder] = [response.body.getReader(), new TextDecoder()];
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => {
      signal.throwIfAborted();
      // A browser drops what is unread when a transfer breaks, and the server's last event may be in it.
      const id = response.headers.get("x-request-id");
      throw new Error(`The answer broke off. Look for request ${id} in the server's log.`);
    });
    if (done) return;
    const lines = decoder.decode(value, { stream: true }).split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      signal.throwIfAborted();
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

export const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

/** Whether a key was given. */
async function askForKey(message) {
  const dialog = $("key-dialog");
  $("key-error").textContent = message;
  $("key").value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue) sessionStorage.setItem(KEY, $("key").value.trim());
  return Boolean(dialog.returnValue);
}
