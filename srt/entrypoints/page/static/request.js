// The page's one open request, and the buttons that depend on it.

import { chat } from "./api.js";
import { byId } from "./dom.js";
import { refreshState } from "./server_state.js";

let controller = null;

export const isRunning = () => controller !== null;

export const stop = () => controller?.abort();

/** Fills `answer`. The result has neither `finish` nor `error` if the visitor stopped it. */
export async function stream(answer, onGrowth) {
  setController(new AbortController());
  const { signal } = controller;
  let finish = null;
  try {
    for await (const event of chat(answer.request, signal)) {
      if (!answer.rounds.length) refreshState();
      answer.extend(event);
      finish = event.finish;
      onGrowth();
    }
    return { finish };
  } catch (error) {
    if (signal.aborted) return {};
    stop(); // the server may not know that nobody is reading
    return { error };
  } finally {
    setController(null);
    refreshState();
  }
}

function setController(next) {
  controller = next;
  // Unlike `disabled`, this leaves the focus where it is.
  for (const button of document.querySelectorAll("#send, .rerun button")) {
    button.ariaDisabled = isRunning();
  }
  if (document.activeElement === byId("stop")) byId("message").focus({ preventScroll: true });
  byId("stop").hidden = !isRunning();
}
