// The page's two routes, which ../routes.py serves.

import { byId } from "./dom.js";

// Keeps this tab's prefix cache and n-grams apart from everyone else's.
const visitor = crypto.getRandomValues(new Uint32Array(4)).join("-");

let key = null;
let asking = null;

export const readState = async () => (await call("page/state")).json();

export async function* chat(request, signal) {
  const response = await call("page/chat", {
    method: "POST",
    body: JSON.stringify({ ...request, visitor }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the answer ended.");
}

async function call(path, options = {}) {
  for (;;) {
    const headers = { "Content-Type": "application/json" };
    if (key !== null) headers.Authorization = `Bearer ${asHeaderBytes(key)}`;
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401 || !(await askForKey())) throw await failure(response);
  }
}

const asHeaderBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

async function failure(response) {
  const body = await response.json().catch(() => ({}));
  const error = new Error(body.message ?? `The server answered ${response.status}.`);
  return Object.assign(error, { status: response.status });
}

/** Resolves to whether a key was given. Requests that are refused together share one dialog. */
function askForKey() {
  const dialog = byId("key-dialog");
  return (asking ??= new Promise((resolve) => {
    byId("key-hint").textContent =
      key === null ? "It is the one given to --api-key." : "That key was refused.";
    byId("key").value = "";
    dialog.onclose = () => {
      const given = byId("key").value;
      key = given || null;
      asking = null;
      resolve(Boolean(given));
    };
    dialog.oncancel = () => (byId("key").value = "");
    dialog.showModal();
  }));
}
