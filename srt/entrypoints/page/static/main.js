// Runs the conversation, and keeps the server's state in view.

import { Answer, AnswerView } from "./answer.js";
import { chat, readState } from "./api.js";
import { byId, html } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { showServerFigures } from "./figures.js";
import { Inspector } from "./inspector.js";

const POLL_MS = { answering: 1000, idle: 5000 };

const inspector = new Inspector();
let messages = [];
let speculates = false;
let running = null; // the AbortController of the open request
let pollTimer;

async function send() {
  const question = { role: "user", content: byId("message").value };
  const answer = new Answer({
    messages: [...messages, question],
    temperature: byId("temperature").valueAsNumber,
    seed: crypto.getRandomValues(new Uint32Array(1))[0], // so that a rerun draws the same text
    json_schema: byId("use-schema").checked ? byId("schema").value : null,
  });
  const view = new AnswerView(answer);
  byId("message").value = "";
  byId("welcome").hidden = true;
  byId("transcript").append(html("p", { class: "question", dir: "auto" }, question.content), view.element);
  view.element.scrollIntoView({ block: "nearest" });
  inspector.follow(view);

  const { finish, error } = await stream(answer, () => {
    keepingTheEndInView(() => view.update());
    inspector.update(view);
  });
  if (!view.element.isConnected) return; // a new chat has begun
  if (answer.tokens) messages.push(question, { role: "assistant", content: answer.text });
  else byId("message").value ||= question.content;
  keepingTheEndInView(() => {
    if (error) view.showError(error.message);
    else if (!finish) view.summarize("Stopped.");
    else view.summarize(finish === "length" ? "Out of room. " : "", ...rerunButton(view));
  });
  inspector.update(view, true);
}

function rerunButton(view) {
  if (!speculates) return [];
  const button = html("button", { type: "button" }, "Rerun without speculation");
  button.onclick = () => running || rerunPlainly(view);
  return [button];
}

/** Measures what the speed-up card only estimates, and checks that the text is the same. */
async function rerunPlainly(view) {
  const { answer } = view;
  const plain = new Answer({ ...answer.request, speculation: false });
  const progress = html("progress", { max: answer.tokens, value: 0, "aria-label": "Rerun" });
  view.summarize("Without speculation: ", progress);
  const { finish, error } = await stream(plain, () => (progress.value = plain.tokens));
  if (!view.element.isConnected) return;
  if (error) return view.showError(error.message);
  if (!finish) return view.summarize(...rerunButton(view));

  answer.measuredSpeedup = answer.tokensPerSecond / plain.tokensPerSecond;
  const verdict = html("b", {}, plain.text === answer.text ? "the same text" : "a different text");
  const pace = plain.tokensPerSecond ? `, at ${plain.tokensPerSecond.toFixed(1)} tokens a second` : "";
  keepingTheEndInView(() => view.summarize("Without speculation: ", verdict, `${pace}.`));
  inspector.update(view, true);
}

/** Fills `answer`. The result has neither `finish` nor `error` if the visitor stopped it. */
async function stream(answer, onGrowth) {
  const { signal } = setRunning(new AbortController());
  let finish = null;
  try {
    for await (const event of chat(answer.request, signal)) {
      answer.extend(event);
      finish = event.finish;
      onGrowth();
    }
    return { finish };
  } catch (error) {
    return signal.aborted ? {} : { error };
  } finally {
    setRunning(null);
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  pollAfter(POLL_MS.answering / 4);
  return controller;
}

function keepingTheEndInView(change) {
  const transcript = byId("transcript");
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

function pollAfter(milliseconds) {
  clearTimeout(pollTimer);
  pollTimer = setTimeout(poll, milliseconds);
}

async function poll() {
  try {
    if (!document.hidden) showState(await readState());
  } catch (error) {
    if (error.status === 401) return showNotice("This server needs an API key. Send a message to give it.");
    showNotice(`The server does not answer: ${error.message}`);
  }
  pollAfter(running ? POLL_MS.answering : POLL_MS.idle);
}

function showState(state) {
  speculates = state.algorithm !== null;
  const facts = [state.model, state.algorithm ?? "no speculation", state.device];
  byId("server").textContent = facts.join(" · ");
  showServerFigures(state);
  showNotice(
    speculates
      ? ""
      : "This server does not speculate, so each pass gives one token. " +
          "Launch it with --speculative-algorithm EAGLE or NGRAM to see draft trees.",
  );
}

function showNotice(text) {
  const notice = byId("notice");
  if (notice.textContent !== text) notice.textContent = text; // or it is read out at each poll
  notice.hidden = !text;
}

function useSchema(used) {
  byId("use-schema").checked = byId("schema").required = used;
  byId("schema").hidden = !used;
}

for (const { origin, title, message, schema } of EXAMPLES) {
  const button = html("button", { type: "button", "data-origin": origin }, title);
  button.onclick = () => {
    byId("message").value = message;
    if (schema) byId("schema").value = JSON.stringify(schema);
    useSchema(Boolean(schema));
    byId("composer").requestSubmit();
  };
  byId("examples").append(button);
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!running) send();
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("use-schema").onchange = (event) => useSchema(event.target.checked);
byId("stop").onclick = () => running?.abort();
byId("new-chat").onclick = () => {
  running?.abort();
  messages = [];
  byId("welcome").hidden = false;
  byId("transcript").replaceChildren(byId("welcome"));
  inspector.clear();
};
document.onvisibilitychange = () => pollAfter(0);
useSchema(false);
poll();
