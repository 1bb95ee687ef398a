// What holds for every button, since many of them vanish or uncover another when pressed.

import { byId } from "./dom.js";

/** A double click presses a button once, whatever lies under the pointer by its second half. */
export function ignoreSecondClicks() {
  let beganOnButton = false;
  const filter = (event) => {
    if (event.detail === 1) {
      beganOnButton = event.target.closest("button:not(.repeats)") !== null;
    } else if (event.detail > 1 && beganOnButton) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  for (const type of ["mousedown", "click"]) addEventListener(type, filter, { capture: true });
}

/** Not after a tap, where the focus would raise a keyboard over the answer. */
export function returnFocusToTheComposer() {
  byId("chat").onclick = (event) => {
    if (event.target.closest("button") && event.pointerType !== "touch") {
      byId("message").focus({ preventScroll: true });
    }
  };
}
