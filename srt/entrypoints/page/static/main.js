// Runs the conversation.

import { Answer, AnswerView } from "./answer.js";
import { ignoreSecondClicks, returnFocusToTheComposer } from "./buttons.js";
import { byId, html } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { Inspector } from "./inspector.js";
import { isRunning, stop, stream } from "./request.js";
import { rerunControl } from "./rerun.js";
import { watchServer } from "./server_state.js";
import { addExchange, clearTranscript, keepingTheEndInView, reveal } from "./transcript.js";

const inspector = new Inspector();
let messages = [];

/** Calls `onUnanswered` if the conversation has no place for the question, as no token came. */
async function ask(content, schema, onUnanswered) {
  const question = { role: "user", content };
  const request = {
    messages: [...messages, question],
    temperature: byId("temperature").valueAsNumber,
    seed: crypto.getRandomValues(new Uint32Array(1))[0], // so that a rerun draws the same text
    json_schema: schema,
  };
  const answer = new Answer(request);
  const view = new AnswerView(answer);
  addExchange(content, schema, view.element);
  inspector.follow(view);

  const { finish, error } = await stream(answer, () => {
    keepingTheEndInView(() => view.update());
    inspector.update(view);
  });
  if (!view.element.isConnected) return; // a new chat has begun
  if (answer.tokens) messages.push(question, { role: "assistant", content: answer.text });
  else onUnanswered?.();
  keepingTheEndInView(() => {
    if (error) view.summarize(html("span", { class: "error" }, error.message));
    else if (!finish || finish === "abort") view.summarize("Stopped.");
    else view.summarize(finish === "length" ? "Out of room. " : "", rerunControl(view, inspector));
  });
  if (error) reveal(view.status);
  inspector.update(view, true);
}

function useSchema(used) {
  byId("use-schema").checked = byId("schema").required = used;
  byId("schema").hidden = !used;
}

// An example passes the composer by, so what the visitor has written there stays.
for (const { origin, title, message, schema } of EXAMPLES) {
  const button = html("button", { type: "button", "data-origin": origin }, title);
  button.onclick = (event) => {
    if (!byId("temperature").reportValidity()) event.stopPropagation(); // it has the focus
    else if (!isRunning()) ask(message, schema ? JSON.stringify(schema) : null);
  };
  byId("examples").append(button);
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const box = byId("message");
  const text = box.value;
  if (isRunning() || !text.trim()) return;
  box.value = "";
  ask(text, byId("use-schema").checked ? byId("schema").value : null, () => (box.value ||= text));
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) byId("composer").requestSubmit();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing && !byId("key-dialog").open) stop();
};
byId("use-schema").onchange = (event) => useSchema(event.target.checked);
byId("stop").onclick = stop;
byId("new-chat").onclick = () => {
  stop();
  messages = [];
  useSchema(false);
  clearTranscript();
  inspector.clear();
};

useSchema(false);
ignoreSecondClicks();
returnFocusToTheComposer();
watchServer(isRunning);
