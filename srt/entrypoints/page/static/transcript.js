// The list of questions and answers, and what of it is in view.

import { byId, html } from "./dom.js";

const NEAR_THE_END_PX = 40;

const transcript = byId("transcript");

export function addExchange(question, schema, answerElement) {
  byId("welcome").hidden = true;
  transcript.append(html("p", { class: "question", dir: "auto" }, question));
  if (schema !== null) {
    const title = html("summary", {}, "With a schema");
    transcript.append(html("details", { class: "note" }, title, html("code", {}, schema)));
  }
  transcript.append(answerElement);
  scrollToTheEnd();
}

export function clearTranscript() {
  byId("welcome").hidden = false;
  transcript.replaceChildren(byId("welcome"));
  transcript.scrollTop = 0;
}

/** A visitor who has scrolled back to read is left there. */
export function keepingTheEndInView(change) {
  const wasAtTheEnd = isAtTheEnd();
  change();
  if (wasAtTheEnd) scrollToTheEnd();
}

export const reveal = (element) => element.scrollIntoView({ block: "nearest" });

const isAtTheEnd = () =>
  transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < NEAR_THE_END_PX;

function scrollToTheEnd() {
  transcript.scrollTop = transcript.scrollHeight;
  settle();
}

// The end also stays in view when a notice, the schema's box or a turned phone resizes it.
const size = () => `${transcript.clientWidth} by ${transcript.clientHeight}`;
let settled = { size: size(), isAtTheEnd: true };
const settle = () => (settled = { size: size(), isAtTheEnd: isAtTheEnd() });
transcript.onscroll = () => size() === settled.size && settle();
new ResizeObserver(() => {
  if (settled.isAtTheEnd && byId("welcome").hidden) scrollToTheEnd();
  settle();
}).observe(transcript);
