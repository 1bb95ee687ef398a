// The page's two routes, which ../routes.py serves. Every error's message is fit to be shown.

import { askForKey, key } from "./key.js";

const STATE_TIMEOUT_MS = 10_000;
const UNREACHABLE = "The server does not answer.";
const CUT_OFF = "The connection to the server was lost.";
const UNREADABLE = "The server's reply could not be read.";

// Keeps this tab's prefix cache and n-grams apart from everyone else's.
const visitor = crypto.getRandomValues(new Uint32Array(4)).join("-");

export async function readState(mayAskForKey) {
  const options = () => ({ signal: AbortSignal.timeout(STATE_TIMEOUT_MS) });
  const response = await call("page/state", options, mayAskForKey);
  return parse(await response.text().catch(failWith(CUT_OFF)));
}

export async function* chat(request, signal) {
  const body = JSON.stringify({ ...request, visitor });
  const response = await call("page/chat", () => ({ method: "POST", body, signal }), true);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read().catch(failWith(CUT_OFF))).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      const event = parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
      if (event.finish) return;
    }
  }
  throw new Error(CUT_OFF);
}

/** `options` is called for each try, so that time spent in the dialog is no timeout. */
async function call(path, options, mayAskForKey) {
  for (;;) {
    const sent = key;
    const headers = { "Content-Type": "application/json" };
    if (sent !== null) headers.Authorization = `Bearer ${asHeaderBytes(sent)}`;
    const response = await fetch(path, { ...options(), headers }).catch(failWith(UNREACHABLE));
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.message ?? `The server failed with status ${response.status}.`);
    }
    if (sent === key && !(mayAskForKey && (await askForKey()))) {
      throw new Error("This server needs an API key. Send a message to give it.");
    }
  }
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch (cause) {
    throw new Error(UNREADABLE, { cause });
  }
}

const failWith = (message) => (cause) => {
  throw new Error(message, { cause });
};

const asHeaderBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));
