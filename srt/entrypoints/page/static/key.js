// The API key, and the dialog that asks for it.

import { byId } from "./dom.js";

let asking = null;

export let key = null;

/** Resolves to whether a key was given. Requests that are refused together share one dialog. */
export function askForKey() {
  const dialog = byId("key-dialog");
  return (asking ??= new Promise((resolve) => {
    byId("key-hint").textContent =
      key === null ? "It is the one given to --api-key." : "That key was refused.";
    byId("key").value = "";
    dialog.onclose = () => {
      key = byId("key").value || null;
      asking = null;
      resolve(key !== null);
    };
    dialog.oncancel = () => (byId("key").value = "");
    dialog.showModal();
  }));
}
